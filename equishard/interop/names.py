"""Pairs a flax model's tensors with a torch model's, whose layers name and arrange them differently."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from equishard.checkpoint import Lazy
from equishard.layout import Box

_IN_TORCH = {"kernel": "weight", "embedding": "weight", "scale": "weight", "mean": "running_mean", "var": "running_var"}
_RENAMED = (nnx.Linear, nnx.Conv, nnx.Embed, nnx.BatchNorm, nnx.LayerNorm, nnx.RMSNorm, nnx.GroupNorm, nnx.InstanceNorm)


class Counterpart(NamedTuple):
    """A flax tensor in torch: its name, and which of its dimensions each of torch's is."""

    name: str
    order: tuple[int, ...]


def counterpart(name: str, ndim: int, modules: Mapping[str, Any], torch_names: Collection[str]) -> Counterpart:
    """The torch tensor for the flax tensor `name`. `modules` are the flax model's submodules by name."""
    same, (*path, last) = tuple(range(ndim)), name.split(".")
    if name in torch_names:
        return Counterpart(name, same)

    def parent(index: int) -> Any:
        return modules.get(".".join(path[:index]))

    kept = [part for i, part in enumerate(path) if not (part == "layers" and isinstance(parent(i), nnx.Sequential))]
    if not isinstance(parent(len(path)), _RENAMED):
        return Counterpart(".".join([*kept, last]), same)
    # flax's kernels are [..., inputs, outputs], and torch's [outputs, inputs, ...].
    order = (ndim - 1, ndim - 2, *range(ndim - 2)) if last == "kernel" else same
    return Counterpart(".".join([*kept, _IN_TORCH.get(last, last)]), order)


def untransposed(found: Counterpart, names: Collection[str]) -> Counterpart:
    """`names` are the torch weights that are stored as flax stores them."""
    return found._replace(order=tuple(sorted(found.order))) if found.name in names else found


def transposed(tensor: Lazy, order: tuple[int, ...]) -> Lazy:
    """Like `numpy.transpose`. A tensor with another number of dimensions is left for the check of shapes."""
    if len(order) != len(tensor.shape) or order == tuple(sorted(order)):
        return tensor
    back = inverse(order)

    def fill(box: Box, out: np.ndarray) -> None:
        tensor.fill(
            Box(tuple(box.offset[dim] for dim in back), tuple(box.shape[dim] for dim in back)), out.transpose(back)
        )

    return Lazy(tuple(tensor.shape[dim] for dim in order), tensor.dtype, fill)


def inverse(order: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(order.index(dim) for dim in range(len(order)))
