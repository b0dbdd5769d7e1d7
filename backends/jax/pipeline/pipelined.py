"""A decoder's loss in a pipeline.

The loss function is never cut into micro-batches, since it may be anything. It runs on the last pipeline rank, on the
global batch, with a stand-in for the decoder. The stand-in notes the inputs of each call and answers with
results that it was given. So one compiled program yields the micro-batches, and once the stages have made their
results, the loss and the results' gradients.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import PartitionSpec

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.backends.jax.calls import EACH, GlobalDecoder, LossFunction, divided, loss_of, on_each_device
from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.decoder.llama import (
    Output,
    Result,
    Rows,
    finish,
    routing_width,
)
from equishard.backends.jax.pipeline.passes import DecoderPasses
from equishard.backends.jax.pipeline.schedule import Flow, cut_rows
from equishard.backends.jax.pipeline.transfers import add_gradients, move
from equishard.backends.jax.structure import Structure
from equishard.errors import EquishardError

Tensors = dict[str, Array]
Results = list[list[Result]]
"""For each call of the decoder, the result of each micro-batch."""


class _StandIn:
    """Takes the stages' place behind `decoder`. Without `results`, it makes up zeros. Its arrays are `EACH`."""

    def __init__(self, structure: Structure, results: Results | None) -> None:
        assert isinstance(structure.module, Config)
        self.config = structure.module
        self.structure = structure
        self.decoder = GlobalDecoder(structure, self._run)
        self.calls: list[list[Rows]] = []
        self.results: Results = []
        self._given = results
        self._trace = get_opaque_trace_state()

    def _run(self, rows: Rows, count: Array | None) -> Output:
        if get_opaque_trace_state() != self._trace:
            raise EquishardError(
                "With mesh.pipeline, a loss cannot call the decoder inside a JAX transform, such as jit, vmap or scan. "
                "Call it directly, or in a Python loop."
            )
        given = None if self._given is None else self._given[len(self.calls)]
        on_devices = on_each_device(self.structure, self._on_device, (divided(self.structure, rows), PartitionSpec()))
        _, (microbatches, results, output) = on_devices((rows, count), given)
        self.calls.append(microbatches)
        self.results.append(results)
        return output

    def _on_device(self, inputs: tuple[Rows, Array | None], results: list[Result] | None) -> Any:
        rows, count = inputs
        plan = self.structure.plan
        microbatches = [_take(rows, run) for run in cut_rows(plan, *rows.input_ids.shape)]
        results = results or list(map(self._zeros, microbatches))
        joined = jax.tree.map(lambda *each: jnp.concatenate(each) if rows.labels is None else sum(each), *results)
        return None, (microbatches, results, finish(self.config, plan.mesh, joined, rows, count))

    def _zeros(self, rows: Rows) -> Result:
        dtype = self.structure.dtypes[self.config.embedding]
        if rows.labels is None:
            return Result(logits=jnp.zeros((*rows.input_ids.shape, self.config.vocabulary), dtype))
        width, precise = routing_width(self.config, rows), accumulation_dtype(dtype)
        return Result(jnp.zeros((), precise), jnp.zeros(width, precise) if width else None)


def _take(rows: Rows, part: range) -> Rows:
    return jax.tree.map(lambda x: x[part.start : part.stop], rows)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Linear:
    """Whether a loss is just one call's mean over labels, so that its gradients do not depend on the results."""

    value: bool


def _blank(loss_fn: LossFunction, structure: Structure, batch: Any) -> Results:
    """Zeros in the place of the results of the calls that `loss_fn` makes."""
    stand_in = _StandIn(structure, None)
    loss_of(loss_fn, stand_in.decoder, batch)
    return _on_their_devices(structure, stand_in.results)


def _replay_loss(loss_fn: LossFunction, structure: Structure, batch: Any, results: Results) -> Any:
    """(the loss, `_Linear`), and (each call's micro-batches, the gradients of `results`)."""

    def objective(results: Results) -> Any:
        stand_in = _StandIn(structure, results)
        loss = loss_of(loss_fn, stand_in.decoder, batch)
        alone = len(results) == 1 and loss is stand_in.decoder.outputs[0].loss
        return loss, (stand_in.calls, _Linear(alone and results[0][0].routing is None))

    (loss, (calls, linear)), gradients = jax.value_and_grad(objective, has_aux=True)(results)
    return (loss, linear), _on_their_devices(structure, (calls, gradients))


def _on_their_devices(structure: Structure, each: Any) -> Any:
    """XLA would replicate a result that is all zeros."""
    return lax.with_sharding_constraint(each, structure.sharding(EACH))


def _flow(structure: Structure, passes: Sequence[DecoderPasses], microbatches: list[Rows]) -> Flow:
    return Flow(structure, passes, [None] * len(microbatches), microbatches)


def _passes(structure: Structure, weights: Tensors) -> list[DecoderPasses]:
    return [DecoderPasses(structure, stage, weights) for stage in range(len(structure.stages))]


class Loss:
    """A loss function and its compiled programs."""

    def __init__(self, loss_fn: LossFunction) -> None:
        self._blank = jax.jit(partial(_blank, loss_fn), static_argnums=0)
        self._replay = jax.jit(partial(_replay_loss, loss_fn), static_argnums=0)

    def differentiate(self, structure: Structure, weights: Tensors, batch: Any) -> tuple[Array, Tensors]:
        """The loss, and the reduced gradients of the trainable weights."""
        last, passes, flows = structure.on_rank(len(structure.meshes) - 1), _passes(structure, weights), []
        batch = move(batch, last.mesh)
        results = self._blank(last, batch)
        (loss, linear), (calls, seeds) = self._replay(last, batch, results)
        for call in range(len(results)):  # in turn, as a call's inputs may depend on the results before it
            flow = _flow(structure, passes, calls[call])
            if linear.value:
                flow.forward_backward(seeds[call])
            else:
                flow.forward(keep=True)
                flows.append(flow)
            results[call] = flow.outputs
            (loss, _), (calls, seeds) = self._replay(last, batch, results)
        for call, flow in enumerate(flows):
            flow.backward(seeds[call])
        gradients: Tensors = {}
        for stage in passes:
            gradients = add_gradients(structure, gradients, stage.gradients())
        return loss, gradients


@partial(jax.jit, static_argnums=0)
def _replay_call(structure: Structure, inputs: Any, results: Results | None) -> Any:
    """Without `results`, the micro-batches of the call with `inputs`. With them, its output."""

    stand_in = _StandIn(structure, results)
    output = stand_in.decoder(*inputs[0], **inputs[1])
    return stand_in.calls[0] if results is None else output


def evaluate(structure: Structure, weights: Tensors, args: Any, kwargs: Any) -> Output:
    """`decoder(*args, **kwargs)`, with forwards only."""
    last = structure.on_rank(len(structure.meshes) - 1)
    inputs = move((args, kwargs), last.mesh)
    flow = _flow(structure, _passes(structure, weights), _replay_call(last, inputs, None))
    flow.forward(keep=False)
    return _replay_call(last, inputs, [flow.outputs])
