"""One stage's part of one forward of an unmodified model.

Every stage runs the model's own forward from its start, so masks, positions and whatever else the model prepares for
its blocks are made on each stage, as written. The blocks of earlier stages do not run: each returns what the earlier
stages say that it returned. The forward is cut off where it calls the first block of the next stage.

Only what is still needed travels: the tensors that go into that next block, single numbers such as auxiliary losses,
and what blocks put into a dict that they share. All other results are blanks, filled with NaN, as are the weights of
other stages. So a model that needs more gives no plausible number, and a probe refuses it.
"""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.parts import Cut, Part, Peers
from equishard.backends.torch.pipeline.messages import dtype_name, unpack_parts
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.randomness import read_states, write_states
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError


class StageEnded(BaseException):
    """Unwinds the model's forward. It is no `Exception`, so that the model's own handlers let it pass."""


class NoChain(EquishardError):
    def __init__(self, model: nn.Module, why: str) -> None:
        super().__init__(
            f"{type(model).__name__} cannot be cut into the stages of a pipeline, because its blocks form no chain: "
            f"{why}. Use Mesh(pipeline=1), with ZeRO or tensor parallelism."
        )


class Blank(NamedTuple):
    """Stands for a tensor that does not travel. For a part, `shape` is its piece's, and `sizes` are its cut's."""

    shape: tuple[int, ...]
    dtype: str
    axis: int = 0
    sizes: tuple[int, ...] | None = None

    @staticmethod
    def of(tensor: Tensor) -> "Blank":
        if type(tensor) is Part:
            return Blank(tuple(tensor.piece.shape), dtype_name(tensor.dtype), tensor.axis, tensor.cut.sizes)
        return Blank(tuple(tensor.shape), dtype_name(tensor.dtype))


class BlockCall(NamedTuple):
    """`written` has the entries that the block put into dicts among its arguments, by position or keyword.

    If it drew random numbers, `generators` are the states that it left. Later stages go on from those.
    """

    block: int
    result: Any
    written: dict[Any, dict[Any, Any]]
    generators: list[str] | None


@dataclass
class Handover:
    """What a stage passes to the next.

    Attributes:
        calls: of all blocks so far.
        hidden: the next block's first input, unless that is simply a result of an earlier one.
        pieces: the hidden states, from a caller that runs the blocks itself.
        total: a sum to which each stage adds, such as the routers' tally.
        shown: if the caller has asked for them, the first block's input and each block's result so far.
    """

    calls: list[BlockCall] = field(default_factory=list)
    hidden: Tensor | None = None
    pieces: list[Tensor] = field(default_factory=list)
    total: Tensor | None = None
    shown: list[Tensor] = field(default_factory=list)


class _Seen:
    """A block's result, without keeping it alive."""

    def __init__(self, tensor: Tensor) -> None:
        self.blank, self.version = Blank.of(tensor), torch_compat.version(tensor)
        self.tensor, self.number = weakref.ref(tensor), tensor if tensor.numel() == 1 else None


class StageForward:
    """Call `block` in place of each block, inside `running`.

    Args:
        model: is named in errors.
        blocks: the indices of this stage's blocks.
        last: whether it is the last stage.
        received: from the stage before. None for the first.

    Attributes:
        total: starts as the earlier stages' sum.
        entered: True once the forward has got past the blocks of the earlier stages.
        peers: those of the call's parts, if it has any.
        nodes: autograd's, of what went into and came out of this stage's blocks.
        shown: if set to a list, it gets this stage's entries of `Handover.shown`.
    """

    def __init__(
        self, model: nn.Module, blocks: range, last: bool, received: Handover | None, device: torch.device
    ) -> None:
        self.model, self.blocks, self.last, self.device = model, blocks, last, device
        self.first, self.received = received is None, received or Handover()
        self.total = self.received.total
        self.by_hand = False
        self.relay: Any = None  # if the batch is one micro-batch: for a caller that passes on a chunk at a time
        self._handover: Handover | None = None
        self._calls: list[BlockCall] = []
        self._blanks: dict[tuple[Blank, bool], Tensor] = {}
        self._latest: Any = None
        self.entered = False
        self.shown: list[Tensor] | None = None
        self.nodes: list[Any] = []
        self.peers: Peers | None = None
        self._repeating = contextlib.ExitStack()

    @contextlib.contextmanager
    def running(self, outside: Sequence[nn.Module]) -> Iterator[None]:
        """What precedes this stage's blocks has run before, so it works on copies of the buffers of `outside`."""
        with self._repeating:
            for table in () if self.first else map(torch_compat.own_buffers, outside):
                self._repeating.callback(table.update, dict(table))
                table.update({key: buffer.clone() for key, buffer in table.items() if buffer is not None})
            yield

    @torch.compiler.disable(recursive=False)
    def block(self, index: int, run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._calls) < len(self.received.calls):
            return self._replay(index, args, kwargs)
        if not self.entered:
            args, kwargs = self._enter(args, kwargs)
        if index >= self.blocks.stop:
            self._handover = self._pass_on(tensors_in((args, kwargs)))
            raise StageEnded
        if index < self.blocks.start:
            raise NoChain(self.model, f"it calls block {index} after a later one")
        before = {place: dict(table) for place, table in _tables(args, kwargs).items()}
        generators = self._generators(None)
        self._latest = run(*args, **kwargs)
        if self.shown is not None:
            self.shown += tensors_in((args, kwargs))[:1] if self.first and not self.shown else []
            self.shown += tensors_in(self._latest)[:1]
        self.nodes += nodes_of((args, kwargs, self._latest))
        written = {
            place: {key: value for key, value in table.items() if value is not before[place].get(key)}
            for place, table in _tables(args, kwargs).items()
        }
        written = {place: new for place, new in written.items() if new}
        self._note(BlockCall(index, self._latest, written, self._generators(generators)))
        return self._latest

    def take_parts(self, peers: Peers) -> None:
        """Call when the model is called with parts. What the earlier stages made of them has the same peers."""
        self.peers = peers
        self.received = unpack_parts(self.received, peers)

    @torch.compiler.disable
    def after_blocks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Call before a module after the blocks. LayerDrop may have skipped all of this stage's, or all later."""
        if len(self._calls) < len(self.received.calls) or not tensors_in((args, kwargs)):
            return args, kwargs
        if not self.entered:
            args, kwargs = self._enter(args, kwargs)
        if not self.last:
            self._handover = self._pass_on(tensors_in((args, kwargs)))
            raise StageEnded
        return args, kwargs

    def take_over(self) -> list[Tensor]:
        """For a caller that runs this stage's blocks itself. Returns the pieces that the stage before has left."""
        self.by_hand = True
        self._repeating.close()
        return self.received.pieces

    def leave(self, pieces: list[Tensor]) -> NoReturn:
        """Ends a stage that was taken over."""
        self._handover = Handover(pieces=pieces)
        raise StageEnded

    def add_to_total(self, term: Tensor | None) -> None:
        if term is not None:
            self.total = term if self.total is None else self.total + term

    def handover(self) -> Handover:
        """Once the forward is over. If it skipped all later blocks, as LayerDrop may, the latest result travels."""
        handover = self._handover or self._pass_on(tensors_in(self._latest))
        handover.total = self.total
        handover.shown = [*self.received.shown, *(self.shown or ())]
        return handover

    @torch.compiler.disable
    def _replay(self, index: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = self.received.calls[len(self._calls)]
        if call.block != index:
            raise NoChain(self.model, "which block runs next depends on the results of earlier ones")
        for place, entries in call.written.items():
            _tables(args, kwargs)[place].update(entries)
        place = itertools.count()  # only the hidden states get memory, since a model may work on them in place
        self._latest = map_tensors(lambda blank: self._fill(blank, next(place) == 0), call.result, Blank)
        if call.generators is not None:
            write_states(self.device, call.generators)
        self._note(call._replace(result=self._latest))
        return self._latest

    @torch.compiler.disable
    def _generators(self, before: list[str] | None) -> list[str] | None:
        """Their states, unless those are as `before`, or no stage follows."""
        states = None if self.last else read_states(self.device)
        return None if states == before else states

    def _fill(self, blank: Blank, writable: bool) -> Tensor:
        if (blank, writable) not in self._blanks:
            dtype = getattr(torch, blank.dtype)
            tensor = torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=self.device)
            tensor = tensor.expand(blank.shape).clone() if writable else tensor.expand(blank.shape)
            if blank.sizes is not None and self.peers is not None:
                tensor = Part(tensor, blank.axis, Cut(blank.sizes, self.peers))
            self._blanks[blank, writable] = tensor
        return self._blanks[blank, writable]

    @torch.compiler.disable
    def _note(self, call: BlockCall) -> None:
        result = None if self.last else map_tensors(_Seen, _without_objects(call.result))
        self._calls.append(call._replace(result=result))

    @torch.compiler.disable
    def _enter(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self.entered = True
        self._repeating.close()
        if not torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(self.received)):
            raise EquishardError(
                "A pipeline cannot pass gradients through reentrant checkpointing. Pass use_reentrant=False, or use "
                "Plan(checkpointing=True) instead."
            )
        for tensor in tensors_in(self.received):  # the stage that made it has registered the same hooks
            torch_compat.gradient_hooks(tensor).clear()
        if not self.first:
            hooks.refuse_terms(tensors_in((args, kwargs))[1:], False, "an input of the blocks")
        if (hidden := self.received.hidden) is None:
            return args, kwargs
        made = tensors_in((args, kwargs))[0]
        same_kind = (made.shape, made.dtype) == (hidden.shape, hidden.dtype)
        if same_kind and not torch_compat.is_view(made) and not (made.is_leaf and made.requires_grad):
            _Overwrite.apply(made, hidden)  # the model may use it again, as in `x = x + block(x)`
            return args, kwargs
        return map_tensors(lambda tensor: hidden if tensor is made else tensor, (args, kwargs))

    @torch.compiler.disable
    def _pass_on(self, needed: list[Tensor]) -> Handover:
        """`needed` are the next block's inputs."""
        wanted, travelling = set(map(id, needed)) - set(map(id, self._blanks.values())), set[int]()

        def keep(seen: _Seen) -> Tensor | Blank:
            tensor = seen.tensor()
            if tensor is None or torch_compat.version(tensor) != seen.version:
                return seen.blank
            if id(tensor) not in wanted and seen.number is None:
                return seen.blank
            travelling.add(id(tensor))
            return tensor

        calls = [call._replace(result=map_tensors(keep, call.result, _Seen)) for call in self._calls]
        return Handover(calls, next((tensor for tensor in needed[:1] if id(tensor) not in travelling), None))


@torch.compiler.disable
def nodes_of(tree: Any) -> list[Any]:
    return [tensor.grad_fn for tensor in tensors_in(tree) if tensor.grad_fn is not None]


def _tables(args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[Any, MutableMapping[Any, Any]]:
    places: dict[Any, Any] = dict(enumerate(args)) | dict(kwargs)
    return {place: value for place, value in places.items() if isinstance(value, MutableMapping)}


def _without_objects(result: Any) -> Any:
    """A block may return the cache that it was given, for example."""
    if type(result) not in (tuple, list):
        return result
    plain = (Tensor, tuple, list, Mapping, int, float, str)
    return type(result)(item if isinstance(item, plain) or tensors_in(item) else None for item in result)


class _Overwrite(torch.autograd.Function):
    """`made.copy_(hidden)`, except that what `made` was made from gets no gradient, not even zeros."""

    @staticmethod
    def forward(ctx: Any, made: Tensor, hidden: Tensor) -> Tensor:
        ctx.mark_dirty(made)
        return made.copy_(hidden)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad
