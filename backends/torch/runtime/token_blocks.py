"""Splits the tokens of any model. Its blocks get parts of the tokens, and its results have all tokens again.

A block's first input is cut where it is longest. Any cut gives the same result, so that guess decides only the speed.
"""

import contextlib
import dataclasses
import functools
import inspect
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.checkpointing import checkpointed
from equishard.backends.torch.parts import Part, TokenPart, cut_from, parts_in, whole
from equishard.backends.torch.parts.edges import Rows
from equishard.backends.torch.parts.part import NeedsMemory, WholeView
from equishard.backends.torch.parts.turns import Coupled, Sealed
from equishard.backends.torch.sequence.chunk import NEEDS_ALL
from equishard.backends.torch.sequence.flex import uncompiled
from equishard.backends.torch.sequence.memory import Memory
from equishard.backends.torch.sequence.peers import SequenceRanks
from equishard.backends.torch.sequence.stack import weight_versions
from equishard.backends.torch.sequence.sweeps import Sweeps
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.randomness import Generators, side_stream
from equishard.backends.torch.utils.trees import call_with, map_tensors, tensors_in
from equishard.backends.torch.zero.batch_norm import BATCH_NORMS
from equishard.backends.torch.zero.unit import mentions_data
from equishard.errors import EquishardError
from equishard.plan import FPDT, Plan

Forward = Callable[..., Any]
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_SHORT = 4  # an input that is so many times shorter than the first stays whole
_CHECKPOINTS = "gradient_checkpointing"
_RECORDED_IN_BLOCKS = ("output_attentions", "output_router_logits")


def token_blocks_of(model: nn.Module) -> list[nn.Module]:
    """A lone layer in a list, such as a head's, is no block of this kind."""
    return [block for _, block in find_blocks(model) if next(block.children(), None) is not None]


class TokenBlocks:
    """Of one model. `tokenwise` are the modules that are known to treat each token alone.

    Without `always`, tokens are split only inside `splitting`. That is for a stock decoder, which has a faster way.

    Attributes:
        holders: the modules that have blocks inside them.
        uncut: the blocks that run on all tokens on every rank, each with the reason.
        unchunked: those that run on all of a rank's tokens at once, each with the reason.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        world: World,
        patches: Patches,
        tokenwise: Collection[nn.Module],
        always: bool = True,
    ) -> None:
        self._active = always
        self._was_active = always  # in the latest forward
        self._records = False
        self.plan = plan
        self.world = world
        self.ranks = SequenceRanks(world, plan.kernels)
        self.memory = Memory(plan, plan.fpdt or FPDT(), world)
        self.blocks = set(token_blocks_of(model))
        self.holders = {module for module in model.modules() if self.blocks & set(module.modules())} - self.blocks
        self.uncut: dict[nn.Module, str] = {}
        self.unchunked: dict[nn.Module, str] = {}
        self._tried: set[tuple[nn.Module, bool]] = set()
        self._joins_after_blocks = False
        self._uses_data = {block for block in self.blocks if mentions_data(block.modules())}
        for module in model.modules():
            if module in tokenwise or getattr(module, "piecewise", False) is True:
                patches.wrap(module, self._on_pieces)
        for block in self.blocks:
            patches.wrap(block, functools.partial(self._if_active, self._block, block))
        for module in self.blocks | self.holders:
            if type(module).forward is not nn.Module.forward:
                patches.wrap(module, functools.partial(self._if_active, self._outermost, module))
            if hf_compat.is_pretrained_model(module):
                patches.wrap(module, functools.partial(self._if_active, self._transformers_call, module))

    def splitting(self) -> AbstractContextManager[None]:
        return temporarily([(self, "_active", True)])

    def _if_active(self, around: Forward, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint's rerun does as its forward has done."""
        if not self._active and (torch.compiler.is_compiling() or not self._was_active):
            return inner(*args, **kwargs)
        if torch_compat.backward_pass() is None:
            self._was_active = self._active
        return around(module, inner, *args, **kwargs) if self._was_active else inner(*args, **kwargs)

    def _transformers_call(self, module: Any, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """It fills a cache by default, which would keep all tokens. That is left out where none can be wanted."""
        trains = module.training and torch.is_grad_enabled()
        wants_none = (trains or "Classification" in type(module).__name__) and len(args) < 3
        given = any(kwargs.get(name) is not None for name in ("use_cache", "position_ids", *hf_compat.CACHE_PARAMETERS))
        if wants_none and not given and "use_cache" in inspect.signature(type(module).forward).parameters:
            kwargs["use_cache"] = False
        records = any(kwargs.get(name, getattr(module.config, name, False)) for name in _RECORDED_IN_BLOCKS)
        # A block in chunks runs again by itself. transformers' checkpoint would keep its input on the device.
        chunked = [] if self.plan.fpdt is None or records else self.blocks - {*self.unchunked, *self.uncut}
        changes: list[Any] = [(block, _CHECKPOINTS, False) for block in chunked if getattr(block, _CHECKPOINTS, False)]
        with temporarily([*changes, (self, "_records", self._records or records)]):
            return inner(*args, **kwargs)

    @torch.compiler.disable
    def _outermost(self, module: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self.ranks.in_call or torch_compat.backward_pass() is not None:
            return inner(*args, **kwargs)
        with temporarily([(self.ranks, "in_call", True)]):
            if module in self.blocks or self._joins_after_blocks:
                return join_tokens(inner(*args, **kwargs))
            result = self._first_call(module, lambda: inner(*args, **kwargs))
            if isinstance(result, NeedsMemory):  # a kernel of the user's own follows the blocks
                self._joins_after_blocks = True
                result = inner(*args, **kwargs)
            for table in (value for value in (*args, *kwargs.values()) if isinstance(value, dict)):
                for key, value in join_tokens(dict(table)).items():
                    if value is not table[key]:  # the model has written it there
                        table[key] = value
            return join_tokens(result)

    def _first_call(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """`call()`. If the first in each mode asks for a part's address, it is undone, and the error is returned."""
        if (module, module.training) in self._tried:
            return call()
        state = ModuleState(module)
        generators = Generators(self.world.device)
        try:
            result = call()
        except NeedsMemory as error:
            state.put_back()
            generators.put_back()
            return error.with_traceback(None)  # torch 2.11 leaves a checkpoint open while its frame lives
        self._tried.add((module, module.training))
        return result

    @torch.compiler.disable
    def _block(self, block: nn.Module, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        inputs = args, kwargs
        cut = self._cut(block, inputs)
        if cut is not None:
            lead = tensors_in(cut)[0]
            result = self.ranks.adopt(self._on_parts(block, inner, inputs, cut))
            return join_tokens(result) if self._joins_after_blocks else _cut_like(lead, result)
        on_trial = any(isinstance(part.cut.peers, Sealed) for part in parts_in(inputs))
        with _weights_unchanged(block) if on_trial else contextlib.nullcontext():
            return self._at_once(block, inner, inputs, join_tokens(inputs))

    def _cut(self, block: nn.Module, inputs: Inputs) -> Inputs | None:
        """The inputs, with a part in the place of the first. None if this call is to run on all tokens."""
        values = (*inputs[0], *inputs[1].values())
        lead = next(iter(tensors_in(inputs)), None)
        transformed = torch_compat.in_torch_func() or torch_compat.in_forward_mode()
        if lead is None or transformed or parts_in(inputs) or any(map(hf_compat.is_cache, values)):
            return None
        if lead.ndim != 3 or not lead.is_floating_point():
            return None

        def unless_short(part: TokenPart) -> Tensor:
            """A prompt beside an image may be joined to it, which keeps its pieces only if the prompt is whole."""
            return whole(part, "a short input") if _SHORT * part.cut.total <= max(lead.shape[:2]) else part

        inputs = map_tensors(lambda part: part if part is lead else unless_short(part), inputs, TokenPart)
        if type(lead) is TokenPart and lead.cut.repeats == 1:
            return inputs
        axis = int(lead.shape[1] >= lead.shape[0])
        if lead.shape[axis] < max(self.ranks.count, 2) or not lead.numel():
            return None
        part = cut_from(whole(lead), axis, self.ranks.even(lead.shape[axis]))
        return map_tensors(lambda tensor: part if tensor is lead else tensor, inputs)

    def _on_parts(self, block: nn.Module, inner: Forward, given: Inputs, inputs: Inputs) -> Any:
        def call() -> Any:
            if self.plan.fpdt is not None and block not in self.unchunked:
                if has_hooks(block) or self._records:
                    self._warn(
                        block,
                        "runs on all of a rank's tokens at once while something is recorded inside it",
                    )
                else:
                    try:
                        return self._in_chunks(block, uncompiled(inner), inputs)
                    except Coupled as coupled:
                        self._note(self.unchunked, block, str(coupled))
            if self.ranks.count == 1:
                return self._at_once(block, inner, given, join_tokens(given))
            return self._at_once(block, uncompiled(inner), given, self.ranks.in_blocks.adopt(inputs))

        if block not in self.uncut and any(isinstance(module, BATCH_NORMS) for module in block.modules()):
            self._note(self.uncut, block, "it has a batch norm")
        if block not in self.uncut:
            result = self._first_call(block, call)
            if not isinstance(result, NeedsMemory):
                return result
            self._note(self.uncut, block, "it runs a kernel of its own")
        return self._at_once(block, inner, given, join_tokens(given))

    def _in_chunks(self, block: nn.Module, inner: Forward, inputs: Inputs) -> Any:
        fpdt = self.plan.fpdt
        assert fpdt is not None
        if any(isinstance(value, Iterator) for value in (*inputs[0], *inputs[1].values())):
            raise Coupled("it gets an iterator")
        hidden: Any = tensors_in(inputs)[0]
        blocks = -(-len(self.blocks) // self.world.pipeline.size) if torch.is_grad_enabled() else 1
        recompute, store = self.memory.for_sweeps(_longest_piece(hidden), blocks)
        fpdt = dataclasses.replace(fpdt, recompute=recompute)
        inputs = map_tensors(lambda part: part if part.cut.repeats == 1 else whole(part), inputs, TokenPart)
        may_edit = block in self._uses_data or (block, block.training) not in self._tried
        with _weights_unchanged(block) if may_edit else contextlib.nullcontext():
            return Sweeps(block, inner, self.ranks, fpdt, store, block in self._uses_data).run(inputs)

    def _at_once(self, block: nn.Module, inner: Forward, given: Inputs, inputs: Inputs) -> Any:
        """`inputs` are `given` in another form. What the block writes into them is written into those too."""
        pairs = [(old, new) for old, new in zip(tensors_in(given), tensors_in(inputs), strict=True) if old is not new]
        versions = [None if new.is_inference() else torch_compat.version(new) for _, new in pairs]
        only_crosses = self.unchunked.get(block, "").endswith(NEEDS_ALL) and not has_hooks(block)
        has_norm = any(getattr(module, "track_running_stats", False) for module in block.modules())
        reruns = (self.plan.checkpointing or only_crosses) and not has_norm
        run = functools.partial(checkpointed, block, inner) if reruns else inner
        result = call_with(run, given, inputs)
        for (old, new), version in zip(pairs, versions, strict=True):
            is_view = torch_compat.base_of(new) is torch_compat.base_of(old)
            if version is not None and torch_compat.version(new) != version and not is_view:
                old.copy_(whole(new))
        return result

    @torch.compiler.disable
    def _on_pieces(self, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
        """An input or a result has the tokens if it is as long as they are where the first part has them."""
        lead = next((tensor for tensor in tensors_in((args, kwargs)) if type(tensor) is TokenPart), None)
        if lead is None:
            return inner(*args, **kwargs)

        def take(tensor: Tensor) -> Tensor:
            if type(tensor) is TokenPart and tensor.cut == lead.cut:
                return rows.take(tensor, tensor.axis)
            spans = tensor.ndim > lead.axis and tensor.shape[lead.axis] == lead.cut.total
            return rows.take(tensor, lead.axis) if spans else rows.share(tensor)

        def give(tensor: Tensor) -> Tensor:
            spans = tensor.ndim > lead.axis and tensor.shape[lead.axis] == max(lead.cut.size, 1)
            return rows.give(tensor, lead.axis) if spans else tensor

        with torch_compat.unguarded():
            rows = Rows(lead, ())
            pieces = map_tensors(take, (args, kwargs))
        with side_stream(self.world.device, lead.cut.peers.index):
            result = inner(*pieces[0], **pieces[1])
        with torch_compat.unguarded():
            return map_tensors(give, result)

    def describe(self) -> list[str]:
        """What the calls so far have left whole."""
        tables = ((self.uncut, _UNCUT), (self.unchunked, _UNCHUNKED))
        lines = (
            f"{type(block).__name__} {how}, because {why}" for table, how in tables for block, why in table.items()
        )
        return list(dict.fromkeys(lines))

    def _note(self, table: dict[nn.Module, str], block: nn.Module, why: str) -> None:
        table[block] = why
        self._warn(block, f"{_UNCUT if table is self.uncut else _UNCHUNKED}, because {why}")

    def _warn(self, block: nn.Module, what: str) -> None:
        if self.world.rank == 0:
            warnings.warn(
                f"{type(block).__name__} {what}. That is exact, but the device holds its activations for all of them.",
                stacklevel=1,
            )


_UNCUT = "runs on all tokens on every sequence rank"
_UNCHUNKED = "runs on all of a rank's tokens at once"


def has_hooks(block: nn.Module) -> bool:
    """Whether a hook of the user's expects whole tensors inside it."""
    return any(hooks.sees_whole(module) for module in block.modules() if module is not block)


def join_tokens(tree: Any) -> Any:
    """`tree` with all tokens in each tensor. Rows stay cut. Collective."""
    joined: dict[int, Tensor] = {}

    def join(tensor: Tensor) -> Tensor:
        if id(tensor) not in joined:
            if type(tensor) is Part and _has_cut_tokens(tensor.piece):
                with torch_compat.unguarded():
                    joined[id(tensor)] = tensor.map_piece(functools.partial(whole, operation="a result"))
            else:
                joined[id(tensor)] = whole(tensor, "a result") if _has_cut_tokens(tensor) else tensor
        return joined[id(tensor)]

    return map_tensors(join, tree)


def _longest_piece(part: TokenPart) -> Tensor:
    """Its shape and dtype, which are the same on all sequence ranks."""
    return torch.empty(part.shape, dtype=part.dtype, device="meta").narrow(part.axis, 0, max(part.cut.sizes))


def _cut_like(lead: Any, result: Any) -> Any:
    """A block's result, with its hidden states cut again if they are whole, so that what follows is divided."""
    hidden = next(iter(tensors_in(result)), None)
    if type(hidden) is not Tensor or hidden.shape != lead.shape:
        return result
    part = cut_from(hidden, lead.axis, lead.cut)
    return map_tensors(lambda tensor: part if tensor is hidden else tensor, result)


def _has_cut_tokens(tensor: Tensor) -> bool:
    return type(tensor.copy.part if isinstance(tensor, WholeView) else tensor) is TokenPart


@contextlib.contextmanager
def _weights_unchanged(block: nn.Module) -> Iterator[None]:
    """Each chunk would repeat an edit of the weights."""
    before = [(parameter, parameter.detach().clone()) for parameter in block.parameters()]
    versions = weight_versions(block)
    try:
        yield
    finally:
        compares = weight_versions(block) != versions or mentions_data(block.modules())
        edited = [(p, old) for p, old in before if compares and not torch.allclose(p, old, 0, 0, equal_nan=True)]
        for parameter, old in edited:
            parameter.data.copy_(old)
    if edited:
        raise Coupled("it changes its weights")


def refuse_without_blocks(model: nn.Module, plan: Plan) -> None:
    if plan.sequence_split:
        raise EquishardError(
            f"sequence_split needs a transformers causal language model, and {type(model).__name__} holds none. Use "
            "Mesh(sequence=n) or fpdt, which take any model."
        )
    if not token_blocks_of(model):
        raise EquishardError(
            f"sequence and fpdt split the tokens inside a model's blocks, and {type(model).__name__} has none. Keep "
            "its blocks in an nn.ModuleList or an nn.Sequential."
        )
