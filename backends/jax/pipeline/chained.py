"""A user's module in a pipeline.

The stages run the chain of blocks in micro-batches. The rest of the module and the loss run on the first rank, on the
global batch, as in `partitioned.py`. The loss needs all rows, so all forwards come before the first backward.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from equishard.backends.jax.batch import row_specs
from equishard.backends.jax.modules import partitioned
from equishard.backends.jax.modules.graph import Graph
from equishard.backends.jax.modules.partitioned import Changes, ModuleFunction, Program
from equishard.backends.jax.parallel import zero
from equishard.backends.jax.parallel.collectives import BATCH
from equishard.backends.jax.pipeline.chain import Call, Recorder, check_closed, find_chain, refuse
from equishard.backends.jax.pipeline.rowwise import mixing_operation
from equishard.backends.jax.pipeline.schedule import Flow, cut_rows
from equishard.backends.jax.pipeline.transfers import add_gradients, add_up, move, run_on_holders
from equishard.backends.jax.structure import Structure
from equishard.mesh import AXES

Tensors = dict[str, Array]
Inputs = dict[int, Array]
Carry = tuple[list[Array], Inputs]
"""What passes between stages: a block's output, and the chain's floating-point inputs, which collect gradients."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Chain:
    """The blocks' `calls`, and the trainable weights that the loss has a gradient for."""

    calls: tuple[Call, ...]
    used: frozenset[str] = frozenset()


def _record(function: ModuleFunction, structure: Structure, module: Any, batch: Any, outputs: Any) -> Any:
    """`function(module, batch)` if the chain's micro-batches give `outputs`. Also the recorder."""
    graph = structure.module
    assert isinstance(graph, Graph)
    joined = None if outputs is None else jax.tree.map(lambda *x: jnp.concatenate(x) if x[1:] else x[0], *outputs)
    recorder = Recorder(module, graph, find_chain(graph, structure.shapes), joined)
    try:
        with recorder.recording():
            return function(module, batch), recorder
    except NameError as error:
        if any(f"unbound axis name: {axis}" in str(error) for axis in AXES):
            refuse("the loss or the module names a mesh axis. It sees the global batch, so remove the collective.")
        raise


def _cut(structure: Structure, inputs: Sequence[Any]) -> tuple[list[Inputs], list[bool]]:
    """The inputs of each micro-batch, and which were cut: those with as many rows as the first that has any."""
    arrays, ranks = list(map(jnp.asarray, inputs)), structure.plan.mesh.size(*BATCH)
    rows = next((len(x) for x in arrays if x.ndim), 1)
    parts = [slice(part.start * ranks, part.stop * ranks) for part in cut_rows(structure.plan, -(-rows // ranks))]
    cut = [len(parts) > 1 and x.shape[:1] == (rows,) for x in arrays]
    return [{i: x[part] if cut[i] else x for i, x in enumerate(arrays)} for part in parts], cut


def _split(inputs: Inputs) -> tuple[Carry, Inputs]:
    floats = {i: x for i, x in inputs.items() if jnp.issubdtype(x.dtype, jnp.floating)}
    return ([], floats), {i: x for i, x in inputs.items() if i not in floats}


def _through(calls: Sequence[Call], values: Tensors, previous: list[Array], inputs: Inputs) -> list[Array]:
    for call in calls:
        previous = jax.tree.leaves(call.run(values, previous, inputs))
    return previous


def _check_rows(recorder: Recorder, inputs: Inputs, cut: Sequence[bool]) -> None:
    """Refuse blocks whose result for a row may depend on the other rows."""
    (rows,), previous, remedy = jax.export.symbolic_shape("rows"), list[Any](), "Set microbatches=1 in the plan."
    shapes = {i: jax.ShapeDtypeStruct((rows, *x.shape[1:]) if cut[i] else x.shape, x.dtype) for i, x in inputs.items()}
    for call in recorder.calls:
        values = {name: recorder.values[name] for name in call.variables}
        try:
            traced, previous = jax.make_jaxpr(partial(_through, [call]), return_shape=True)(values, previous, shapes)
        except Exception as error:  # it traced with a fixed number of rows, so whatever is raised is about this one
            refuse(f"{call.name} does not take any number of rows: {str(error).partition(chr(10))[0]} {remedy}")
        if operation := mixing_operation(traced.jaxpr):
            refuse(f"micro-batches may change the result of {call.name}, which uses {operation!r}. {remedy}")
    if not all(x.shape[:1] == (rows,) for x in previous):
        refuse(f"the last block's outputs do not all have the rows first. {remedy}")


def _by_rows(structure: Structure, tree: Any) -> Any:
    specs = row_specs(tree, structure.plan.mesh.size(*BATCH))
    return lax.with_sharding_constraint(tree, jax.tree.map(structure.sharding, specs))


def _enter(
    function: ModuleFunction, structure: Structure, trains: bool, weights: Tensors, buffers: Tensors, batch: Any
) -> Any:
    """The `_Chain`, and each micro-batch's carry and other inputs."""

    def record(module: Any, batch: Any) -> Any:
        result, recorder = _record(function, structure, module, batch, None)
        parts, cut = _cut(structure, recorder.inputs)
        if any(cut):
            _check_rows(recorder, parts[0], cut)
        return result, _Chain(tuple(recorder.calls)), list(map(_split, parts))

    program = Program(record, structure, buffers, batch)
    check_closed(program.traced.jaxpr)
    (_, chain, parts), _ = program.run(weights, {})
    if trains:
        used = Program(function, structure, buffers, batch).used(structure.trainable)
        chain = dataclasses.replace(chain, used=frozenset(used))
    return chain, _by_rows(structure, parts)


def _leave(
    function: ModuleFunction,
    structure: Structure,
    trains: bool,
    weights: Tensors,
    buffers: Tensors,
    batch: Any,
    outputs: Any,
) -> Any:
    """(the function's result, the module's changes), and if it `trains`, the gradients of the chain's `outputs`."""

    def replay(module: Any, inputs: Any) -> Any:
        return _record(function, structure, module, *inputs)[0]

    def run(outputs: Any) -> tuple[Any, Changes]:
        return Program(replay, structure, buffers, (batch, outputs)).run(weights, {})

    result, gradients = jax.value_and_grad(run, has_aux=True)(outputs) if trains else (run(outputs), None)
    return result, _by_rows(structure, gradients)


def _pull(
    function: ModuleFunction, structure: Structure, _: None, weights: Tensors, buffers: Tensors, inputs: Any
) -> Tensors:
    """The weights' gradients from outside the chain. `inputs` is (batch, its outputs, its carries' gradients)."""

    def objective(module: Any, inputs: Any) -> Array:
        batch, outputs, gradients = inputs
        loss, recorder = _record(function, structure, module, batch, outputs)
        carries = [_split(part)[0] for part in _cut(structure, recorder.inputs)[0]]
        # Its gradient is the loss's, plus what came back through the chain.
        return loss + sum(jax.tree.leaves(jax.tree.map(lambda x, dx: (x * dx).sum(), carries, gradients)))

    return partitioned.differentiate(objective, structure, weights, buffers, inputs)[1]


def _stage(structure: Structure, chain: _Chain, last: bool, held: Any, shared: Inputs, slots: Tensors, x: Carry) -> Any:
    weights, buffers = held
    whole = {name: jax.ShapeDtypeStruct(structure.shapes[name], structure.dtypes[name]) for name in weights}

    def plain(whole: Tensors, buffers: Tensors, x: Carry, shared: Inputs) -> list[Array]:
        return _through(chain.calls, whole | buffers, x[0], x[1] | shared)

    others = buffers, _by_rows(structure, x), shared
    y = partitioned.run_traced(structure, jax.make_jaxpr(plain)(whole, *others), weights, slots, others)
    return _by_rows(structure, y if last else (y, x[1]))


_forward = jax.jit(_stage, static_argnums=(0, 1, 2))


@partial(jax.jit, static_argnums=(0, 1, 2))
def _backward(structure: Structure, chain: _Chain, last: bool, held: Any, shared: Inputs, x: Carry, dy: Any) -> Any:
    trained = {name: weight for name, weight in held[0].items() if name in chain.used}
    slots = {name: jnp.zeros(x.shape, zero.gradient_dtype(x, structure.plan)) for name, x in trained.items()}
    y, pull = jax.vjp(partial(_stage, structure, chain, last, held, shared), slots, x)
    gradients, dx = pull(dy)
    shardings = jax.tree.map(structure.sharding, structure.specs(gradients, 2))
    return lax.with_sharding_constraint(gradients, shardings), y if last else None, _by_rows(structure, dx)


class _ModulePasses:
    """See `schedule.Passes`."""

    def __init__(self, structure: Structure, stage: int, chain: _Chain, weights: Tensors, buffers: Tensors) -> None:
        own, last = structure.stages[stage], stage == len(structure.stages) - 1
        calls = chain.calls[own.blocks.start : None if last else own.blocks.stop]
        names = {name for call in calls for name in call.variables}
        held = [{name: values[name] for name in names & values.keys()} for values in (weights, buffers)]
        structure = structure.on_rank(own.rank)
        self._fixed = structure, _Chain(calls, chain.used), last, move(held, structure.mesh)
        self.gradients: Tensors = {}

    def forward(self, x: Carry, shared: Inputs) -> Any:
        return _forward(*self._fixed, shared, {}, x)

    def backward(self, x: Carry, shared: Inputs, dy: Any) -> tuple[Any, Carry]:
        gradients, y, dx = _backward(*self._fixed, shared, x, dy)
        self.gradients = add_up(self.gradients, gradients) if self.gradients else gradients
        return y, dx


class Chained:
    """A function of a module, and its compiled programs."""

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        self._enter, self._leave, self._pull = (
            jax.jit(partial(part, function), static_argnums=(0, 1)) for part in (_enter, _leave, _pull)
        )

    def _forward(self, structure: Structure, trains: bool, weights: Tensors, buffers: Tensors, batch: Any) -> Any:
        chain, parts = run_on_holders(self._enter, structure, trains, weights, buffers, batch)
        passes = [_ModulePasses(structure, stage, chain, weights, buffers) for stage in range(len(structure.stages))]
        flow = Flow(structure, passes, *zip(*parts, strict=True))
        flow.forward(keep=trains)
        outputs = move(flow.outputs, structure.mesh)
        result, seeds = run_on_holders(self._leave, structure, trains, weights, buffers, batch, outputs)
        return result, (chain, passes, flow, outputs, seeds)

    def call(self, structure: Structure, weights: Tensors, buffers: Tensors, inputs: Any) -> tuple[Any, Changes]:
        """The function's result, and the module's changes."""
        return self._forward(structure, False, weights, buffers, inputs)[0]

    def differentiate(
        self, structure: Structure, weights: Tensors, buffers: Tensors, batch: Any
    ) -> tuple[Array, Tensors, Changes]:
        """The loss, the gradients of the trainable weights that it used, and the module's changes."""
        (loss, changes), (chain, passes, flow, outputs, seeds) = self._forward(structure, True, weights, buffers, batch)
        flow.backward(seeds)
        inputs = batch, outputs, flow.input_gradients
        outside = run_on_holders(self._pull, structure, None, weights, buffers, inputs)
        gradients = {name: x for name, x in outside.items() if name in chain.used}
        for stage in passes:
            gradients = add_gradients(structure, gradients, stage.gradients)
        return loss, gradients, changes


call = Chained(partitioned.forward).call
