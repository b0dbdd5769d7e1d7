"""The tensor. It has no memory of its own, so no code can take its piece for the whole.

Rules work at two levels. A *function* rule stands above autograd: it runs a whole layer on the bare piece, so that
layer's backward needs no rule. An *operator* rule stands below autograd, and serves forward and backward alike. What
has neither gathers first, which is always right.
"""

import sysconfig
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.comm.collectives import LinearMap
from equishard.backends.torch.parts.cut import Cut
from equishard.backends.torch.parts.watch import Crossing, Watch
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError

aten = torch.ops.aten

Rule = Callable[..., Any]
"""Takes the function or operator, and then its arguments. Returns NotImplemented where it does not apply."""

FUNCTION_RULES: dict[Any, Rule] = {}
OPERATOR_RULES: dict[Any, Rule] = {}
"""By the operator's packet, or by one of its tags."""

COUPLING: set[Any] = set()
"""The operators that compute with all rows when they gather. The others may only move them."""

_RESIZING = (aten.cat, aten.index, aten.index_select, aten.repeat)  # their results are worth cutting anew
_READS = frozenset(("numpy", "tolist", "__array__", "__reduce_ex__", "__format__", "__repr__"))
_MEMORY = frozenset(("data_ptr", "untyped_storage", "storage", "__dlpack__"))
_LIBRARIES = (
    sysconfig.get_path("stdlib") + "/contextlib",
    str(Path(torch.__file__).parent),
    str(Path(__file__).parent),
)


class NeedsMemory(EquishardError):
    """Code has asked for the address of a part."""


class OwnCollective(EquishardError):
    """Code has handed a part to one of torch.distributed's collectives."""


class Edge(LinearMap):
    """A change of form that is no collective's partner, so a missing gradient stays missing."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Any, adjoint: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        return LinearMap.forward(ctx, x, forward, adjoint)

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, None, None]:
        return None if grad is None else Edge.apply(grad, *ctx.maps), None, None


class Wrapper(Tensor):
    """A tensor whose values are elsewhere."""

    def __init__(self, *args: Any) -> None:
        pass

    def values_of_whole(self) -> Tensor:
        """As a plain tensor, outside autograd."""
        raise NotImplementedError

    def as_plain(self, operation: str) -> Tensor:
        """The same, differentiably."""
        return self.clone()

    def beside_parts(self) -> Tensor:
        """What takes its place in an operation with parts."""
        return self

    @classmethod
    def read(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """For the functions that hand a tensor's values to Python."""
        name = func.__name__
        if name in _MEMORY:
            raise NeedsMemory(
                f"{name}() was called on a tensor that stands for the whole batch, of which this rank holds a piece. "
                "Pass backend.local(x) for this rank's rows, or backend.collectives.all_gather(x, 0) for all."
            )
        values = args[0].values_of_whole().detach()
        if name in ("numpy", "__array__", "__reduce_ex__"):
            values.requires_grad_(args[0].requires_grad)
        return func(values, *args[1:], **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not all(kind is Tensor or issubclass(kind, cls) for kind in types):
            return NotImplemented
        with torch_compat.unguarded():
            name = getattr(func, "__name__", "")
            if name in _READS or name in _MEMORY:
                return cls.read(func, args, kwargs or {})
            return func(*args, **(kwargs or {}))

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad and self.is_leaf)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.read(Tensor.__reduce_ex__, (self, protocol), {})


class AnyPart(Wrapper):
    """This rank's `piece` along `axis`, with the shape of the whole. Its cut makes it a `Part` or a `TokenPart`.

    Attributes:
        watch: the call of a model in which it was made, if any.
        born: its number in that call.
    """

    piece: Tensor
    axis: int
    cut: Cut
    watch: Watch | None
    born: int

    def __new__(
        cls, piece: Tensor, axis: int, cut: Cut, watch: Watch | None = None, strides: Sequence[int] = ()
    ) -> "AnyPart":
        """A view gives its `strides`: from a piece of one row they cannot be told, and the ranks must agree on them."""
        shape = (*piece.shape[:axis], cut.total, *piece.shape[axis + 1 :])
        kind = TokenPart if cut.peers.by_tokens else Part
        part = torch_compat.make_wrapper(kind, piece, shape, strides or _strides(piece, axis, cut.total))
        part.piece = piece
        part.axis = axis
        part.cut = cut
        part.join(watch)
        cut.peers.note_made(part)
        return part

    def join(self, watch: Watch | None) -> None:
        self.watch = watch
        self.born = 0
        if watch is not None:
            self.born = next(watch.numbers)
            watch.note_made(self)

    def note(self, crossing: Crossing, operation: str) -> None:
        """Call before an operation that needs the other pieces."""
        if self.watch is None:
            return
        self.watch.note(crossing, operation)
        if crossing is Crossing.COUPLES and self.watch.blocks and torch_compat.backward_pass() is None:
            self.cut.peers.require_ranks(f"{operation} in a block")

    def values_of_whole(self) -> Tensor:
        self.note(Crossing.COUNTS, "a read of the values")
        whole = self.gathered("a read")
        return whole.values_of_whole() if isinstance(whole, Wrapper) else whole

    def gathered(self, operation: str) -> Tensor:
        peers = self.cut.peers
        whole = self.cut.join(self.piece, self.axis, operation)
        alone = peers.by_tokens and peers.count == 1
        if whole.is_floating_point() and torch_compat.backward_pass() is None and not alone:
            peers.world.note_gather(operation, _users_line(), whole.nbytes)
        if self.watch is not None:
            self.watch.note_made(whole)
        return whole

    def bare(self) -> Tensor:
        """The piece, differentiably. See `edges.py` for the scale of its gradient."""
        if not (self.requires_grad and torch.is_grad_enabled()):
            # What was noted on the piece itself, such as its values on the host, is stale after an edit.
            return self.piece if self.is_inference() or not torch_compat.version(self) else self.piece.detach()
        axis, cut, watch = self.axis, self.cut, self.watch
        ranks = cut.peers.group.size
        return Edge.apply(
            self, piece_of(cut, axis), lambda grad: AnyPart(grad if ranks == 1 else grad / ranks, axis, cut, watch)
        )

    @staticmethod
    def around(piece: Tensor, axis: int, cut: Cut, watch: Watch | None) -> "AnyPart":
        """The inverse of `bare`."""
        if not (piece.requires_grad and torch.is_grad_enabled()):
            return AnyPart(piece.detach() if piece.requires_grad else piece, axis, cut, watch)
        ranks = cut.peers.group.size
        own = piece_of(cut, axis)
        part = Edge.apply(
            piece, lambda x: AnyPart(x.detach(), axis, cut), lambda grad: own(grad) if ranks == 1 else own(grad) * ranks
        )
        part.join(watch)
        return part

    def as_plain(self, operation: str) -> Tensor:
        self.note(Crossing.MOVES, operation)
        own, axis, cut = piece_of(self.cut, self.axis), self.axis, self.cut

        def values(part: Tensor) -> Tensor:
            return part.gathered(operation) if isinstance(part, AnyPart) else part

        return Edge.apply(self, values, lambda grad: AnyPart(own(grad), axis, cut))

    def map_piece(self, function: Callable[[Tensor], Tensor]) -> "AnyPart":
        """For a `function` that leaves the cut dimension alone, and has no other operand with a gradient."""
        return AnyPart.around(function(self.bare()), self.axis, self.cut, self.watch)

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1 and any(_goes_first(kind) for kind in types):
            return NotImplemented
        name = getattr(func, "__name__", "")
        rule = FUNCTION_RULES.get(func)
        if name in ("backward", "grad") and rule is not None:  # hooks and reruns need the rules, so not unguarded
            return rule(func, *args, **kwargs)
        with torch_compat.unguarded():
            if name in _READS or name in _MEMORY:
                return cls.read(func, args, kwargs)
            if name in ("__get__", "__set__") and rule is None:
                return func(*args, **kwargs)
            if Part in types and TokenPart in types:
                args, kwargs = map_tensors(lambda inner: inner.as_plain(name), (args, kwargs), TokenPart)
            if len(types) > 1:
                args, kwargs = map_tensors(lambda other: other.beside_parts(), (args, kwargs), Wrapper)
            parts = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, AnyPart)]
            if not parts:
                return func(*args, **kwargs)
            if (watch := watch_of(parts)) is not None and watch.frames:
                watch.note_operands(parts)
            peers = parts[0].cut.peers
            crossings = peers.crossings
            result = NotImplemented
            for one in () if torch_compat.in_torch_func() else (peers.rules.get(func), rule):
                if one is not None and result is NotImplemented:
                    result = one(func, *args, **kwargs)
            if result is NotImplemented:
                _keep_gradients_plain(tensors_in((args, kwargs)))
                result = func(*args, **kwargs)
            return result if peers.crossings == crossings else peers.after_crossing(result)

    @classmethod
    @torch.compiler.disable
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1 and any(issubclass(kind, Wrapper) and not issubclass(kind, AnyPart) for kind in types):
            return NotImplemented
        with torch_compat.unguarded():
            if Part in types and TokenPart in types:
                args, kwargs = _rows_alone(op, args, kwargs)
            parts = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, AnyPart)]
            if op.namespace == "c10d":
                return _own_collective(op, args, kwargs, parts)
            rule = OPERATOR_RULES.get(op.overloadpacket) or next(filter(None, map(OPERATOR_RULES.get, op.tags)), None)
            result = NotImplemented if rule is None else rule(op, *args, **kwargs)
            if result is NotImplemented and torch_compat.is_composite(op):  # as under inference_mode
                result = op.decompose(*args, **kwargs)
            if result is NotImplemented:
                result = _on_wholes(op, args, kwargs, parts)
            if (watch := watch_of(parts)) is not None:
                for made in tensors_in(result):
                    if isinstance(made, AnyPart) and made.watch is None and all(made is not part for part in parts):
                        made.join(watch)
            return result


class Part(AnyPart):
    """Of the rows. Its piece may be a `TokenPart`."""


class TokenPart(AnyPart):
    """Of the tokens. It arises inside a model's call, and everything that handles rows takes it for a plain tensor."""


def _rows_alone(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments, with whole tokens in those that have no cut rows."""
    if any(isinstance(tensor, TokenPart) for tensor in torch_compat.written_by(op, args, kwargs)):
        return map_tensors(lambda part: part.gathered(op.overloadpacket.__name__), (args, kwargs), Part)
    return map_tensors(TokenPart.values_of_whole, (args, kwargs), TokenPart)


class WholeView(Wrapper):
    """A view across the cut, such as `x[0]`. It shows a gathered copy, and keeps that and the part in step."""

    plain: Tensor
    copy: "_Copy"

    def __new__(cls, values: Tensor, copy: "_Copy") -> "WholeView":
        view = torch_compat.make_wrapper(cls, values, values.shape, values.stride())
        view.plain = values
        view.copy = copy
        return view

    def values_of_whole(self) -> Tensor:
        self.copy.refresh()
        return self.plain

    @classmethod
    def read(cls, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return (
            func(args[0].values_of_whole(), *args[1:], **kwargs)
            if func.__name__ in _MEMORY
            else super().read(func, args, kwargs)
        )

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch_compat.unguarded():
            given, named = map_tensors(WholeView.values_of_whole, (args, kwargs), WholeView)
            result = op(*given, **named)
            if written := torch_compat.written_by(op, args, kwargs):
                for view in written:
                    if isinstance(view, WholeView):
                        view.copy.write_back()
                return written[0] if isinstance(result, Tensor) else result
            if op.is_view and isinstance(args[0], WholeView):
                return map_tensors(lambda values: WholeView(values, args[0].copy), result)
            return result


class _Copy:
    def __init__(self, part: AnyPart, whole: Tensor) -> None:
        self.part = part
        self.whole = whole
        self.version = self._version()

    def refresh(self) -> None:
        if self.version != self._version():
            self.whole.copy_(self.part.gathered("a view of an edited tensor"))
            self.version = self._version()

    def write_back(self) -> None:
        self.part.piece.copy_(self.part.cut.own(self.whole, self.part.axis))

    def _version(self) -> int:
        return 0 if self.part.is_inference() else torch_compat.version(self.part)


def piece_of(cut: Cut, axis: int) -> Callable[[Tensor], Tensor]:
    """A function from a whole tensor, or from any part, to its piece under this cut. It is not differentiable."""

    def own(tensor: Tensor) -> Tensor:
        if isinstance(tensor, AnyPart):
            if (tensor.axis, tensor.cut) == (axis, cut):
                return tensor.piece
            tensor = tensor.gathered("another cut")
        return cut.own(tensor.values_of_whole() if isinstance(tensor, Wrapper) else tensor, axis)

    return own


def watch_of(parts: Sequence[AnyPart]) -> Watch | None:
    """The call that is under way. In backward, the one that made them."""
    found = None
    for part in parts:
        if part.watch is not None and part.watch.running:
            return part.watch
        found = found or part.watch
    return found if torch_compat.backward_pass() is not None else None


def _keep_gradients_plain(operands: Sequence[Tensor]) -> None:
    """A plain operand would get a part as its gradient, which a collective or a kernel in its backward cannot take."""

    def gathered(grad: Tensor | None) -> Tensor | None:
        if not isinstance(grad, AnyPart):
            return grad
        own, axis, cut = piece_of(grad.cut, grad.axis), grad.axis, grad.cut
        with torch_compat.unguarded():
            return Edge.apply(
                grad, lambda part: part.gathered("a gradient"), lambda again: AnyPart(own(again), axis, cut)
            )

    for operand in operands if torch.is_grad_enabled() else ():
        if type(operand) is Tensor and operand.grad_fn is not None and operand.ndim:
            operand.register_hook(gathered)


def _on_wholes(op: Any, args: Any, kwargs: dict[str, Any], parts: list[AnyPart]) -> Any:
    first = parts[0]
    name = op.overloadpacket.__name__
    couples = op.overloadpacket in COUPLING and (op.overloadpacket is not aten.sort or first.is_floating_point())
    wholes: dict[int, Tensor] = {}
    for part in parts:
        if id(part) not in wholes:
            part.note(Crossing.COUPLES if couples else Crossing.MOVES, name)
            wholes[id(part)] = part.gathered(name)
    if op.overloadpacket is aten.as_strided:
        wholes[id(first)] = _with_strides(wholes[id(first)], first.stride())
    given, named = map_tensors(lambda part: wholes[id(part)], (args, kwargs), AnyPart)
    result = op(*given, **named)
    if written := torch_compat.written_by(op, args, kwargs):
        for part in (tensor for tensor in written if isinstance(tensor, AnyPart)):
            if wholes[id(part)].shape != part.shape:
                raise EquishardError(f"{name} would change the shape of a tensor of the batch. Use its copying form.")
            part.piece.copy_(part.cut.own(wholes[id(part)], part.axis))
        originals = {id(wholes[id(part)]): part for part in parts}
        return map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
    if op.is_view and args[0] is first:
        copy = _Copy(first, wholes[id(first)])
        return map_tensors(lambda values: WholeView(values, copy), result)
    return map_tensors(lambda tensor: _cut_again(op, tensor, first), result)


def _own_collective(op: Any, args: Any, kwargs: dict[str, Any], parts: list[AnyPart]) -> Any:
    """It is right only while torch.distributed shows one process: see `runtime/one_process.py`."""
    if torch.distributed.get_world_size() > 1:
        raise OwnCollective(
            f"torch.distributed's {op.overloadpacket.__name__.strip('_')} got a tensor that already stands for the "
            "whole batch. Leave the collective out, or pass backend.local(x) for this rank's rows."
        )
    wholes = {id(part): part.gathered("a collective") for part in parts}
    for part in parts:
        part.note(Crossing.COUPLES, "a collective")
    given, named = map_tensors(lambda part: wholes[id(part)], (args, kwargs), AnyPart)
    result = op(*given, **named)
    torch_compat.wait_for_collective(result)
    for part in parts:
        part.piece.copy_(part.cut.own(wholes[id(part)], part.axis))
    return result


def _with_strides(values: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy that lies in memory as its part has said it does."""
    copy = values.new_empty_strided(values.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once] = values[once]
    return copy


def _cut_again(op: Any, result: Tensor, like: AnyPart) -> Tensor:
    """So that what follows a gather is divided again. Any cut is right; this guesses a useful one."""
    axis, cut = like.axis, like.cut
    if isinstance(result, Wrapper) or result.layout is not torch.strided or result.ndim != like.ndim:
        return result
    if result.shape[axis] == 1:  # there is nothing to divide
        return result
    if result.shape[axis] != cut.total:
        if op.overloadpacket not in _RESIZING or not result.shape[axis]:
            return result
        cut = cut.peers.even(result.shape[axis])
    return AnyPart(cut.own(result, axis).clone(), axis, cut)


def _strides(piece: Tensor, axis: int, total: int) -> list[int]:
    """Those of the whole. torch reads from them whether `contiguous` and `reshape` copy."""
    others = (*piece.shape[:axis], *piece.shape[axis + 1 :])
    if 0 in others:  # it has no layout, and the ranks must agree on one
        return list(torch.empty(*others[:axis], total, *others[axis:], device="meta").stride())
    strides = list(piece.stride())
    extent = strides[axis] * max(piece.shape[axis], 1)
    for dim, stride in enumerate(piece.stride()):
        outside = stride > extent or (stride == extent and (dim < axis or piece.shape[axis] > 1))
        if dim != axis and outside and extent:
            strides[dim] = -(-stride * max(total, 1) // max(piece.shape[axis], 1))
    return strides


def _goes_first(kind: type) -> bool:
    """ZeRO's parameters and gradients first turn themselves into plain tensors."""
    return not issubclass(kind, Wrapper) and kind.__module__.startswith("equishard.")


def _users_line() -> str:
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARIES) and not frame.f_globals.get("__name__", "").startswith("equishard.backends"):
            return f"{Path(file).name}:{line}"
    return "backward"
