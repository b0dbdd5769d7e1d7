"""One pipeline stage of a decoder: its compiled forward and backward, and its gradients over the micro-batches."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.backends.jax.calls import on_each_device
from equishard.backends.jax.counting import counted
from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.decoder.llama import LocalDecoder, Rows
from equishard.backends.jax.parallel import zero
from equishard.backends.jax.pipeline.transfers import move
from equishard.backends.jax.structure import Structure

Tensors = dict[str, Array]


class DecoderPasses:
    """See `schedule.Passes`. A tied head works with a copy of the embedding, which lasts as long as this object."""

    def __init__(self, structure: Structure, stage: int, weights: Mapping[str, Array]) -> None:
        self._structure, self._stage = structure.on_rank(structure.stages[stage].rank), stage
        self._weights = move({name: weights[name] for name in structure.stages[stage].weights}, self._structure.mesh)
        self._sums: Tensors | None = None

    def forward(self, x: Array | None, shared: Rows) -> Any:
        return counted(_forward, self._structure, self._stage, self._weights, x, shared)

    def backward(self, x: Array | None, shared: Rows, dy: Any) -> tuple[Any, Array | None]:
        if self._sums is None:
            self._sums = _zeros(self._structure, self._stage)
        self._sums, y, dx = counted(_backward, self._structure, self._stage, self._sums, self._weights, x, shared, dy)
        return y, dx

    def gradients(self) -> Tensors:
        """The reduced gradients of all backwards so far, in stored form."""
        sums, self._sums = self._sums, None
        return counted(_reduce, self._structure, sums) if sums else {}


def _slot(structure: Structure, name: str) -> Array:
    """Zeros like one micro-batch's gradient of a weight: local where it is reduced late, and otherwise a shard."""
    layout, like = structure.layouts[name], jnp.zeros((), structure.dtypes[name])
    if zero.reduces_late(layout, structure.plan):
        return jnp.zeros(layout.local_shape, accumulation_dtype(like.dtype))
    return jnp.zeros(layout.shard_shape, zero.gradient_dtype(like, structure.plan))


def _slots(structure: Structure, stage: int) -> Tensors:
    return {name: _slot(structure, name) for name in structure.stages[stage].weights if name not in structure.frozen}


def _run(structure: Structure, stage: int, weights: Tensors, rows: Rows, slots: Tensors, x: Any) -> Any:
    """Inside `shard_map`: the stage's output. The gradients of `weights` reach `slots`."""
    config, plan = structure.module, structure.plan
    assert isinstance(config, Config)

    def use(name: str, pair: tuple[Array, Array]) -> Array:
        layout = structure.layouts[name]
        return zero.use_unreduced(layout, *pair) if zero.reduces_late(layout, plan) else zero.use(layout, plan, *pair)

    held = {name: (weight, slots.get(name, _slot(structure, name))) for name, weight in weights.items()}
    decoder = LocalDecoder(config, plan, structure.dtypes[config.embedding], held, use)
    outer = {name: use(name, held[name]) for name in config.outer_shapes() if name in held}
    x = decoder.blocks(decoder.embed(outer, rows) if stage == 0 else x, rows, structure.stages[stage].blocks)
    return decoder.head(outer, x, rows) if stage == len(structure.stages) - 1 else x


@partial(jax.jit, static_argnums=(0, 1))
def _forward(structure: Structure, stage: int, weights: Tensors, x: Any, rows: Rows) -> Any:
    def forward(weights: Tensors, own: Any) -> Any:
        x, rows = own
        return None, _run(structure, stage, weights, rows, {}, x)

    return on_each_device(structure, forward, structure.specs(weights, 3))(weights, (x, rows))[1]


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _backward(structure: Structure, stage: int, sums: Tensors, weights: Tensors, x: Any, rows: Rows, dy: Any) -> Any:
    earlier = {name for before in structure.stages[:stage] for name in before.weights}

    def backward(weights: Tensors, own: Any) -> Any:
        sums, x, rows, dy = own
        y, pull = jax.vjp(partial(_run, structure, stage, weights, rows), _slots(structure, stage), x)
        gradients, dx = pull(dy)
        # Only the last stage's output is read. Another returns a scalar, by which the host sees that it has finished.
        y = y if stage == len(structure.stages) - 1 else jnp.zeros(())
        return None, (jax.tree.map(jnp.add, sums, gradients), y, dx if earlier - structure.frozen else None)

    return on_each_device(structure, backward, structure.specs(weights, 3))(weights, (sums, x, rows, dy))[1]


@partial(jax.jit, static_argnums=(0, 1))
def _zeros(structure: Structure, stage: int) -> Tensors:
    return on_each_device(structure, lambda *_: (None, _slots(structure, stage)), None)(None, None)[1]


@partial(jax.jit, static_argnums=0)
def _reduce(structure: Structure, sums: Tensors) -> Tensors:
    def reduce(name: str, gradient: Array) -> Array:
        layout, plan = structure.layouts[name], structure.plan
        if not zero.reduces_late(layout, plan):
            return gradient
        return zero.reduce_gradient(gradient, layout, plan, zero.gradient_dtype(gradient, plan))

    def reduce_all(_: None, sums: Tensors) -> Any:
        return {name: reduce(name, gradient) for name, gradient in sums.items()}, None

    return on_each_device(structure, reduce_all, None, structure.specs(sums, 2))(None, sums)[0]
