"""Attention one block of chunk × chunk at a time, with a backward of its own.

Queries are [rows, chunk, heads, dim]; keys and values are stores of such chunks, with a divisor of the heads.
In the formulas, b is a row, q and k are tokens, h is a KV head, g a query head of its group, and d a feature.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from equishard.backends.jax.arrays import check_dtype, from_chunks, product, to_chunks, wide
from equishard.backends.jax.collectives import Axis, size
from equishard.backends.jax.mask import Mask, make_mask
from equishard.backends.jax.store import fetch, park
from equishard.backends.jax.ulysses import Exchange
from equishard.errors import EquishardError
from equishard.records import check_integer

Pair = tuple[Array, Array]


def _group(x: Array, keys: Array) -> Array:
    """[b, q, heads, d] → [b, h, g, q, d]."""
    return x.reshape(*x.shape[:2], keys.shape[3], -1, x.shape[3]).transpose(0, 2, 3, 1, 4)


def _ungroup(x: Array) -> Array:
    return x.reshape(x.shape[0], -1, *x.shape[3:]).swapaxes(1, 2)


def _scores(q: Array, k: Array, visible: Array, scale: float) -> Array:
    return jnp.where(visible[:, None, None], product("bhgqd,bkhd->bhgqk", q, k) * scale, -jnp.inf)


def attend(index: Array, q: Array, stores: Pair, mask: Mask, scale: float) -> Pair:
    """The output of query chunk `index`, and its log-sum-exp. A query that sees no key gives 0."""
    keys, values = stores
    q, dtype = _group(q, keys), wide(q.dtype)

    def visit(other: Array | int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        out, total, peak = state
        scores = _scores(q, fetch(keys, other), mask.block(index, other), scale)
        higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
        p, shrink = jnp.exp(scores - higher), jnp.exp(peak - higher)
        out = out * shrink + product("bhgqk,bkhd->bhgqd", p, fetch(values, other))
        return out, total * shrink + p.sum(-1, keepdims=True), higher

    zero = jnp.zeros((*q.shape[:-1], 1), dtype)
    out, total, peak = mask.sweep(index, visit, (jnp.zeros(q.shape, dtype), zero, zero + jnp.finfo(dtype).min))
    total = jnp.where(total == 0, 1, total)
    return _ungroup(out / total).astype(q.dtype), peak + jnp.log(total)


def accumulate(totals: Array, index: Array | int, gradient: Array) -> Array:
    """Add one query chunk's share to the dK or dV of chunk `index`."""
    return lax.dynamic_update_index_in_dim(totals, fetch(totals, index) + gradient, index, 0)


def zero_totals(stores: Pair) -> Pair:
    """The dK and dV accumulators, which stay on the device."""
    keys, values = (jnp.zeros(store.shape, wide(store.dtype)) for store in stores)
    return keys, values


def attend_backward(
    index: Array, q: Array, stores: Pair, mask: Mask, scale: float, result: Pair, dout: Array, totals: Pair
) -> tuple[Array, Pair]:
    """dQ of chunk `index`, and `totals` with its share of dK and dV. `result` is what `attend` returned."""
    (keys, values), (out, lse) = stores, result
    q, out, dout = (_group(x, keys) for x in (q, out, dout))
    delta = (out.astype(lse.dtype) * dout).sum(-1, keepdims=True)

    def visit(other: Array | int, state: tuple[Array, Pair]) -> tuple[Array, Pair]:
        dq, (dk, dv) = state
        k, v = fetch(keys, other), fetch(values, other)
        p = jnp.exp(_scores(q, k, mask.block(index, other), scale) - lse)
        ds = p * (product("bhgqd,bkhd->bhgqk", dout, v) - delta) * scale
        dk = accumulate(dk, other, product("bhgqk,bhgqd->bkhd", ds, q))
        dv = accumulate(dv, other, product("bhgqk,bhgqd->bkhd", p, dout))
        return dq + product("bhgqk,bkhd->bhgqd", ds, k), (dk, dv)

    dq, totals = mask.sweep(index, visit, (jnp.zeros(q.shape, lse.dtype), totals))
    return _ungroup(dq).astype(q.dtype), totals


@partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def chunked_attention(q: Array, k: Array, v: Array, mask: Mask, scale: float, offload: bool) -> Array:
    """Attention on [chunks, rows, chunk, heads, dim]."""
    return _forward(q, k, v, mask, scale, offload)[0]


def _forward(q: Array, k: Array, v: Array, mask: Mask, scale: float, offload: bool) -> tuple[Array, Any]:
    q, stores = park(q, offload), (park(k, offload), park(v, offload))
    out, lse = lax.map(lambda index: attend(index, fetch(q, index), stores, mask, scale), jnp.arange(len(q)))
    return out, (q, stores, mask, park(out, offload), lse)


def _backward(scale: float, offload: bool, saved: Any, dout: Array) -> tuple[Array, Array, Array, None]:
    q, stores, mask, out, lse = saved

    def step(totals: Pair, index: Array) -> tuple[Pair, Array]:
        result = fetch(out, index), fetch(lse, index)
        dq, totals = attend_backward(index, fetch(q, index), stores, mask, scale, result, fetch(dout, index), totals)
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
    valid: Array | None = None,
    offload: bool = False,
    axis: Axis = (),
) -> Array:
    """Exact attention on [batch, tokens, heads, dim] that holds only chunk × chunk scores at a time.

    Args:
        k, v: may have fewer heads than `q`; each serves a group of consecutive query heads.
        chunk: tokens of the whole sequence in one chunk.
        scale: of the scores; 1 / sqrt(dim) by default.
        window: a query sees the keys fewer than `window` tokens away.
        documents: [batch, all tokens]; attention stays within a run of equal ids.
        valid: [batch, all tokens]; keys that are False are hidden. A query that sees no key gives 0.
        offload: keep waiting chunks in pinned host memory.
        axis: inside `shard_map`, the axis whose rank r holds the r-th equal run of the tokens.
    """
    check_integer("chunk", chunk, 1)
    matching = q.ndim == k.ndim == 4 and k.shape == v.shape and q.shape == (*k.shape[:2], q.shape[2], k.shape[3])
    if not matching or not q.size * k.size or q.shape[2] % k.shape[2] or not check_dtype(q.dtype) == k.dtype == v.dtype:
        raise EquishardError(
            "q, k and v must be non-empty [batch, tokens, heads, dim] of one dtype, and the heads of k and v must "
            f"divide those of q. They are {', '.join(f'{x.dtype}{list(x.shape)}' for x in (q, k, v))}."
        )
    tokens = q.shape[1] * size(axis)
    for name, given in (("documents", documents), ("valid", valid)):
        if given is not None and given.shape not in ((len(q), tokens), (1, tokens)):
            raise EquishardError(f"{name} must be [batch, all tokens] = {[len(q), tokens]}, not {list(given.shape)}.")
    chunk = min(chunk, tokens)
    mask = make_mask(tokens, chunk, causal=causal, documents=documents, valid=valid)
    if window is not None:
        check_integer("window", window, 1)
        mask = mask.within(min(window, tokens))
    exchange = Exchange(q.shape[2], k.shape[2], axis)
    q, k, v = (to_chunks(x, chunk) for x in exchange.to_heads(q, k, v))
    out = chunked_attention(q, k, v, mask, q.shape[-1] ** -0.5 if scale is None else scale, offload)
    return exchange.to_tokens(from_chunks(out, tokens))
