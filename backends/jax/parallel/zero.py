"""ZeRO (arXiv 1910.02054) and MiCS (arXiv 2205.00119), inside `shard_map`.

    stage   weights   gradients   masters and optimizer state
    0       local     local       local
    1       local     local       shard
    2       local     shard       shard
    3       shard     shard       shard

A gradient can differ from its weight in shape and dtype, which JAX does not allow. So the step differentiates with
respect to a `grad_slot` per weight: zeros with the gradient's shape and dtype, which the forward never reads.
"""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax

from equishard.backends.jax.arrays import accumulation_dtype, pad_to
from equishard.backends.jax.parallel.collectives import (
    BATCH,
    SHARDS,
    all_gather,
    all_reduce,
    axes,
    rank,
    reduce_scatter,
)
from equishard.backends.jax.parallel.layout import Layout
from equishard.mesh import AXES, Mesh
from equishard.plan import Plan


def gather(shard: Array, layout: Layout) -> Array:
    """Shard → local, with its padding."""
    if layout.holders:
        return lax.all_gather(shard, SHARDS, axis_index_groups=layout.holders, tiled=True)
    return all_gather(shard, SHARDS, layout.shard_dim) if layout.shards > 1 else shard


def sum_copies(gradient: Array, layout: Layout) -> Array:
    """Add up a local gradient over the tensor ranks that hold copies of its rows."""
    if layout.dim is None:
        return all_reduce(gradient, "tensor")
    rows = jnp.asarray(layout.indices(0).reshape(len(layout.ranges), -1))[rank("tensor"), : len(gradient)]
    # Padding has the index -1, which is the spare row at the end.
    whole = jnp.zeros((layout.shape[0] + 1, *gradient.shape[1:]), gradient.dtype).at[rows].add(gradient)
    return all_reduce(whole, "tensor")[rows]


def average(gradient: Array, mesh: Mesh) -> Array:
    """The objective is the mean of the losses of the ranks that split the batch. Sequence ranks share one loss."""
    return gradient / mesh.size(*BATCH)


def reduce_gradient(gradient: Array, layout: Layout, plan: Plan, dtype: jnp.dtype) -> Array:
    """One device's local gradient → the sum over all rows and tokens, as a shard from stage 2 on."""
    gradient = average(sum_copies(gradient, layout) if layout.summed else gradient, plan.mesh).astype(dtype)
    if layout.holders:
        gradient = pad_to(gradient, 0, layout.shard_shape[0] * len(layout.holders[0]))
        shard = lax.psum_scatter(gradient, SHARDS, axis_index_groups=layout.holders, tiled=True)
        return all_reduce(shard, axes(plan.mesh, "replica"))
    if layout.shards > 1:
        gradient = pad_to(gradient, layout.shard_dim, layout.shard_shape[layout.shard_dim] * layout.shards)
        if plan.zero >= 2:
            return all_reduce(reduce_scatter(gradient, SHARDS, layout.shard_dim), axes(plan.mesh, "replica"))
    return all_reduce(gradient, axes(plan.mesh, "replica", *SHARDS))


def gradient_dtype(weight: Array, plan: Plan) -> jnp.dtype:
    return jnp.dtype(
        {"fp32": jnp.float32, "bf16": jnp.bfloat16}.get(plan.reduce_dtype or "", accumulation_dtype(weight.dtype))
    )


def make_grad_slot(weight: Array, layout: Layout, plan: Plan) -> Array:
    return jnp.zeros(layout.shard_shape if plan.zero >= 2 else weight.shape, gradient_dtype(weight, plan))


def use(layout: Layout, plan: Plan, weight: Array, grad_slot: Array) -> Array:
    """Return the local weight in at least float32, so gradients accumulate in that dtype. They go to `grad_slot`."""
    return _use(layout, plan, grad_slot.dtype, weight, grad_slot)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _use(layout: Layout, plan: Plan, dtype: jnp.dtype, weight: Array, grad_slot: Array) -> Array:
    local = gather(weight, layout) if plan.zero == 3 or layout.holders else weight
    return local[tuple(map(slice, layout.local_shape))].astype(accumulation_dtype(weight.dtype))


_use.defvjp(
    lambda *arguments: (_use(*arguments), None),
    lambda layout, plan, dtype, _, gradient: (None, reduce_gradient(gradient, layout, plan, dtype)),
)


def reduces_late(layout: Layout, plan: Plan) -> bool:
    """True if a device keeps all of a local gradient, so that a pipeline can add up micro-batches before it reduces."""
    return plan.zero < 2 and not layout.holders


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def use_unreduced(layout: Layout, weight: Array, grad_slot: Array) -> Array:
    """Like `use` where `reduces_late`, but `grad_slot` gets this device's local gradient as it is."""
    return weight[tuple(map(slice, layout.local_shape))].astype(accumulation_dtype(weight.dtype))


use_unreduced.defvjp(lambda *arguments: (use_unreduced(*arguments), None), lambda _, __, gradient: (None, gradient))


def owned(shard: Array, layout: Layout) -> Array:
    """Zero the padding and the replicated copies in `shard`, so that a norm counts each element once."""
    split = {axis for dim in range(shard.ndim) for axis in layout.axes(dim)}
    copies = tuple(axis for axis in AXES if axis not in split)
    return jnp.where(rank(copies) == 0, layout.select(shard, layout.first_copies), 0)


def global_norm(shards: Mapping[str, Array], layouts: Mapping[str, Layout]) -> Array:
    squares = (
        jnp.square(owned(x, layouts[name]).astype(accumulation_dtype(x.dtype))).sum() for name, x in shards.items()
    )
    return jnp.sqrt(all_reduce(sum(squares, jnp.float32(0)), AXES))
