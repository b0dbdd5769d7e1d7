"""A decoder's loss in a pipeline.

The loss function is never cut into micro-batches, since it may be anything. It runs on the last pipeline rank, on each
device's whole rows, with a stand-in for the decoder. The stand-in notes the inputs of each call and answers with
results that it was given. So one compiled program yields the micro-batches, and once the stages have made their
results, the loss and the results' gradients.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import get_opaque_trace_state
from jax.sharding import PartitionSpec

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.backends.jax.batch import check_loss, row_specs
from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.decoder.llama import (
    Output,
    Result,
    Rows,
    check_inputs,
    finish,
    refuse_weights,
    routing_width,
)
from equishard.backends.jax.parallel.collectives import BATCH
from equishard.backends.jax.pipeline.passes import DecoderPasses, on_each_device
from equishard.backends.jax.pipeline.schedule import Flow, cut_rows
from equishard.backends.jax.pipeline.transfers import add_gradients, move
from equishard.backends.jax.structure import Structure
from equishard.errors import EquishardError

Tensors = dict[str, Array]
Function = Callable[[Any, Any], Any]
Results = list[list[Result]]
"""For each call of the decoder, the result of each micro-batch."""


class _StandIn:
    """Takes the decoder's place in a loss function. Without `results`, it makes up zeros."""

    def __init__(self, structure: Structure, results: Results | None) -> None:
        assert isinstance(structure.module, Config)
        self.config, self.plan = structure.module, structure.plan
        self.dtype, self._trace = structure.dtypes[self.config.embedding], get_opaque_trace_state()
        self._given = results
        self.calls: list[list[Rows]] = []
        self.results: Results = []
        self.outputs: list[Output] = []

    @property
    def weights(self) -> NoReturn:
        refuse_weights()

    def __call__(
        self,
        input_ids: Array,
        *,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        position_ids: Array | None = None,
        num_items_in_batch: Array | int | None = None,
        **others: Any,
    ) -> Output:
        check_inputs(others)
        if get_opaque_trace_state() != self._trace:
            raise EquishardError(
                "With mesh.pipeline, a loss cannot call the decoder inside a JAX transform, such as jit, vmap or scan. "
                "Call it directly, or in a Python loop."
            )
        rows = Rows(input_ids, labels, attention_mask, position_ids)
        rows = jax.tree.map(lambda x: jnp.broadcast_to(x, input_ids.shape), rows)
        parts = [_take(rows, part) for part in cut_rows(self.plan, *input_ids.shape)]
        results = list(map(self._zeros, parts)) if self._given is None else self._given[len(self.calls)]
        joined = jax.tree.map(lambda *each: jnp.concatenate(each) if labels is None else sum(each), *results)
        self.calls.append(parts)
        self.results.append(results)
        self.outputs.append(finish(self.config, self.plan.mesh, joined, rows, num_items_in_batch))
        return self.outputs[-1]

    def _zeros(self, rows: Rows) -> Result:
        if rows.labels is None:
            return Result(logits=jnp.zeros((*rows.input_ids.shape, self.config.vocabulary), self.dtype))
        width, dtype = routing_width(self.config, rows), accumulation_dtype(self.dtype)
        return Result(jnp.zeros((), dtype), jnp.zeros(width, dtype) if width else None)


jax.tree_util.register_pytree_node(_StandIn, lambda decoder: decoder.weights, lambda _, decoder: decoder)


def _take(rows: Rows, part: range) -> Rows:
    return jax.tree.map(lambda x: x[part.start : part.stop], rows)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Linear:
    """Whether a loss is just one call's mean over labels, so that its gradients do not depend on the results."""

    value: bool


def _blank(function: Function, structure: Structure, batch: Any) -> Results:
    """Zeros in the place of the results of the calls that `function` makes."""

    def on_device(batch: Any, _: None) -> Any:
        decoder = _StandIn(structure, None)
        function(decoder, batch)
        return None, decoder.results

    return on_each_device(structure, on_device, row_specs(batch))(batch, None)[1]


def _replay_loss(loss_fn: Function, structure: Structure, batch: Any, results: Results) -> Any:
    """(the loss, `_Linear`), and (each call's micro-batches, the gradients of `results`)."""

    def on_device(batch: Any, results: Results) -> Any:
        def objective(results: Results) -> Any:
            decoder = _StandIn(structure, results)
            loss = check_loss(loss_fn(decoder, batch))
            alone = len(results) == 1 and loss is decoder.outputs[0].loss
            return loss, (decoder.calls, _Linear(alone and results[0][0].routing is None))

        (loss, (calls, linear)), gradients = jax.value_and_grad(objective, has_aux=True)(results)
        return (lax.pmean(loss, BATCH), linear), (calls, gradients)

    return on_each_device(structure, on_device, row_specs(batch))(batch, results)


def _flow(structure: Structure, passes: Sequence[DecoderPasses], microbatches: list[Rows]) -> Flow:
    return Flow(structure, passes, [None] * len(microbatches), microbatches)


def _passes(structure: Structure, weights: Tensors) -> list[DecoderPasses]:
    return [DecoderPasses(structure, stage, weights) for stage in range(len(structure.stages))]


class Loss:
    """A loss function and its compiled programs."""

    def __init__(self, loss_fn: Function) -> None:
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

    def on_device(inputs: Any, results: Results | None) -> Any:
        decoder = _StandIn(structure, results)
        output = decoder(*inputs[0], **inputs[1])
        return (Output(), decoder.calls[0]) if results is None else (output, None)

    specs = Output(PartitionSpec(), PartitionSpec(BATCH))  # type: ignore[arg-type]
    output, microbatches = on_each_device(structure, on_device, row_specs(inputs), specs)(inputs, results)
    return microbatches if results is None else output


def evaluate(structure: Structure, weights: Tensors, args: Any, kwargs: Any) -> Output:
    """`decoder(*args, **kwargs)`, with forwards only."""
    last = structure.on_rank(len(structure.meshes) - 1)
    inputs = move((args, kwargs), last.mesh)
    flow = _flow(structure, _passes(structure, weights), _replay_call(last, inputs, None))
    flow.forward(keep=False)
    return _replay_call(last, inputs, [flow.outputs])
