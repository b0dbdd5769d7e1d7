"""FPDT (arXiv 2408.16978): a transformer block, one chunk of the sequence at a time.

Forward stores each chunk's input, K, V, attention output and log-sum-exp. Backward visits the chunks in reverse and
recomputes all but attention. Chunk i adds to the dK and dV of chunks 0..i, after which its own are final.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from equishard.backends.jax.parallel.attention import (
    Pair,
    Scoring,
    attend,
    attend_backward,
    chunked_attention,
    zero_totals,
)
from equishard.backends.jax.parallel.mask import Mask
from equishard.backends.jax.parallel.store import empty, fetch, offload_to_host, put


@dataclass(frozen=True)
class Block:
    """A transformer block, split at its causal attention. The functions must not close over traced values.

    Attributes:
        gather: maps this device's weight shards to usable weights. Runs once in forward and once in backward.
        before: maps (weights, input chunk, RoPE rotation) to q, k and v, sharded by head.
        after: maps (weights, input chunk, attention output) to the output chunk.
        scoring: the scale and soft cap of the attention scores.
        offload: keep saved chunks in host memory.
        recompute: save only the input, and run the forward again in backward.
    """

    gather: Callable[[Any], Any]
    before: Callable[[Any, Array, Array], tuple[Array, Array, Array]]
    after: Callable[[Any, Array, Array], Array]
    scoring: Scoring
    offload: bool = False
    recompute: bool = False


def plain_block(block: Block, held: Any, x: Array, rotation: Array, mask: Mask) -> Array:
    """The block on a single chunk, differentiated by JAX: nothing is recomputed but the attention scores."""
    weights = block.gather(held)
    q, k, v = block.before(weights, x[0], rotation[0])
    out = chunked_attention(q[None], k[None], v[None], mask, block.scoring, False)
    return block.after(weights, x[0], out[0])[None]


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def chunked_block(block: Block, held: Any, x: Array, rotation: Array, mask: Mask) -> Array:
    """The block on `x` [chunks, rows, own tokens, hidden]."""
    return _forward(block, held, x, rotation, mask)[0]


def _run(block: Block, weights: Any, x: Array, rotation: Array, mask: Mask) -> tuple[Array, tuple[Pair, Pair]]:
    def step(stores: Pair, index: Array) -> tuple[Pair, Any]:
        chunk = fetch(x, index)
        q, k, v = block.before(weights, chunk, fetch(rotation, index))
        stores = put(stores[0], index, k), put(stores[1], index, v)
        out, lse = attend(index, q, stores, mask, block.scoring)
        return stores, (
            block.after(weights, chunk, out),
            (offload_to_host(out, block.offload), offload_to_host(lse, block.offload)),
        )

    _, k, v = jax.eval_shape(block.before, weights, fetch(x, 0), rotation[0])
    stores = empty(len(x), k, block.offload), empty(len(x), v, block.offload)
    stores, (y, results) = lax.scan(step, stores, jnp.arange(len(x)))
    return y, (stores, results)


def _forward(block: Block, held: Any, x: Array, rotation: Array, mask: Mask) -> tuple[Array, Any]:
    y, stored = _run(block, block.gather(held), x, rotation, mask)
    return y, (held, offload_to_host(x, block.offload), rotation, mask, None if block.recompute else stored)


def _backward(block: Block, saved: Any, dy: Array) -> tuple[Any, Array, None, None]:
    held, x, rotation, mask, stored = saved
    weights, reduce = jax.vjp(block.gather, held)
    stores, (outs, lses) = stored or _run(block, weights, x, rotation, mask)[1]

    def step(state: tuple[Any, Pair], index: Array) -> tuple[tuple[Any, Pair], Array]:
        dweights, totals = state
        chunk, result = fetch(x, index), (fetch(outs, index), fetch(lses, index))
        dafter, dskip, dout = jax.vjp(block.after, weights, chunk, result[0])[1](fetch(dy, index))
        (q, _, _), pull = jax.vjp(lambda w, c: block.before(w, c, fetch(rotation, index)), weights, chunk)
        dq, totals = attend_backward(index, q, stores, mask, block.scoring, result, dout, totals)
        dbefore, dx = pull((dq, *(fetch(total, index).astype(dq.dtype) for total in totals)))
        return (jax.tree.map(lambda a, b, c: a + b + c, dweights, dafter, dbefore), totals), dx + dskip

    zeros = jax.tree.map(jnp.zeros_like, weights), zero_totals(stores)
    (dweights, _), dx = lax.scan(step, zeros, jnp.arange(len(x)), reverse=True)
    return reduce(dweights)[0], dx, None, None


chunked_block.defvjp(_forward, _backward)
