"""Decides by behaviour how a model's blocks run on chunks: on a stand-in, the chunked run must equal the whole one.

It tries the cheapest way first: everything on chunks. Then the embedding on all tokens at once. Then, for each kind of
block, whether that kind can run on chunks while all others run whole.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.carried import ChunkCache, cache_takers, mask_parameter, with_cache
from equishard.backends.torch.hf.causal_lm import CausalLM
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.mixer_heads import MixerHeads
from equishard.backends.torch.hf.traits import ChunkTraits, ModelTraits
from equishard.backends.torch.sequence.step import Step
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.stand_in import (
    Trace,
    block_kind,
    differs,
    first_difference,
    gradients,
    make_stand_in,
)
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.errors import EquishardError
from equishard.plan import FPDT, Plan

_TOKENS, _CHUNK = 7, 4
_FAR = 100_000  # the position at which behaviour that begins only at long lengths is looked for
FAILURES = (RuntimeError, ValueError, TypeError, LookupError, AttributeError, AssertionError)


class _Trial(NamedTuple):
    """A batch, and what the whole model makes of it. `convention` names the trait that it decides."""

    inputs: dict[str, Any]
    offset: int
    trace: Trace
    logits: Tensor
    gradients: dict[str, Tensor] | None
    convention: str | None


def refusal(model: Any, why: str) -> EquishardError:
    return EquishardError(
        f"{type(model).__name__}'s tokens cannot be split: {why}. Use a plan with sequence=1 and no fpdt."
    )


def probe_ids(stand_in: Any) -> Tensor:
    return torch.arange(2 * _TOKENS, device="cpu").view(2, -1) * 5 % len(stand_in.get_input_embeddings().weight)


def packed_positions() -> Tensor:
    return torch.tensor([[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4, 0, 1]], device="cpu")


def probe_chunks(model: Any, stand_in: Any, plan: Plan, traits: ModelTraits) -> ChunkTraits:
    """The traits of `model`, of whose blocks `stand_in` has the first few."""
    probe = _Probe(stand_in, traits, World.alone())
    chunks = probe.search()
    kinds = [block_kind(block) for block in Decoder(model).blocks]
    firsts = [kinds.index(kind) for kind in kinds]
    by_block: dict[str, Any] = {
        name: [getattr(chunks, name)[at] for at in firsts] for name in ("results", "attention", "why_whole")
    }
    chunks = dataclasses.replace(chunks, **by_block)
    offloads = plan.fpdt is not None and (plan.fpdt.offload or plan.mesh.sequence > 1)
    if all(chunks.why_whole) and not offloads:
        raise refusal(model, f"nothing would be saved, as every block must run on all tokens: {chunks.why_whole[0]}")
    if chunks.needs_stack and plan.sequence_split and plan.mesh.tensor > 1:
        raise EquishardError(
            f"sequence_split needs blocks whose tokens meet only in attention, and {type(model).__name__}'s do not. "
            "Set sequence_split=False; Mesh(sequence=...) and fpdt can split its tokens."
        )
    if chunks.carriers and plan.fpdt and plan.fpdt.chunk == 1:
        raise EquishardError(
            f"{chunks.carriers[0]} takes one token for decoding, which has no backward. Use chunk=2 or more."
        )
    return chunks


def check_on_sequence_ranks(model: Any, world: World, traits: ModelTraits, chunks: ChunkTraits) -> bool:
    """Every rank of a sequence group calls it. It checks what one rank cannot: gathering a chunk, and cutting it.

    Returns whether the ranks can divide the heads of the recurrent layers.
    """
    stand_in = make_stand_in(model)
    hooks.drop_users_hooks(stand_in.get_input_embeddings())
    alone, count = World.alone(), len(Decoder(stand_in).blocks)
    alone.sequence = alone.tokens = alone.model = world.sequence.uncounted()
    first = {name: getattr(chunks, name)[:count] for name in ("results", "attention", "why_whole")}
    with torch.no_grad():
        probe = _Probe(stand_in, traits, alone)
        trial = probe.padded()
        if any(MixerHeads.of(module, alone.sequence) for module in cache_takers(probe.blocks)):
            divided = probe.compare(trial, dataclasses.replace(chunks, **first, divides_carriers=True))
            if not any(alone.sequence.exchange(divided)):
                return True
        why = probe.compare(trial, dataclasses.replace(chunks, **first))
    if why is not None:
        raise EquishardError(f"{type(model).__name__} cannot be split over sequence ranks: {why}. Use sequence=1.")
    return False


class _Probe:
    """The stand-in's attention is eager, whatever the model's is."""

    def __init__(self, stand_in: Any, traits: ModelTraits, world: World) -> None:
        self.stand_in, self.traits, self.world = stand_in, traits, world
        self.ids, self.blocks = probe_ids(stand_in), list(Decoder(stand_in).blocks)
        self._attention: list[list[list[int]]] = []  # of the latest chunked run

    def search(self) -> ChunkTraits:
        count, start = len(self.blocks), observe(self.stand_in, self.ids)
        trials = [self.padded(), *self._others(start)]

        def attempt(**changes: Any) -> ChunkTraits | str:
            return self._passes(trials, dataclasses.replace(start, **changes))

        for whole_embedding in (False, True):
            for needs_ids in (False, True):
                found = attempt(whole_embedding=whole_embedding, tail_needs_ids=needs_ids)
                if isinstance(found, ChunkTraits):
                    return found
                if not needs_ids and not whole_embedding:
                    first_failure = found
        for needs_ids in (False, True):
            found = attempt(whole_embedding=True, tail_needs_ids=needs_ids, why_whole=[first_failure] * count)
            if isinstance(found, ChunkTraits):
                break
        else:
            raise refusal(self.stand_in, first_failure)
        kinds, whys = list(map(block_kind, self.blocks)), {}
        fixed = {"whole_embedding": True, "tail_needs_ids": needs_ids}
        for kind in dict.fromkeys(kinds) if len(set(kinds)) > 1 else ():
            alone = attempt(**fixed, why_whole=["" if other == kind else "?" for other in kinds])
            whys[kind] = alone if isinstance(alone, str) else ""
        mixed = attempt(**fixed, why_whole=[whys[kind] for kind in kinds]) if whys else None
        return mixed if isinstance(mixed, ChunkTraits) else found

    def padded(self) -> _Trial:
        mask = torch.ones_like(self.ids)
        mask[1, 1:3] = 0
        return self._trial({"attention_mask": mask}, "counts_positions")

    def compare(self, trial: _Trial, chunks: ChunkTraits) -> str | None:
        """Why the chunked stand-in is not the whole one; None if it is."""
        # Under a short window a padding token sees no key, and what eager attention then gives it means nothing.
        real = trial.inputs.get("attention_mask", torch.ones_like(self.ids)).bool()

        def same(name: str, result: Tensor, pieces: list[Tensor]) -> bool:
            shapes = [piece.shape[:2] for piece in (result, *pieces[:2])]
            if shapes != [self.ids.shape, (2, _CHUNK), (2, _TOKENS - _CHUNK)]:
                return True
            return not differs(result[real], torch.cat(pieces[:2], 1)[real])

        patches, chunked, plan = Patches(), Trace(), Plan(fpdt=FPDT(chunk=_CHUNK, offload=False))
        try:
            lm = CausalLM(self.stand_in, plan, self.world, patches, self.traits, chunks, None, trial.offset)
            self._attention = _record_attention(lm, len(self.blocks), patches)
            with chunked.watching(self.stand_in), torch.set_grad_enabled(trial.gradients is not None):
                got = self.stand_in(**trial.inputs).logits
            if differs(trial.logits[real], got[real]):
                return f"{trial.trace.culprit(chunked, same)} mixes tokens or reads positions in a way of its own"
            name = trial.gradients and first_difference(trial.gradients, gradients(self.stand_in, got))
            return f"{name} gets another gradient in chunks" if name else None
        except EquishardError as error:
            return f"{getattr(error, 'why', error)}, in {chunked.failed_in()}"
        except FAILURES as error:
            return f"{chunked.failed_in()} does not run on a chunk ({error!r})"
        finally:
            patches.undo()

    def _passes(self, trials: list[_Trial], chunks: ChunkTraits) -> ChunkTraits | str:
        """`chunks` with the conventions under which all trials pass, or why they do not."""
        for trial in trials:
            if trial.offset and chunks.whole:  # a whole block is told no offset
                continue
            if (why := self.compare(trial, chunks)) is not None:
                if trial.convention is None:
                    return why
                flipped: dict[str, Any] = {trial.convention: not getattr(chunks, trial.convention)}
                chunks = dataclasses.replace(chunks, **flipped)
                if self.compare(trial, chunks) is not None:
                    return why
        return dataclasses.replace(chunks, attention=self._attention)

    def _others(self, chunks: ChunkTraits) -> Iterator[_Trial]:
        positions = {"position_ids": packed_positions()}
        packed = attempt("a call with position_ids", self._trial, positions, "reads_documents", with_gradients=True)
        if isinstance(packed, Failure):
            yield self._trial({}, None, with_gradients=True)
            return
        yield packed
        config = self.stand_in.config.get_text_config()
        offset = min(getattr(config, "max_position_embeddings", None) or _FAR, _FAR) - 2 * _TOKENS

        def tell(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = with_cache(module, ChunkCache(offset), args, kwargs)
            return inner(*args, **kwargs)

        far = {"position_ids": torch.arange(_TOKENS, device="cpu")[None] + offset}
        with _wrapping([m for m in cache_takers(self.blocks) if type(m).__name__ in chunks.offset_readers], tell):
            trial = attempt(f"a call at position {offset}", self._trial, far, None, offset=offset)
        if not isinstance(trial, Failure):
            yield trial

    def _trial(
        self, extra: dict[str, Any], convention: str | None, with_gradients: bool = False, offset: int = 0
    ) -> _Trial:
        inputs, trace = {"input_ids": self.ids, "use_cache": False, **extra}, Trace()
        with trace.watching(self.stand_in), torch.set_grad_enabled(with_gradients):
            logits = self.stand_in(**inputs).logits
        grads = gradients(self.stand_in, logits) if with_gradients else None
        return _Trial(inputs, offset, trace, logits.detach(), grads, convention)


@torch.no_grad()
def observe(stand_in: Any, ids: Tensor) -> ChunkTraits:
    """From one whole run: what the blocks return, and what each kind of module does with a cache."""
    blocks = list(Decoder(stand_in).blocks)
    uses: dict[str, set[str]] = {}
    results: dict[nn.Module, int] = {}

    def watch_block(block: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = inner(*args, **kwargs)
        results[block] = len(result) if isinstance(result, tuple | list) else 0
        return result

    def watch_cache(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        cache, seen = ChunkCache(0), uses.setdefault(type(module).__name__, set())
        given, named = with_cache(module, cache, args, kwargs)
        result = attempt(f"{type(module).__name__} with a cache for chunks", inner, *given, **named)
        if isinstance(result, Failure):  # it wants a cache of its own kind
            seen.add("unusable")
            return inner(*args, **kwargs)
        seen |= cache.uses | ({"mask"} if getattr(named.get(mask_parameter(named)), "ndim", 0) == 2 else set())
        return result

    mask = torch.ones_like(ids)
    mask[1, :2] = 0
    with _wrapping(blocks, watch_block), _wrapping(cache_takers(blocks), watch_cache):
        stand_in(input_ids=ids, attention_mask=mask, use_cache=False)

    def using(*needed: str) -> list[str]:
        return [name for name, seen in uses.items() if seen >= set(needed) and "unusable" not in seen]

    return ChunkTraits(
        carriers=using("state"),
        masked=using("state", "mask"),
        offset_readers=using("offset"),
        results=[results.get(block, 0) for block in blocks],
        why_whole=[""] * len(blocks),
    )


@contextlib.contextmanager
def _wrapping(modules: list[nn.Module], around: Callable[..., Any]) -> Iterator[None]:
    patches = Patches()
    for module in modules:
        patches.wrap(module, functools.partial(around, module))
    try:
        yield
    finally:
        patches.undo()


def _record_attention(lm: CausalLM, layers: int, patches: Patches) -> list[list[list[int]]]:
    """A table that the blocks fill with the shapes of their attention as they run."""
    table: list[list[list[int]]] = [[] for _ in range(layers)]

    def note(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result, step = inner(*args, **kwargs), lm.pieces and lm.pieces.carriers.step
        if isinstance(step, Step):
            table[step.layer] = step.attention_shapes
        return result

    for block in lm.decoder.blocks:
        patches.wrap(block, note)
    return table
