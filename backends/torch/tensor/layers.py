"""Megatron's parallel layers as functions of this rank's slice of the weight."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm.collectives import AnyGroup, all_reduce, replicate


def column_parallel_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, group: AnyGroup = None) -> Tensor:
    """Replicated `x` → output split by feature.

    The gradient of `x` is summed over the group.

    Args:
        x: [..., inputs], the same on every rank.
        weight, bias: this rank's output features, [outputs, inputs] and [outputs].
        group: a process group; None is the default one.

    Example:
        wide = backend.column_parallel_linear(x, up, group=groups.tensor)
    """
    return F.linear(replicate(x, group), weight, bias)


def row_parallel_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, group: AnyGroup = None) -> Tensor:
    """`x` split by feature → replicated output.

    The output's gradient must be the same on every rank. Backward sends nothing.

    Args:
        x, weight: this rank's input features, [..., inputs] and [outputs, inputs].
        bias: whole. It is added once, after the sum.
        group: a process group; None is the default one.

    Example:
        y = backend.row_parallel_linear(wide, down, group=groups.tensor)
    """
    return add_bias(all_reduce(F.linear(x, weight), group), bias)


def vocab_parallel_embedding(ids: Tensor, weight: Tensor, start: int, group: AnyGroup = None) -> Tensor:
    """Replicated `ids` → replicated vectors.

    The result is [..., features]. Its gradient must be the same on every rank.

    Args:
        ids: the same on every rank.
        weight: this rank's rows of the table.
        start: the id of its first row.
        group: a process group; None is the default one.

    Example:
        x = backend.vocab_parallel_embedding(ids, table, group.rank * len(table), group)
    """
    return look_up(lambda local: F.embedding(local, weight), ids, range(start, start + len(weight)), group)


def add_bias(total: Tensor, bias: Tensor | None) -> Tensor:
    """A row-parallel layer's bias comes once, after the sum."""
    return total if bias is None else total + bias.to(total.dtype)


def look_up(embed: Callable[[Tensor], Tensor], ids: Tensor, rows: range, group: AnyGroup) -> Tensor:
    foreign = (ids < rows.start) | (ids >= rows.stop)
    vectors = embed((ids - rows.start).masked_fill(foreign, 0))
    return all_reduce(vectors.masked_fill(foreign[..., None], 0), group)
