"""Differentiable collectives, for use inside `jax.shard_map(..., check_vma=False)`.

`axis` is the name of a mesh axis, or a tuple of names; the empty tuple stands for a single rank.

    forward          backward
    all_reduce       all_reduce        The backward is the adjoint: use these
    all_gather       reduce_scatter    where every rank has a loss of its own,
    reduce_scatter   all_gather        and the losses add up.
    all_to_all       all_to_all

    copy_to          all_reduce        Use these at the borders of a split
    reduce_from      identity          region, where all ranks compute one and
    gather_from      own piece         the same loss (Megatron's f and g).

Under `with_own_losses`, the second kind has the adjoint as its backward too.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
from jax import Array, lax

from equishard.mesh import Mesh

Axis = str | tuple[str, ...]

BATCH = ("replica", "data")
"""The axes that split the rows of a batch."""
SHARDS = ("data", "sequence")
"""The axes that ZeRO shards over."""
_OWN_LOSSES = "equishard_own_losses"  # an axis, because jit's cache tells bound axes apart

Collective = Callable[..., Array]


def with_own_losses(function: Callable[[], Any]) -> Any:
    """Call `function`, in which each device computes a loss of its own."""
    return jax.vmap(function, in_axes=None, out_axes=None, axis_name=_OWN_LOSSES, axis_size=1)()


def _has_own_losses() -> bool:
    try:
        lax.axis_size(_OWN_LOSSES)
    except NameError:  # JAX's only public answer to whether an axis is bound
        return False
    return True


def border(backward: Collective) -> Callable[[Collective], Collective]:
    """Give a collective this backward, for devices that all compute one loss. It takes the same arguments."""

    def decorate(forward: Collective) -> Collective:
        @wraps(forward)
        def collective(x: Array, *args: Any, **kwargs: Any) -> Array:
            def plain(x: Array) -> Array:
                return forward(x, *args, **kwargs)

            if _has_own_losses():
                return plain(x)
            custom = jax.custom_vjp(plain)
            custom.defvjp(lambda x: (plain(x), None), lambda _, dy: (backward(dy, *args, **kwargs),))
            return custom(x)

        return collective

    return decorate


def axes(mesh: Mesh, *names: str) -> tuple[str, ...]:
    """Those of `names` that have more than one rank."""
    return tuple(name for name in names if mesh.size(name) > 1)


def size(axis: Axis) -> int:
    return lax.axis_size(axis) if axis else 1


def rank(axis: Axis) -> Array | int:
    return lax.axis_index(axis) if axis else 0


def local_slice(x: Array, axis: Axis, dim: int) -> Array:
    """This rank's equal slice of dimension `dim`."""
    width = x.shape[dim] // size(axis)
    return lax.dynamic_slice_in_dim(x, rank(axis) * width, width, dim) if axis else x


def all_reduce(x: Array, axis: Axis) -> Array:
    """Sum over the ranks: partial → replicated. The backward is an all-reduce.

    Args:
        x: this rank's term of the sum.
        axis: the mesh axis or axes to sum over.
    """
    return lax.psum(x, axis) if axis else x


def all_gather(x: Array, axis: Axis, dim: int = 0) -> Array:
    """Concatenate over the ranks: sharded on `dim` → replicated. The backward is a reduce-scatter.

    Args:
        x: this rank's shard.
        axis: the mesh axis or axes to gather over.
        dim: the sharded dimension.
    """
    return lax.all_gather(x, axis, axis=dim % x.ndim, tiled=True) if axis else x


def reduce_scatter(x: Array, axis: Axis, dim: int = 0) -> Array:
    """Sum over the ranks and shard the result: partial → sharded on `dim`. The backward is an all-gather.

    Args:
        x: this rank's term of the sum.
        axis: the mesh axis or axes to sum over.
        dim: the dimension to shard.
    """
    return lax.psum_scatter(x, axis, scatter_dimension=dim % x.ndim, tiled=True) if axis else x


def all_to_all(x: Array, axis: Axis, scatter: int, gather: int) -> Array:
    """Change the sharded dimension: sharded on `gather` → sharded on `scatter`. The backward is the reverse.

    Args:
        x: this rank's shard.
        axis: the mesh axis or axes to exchange over.
        scatter: the dimension that becomes sharded.
        gather: the dimension that becomes whole.
    """
    return lax.all_to_all(x, axis, scatter % x.ndim, gather % x.ndim, tiled=True) if axis else x


@border(all_reduce)
def copy_to(x: Array, axis: Axis) -> Array:
    """Enter a tensor-parallel region (Megatron's f): identity in forward, all-reduce in backward.

    Args:
        x: a replicated array that each rank will use differently.
        axis: the tensor-parallel axis or axes.
    """
    return x


@border(lambda dy, axis: dy)
def reduce_from(x: Array, axis: Axis) -> Array:
    """Leave a tensor-parallel region (Megatron's g): all-reduce in forward, identity in backward.

    Args:
        x: this rank's term of the sum. Every rank must use the result in the same way.
        axis: the tensor-parallel axis or axes.
    """
    return all_reduce(x, axis)


@border(lambda dy, axis, dim=0: local_slice(dy, axis, dim))
def gather_from(x: Array, axis: Axis, dim: int = 0) -> Array:
    """Leave a tensor-parallel region: all-gather in forward, and keep this rank's slice in backward.

    Args:
        x: this rank's shard. Every rank must use the result in the same way.
        axis: the tensor-parallel axis or axes.
        dim: the sharded dimension.
    """
    return all_gather(x, axis, dim)
