"""Differentiable collectives.

A tensor is *replicated* (the same on every rank), *partial* (the ranks' tensors add up to it) or *split* along a
dimension. A replicated tensor's gradient is replicated, and so is a partial one's: all ranks compute one loss.
Backward is collective too, so if one rank's loss depends on a result, every rank's must.

In a loss of a sharded model's outputs, each rank has a loss of its own, and the model averages their gradients. There
each backward is the exact adjoint of its forward, so the model gets the gradient of the mean of the ranks' losses.
"""

from collections.abc import Callable, Sequence

from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.collectives import AnyGroup, Sizes, linear_map
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.parts import Part, whole
from equishard.backends.torch.utils.outputs import follows_a_model
from equishard.errors import EquishardError
from equishard.layout import split

__all__ = [
    "all_gather",
    "all_reduce",
    "all_to_all",
    "gather",
    "permute",
    "reduce_scatter",
    "replicate",
    "scatter",
    "shift",
    "start_shift",
]


def all_reduce(x: Tensor, group: AnyGroup = None) -> Tensor:
    """Partial → replicated: Megatron's g. Backward passes the gradient on.

    A sum over the rows of a part is the global one already, and needs no all-reduce.

    Args:
        x: this rank's tensor.
        group: one of `backend.groups(model)`, or a process group. None is the default one.

    Example:
        total = collectives.all_reduce(x @ w, groups.tensor)
    """
    total = collectives.all_reduce(x, group)
    return collectives.replicate(total, group) if follows_a_model(x) else total


def replicate(x: Tensor, group: AnyGroup = None) -> Tensor:
    """Replicated → a use on each rank: Megatron's f. Backward sums the gradients.

    Args:
        x: this rank's tensor.
        group: one of `backend.groups(model)`, or a process group. None is the default one.

    Example:
        y = collectives.replicate(x, groups.tensor) @ w
    """
    return x if follows_a_model(x) else collectives.replicate(x, group)


def all_gather(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split → whole, for a different use on each rank. Backward is a reduce-scatter.

    Of a part, it gives the plain tensor that the part stands for.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: one of `backend.groups(model)`, or a process group. None is the default one.
        sizes: each rank's length along it. By default the ranks tell each other.

    Example:
        keys = collectives.all_gather(k, 1, groups.sequence)
    """
    return whole(x) if _is_cut_along(x, dim) else collectives.all_gather(x, dim, group, _sizes(x, dim, group, sizes))


def reduce_scatter(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Partial → this rank's part of the sum. Backward is an all-gather.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: one of `backend.groups(model)`, or a process group. None is the default one.
        sizes: each rank's length along it. By default they are as equal as can be.

    Example:
        own = collectives.reduce_scatter(x @ w, 1, groups.tensor)
    """
    return collectives.reduce_scatter(x, dim, group, sizes)


def gather(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split → whole, for the same use on every rank. Backward keeps this rank's part.

    Of a part, it gives the plain tensor that the part stands for.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: one of `backend.groups(model)`, or a process group. None is the default one.
        sizes: each rank's length along it. By default the ranks tell each other.

    Example:
        logits = collectives.gather(own, -1, groups.tensor)
    """
    if _is_cut_along(x, dim) or follows_a_model(x):
        return all_gather(x, dim, group, sizes)
    return collectives.gather(x, dim, group, _sizes(x, dim, group, sizes))


def scatter(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Replicated → this rank's part. Backward is an all-gather.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: one of `backend.groups(model)`, or a process group. None is the default one.
        sizes: each rank's length along it. By default they are as equal as can be.

    Example:
        own = collectives.scatter(x, 1, groups.sequence)
    """
    if not follows_a_model(x):
        return collectives.scatter(x, dim, group, sizes)
    ranks = Group.of(group)
    return x.split(list(sizes or map(len, split(x.shape[dim], ranks.size))), dim)[ranks.rank]


def all_to_all(x: Tensor, split_dim: int, join_dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split along `join_dim` → split along `split_dim`, as evenly as it divides. Backward is the reverse.

    Args:
        x: this rank's tensor.
        split_dim, join_dim: the dimension that is split afterwards, and the one that is split now.
        group: one of `backend.groups(model)`, or a process group. None is the default one.
        sizes: each rank's length along `join_dim`. By default the ranks tell each other.

    Example:
        heads = collectives.all_to_all(q, 2, 1, groups.sequence)
    """
    if _is_cut_along(x, split_dim) or _is_cut_along(x, join_dim):
        raise EquishardError("all_to_all got a part, which stands for all rows. Pass this rank's: backend.local(x).")
    return collectives.all_to_all(x, split_dim, join_dim, group, _sizes(x, join_dim, group, sizes))


def permute(x: Tensor, targets: Sequence[int], group: AnyGroup = None) -> Tensor:
    """Rank r's tensor goes to rank `targets[r]`. Backward sends the gradients back.

    Args:
        x: of one shape on all ranks.
        targets: each rank of the group once.
        group: one of `backend.groups(model)`, or a process group. None is the default one.

    Example:
        swapped = collectives.permute(x, [1, 0], groups.sequence)
    """
    ranks = Group.of(group)
    if sorted(targets) != list(range(ranks.size)):
        raise EquishardError(f"targets must name each of the {ranks.size} ranks once, not {list(targets)}.")
    back = [targets.index(rank) for rank in range(ranks.size)]
    return linear_map(x, lambda t: _start(t, targets, ranks)(), lambda t: _start(t, back, ranks)())


def shift(x: Tensor, group: AnyGroup = None, by: int = 1) -> Tensor:
    """Each rank's tensor goes `by` places further round the ring. Backward shifts the gradients back.

    Args:
        x: of one shape on all ranks.
        group: one of `backend.groups(model)`, or a process group. None is the default one.
        by: may be negative.

    Example:
        k = collectives.shift(k, groups.sequence)
    """
    return permute(x, _ring(Group.of(group), by), group)


def start_shift(x: Tensor, group: AnyGroup = None, by: int = 1) -> Callable[[], Tensor]:
    """`shift` beside other work, without a gradient. The function that it returns waits for the result.

    Args:
        x, group, by: as for `shift`. Leave `x` unchanged until the result is there.

    Example:
        arriving = collectives.start_shift(k, groups.sequence); out = attend(q, k); k = arriving()
    """
    ranks = Group.of(group)
    return _start(x.detach(), _ring(ranks, by), ranks)


def _ring(ranks: Group, by: int) -> list[int]:
    return [(rank + by) % ranks.size for rank in range(ranks.size)]


def _start(x: Tensor, targets: Sequence[int], ranks: Group) -> Callable[[], Tensor]:
    outbox = x.contiguous()
    pending, inbox = ranks.start_permute(outbox, targets)
    return lambda: pending.give((inbox, outbox))[0]  # the outbox must live until then


def _is_cut_along(x: Tensor, dim: int) -> bool:
    return type(x) is Part and x.axis == dim % x.ndim


def _sizes(x: Tensor, dim: int, group: AnyGroup, sizes: Sizes) -> Sizes:
    if sizes is None:
        return collectives.lengths(x, dim, group)
    ranks = Group.of(group)
    if len(sizes) != ranks.size or sizes[ranks.rank] != x.shape[dim]:
        raise EquishardError(
            f"sizes is {list(sizes)}, and rank {ranks.rank} of {ranks.size} has {x.shape[dim]} along dimension {dim}. "
            "Leave sizes out, and the ranks tell each other."
        )
    return sizes
