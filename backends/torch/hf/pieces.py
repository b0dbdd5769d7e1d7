"""Runs a stock causal language model on this rank's pieces of the tokens: by Ulysses alone, or through the stack."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.attention import Mask
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.attention import Attend, Causal, on_chunks, route_attention, routed
from equishard.backends.torch.hf.carried import Carriers
from equishard.backends.torch.hf.chain import Call, Chain
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.routers import Routers, Tokens
from equishard.backends.torch.hf.traits import ChunkTraits
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.sequence.attention import attend
from equishard.backends.torch.sequence.batch import Batch
from equishard.backends.torch.sequence.chunked import Options
from equishard.backends.torch.sequence.memory import Memory
from equishard.backends.torch.sequence.operators import CUDNN_MULTIPLE, choose, display_name
from equishard.backends.torch.sequence.row_mask import Reach
from equishard.backends.torch.sequence.stack import Stack
from equishard.backends.torch.sequence.stack_parts import Embedded, Ends, Holding, Settings, Tail
from equishard.backends.torch.sequence.step import Step
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.sequence.ulysses import overlapped_ulysses
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.randomness import draw_seed, side_stream
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError
from equishard.plan import FPDT, Plan

Body = Callable[[dict[str, Any], int], Tensor]
"""Runs the model on these arguments, for the chunk of this index."""

_ONE_CHUNK = FPDT(chunk=2**31, offload=False)  # which is checkpointing that keeps attention
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_BY_TOKEN = ("input_ids", "attention_mask", "position_ids")


class Pieces:
    """`offset` is for the probe: the number of tokens that the modules are told came before the batch.

    Attributes:
        peers: the ranks that exchange tokens inside each block, and so must run the same passes on as many chunks.
        pipeline: if set, a call runs the blocks of one stage.
        holds_all: says whether all of a stage's blocks may be in use at once.
    """

    def __init__(
        self,
        decoder: Decoder,
        plan: Plan,
        world: World,
        patches: Patches,
        traits: ChunkTraits,
        routers: Routers,
        offset: int = 0,
    ) -> None:
        self.decoder, self.plan, self.world, self.traits = decoder, plan, world, traits
        self.holding: Holding = lambda *_: contextlib.nullcontext()
        self.holds_all: Callable[[], bool] = lambda: True
        self.routers, self.peers = routers, Group()
        self.pipeline: Pipeline | None = None
        self.by_token = world.tensor if plan.sequence_split else Group()
        self.fpdt = plan.fpdt or _ONE_CHUNK
        chunked = [block for layer, block in enumerate(decoder.blocks) if layer not in traits.whole]
        route_attention(chunked, decoder.text_config, patches)
        self.carriers = Carriers(chunked, traits, patches, offset, world.sequence if world.tensor.size == 1 else None)
        self.memory = Memory(plan, self.fpdt, world)

    def missing_tokens(self, tokens: int) -> int:
        """How many to add to rows of this length, so that they have as many chunks as the peers'. Collective."""
        if self.peers.size == 1 or self.plan.fpdt is None:
            return 0
        longest = max(map(int, self.world.control.meet("the length of a batch", str(tokens))))
        return max((longest - 1) // self.fpdt.chunk * self.fpdt.chunk + 1 - tokens, 0)

    def batch(self, inputs: dict[str, Any]) -> Batch:
        traits, multimodal = self.traits, self.decoder.multimodal
        given = {key: value for key, value in inputs.items() if not (multimodal and key in _TOKEN_TYPES)}
        if multimodal and getattr(given.get("position_ids"), "ndim", 0) == 3:
            positions = given.pop("position_ids")  # [axes, rows, tokens]. If there are four, the first is the text's.
            given |= {"axes": positions} | ({"position_ids": positions[0]} if len(positions) == 4 else {})
        multiple = self.world.tensor.size if self.plan.sequence_split else 1
        batch = Batch(given, self.world, self.fpdt.chunk, multiple, traits.counts_positions, traits.reads_documents)
        if traits.carriers and len(traits.whole) < len(traits.why_whole) and batch.mask.names_documents():
            raise EquishardError(
                f"seq_idx or cu_seq_lens_q asks {traits.carriers[0]} to reset its recurrent state at each packed "
                "document, which it cannot do in chunks. Pad the rows instead of packing them (in TRL, packing=False "
                "and padding_free=False), or use neither sequence nor fpdt."
            )
        if batch.others and (not multimodal or multiple > 1):
            remedy = "sequence_split=False" if multimodal else "neither sequence nor fpdt"
            raise EquishardError(f"{next(iter(batch.others))} cannot be split by token. Leave it out, or use {remedy}.")
        return batch

    def run(
        self,
        batch: Batch,
        inputs: dict[str, Any],
        tallies: list[Tensor] | None,
        body: Body,
        head: Callable[[Tensor, int], Tensor] = lambda x, _: x,
    ) -> list[Tensor]:
        """`head(body(the model's arguments))` for each of this rank's pieces. Both also get the chunk's index.

        If `tallies` is given, the routers' tally of these pieces is appended to it.
        """
        plan, traits, media = self.plan, self.traits, bool(batch.others)
        if self.peers.size > 1 and self.decoder.multimodal:
            media = "True" in self.world.control.meet("the images of a batch", str(media))
        if plan.fpdt or plan.checkpointing or traits.needs_stack or media:
            if self.world.extensions.attention is not None:
                raise EquishardError(
                    "This call runs block by block, because of its images or its recurrent layers. An attention of "
                    "your own cannot take part in that. Leave it out, or give it a plain decoder and text."
                )
            return self._stack(batch, inputs, tallies, body, head)
        tokens = self._tokens(batch, 0)
        with temporarily([(self.routers, "tokens", tokens)]), self.routers.tallying(tallies, tokens):
            return [head(self._ulysses(batch, body), 0)]

    @contextlib.contextmanager
    def running(
        self, batch: Batch, index: int | None, module: nn.Module, balancing: bool
    ) -> Iterator[Callable[[], Tensor | None]]:
        """Around a call of `module` on a chunk, or on all tokens. It gives a function for the routers' tally."""
        routers, tokens = self.routers, self._tokens(batch, index)
        recording = routers.recording(module) if balancing else contextlib.nullcontext(list[Tensor]())
        with temporarily([(routers, "tokens", tokens)]), recording as logits:
            yield lambda: routers.tally(logits, tokens)

    def _tokens(self, batch: Batch, index: int | None) -> Tokens:
        return Tokens(lambda: batch.kinds(index), batch.group.size if index is None else 1, self.by_token)

    def _stack(
        self,
        batch: Batch,
        inputs: dict[str, Any],
        tallies: list[Tensor] | None,
        body: Body,
        head: Callable[[Tensor, int], Tensor],
    ) -> list[Tensor]:
        plan, traits, run = self.plan, self.traits, _Run(self, batch, tallies is not None)
        stage = self.pipeline.running if self.pipeline else None
        entering = stage.take_over() if stage else []
        embedded = run.embed_whole(inputs) if traits.whole_embedding or batch.others else None
        if embedded is not None and entering:  # the first stage has the embedding and the towers, and their gradients
            embedded = embedded[0].detach(), embedded[1]
        layers = stage.blocks if stage else range(len(run.blocks))
        # The next stage can begin with the first chunk, unless more than the hidden states go to it.
        relay = stage.relay if stage and plan.fpdt and len(batch.schedule) > 1 else None
        in_chunks = not any(layer in traits.whole for layer in layers) and embedded is None
        by_chunks = relay is not None and in_chunks and self.holds_all()
        sends = stage is not None and relay is not None and not stage.last and tallies is None and stage.shown is None
        table = self.decoder.model.get_input_embeddings().weight
        blocks = [(run.blocks[layer], traits.attention[layer] if traits.attention else ()) for layer in layers]
        whole = [index for index, layer in enumerate(layers) if layer in traits.whole]
        sizes = table.shape[1], table.element_size()
        kept, store = self.memory.for_stack(batch, blocks, *sizes, self.peers, whole, by_chunks)
        check = functools.partial(self.memory.check_disk, self.peers) if kept.disk else lambda: None
        how = Settings(
            self.holding,
            kept,
            self.memory.device.watching,
            check,
            plan.kernels,
            "FPDT" if plan.fpdt else "Checkpointing of split tokens",
            by_chunks and not kept.input_only,
        )
        tables = [self.decoder.head, *[run.embedding] * traits.tail_needs_ids]
        tail = Tail(lambda hidden, index: run.after(hidden, index, body), head, tables)
        if stage and not stage.last:  # offloaded pieces travel from host to host, so the device never holds them all
            tail = Tail(lambda hidden, _: hidden, lambda hidden, _: hidden.cpu() if self.fpdt.offload else hidden)
        ends = Ends(entering, relay if relay and relay.receives else None, relay if sends else None)
        results, total = Stack(run, batch, tail, store, how, embedded, traits.whole, layers, ends).run()
        if tallies is not None and total is not None:
            tallies.append(total)
        if stage and not stage.last:
            run.chain.refuse_passing_on(stage.blocks.stop)
            stage.leave(results)
        return results

    def operator(self, dtype: torch.dtype) -> str | None:
        """The attention operator for unmasked blocks of a whole chunk. Asking runs its check, if that is still due."""
        tokens = CUDNN_MULTIPLE + (self.plan.fpdt.chunk % CUDNN_MULTIPLE if self.plan.fpdt else 0)
        widths = sorted({max(shape[2:]) for layer in self.traits.attention for shape in layer})
        samples = (torch.empty(1, tokens, 1, width, dtype=dtype, device=self.world.device) for width in widths)
        chosen = [choose(sample, sample, causal=True, recurring=True) for sample in samples]
        return display_name(chosen[0]) if chosen and chosen[0] else None

    def _ulysses(self, batch: Batch, body: Body) -> Tensor:
        @torch.compiler.disable
        def across_ranks(q: Tensor, k: Tensor, v: Tensor, reach: Reach, options: Options, sinks: Any) -> Tensor:
            options = dataclasses.replace(options, fused=self.plan.kernels)
            if (own := self.world.extensions.attention) is not None:
                if sinks is not None:
                    raise EquishardError("This model has attention sinks, which an attention of your own cannot get.")
                seed = batch.group.from_rank(0, draw_seed() % 2**31) if options.dropout else 0
                return own(q, k, v, Mask(batch.block_plan(reach).mask, options, seed), batch.group)

            def attention(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> Tensor:
                return attend(q, k, v, batch.block_plan(reach), options, Store(None, offload=False), sinks)

            return overlapped_ulysses(attention, q, k, v, sinks, batch.group, batch.tokens)

        decoder = self.decoder
        config, positions = decoder.text_config, decoder.positions_up_to(batch.last_position)
        with (
            routed(config, lambda mask, _: _in_pieces(mask, across_ranks)),
            on_chunks(config),
            positions,
            side_stream(self.world.device, batch.group.rank),
        ):
            return body(batch.inputs(0), 0)


class _Run:
    """The model as the stack sees it, for one forward and its backward."""

    def __init__(self, pieces: Pieces, batch: Batch, balancing: bool) -> None:
        self.running = functools.partial(pieces.running, batch, balancing=balancing)
        self.decoder, self.traits, self.carriers, self.batch = pieces.decoder, pieces.traits, pieces.carriers, batch
        self.embedding = self.decoder.model.get_input_embeddings()
        self.model, self.blocks, self.chain = (
            self.decoder.model,
            self.decoder.blocks,
            Chain(self.decoder, self.traits.results),
        )

    def before(self, inputs: dict[str, Any], last_position: int) -> Embedded:
        with self._routed(), self.decoder.positions_up_to(last_position):
            return self.chain.trace(inputs)

    def embed_whole(self, inputs: dict[str, Any]) -> Embedded:
        """The embedding, any towers, and the positions, on all tokens. Every sequence rank computes them."""
        batch, whole = self.batch, self.traits.whole
        inputs = map_tensors(lambda tensor: to_device(tensor, batch.world.device), inputs)
        inputs |= {key: batch.per_token[key] for key in inputs.keys() & {"inputs_embeds"}}
        with self._routed(), self.decoder.positions_up_to(batch.last_position):
            hidden, calls = self.chain.trace(inputs, with_media=bool(tensors_in(batch.others)))
        return hidden, [
            map_tensors(lambda mask: mask.build(), call, Causal) if layer in whole else call
            for layer, call in enumerate(calls)
        ]

    def run_block(self, block: nn.Module, hidden: Tensor, arguments: Call, step: Step) -> Tensor:
        """The stack reruns blocks itself, so transformers' checkpointing is off."""
        arguments = map_tensors(lambda mask: _in_pieces(mask, step.attend), arguments, Causal)
        changes = [(block, "gradient_checkpointing", False), (self.carriers, "step", step)]
        with (
            temporarily(changes),
            contextlib.nullcontext() if step.index is None else on_chunks(self.decoder.text_config),
            self.running(step.index, block) as tally,
        ):
            hidden = self.chain.call(block, hidden, arguments, step)
        if (term := tally()) is not None:
            step.add_to_total(term)
        return hidden

    def after(self, hidden: Tensor, index: int, body: Body) -> Tensor:
        """`body`, as if the last block had returned `hidden`. What the model embeds on the way is not used."""
        inputs, shape = self.batch.inputs(index), (self.batch.rows, self.batch.schedule.width(index))
        unused = ("input_ids", "inputs_embeds", *["position_ids"] * self.traits.whole_embedding)
        inputs = {key: value for key, value in inputs.items() if key not in unused}
        if self.traits.tail_needs_ids:
            inputs["input_ids"] = hidden.new_zeros(shape, dtype=torch.long)
        else:
            table = self.model.get_input_embeddings().weight
            inputs["inputs_embeds"] = hidden.new_zeros((), dtype=table.dtype).expand(*shape, table.shape[1])
        with self.chain.after(hidden), self._routed(), self.decoder.positions_up_to(self.batch.last_position):
            return body(inputs, index)

    def _routed(self) -> AbstractContextManager[None]:
        if len(self.traits.whole) == len(self.blocks):  # it may need real masks before it reaches a block
            return contextlib.nullcontext()
        return routed(self.decoder.text_config, lambda mask, _: mask)


def _in_pieces(mask: Causal, attend: Attend) -> Causal:
    return Causal(mask.reach, mask.own, None, attend)


def with_fillers(inputs: dict[str, Any], count: int) -> dict[str, Any]:
    """A call's arguments with `count` more tokens at the end of each row, where no earlier token sees them."""
    longer = {key: F.pad(inputs[key], (0, count)) for key in inputs.keys() & {*_TOKEN_TYPES, *_BY_TOKEN}}
    if "inputs_embeds" in inputs:
        longer["inputs_embeds"] = F.pad(inputs["inputs_embeds"], (0, 0, 0, count))
    return inputs | longer
