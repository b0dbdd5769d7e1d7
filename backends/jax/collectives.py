"""Differentiable collectives for `jax.shard_map(..., check_vma=False)`, with the torch backend's names and gradients.

An array is *replicated* (the same on every device), *partial* (the devices' arrays add up to it) or *split* along a
dimension. A replicated array's gradient is replicated, and so is a partial one's.

In a module's loss, each device has a loss of its own, and those are averaged. There each backward is the exact adjoint
of its forward, so the module gets the gradient of that mean.
"""

from collections.abc import Sequence

from jax import Array, lax

from equishard.backends.jax.parallel import collectives
from equishard.backends.jax.parallel.collectives import Axis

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
]


def all_reduce(x: Array, group: Axis) -> Array:
    """Partial → replicated: Megatron's g. Backward passes the gradient on.

    Args:
        x: this device's array.
        group: a mesh axis's name, or a tuple of names.

    Example:
        total = collectives.all_reduce(x @ w, "tensor")
    """
    return collectives.reduce_from(x, group)


def replicate(x: Array, group: Axis) -> Array:
    """Replicated → a use on each device: Megatron's f. Backward sums the gradients.

    Args:
        x: this device's array.
        group: a mesh axis's name, or a tuple of names.

    Example:
        y = collectives.replicate(x, "tensor") @ w
    """
    return collectives.copy_to(x, group)


def all_gather(x: Array, dim: int, group: Axis) -> Array:
    """Split → whole, for a different use on each device. Backward is a reduce-scatter.

    Args:
        x: this device's array.
        dim: the dimension that is split. Its parts are equal.
        group: a mesh axis's name, or a tuple of names.

    Example:
        keys = collectives.all_gather(k, 1, "sequence")
    """
    return collectives.all_gather(x, group, dim)


def reduce_scatter(x: Array, dim: int, group: Axis) -> Array:
    """Partial → this device's part of the sum. Backward is an all-gather.

    Args:
        x: this device's array.
        dim: the dimension that is split. Its parts are equal.
        group: a mesh axis's name, or a tuple of names.

    Example:
        own = collectives.reduce_scatter(x @ w, 1, "tensor")
    """
    return collectives.reduce_scatter(x, group, dim)


def gather(x: Array, dim: int, group: Axis) -> Array:
    """Split → whole, for the same use on every device. Backward keeps this device's part.

    Args:
        x: this device's array.
        dim: the dimension that is split. Its parts are equal.
        group: a mesh axis's name, or a tuple of names.

    Example:
        logits = collectives.gather(own, -1, "tensor")
    """
    return collectives.gather_from(x, group, dim)


def scatter(x: Array, dim: int, group: Axis) -> Array:
    """Replicated → this device's part. Backward is an all-gather.

    Args:
        x: this device's array.
        dim: the dimension that is split. Its parts are equal.
        group: a mesh axis's name, or a tuple of names.

    Example:
        own = collectives.scatter(x, 1, "sequence")
    """
    return _scatter(x, dim, group)


def all_to_all(x: Array, split_dim: int, join_dim: int, group: Axis) -> Array:
    """Split along `join_dim` → split along `split_dim`. Backward is the reverse.

    Args:
        x: this device's array.
        split_dim, join_dim: the dimension that is split afterwards, and the one that is split now.
        group: a mesh axis's name, or a tuple of names.

    Example:
        heads = collectives.all_to_all(q, 2, 1, "sequence")
    """
    return collectives.all_to_all(x, group, split_dim, join_dim)


def permute(x: Array, targets: Sequence[int], group: Axis) -> Array:
    """Device r's array goes to device `targets[r]`. Backward sends the gradients back.

    Args:
        x: this device's array.
        targets: each device of the group once.
        group: a mesh axis's name, or a tuple of names.

    Example:
        swapped = collectives.permute(x, [1, 0], "sequence")
    """
    return lax.ppermute(x, group, list(enumerate(targets))) if group else x


def shift(x: Array, group: Axis, by: int = 1) -> Array:
    """Each device's array goes `by` places further round the ring. Backward shifts the gradients back.

    Args:
        x: this device's array.
        group: a mesh axis's name, or a tuple of names.
        by: may be negative.

    Example:
        k = collectives.shift(k, "sequence")
    """
    size = collectives.size(group)
    return permute(x, [(rank + by) % size for rank in range(size)], group)


@collectives.border(all_gather)
def _scatter(x: Array, dim: int, group: Axis) -> Array:
    return collectives.local_slice(x, group, dim)
