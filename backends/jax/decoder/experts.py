"""A mixture of experts on one device, with the experts divided over an expert group.

XLA needs fixed shapes, and no token may be dropped. So each device sends every other a buffer that could hold all of
its tokens' rows, and marks the empty places. The products run only on the rows that are filled.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array, lax

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.backends.jax.decoder.config import ACTIVATIONS, DOWN, GATE_UP, ROUTER, Config
from equishard.backends.jax.parallel import tensor
from equishard.backends.jax.parallel.collectives import SHARDS, Axis, copy_to, reduce_from
from equishard.mesh import Mesh


def mixture(config: Config, mesh: Mesh, split: Axis, weights: Mapping[str, Array], x: Array) -> tuple[Array, Array]:
    """[..., hidden] → the weighted sum of each token's experts, and its [..., 2 × experts] picks and probabilities."""
    experts, tokens = config.experts, x.reshape(-1, x.shape[-1])
    assert experts is not None
    logits = tensor.linear(tokens, weights[ROUTER])
    probabilities = jax.nn.softmax(logits.astype(accumulation_dtype(x.dtype)))
    gates, chosen = lax.top_k(probabilities, experts.chosen)
    if experts.normalise:
        gates /= gates.sum(-1, keepdims=True)
    rows = jnp.repeat(copy_to(tokens, split), experts.chosen, 0)
    results = reduce_from(_through_experts(config, mesh, weights, rows, chosen.ravel()), split)
    y = (results.reshape(*chosen.shape, -1) * gates[..., None]).sum(1).astype(x.dtype)
    picks = jax.nn.one_hot(chosen, experts.count, dtype=probabilities.dtype).sum(1)
    return y.reshape(x.shape), jnp.concatenate([picks, probabilities], -1).reshape(*x.shape[:-1], -1)


def balancing_loss(sums: Array, rows: Array) -> Array:
    """The Switch Transformer's, from the picks and probabilities summed over `rows` tokens, counted in each layer."""
    picks, probabilities = jnp.split(sums, 2)
    return len(picks) * (picks * probabilities).sum() / jnp.maximum(rows, 1) ** 2


def _through_experts(config: Config, mesh: Mesh, weights: Mapping[str, Array], rows: Array, index: Array) -> Array:
    if mesh.expert == 1:
        return _own_experts(config, weights, rows, index)
    held, shards = len(weights[GATE_UP]), mesh.size(*SHARDS)
    groups = [list(range(first, first + mesh.expert)) for first in range(0, shards, mesh.expert)]

    def swap(x: Array) -> Array:
        return lax.all_to_all(x, SHARDS, 0, 0, axis_index_groups=groups, tiled=True)

    place = index // held, jnp.arange(len(index))  # the row's device, and its slot there
    outbox = jnp.zeros((mesh.expert, *rows.shape), rows.dtype).at[place].set(rows)
    local = jnp.full((mesh.expert, len(index)), held, index.dtype).at[place].set(index % held)
    results = _own_experts(config, weights, swap(outbox).reshape(-1, rows.shape[-1]), swap(local).ravel())
    return swap(results.reshape(outbox.shape))[place]


def _own_experts(config: Config, weights: Mapping[str, Array], rows: Array, index: Array) -> Array:
    """A row whose `index` is past the last expert is empty, and gives zeros."""
    held, order = len(weights[GATE_UP]), jnp.argsort(index)
    sizes, filled = jnp.bincount(index, length=held).astype(jnp.int32), (index[order] < held)[:, None]

    def product(x: Array, name: str) -> Array:
        stacked = weights[name].swapaxes(1, 2).astype(x.dtype)
        return jnp.where(filled, lax.ragged_dot(jnp.where(filled, x, 0), stacked, sizes, precision="highest"), 0)

    gate, up = jnp.split(product(rows[order], GATE_UP), 2, -1)
    return product(ACTIVATIONS[config.activation](gate) * up, DOWN)[jnp.argsort(order)]
