"""Tensor-parallel layers (Megatron, arXiv 1909.08053), for use inside `jax.shard_map(..., check_vma=False)`.

Weights are [outputs, inputs], as in Hugging Face files, and are used in the dtype of the activations. A vocabulary
is padded at its end to equal pieces.
"""

import jax.numpy as jnp
from jax import Array, lax

from equishard.backends.jax.arrays import wide
from equishard.backends.jax.collectives import Axis, copy_to, rank, reduce_from

IGNORE = -100
"""The label of a token that does not count."""


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    return add_bias(jnp.einsum("...i,oi->...o", x, weight.astype(x.dtype), precision="highest"), bias)


def add_bias(y: Array, bias: Array | None) -> Array:
    return y if bias is None else (y + bias).astype(y.dtype)


def column_linear(x: Array, weight: Array, bias: Array | None = None, *, axis: Axis) -> Array:
    """Whole inputs → this rank's outputs. `weight` and `bias` are split by output."""
    return linear(copy_to(x, axis), weight, bias)


def row_linear(x: Array, weight: Array, bias: Array | None = None, *, axis: Axis) -> Array:
    """This rank's inputs → whole outputs. `weight` is split by input; `bias` is whole and added once, after the sum."""
    return add_bias(reduce_from(linear(x, weight), axis), bias)


def vocab_embedding(ids: Array, weight: Array, *, axis: Axis, padding_idx: int | None = None) -> Array:
    """Whole ids → whole vectors, from this rank's rows of the table. Row `padding_idx` gets no gradient."""
    local = ids - rank(axis) * len(weight)
    mine = (local >= 0) & (local < len(weight))
    rows = jnp.where(mine[..., None], jnp.take(weight, local, axis=0, mode="clip"), 0)
    if padding_idx is not None:
        rows = jnp.where((ids == padding_idx)[..., None], lax.stop_gradient(rows), rows)
    return reduce_from(rows, axis)


def vocab_cross_entropy(logits: Array, labels: Array, *, axis: Axis, vocabulary: int) -> Array:
    """This rank's columns of the logits → each token's loss, in at least float32; 0 where the label is -100."""
    ids = rank(axis) * logits.shape[-1] + jnp.arange(logits.shape[-1])
    logits = jnp.where(ids < vocabulary, logits.astype(wide(logits.dtype)), -jnp.inf)
    peak = lax.stop_gradient(logits).max(-1, keepdims=True)
    logits -= lax.pmax(peak, axis) if axis else peak
    total = reduce_from(jnp.exp(logits).sum(-1), axis)
    target = reduce_from(jnp.where(ids == labels[..., None], logits, 0).sum(-1), axis)
    return jnp.where(labels == IGNORE, 0, jnp.log(total) - target)
