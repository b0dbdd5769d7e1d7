"""Ulysses (arXiv 2309.14509): an all-to-all turns sharding by token into sharding by head.

Every device runs the same program, so all need the same number of heads. Query heads are padded with zeros, and a KV
head is repeated wherever the queries that read it are cut apart; the gradients of its repeats add up.
"""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax import Array

from equishard.backends.jax.arrays import pad_to
from equishard.backends.jax.parallel.collectives import Axis, all_to_all, rank, size
from equishard.layout import split_heads


@dataclass(frozen=True)
class UlyssesExchange:
    """The all-to-all over the `sequence` axis, for heads that the `tensor` axis may already have sharded."""

    heads: int
    key_value_heads: int
    sequence: Axis
    tensor: Axis = ()

    def to_heads(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        """[rows, own tokens, heads, dim] → [rows, tokens, own heads, dim]."""
        slots = -(-q.shape[2] // size(self.sequence))
        sources = self._sources(slots)
        if not all(np.array_equal(row, range(k.shape[2])) for row in sources):
            k, v = (jnp.take(x, jnp.asarray(sources)[rank(self.tensor)], axis=2, mode="clip") for x in (k, v))
        q = pad_to(q, 2, slots * size(self.sequence))
        q, k, v = (all_to_all(x, self.sequence, 2, 1) for x in (q, k, v))
        return q, k, v

    def to_tokens(self, out: Array) -> Array:
        """[rows, tokens, own heads, dim] → [rows, own tokens, heads, dim]."""
        return all_to_all(out, self.sequence, 1, 2)[:, :, : -(-self.heads // size(self.tensor))]

    def _sources(self, slots: int) -> np.ndarray:
        """For each tensor rank, the KV head of each group of query slots. Groups are equal, and as large as can be."""
        reads = np.zeros((size(self.tensor), slots * size(self.sequence)), np.int32)
        for row, own in zip(reads, split_heads(self.heads, self.key_value_heads, len(reads)), strict=True):
            if own.query:
                heads = np.minimum(own.query.start + np.arange(len(row)), own.query[-1])
                row[:] = heads // (self.heads // self.key_value_heads) - own.key_value.start
        fitting = (g for g in range(slots, 0, -1) if slots % g == 0 and (reads[:, ::g].repeat(g, 1) == reads).all())
        return reads[:, :: next(fitting)]
