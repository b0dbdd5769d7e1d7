"""Differentiable collectives, in forward/backward pairs.

A tensor is *replicated* (the same on every rank), *partial* (the ranks' tensors add up to it) or *split* along a
dimension. A replicated tensor's gradient is replicated, and so is a partial one's.

    all_reduce       partial → replicated       backward: nothing
    replicate        replicated → a use per rank   backward: all-reduce
    all_gather       split → a use per rank     backward: reduce-scatter
    reduce_scatter   partial → split            backward: all-gather
    gather           split → replicated         backward: keep own part
    scatter          replicated → split         backward: all-gather
    all_to_all       split one way → another    backward: the same, reversed
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from equishard.backends.torch.comm.group import Group
from equishard.layout import split

AnyGroup = Group | dist.ProcessGroup | None
Sizes = Sequence[int] | None
Map = Callable[[Tensor], Tensor]


class LinearMap(torch.autograd.Function):
    """A linear function and its adjoint. Each is the other's backward, so it has derivatives of any order."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Map, adjoint: Map) -> Tensor:
        ctx.maps = adjoint, forward
        return forward(x).detach()  # detached, it is no view, so the caller may change it in place

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return LinearMap.apply(grad, *ctx.maps), None, None


@torch.compiler.disable
def linear_map(x: Tensor, forward: Map, adjoint: Map) -> Tensor:
    """`forward(x)`, with `adjoint` as its backward. Both act on the piece of a part, and so leave its cut alone."""
    if type(x) is not Tensor and hasattr(x, "map_piece"):
        return x.map_piece(lambda piece: LinearMap.apply(piece, forward, adjoint))
    return LinearMap.apply(x, forward, adjoint)


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else linear_map(x, _same, lambda grad: grad * factor)


def all_reduce(x: Tensor, group: AnyGroup = None) -> Tensor:
    """Partial → replicated: Megatron's g.

    Args:
        x: this rank's tensor.
        group: a process group; None is the default one.
    """
    ranks = Group.of(group)
    return x if ranks.size == 1 else linear_map(x, lambda t: _summed(t, ranks), _same)


def replicate(x: Tensor, group: AnyGroup = None) -> Tensor:
    """Replicated → a use on each rank, whose gradients are summed: Megatron's f.

    Args:
        x: this rank's tensor.
        group: a process group; None is the default one.
    """
    ranks = Group.of(group)
    return x if ranks.size == 1 else linear_map(x, _same, lambda t: _summed(t, ranks))


def all_gather(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split → whole, for a different use on each rank.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: a process group; None is the default one.
        sizes: each rank's length along it, where they differ.
    """
    cut = _Cut(Group.of(group), dim, sizes, part=x.shape[dim])
    return linear_map(x, cut.join, cut.sum_own)


def reduce_scatter(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Partial → this rank's part of the sum.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: a process group; None is the default one.
        sizes: each rank's length along it, where they differ.
    """
    cut = _Cut(Group.of(group), dim, sizes, whole=x.shape[dim])
    return linear_map(x, cut.sum_own, cut.join)


def gather(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split → whole, for the same use on every rank.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: a process group; None is the default one.
        sizes: each rank's length along it, where they differ.
    """
    cut = _Cut(Group.of(group), dim, sizes, part=x.shape[dim])
    return linear_map(x, cut.join, cut.own)


def scatter(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Replicated → this rank's part.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: a process group; None is the default one.
        sizes: each rank's length along it, where they differ.
    """
    cut = _Cut(Group.of(group), dim, sizes, whole=x.shape[dim])
    return linear_map(x, cut.own, cut.join)


def all_to_all(x: Tensor, split_dim: int, join_dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split along `join_dim` → split along `split_dim`, as evenly as it divides.

    Args:
        x: this rank's tensor.
        split_dim, join_dim: the dimension that is split afterwards, and the one that is split now.
        group: a process group; None is the default one.
        sizes: each rank's length along `join_dim`, where they differ.
    """
    ranks = Group.of(group)
    before = _Cut(ranks, join_dim, sizes, part=x.shape[join_dim])
    after = _Cut(ranks, split_dim, None, whole=x.shape[split_dim])
    return linear_map(x, lambda t: before.turn(t, after), lambda t: after.turn(t, before))


def lengths(x: Tensor, dim: int, group: AnyGroup) -> list[int]:
    """Each rank's length along `dim`. On a GPU, the host waits for them."""
    ranks = Group.of(group)
    table = torch.full((ranks.size,), x.shape[dim], device=x.device)
    if not ranks.fake:
        ranks.uncounted().all_gather(table).wait()
    return table.tolist()


def join(x: Tensor, dim: int, group: Group, sizes: Sequence[int]) -> Tensor:
    """Split → whole, outside autograd."""
    return _Cut(group, dim, sizes).join(x)


def _same(x: Tensor) -> Tensor:
    return x


def _summed(x: Tensor, group: Group) -> Tensor:
    x = x.clone(memory_format=torch.contiguous_format)
    group.all_reduce(x).wait()
    return x


class _Cut:
    """A dimension split over a group. Uneven parts travel padded to the longest."""

    def __init__(self, group: Group, dim: int, sizes: Sizes, part: int = 0, whole: int | None = None) -> None:
        if sizes is None:
            sizes = [part] * group.size if whole is None else [len(run) for run in split(whole, group.size)]
        self.group, self.dim, self.sizes = group, dim, list(sizes)

    def own(self, x: Tensor) -> Tensor:
        return x.split(self.sizes, self.dim)[self.group.rank].clone(memory_format=torch.contiguous_format)

    def join(self, x: Tensor) -> Tensor:
        table, parts = self._table(x)
        parts[self.group.rank].copy_(x)
        self.group.all_gather(table).wait()
        return torch.cat(parts, self.dim)

    def sum_own(self, x: Tensor) -> Tensor:
        table, parts = self._table(x)
        for part, value in zip(parts, x.split(self.sizes, self.dim), strict=True):
            part.copy_(value)
        self.group.reduce_scatter(table).wait()
        return parts[self.group.rank].clone(memory_format=torch.contiguous_format)

    def turn(self, x: Tensor, other: "_Cut") -> Tensor:
        outgoing = x.split(other.sizes, other.dim)
        shapes = [self._shape(outgoing[self.group.rank], size) for size in self.sizes]
        return torch.cat(self.group.all_to_all(outgoing, shapes), self.dim)

    def _shape(self, like: Tensor, size: int) -> list[int]:
        shape = list(like.shape)
        shape[self.dim] = size
        return shape

    def _table(self, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        table = like.new_empty(self.group.size, *self._shape(like, max(self.sizes)))
        return table, [row.narrow(self.dim, 0, size) for row, size in zip(table, self.sizes, strict=True)]
