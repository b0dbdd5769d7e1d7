"""Attention masks whose size is linear in the sequence length. Only chunk × chunk blocks are ever materialised."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from equishard.backends.jax.arrays import to_chunks
from equishard.backends.jax.parallel.store import fetch

State = TypeVar("State")


class Mask(NamedTuple):
    """A query sees the `valid` keys from its `start` up to its `stop`. Each is [chunks, rows or 1, chunk]."""

    start: Array
    stop: Array
    valid: Array

    def within(self, window: Array | int) -> "Mask":
        """This mask without the keys that are `window` or more tokens away."""
        chunks, _, chunk = self.start.shape
        index = rearrange(jnp.arange(chunks * chunk, dtype=jnp.int32), "(chunks chunk) -> chunks 1 chunk", chunk=chunk)
        return Mask(jnp.maximum(self.start, index - window + 1), jnp.minimum(self.stop, index + window), self.valid)

    def block(self, queries: Array | int, keys: Array | int) -> Array:
        """The boolean mask [rows, queries, keys] between one query chunk and one key chunk."""
        chunk = self.start.shape[-1]
        index = keys * chunk + jnp.arange(chunk, dtype=jnp.int32)
        start, stop = fetch(self.start, queries)[..., None], fetch(self.stop, queries)[..., None]
        return (start <= index) & (index < stop) & fetch(self.valid, keys)[:, None]

    def fold_visible_chunks(
        self, queries: Array | int, visit: Callable[[Array | int, State], State], state: State
    ) -> State:
        """Fold `visit` over the key chunks that chunk `queries` can see. The others are not fetched or computed."""
        chunks, _, chunk = self.start.shape
        if chunks == 1:
            return visit(0, state)
        first, last = fetch(self.start, queries).min(), fetch(self.stop, queries).max() - 1
        return lax.fori_loop(first // chunk, last // chunk + 1, visit, state)


def make_mask(
    tokens: int, chunk: int, *, causal: bool = True, documents: Array | None = None, valid: Array | None = None
) -> Mask:
    """The mask of a batch. `documents` and `valid` are [rows, tokens]; a document is a run of equal ids."""
    index = jnp.arange(tokens, dtype=jnp.int32)[None]
    start, stop = jnp.zeros_like(index), index + 1 if causal else jnp.full_like(index, tokens)
    if documents is not None:
        start = lax.cummax(jnp.where(documents != jnp.roll(documents, 1, 1), index, 0), 1)
        if not causal:
            stop = lax.cummin(jnp.where(documents != jnp.roll(documents, -1, 1), index + 1, tokens), 1, reverse=True)
    valid = jnp.ones_like(index, bool) if valid is None else valid.astype(bool)
    return Mask(to_chunks(start, chunk, tokens), to_chunks(stop, chunk), to_chunks(valid, chunk))
