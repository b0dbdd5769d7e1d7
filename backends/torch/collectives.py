"""The differentiable collectives under their public name. `comm/collectives.py` defines and explains them."""

from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.collectives import (
    AnyGroup,
    Sizes,
    all_reduce,
    all_to_all,
    reduce_scatter,
    replicate,
    scatter,
)
from equishard.backends.torch.parts import Part, whole

__all__ = ["all_gather", "all_reduce", "all_to_all", "gather", "reduce_scatter", "replicate", "scatter"]


def all_gather(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split → whole, for a different use on each rank. Of a part, it gives the plain tensor that it stands for.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: a process group; None is the default one.
        sizes: each rank's length along it. By default the ranks tell each other.
    """
    return whole(x) if _is_cut_along(x, dim) else collectives.all_gather(x, dim, group, _sizes(x, dim, group, sizes))


def gather(x: Tensor, dim: int, group: AnyGroup = None, sizes: Sizes = None) -> Tensor:
    """Split → whole, for the same use on every rank. Of a part, it gives the plain tensor that it stands for.

    Args:
        x: this rank's tensor.
        dim: the dimension that is split.
        group: a process group; None is the default one.
        sizes: each rank's length along it. By default the ranks tell each other.
    """
    return whole(x) if _is_cut_along(x, dim) else collectives.gather(x, dim, group, _sizes(x, dim, group, sizes))


def _is_cut_along(x: Tensor, dim: int) -> bool:
    return type(x) is Part and x.axis == dim % x.ndim


def _sizes(x: Tensor, dim: int, group: AnyGroup, sizes: Sizes) -> Sizes:
    return collectives.lengths(x, dim, group) if sizes is None else sizes
