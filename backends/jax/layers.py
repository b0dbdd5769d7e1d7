"""Megatron's layers and the loss, with the torch backend's names and arguments. Weights are [outputs, inputs].

Those with a `group` run inside `jax.shard_map(..., check_vma=False)`.
"""

import jax.numpy as jnp
from jax import Array

from equishard.backends.jax.parallel import collectives, tensor
from equishard.backends.jax.parallel.collectives import Axis


def column_parallel_linear(x: Array, weight: Array, bias: Array | None = None, group: Axis = ()) -> Array:
    """Replicated `x` → output split by feature. The gradient of `x` is summed over the group.

    Args:
        x: [..., inputs], the same on every device.
        weight, bias: this device's output features, [outputs, inputs] and [outputs].
        group: a mesh axis's name, or a tuple of names.

    Example:
        wide = backend.column_parallel_linear(x, up, group="tensor")
    """
    return tensor.column_linear(x, weight, bias, axis=group)


def row_parallel_linear(x: Array, weight: Array, bias: Array | None = None, group: Axis = ()) -> Array:
    """`x` split by feature → replicated output, whose gradient must be replicated too.

    Args:
        x, weight: this device's input features, [..., inputs] and [outputs, inputs].
        bias: whole. It is added once, after the sum.
        group: a mesh axis's name, or a tuple of names.

    Example:
        y = backend.row_parallel_linear(wide, down, group="tensor")
    """
    return tensor.row_linear(x, weight, bias, axis=group)


def vocab_parallel_embedding(ids: Array, weight: Array, start: Array | int, group: Axis = ()) -> Array:
    """Replicated `ids` → replicated vectors, [..., features], whose gradient must be replicated too.

    Args:
        ids: the same on every device.
        weight: this device's rows of the table.
        start: the id of its first row.
        group: a mesh axis's name, or a tuple of names.

    Example:
        x = backend.vocab_parallel_embedding(ids, table, lax.axis_index("tensor") * len(table), "tensor")
    """
    return tensor.vocab_embedding(ids - start + collectives.rank(group) * len(weight), weight, axis=group)


def linear_cross_entropy(
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Array:
    """Each token's cross-entropy under the logits softcap × tanh(scale × (hidden weightᵀ + bias) / softcap).

    Args:
        hidden: [..., features].
        weight, bias: the head's, [vocabulary, features] and [vocabulary].
        labels: [...], not shifted here. A label of −100 gives 0.
        scale, softcap: as in the formula. None is no cap.

    Example:
        loss = backend.linear_cross_entropy(hidden, head, labels).mean()
    """
    return vocab_parallel_cross_entropy(hidden, weight, labels, bias, scale=scale, softcap=softcap)


def vocab_parallel_cross_entropy(
    hidden: Array,
    weight: Array,
    labels: Array,
    bias: Array | None = None,
    *,
    group: Axis = (),
    scale: float = 1.0,
    softcap: float | None = None,
) -> Array:
    """`linear_cross_entropy` with the vocabulary split over devices. The gradient of `hidden` is summed over them.

    Args:
        hidden, labels: the same on every device, and so is the result.
        weight, bias: this device's rows. To pad the vocabulary to equal runs, give the padding a bias of −inf.
        group: a mesh axis's name, or a tuple of names.
        scale, softcap: as for `linear_cross_entropy`.

    Example:
        losses = backend.vocab_parallel_cross_entropy(hidden, head, labels, group="tensor")
    """
    logits = scale * tensor.column_linear(hidden, weight, bias, axis=group)
    logits = logits if softcap is None else softcap * jnp.tanh(logits / softcap)
    return tensor.vocab_cross_entropy(logits, labels, axis=group, vocabulary=len(weight) * collectives.size(group))
