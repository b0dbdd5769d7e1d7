"""Chunked attention with a custom backward. Only chunk × chunk scores exist at a time.

A query chunk is [rows, chunk, heads, dim]. Keys and values are stacks of such chunks, and may have fewer heads. In the
patterns, b is a row, q and k are tokens, h is a KV head, g is a query head in its group, and d is a feature.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from equishard.backends.jax.arrays import accumulation_dtype, check_dtype, from_chunks, precise_einsum, to_chunks
from equishard.backends.jax.parallel.collectives import Axis, size
from equishard.backends.jax.parallel.mask import Mask, make_mask
from equishard.backends.jax.parallel.store import fetch, offload_to_host
from equishard.backends.jax.parallel.ulysses import UlyssesExchange
from equishard.errors import EquishardError
from equishard.records import check_integer

Pair = tuple[Array, Array]


class Scoring(NamedTuple):
    """A score is s = `scale` × q · k, or with a `softcap` c, c × tanh(s / c)."""

    scale: float
    softcap: float | None = None


def _group(x: Array, keys: Array) -> Array:
    """Group the query heads by the KV head that they read."""
    return rearrange(x, "b q (h g) d -> b h g q d", h=keys.shape[3])


def _ungroup(x: Array) -> Array:
    return rearrange(x, "b h g q d -> b q (h g) d")


def _scores(q: Array, k: Array, visible: Array, scoring: Scoring) -> tuple[Array, Array | float]:
    """The masked scores, and their derivative by q · k."""
    scores = precise_einsum("bhgqd,bkhd->bhgqk", q, k) * scoring.scale
    slope: Array | float = scoring.scale
    if scoring.softcap:
        squashed = jnp.tanh(scores / scoring.softcap)
        scores, slope = squashed * scoring.softcap, (1 - squashed * squashed) * scoring.scale
    return jnp.where(rearrange(visible, "b q k -> b 1 1 q k"), scores, -jnp.inf), slope


def attend(index: Array, q: Array, stores: Pair, mask: Mask, scoring: Scoring) -> Pair:
    """The output of query chunk `index`, and its log-sum-exp. A query that sees no key gives 0."""
    keys, values = stores
    q, dtype = _group(q, keys), accumulation_dtype(q.dtype)

    def visit(key_chunk: Array | int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, total, row_max = state
        scores, _ = _scores(q, fetch(keys, key_chunk), mask.block(index, key_chunk), scoring)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        p, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        out = out * rescale + precise_einsum("bhgqk,bkhd->bhgqd", p, fetch(values, key_chunk))
        return out, total * rescale + p.sum(-1, keepdims=True), new_max

    zero = jnp.zeros((*q.shape[:-1], 1), dtype)
    out, total, row_max = mask.fold_visible_chunks(
        index, visit, (jnp.zeros(q.shape, dtype), zero, zero + jnp.finfo(dtype).min)
    )
    total = jnp.where(total == 0, 1, total)
    return _ungroup(out / total).astype(q.dtype), row_max + jnp.log(total)


def accumulate(totals: Array, index: Array | int, gradient: Array) -> Array:
    """Add one query chunk's contribution to the dK or dV of chunk `index`."""
    return lax.dynamic_update_index_in_dim(totals, fetch(totals, index) + gradient, index, 0)


def zero_totals(stores: Pair) -> Pair:
    """The dK and dV accumulators, which stay on the device."""
    keys, values = (jnp.zeros(store.shape, accumulation_dtype(store.dtype)) for store in stores)
    return keys, values


def attend_backward(
    index: Array, q: Array, stores: Pair, mask: Mask, scoring: Scoring, result: Pair, dout: Array, totals: Pair
) -> tuple[Array, Pair]:
    """Return dQ of chunk `index`, and `totals` plus its contribution to dK and dV. `result` comes from `attend`."""
    (keys, values), (out, lse) = stores, result
    q, out, dout = (_group(x, keys) for x in (q, out, dout))
    delta = (out.astype(lse.dtype) * dout).sum(-1, keepdims=True)

    def visit(key_chunk: Array | int, state: tuple[Array, Pair]) -> tuple[Array, Pair]:
        dq, (dk, dv) = state
        k, v = fetch(keys, key_chunk), fetch(values, key_chunk)
        scores, slope = _scores(q, k, mask.block(index, key_chunk), scoring)
        p = jnp.exp(scores - lse)
        ds = p * (precise_einsum("bhgqd,bkhd->bhgqk", dout, v) - delta) * slope
        dk = accumulate(dk, key_chunk, precise_einsum("bhgqk,bhgqd->bkhd", ds, q))
        dv = accumulate(dv, key_chunk, precise_einsum("bhgqk,bhgqd->bkhd", p, dout))
        return dq + precise_einsum("bhgqk,bkhd->bhgqd", ds, k), (dk, dv)

    dq, totals = mask.fold_visible_chunks(index, visit, (jnp.zeros(q.shape, lse.dtype), totals))
    return _ungroup(dq).astype(q.dtype), totals


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def chunked_attention(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring, offload: bool) -> Array:
    """Attention on [chunks, rows, chunk, heads, dim]."""
    return _forward(q, k, v, mask, scoring, offload)[0]


def _forward(q: Array, k: Array, v: Array, mask: Mask, scoring: Scoring, offload: bool) -> tuple[Array, Any]:
    q, stores = offload_to_host(q, offload), (offload_to_host(k, offload), offload_to_host(v, offload))
    out, lse = lax.map(lambda index: attend(index, fetch(q, index), stores, mask, scoring), jnp.arange(len(q)))
    return out, (q, stores, mask, offload_to_host(out, offload), lse)


def _backward(scoring: Scoring, offload: bool, saved: Any, dout: Array) -> tuple[Array, Array, Array, None]:
    q, stores, mask, out, lse = saved

    def step(totals: Pair, index: Array) -> tuple[Pair, Array]:
        result = fetch(out, index), fetch(lse, index)
        dq, totals = attend_backward(index, fetch(q, index), stores, mask, scoring, result, fetch(dout, index), totals)
        return totals, dq

    (dk, dv), dq = lax.scan(step, zero_totals(stores), jnp.arange(len(q)))
    return dq, dk.astype(dq.dtype), dv.astype(dq.dtype), None


chunked_attention.defvjp(_forward, _backward)


def fpdt_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    chunk: int,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    documents: Array | None = None,
    attention_mask: Array | None = None,
    offload: bool = False,
    group: Axis = (),
    softcap: float | None = None,
) -> Array:
    """Exact attention that holds only chunk × chunk scores at a time (FPDT, arXiv 2408.16978).

    Args:
        q: queries, [batch, tokens, heads, dim].
        k: keys. They may have fewer heads than `q`; each then serves a group of consecutive query heads.
        v: values, with the shape of `k`.
        chunk: tokens in one chunk, counted over all ranks.
        causal: hide later tokens from each query.
        scale: multiplies the scores. Defaults to 1 / sqrt(dim).
        window: a query sees only keys fewer than `window` tokens away.
        documents: [batch, all tokens] of ids. Attention stays within each run of equal ids.
        attention_mask: [batch, all tokens]. Keys at 0 are hidden. A query that sees no key gives 0.
        offload: keep the chunks that are not in use in pinned host memory.
        group: inside `shard_map`, the mesh axis that splits the tokens into equal, contiguous pieces.
        softcap: turns each scaled score s into softcap × tanh(s / softcap), as Gemma 2 does.

    Returns:
        The attention output, with the shape of `q`. It is differentiable in q, k and v.

    Example:
        out = backend.fpdt_attention(q, k, v, chunk=1024, window=4096)
    """
    check_integer("chunk", chunk, 1)
    matching = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape == (*k.shape[:2], q.shape[2], k.shape[3])
    if not matching or not q.size * k.size or q.shape[2] % k.shape[2] or not check_dtype(q.dtype) == k.dtype == v.dtype:
        raise EquishardError(
            "q, k and v must be non-empty [batch, tokens, heads, dim] of one dtype, and the heads of k and v must "
            f"divide those of q. They are {', '.join(f'{x.dtype}{list(x.shape)}' for x in (q, k, v))}."
        )
    tokens = q.shape[1] * size(group)
    for name, given in (("documents", documents), ("attention_mask", attention_mask)):
        if given is not None and given.shape not in ((len(q), tokens), (1, tokens)):
            raise EquishardError(f"{name} must be [batch, all tokens] = {[len(q), tokens]}, not {list(given.shape)}.")
    chunk = min(chunk, tokens)
    mask = make_mask(tokens, chunk, causal=causal, documents=documents, valid=attention_mask)
    if window is not None:
        check_integer("window", window, 1)
        mask = mask.within(min(window, tokens))
    exchange = UlyssesExchange(q.shape[2], k.shape[2], group)
    q, k, v = (to_chunks(x, chunk) for x in exchange.to_heads(q, k, v))
    out = chunked_attention(q, k, v, mask, Scoring(q.shape[-1] ** -0.5 if scale is None else scale, softcap), offload)
    return exchange.to_tokens(from_chunks(out, tokens))
