"""Tensor-parallel layers (Megatron, arXiv 1909.08053), for use inside `jax.shard_map(..., check_vma=False)`.

Weights are [outputs, inputs], as in Hugging Face files, and are used in the dtype of the activations. A vocabulary
is padded at its end to equal pieces.
"""

import jax.numpy as jnp
from jax import Array, lax

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.backends.jax.parallel.collectives import Axis, copy_to, rank, reduce_from

IGNORE = -100
"""The label of a token that does not count."""


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return add_bias(jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype), precision="highest"), bias)


def add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else (y + bias).astype(y.dtype)


def column_linear(x: Array, weight: Array, bias: Array | None = None, *, axis: Axis) -> Array:
    """A column-parallel linear layer: replicated inputs → outputs sharded by feature.

    Args:
        x: [..., inputs], replicated.
        weight: [this rank's outputs, inputs].
        bias: [this rank's outputs].
        axis: the tensor-parallel axis or axes.
    """
    return linear(copy_to(x, axis), weight, bias)


def row_linear(x: Array, weight: Array, bias: Array | None = None, *, axis: Axis) -> Array:
    """A row-parallel linear layer: inputs sharded by feature → replicated outputs.

    Args:
        x: [..., this rank's inputs].
        weight: [outputs, this rank's inputs].
        bias: [outputs], replicated. It is added once, after the all-reduce.
        axis: the tensor-parallel axis or axes.
    """
    return add_bias(reduce_from(linear(x, weight), axis), bias)


def vocab_embedding(ids: Array, weight: Array, *, axis: Axis, padding_idx: int | None = None) -> Array:
    """A vocabulary-parallel embedding: replicated token ids → replicated vectors.

    Args:
        ids: token ids, replicated.
        weight: this rank's rows of the embedding table.
        axis: the tensor-parallel axis or axes.
        padding_idx: the row that gets no gradient.
    """
    local = ids - rank(axis) * len(weight)
    is_local = (local >= 0) & (local < len(weight))
    rows = jnp.where(is_local[..., None], jnp.take(weight, local, axis=0, mode="clip"), 0)
    if padding_idx is not None:
        rows = jnp.where((ids == padding_idx)[..., None], lax.stop_gradient(rows), rows)
    return reduce_from(rows, axis)


def vocab_cross_entropy(logits: Array, labels: Array, *, axis: Axis, vocabulary: int) -> Array:
    """Vocabulary-parallel cross-entropy. Returns each token's loss, in at least float32.

    Args:
        logits: [..., this rank's part of the vocabulary].
        labels: [...], replicated. The loss is 0 where the label is -100.
        axis: the tensor-parallel axis or axes.
        vocabulary: the vocabulary size without padding.
    """
    ids = rank(axis) * logits.shape[-1] + jnp.arange(logits.shape[-1])
    logits = jnp.where(ids < vocabulary, logits.astype(accumulation_dtype(logits.dtype)), -jnp.inf)
    row_max = lax.stop_gradient(logits).max(-1, keepdims=True)
    logits -= lax.pmax(row_max, axis) if axis else row_max
    total = reduce_from(jnp.exp(logits).sum(-1), axis)
    target = reduce_from(jnp.where(ids == labels[..., None], logits, 0).sum(-1), axis)
    return jnp.where(labels == IGNORE, 0, jnp.log(total) - target)
