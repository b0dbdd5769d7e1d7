"""Between parts and plain tensors, differentiably.

A part has its true gradient, and so has a plain tensor that all ranks compute alike. A bare piece has N times its true
gradient, on N data ranks. ZeRO takes the mean of the ranks' weight gradients, which is then right for both: for a
weight that acts on bare pieces, and for one in a term that every rank computes whole. It also makes a loss of bare
pieces mean what it does under DDP: the mean of the ranks' losses.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from equishard.backends.torch.parts.cut import Cut, Peers
from equishard.backends.torch.parts.part import AnyPart, Edge, Part, Wrapper, piece_of, watch_of
from equishard.backends.torch.parts.watch import Watch
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in

UNDER_ZERO = "_equishard_param"
"""The attribute of a parameter, or of a copy of one, whose gradient ZeRO averages over the ranks."""

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def parts_in(tree: Any) -> list[Part]:
    """Those of the rows."""
    return [tensor for tensor in tensors_in(tree) if type(tensor) is Part]


def any_parts_in(tree: Any) -> list[AnyPart]:
    return [tensor for tensor in tensors_in(tree) if isinstance(tensor, AnyPart)]


def local(tree: Any) -> Any:
    """`tree`, with the bare piece in the place of each part of the rows."""
    with torch_compat.unguarded():
        return map_tensors(Part.bare, tree, Part)


def as_part(piece: Tensor, axis: int, cut: Cut, watch: Watch | None = None) -> AnyPart:
    with torch_compat.unguarded():
        return AnyPart.around(piece, axis, cut, watch)


def whole(tree: Any, operation: str = "all_gather") -> Any:
    """`tree`, with a plain, whole tensor in the place of each part. Collective."""
    with torch_compat.unguarded():
        return map_tensors(lambda tensor: tensor.as_plain(operation), tree, Wrapper)


def cut_from(plain: Tensor, axis: int, cut: Cut, watch: Watch | None = None) -> AnyPart:
    """A part of a tensor that every rank has whole. Its gradient is whole too."""

    def own(tensor: Tensor) -> Tensor:
        """A slice of an inner dimension is contiguous on some ranks only, and torch's paths depend on that."""
        piece = piece_of(cut, axis)(tensor)
        return piece.clone(memory_format=torch.contiguous_format) if axis and cut.peers.count > 1 else piece

    def gather(grad: Tensor) -> Tensor:
        return grad.gathered("a gradient") if isinstance(grad, AnyPart) else grad

    with torch_compat.unguarded():
        if not (plain.requires_grad and torch.is_grad_enabled()):
            return AnyPart(own(plain).detach(), axis, cut, watch)
        part = Edge.apply(plain, lambda x: AnyPart(own(x).detach(), axis, cut), gather)
        part.join(watch)
        return part


def shared(plain: Tensor, peers: Peers, in_model: bool) -> Tensor:
    """A tensor that every rank has whole, for a use on bare pieces. Each rank gets one term of its gradient."""
    if peers.group.size == 1 or not (plain.requires_grad and torch.is_grad_enabled()):
        return plain
    if UNDER_ZERO not in vars(plain):
        return Edge.apply(plain, lambda x: x, peers.mean_over_ranks)

    def unless_zero_averages(grad: Tensor) -> Tensor:
        return grad if torch_compat.backward_reaches_all() else peers.mean_over_ranks(grad)

    return plain if in_model else Edge.apply(plain, lambda x: x, unless_zero_averages)


def add_up(term: Tensor, peers: Peers, watch: Watch | None = None) -> Tensor:
    """The sum of a `term` that each piece has computed from its bare rows."""
    return as_part(term[None], 0, Cut((1,) * peers.count, peers), watch).sum(0)


class Rows:
    """Runs one function on the pieces of the cut of `lead`. Call it with subclasses unguarded.

    A rank whose piece is empty runs a row of zeros, since many kernels refuse an empty batch.
    """

    def __init__(self, lead: AnyPart, operands: Any) -> None:
        self.cut = lead.cut
        self.nested = isinstance(lead.piece, Wrapper)
        self.watch = watch_of([lead, *any_parts_in(operands)])

    def take(self, tensor: Any, axis: int, fill: bool = True) -> Any:
        """The piece of an operand that has the rows along `axis`, or a multiple of them. One row serves all."""
        if not isinstance(tensor, Tensor):
            return map_tensors(lambda inner: self.take(inner, axis, fill), tensor)
        cut = self.cut.scaled(tensor.shape[axis], self.cut.total) if tensor.shape[axis] >= self.cut.total else None
        cut = self.cut if tensor.shape[axis] == self.cut.total else cut
        if cut is None:
            return self.share(tensor)
        axis %= tensor.ndim
        if not isinstance(tensor, AnyPart) or (tensor.axis, tensor.cut) != (axis, cut):
            plain = whole(tensor, "another cut")
            if self.watch is not None:
                self.watch.note_spanning(plain, axis)
            tensor = cut_from(plain, axis, cut)
        piece = tensor.bare()
        if fill and not self.cut.size:
            shape = (*piece.shape[:axis], cut.total // max(self.cut.total, 1) or 1, *piece.shape[axis + 1 :])
            piece = torch.cat([piece, piece.new_zeros(shape)], axis)
        return piece

    def share(self, tree: Any) -> Any:
        """For operands that have no rows."""
        in_model = self.watch is not None
        peers = self.cut.peers

        def share(tensor: Tensor) -> Tensor:
            joined = peers.for_product(tensor) if isinstance(tensor, AnyPart) else None
            return shared(whole(tensor, "a product") if joined is None else joined, peers, in_model)

        return map_tensors(share, tree)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`function` on the pieces, which may have rules of their own."""
        with torch_compat.guarded() if self.nested else contextlib.nullcontext():
            return function(*args, **kwargs)

    def give(self, result: Any, axis: int) -> Any:
        def wrap(piece: Tensor) -> AnyPart:
            own = piece if self.cut.size else piece.narrow(axis, 0, 0)
            return AnyPart.around(own, axis % piece.ndim, self.cut, self.watch)

        return map_tensors(wrap, result)


def by_rows(*names: str) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Lets a function that treats each row alone take parts. `names` are its arguments whose rows come first."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)
        by_name: Callable[..., Result] = function

        @functools.wraps(function)
        def on_parts(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (parts := any_parts_in((args, kwargs))):
                return function(*args, **kwargs)
            given = signature.bind(*args, **kwargs).arguments
            lead = _first_with_rows([given.get(name) for name in names])
            if lead is None:
                return by_name(**whole(given, function.__name__))
            with torch_compat.unguarded():
                rows = Rows(lead, parts)
                pieces = {name: rows.take(value, 0) for name, value in given.items() if name in names}
            others = {name: _plain(value) for name, value in given.items() if name not in names}
            result = on_parts(**pieces, **rows.share(others))
            with torch_compat.unguarded():
                return rows.give(result, 0)

        return on_parts

    return decorate


def _plain(value: Any) -> Any:
    """A sharded parameter outside its module gives a whole copy of itself."""
    return map_tensors(lambda tensor: tensor if type(tensor) in (Tensor, torch.nn.Parameter) else tensor[...], value)


def _first_with_rows(values: Sequence[Any]) -> AnyPart | None:
    return next((part for part in parts_in(values) if part.axis == 0), None)
