"""A user's `nnx` module under a plan: the plain program on the global batch, which XLA partitions over the mesh.

The module's code runs unchanged, on arrays of their whole shapes. So batch statistics, dropout masks, other state and
the loss are those of the unsharded module, whatever it computes. We only say where rows, weights and gradients are.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, Jaxpr, primitives
from jax.sharding import PartitionSpec

from equishard.backends.jax.batch import check_loss, check_rows, row_specs
from equishard.backends.jax.modules.gathering import Placement, Ungathered, evaluate, gather
from equishard.backends.jax.modules.graph import Graph, take_apart
from equishard.backends.jax.modules.indices import with_int32_indices
from equishard.backends.jax.parallel import zero
from equishard.backends.jax.parallel.collectives import BATCH, with_own_losses
from equishard.backends.jax.structure import Structure
from equishard.errors import EquishardError
from equishard.mesh import AXES

Tensors = dict[str, Array]
ModuleFunction = Callable[[Any, Any], Any]


class Changes(NamedTuple):
    """What a forward may change.

    Attributes:
        graph, buffers: the module's graph and all its buffers.
        weights: the stored form of the weights that it rewrote.
        counts: the values of `random_counts(inputs)`.
    """

    graph: Graph
    buffers: Tensors
    weights: Tensors
    counts: list[Array]


def random_counts(inputs: Any) -> list[nnx.RngCount]:
    """The counters of the random streams among the inputs. They must advance, or every call draws the same numbers."""
    leaves = jax.tree.leaves(inputs, is_leaf=lambda x: isinstance(x, nnx.RngCount))
    return [leaf for leaf in leaves if isinstance(leaf, nnx.RngCount)]


class Program:
    """`function(module, inputs)`, traced on whole weights."""

    def __init__(self, function: ModuleFunction, structure: Structure, buffers: Tensors, inputs: Any) -> None:
        graph = structure.module
        assert isinstance(graph, Graph)

        def plain(weights: Tensors, buffers: Tensors, inputs: Any) -> Any:
            module = graph.build(weights | buffers)
            result = function(module, inputs)
            after, values = take_apart(module, graph)
            counts = [count[...] for count in random_counts(inputs)]
            return {name: values.pop(name) for name in weights}, after, values, counts, result

        def by_rows(x: Array) -> Array:
            return lax.with_sharding_constraint(x, structure.sharding(row_specs(x))) if x.size else x

        self.structure, self.others = structure, (buffers, jax.tree.map(by_rows, inputs))
        self.whole = {name: jax.ShapeDtypeStruct(x, structure.dtypes[name]) for name, x in structure.shapes.items()}
        self.traced, shapes = jax.make_jaxpr(plain, return_shape=True)(self.whole, *self.others)
        self.outputs, jaxpr = jax.tree.structure(shapes), self.traced.jaxpr
        # The weights lead both the inputs and the outputs, in the order of their names.
        self.rewritten = [name for index, name in enumerate(sorted(self.whole)) if _passed_on(jaxpr, index) != index]

    def _evaluate(self, weights: dict[str, Any]) -> Any:
        inputs = [*(weights[name] for name in sorted(weights)), *jax.tree.leaves(self.others)]
        return evaluate(self.traced, *inputs)

    def run(self, weights: Tensors, grad_slots: Tensors) -> tuple[Any, Changes]:
        """The function's result on the stored `weights`, whose gradients reach `grad_slots`."""
        structure, stage = self.structure, self.structure.plan.zero
        outputs = run_traced(structure, self.traced, weights, grad_slots, self.others, ungathered=len(weights))
        after, graph, buffers, counts, result = jax.tree.unflatten(self.outputs, outputs)

        def store(name: str) -> Array:
            whole = gather(after[name]).astype(structure.dtypes[name])
            return _placement(structure, name).constrain(structure.layouts[name].store(whole), stage == 3)

        buffers = lax.with_sharding_constraint(buffers, structure.sharding())
        return result, Changes(graph, buffers, {name: store(name) for name in self.rewritten}, counts)

    def used(self, names: Collection[str]) -> list[str]:
        """Those of `names` that the loss, the last output, has a gradient for. In torch, the others' is None."""

        def backward(cotangent: Array, trained: Tensors, frozen: Tensors) -> Tensors:
            loss, pull = jax.vjp(lambda trained: self._evaluate(trained | frozen)[-1], trained)
            return pull(cotangent.astype(jnp.result_type(loss)))[0]

        trained, frozen = ({k: x for k, x in self.whole.items() if (k in names) == side} for side in (True, False))
        jaxpr = jax.make_jaxpr(backward)(1.0, trained, frozen).jaxpr
        reached = {id(jaxpr.invars[0])}
        for step in jaxpr.eqns:
            if any(id(var) in reached for var in step.invars):
                reached.update(map(id, step.outvars))
        return [name for name, var in zip(sorted(trained), jaxpr.outvars, strict=True) if id(var) in reached]


def _placement(structure: Structure, name: str) -> Placement:
    return Placement(structure.layouts[name], structure.mesh, structure.plan.zero)


def run_traced(
    structure: Structure, traced: ClosedJaxpr, weights: Tensors, grad_slots: Tensors, others: Any, ungathered: int = 0
) -> list[Any]:
    """The outputs of a trace of (whole weights, `others`) on the stored `weights`. The first few stay `ungathered`."""
    held = [Ungathered(weights[name], grad_slots.get(name), _placement(structure, name)) for name in sorted(weights)]
    # Biases and norms are too small to be worth a second gather.
    held = [x if structure.plan.zero == 3 and x.stored.ndim > 1 else gather(x) for x in held]
    outputs = evaluate(with_int32_indices(traced), *held, *jax.tree.leaves(others))
    return [*outputs[:ungathered], *map(gather, outputs[ungathered:])]


def _passed_on(jaxpr: Jaxpr, output: int) -> int | None:
    """The input that `jaxpr` returns unchanged as this output. flax's transforms return all of a module's variables."""
    var = jaxpr.outvars[output]
    for step in reversed(jaxpr.eqns):
        if not any(var is made for made in step.outvars):
            continue
        if step.primitive not in (primitives.jit_p, primitives.remat_p):
            return None
        inner = step.params["jaxpr"]
        source = _passed_on(
            inner.jaxpr if isinstance(inner, ClosedJaxpr) else inner, list(map(id, step.outvars)).index(id(var))
        )
        if source is None:
            return None
        var = step.invars[source]
    return next((index for index, given in enumerate(jaxpr.invars) if given is var), None)


def checked(loss_fn: ModuleFunction, module: Any, batch: Any) -> Array:
    return check_loss(loss_fn(module, batch))


def differentiate(
    loss_fn: ModuleFunction, structure: Structure, weights: Tensors, buffers: Tensors, batch: Any
) -> tuple[Array, Tensors, Changes]:
    """Inside `jit`: the loss, the gradients of the trainable weights that it used, and the module's changes."""
    program = _trace(partial(checked, loss_fn), structure, buffers, batch, averaged=True)
    names, plan = program.used(structure.trainable), structure.plan
    slots = {name: jnp.zeros(weights[name].shape, zero.gradient_dtype(weights[name], plan)) for name in names}
    shardings = jax.tree.map(structure.sharding, structure.specs(names, 2))
    (loss, changes), gradients = jax.value_and_grad(partial(program.run, weights), has_aux=True)(slots)
    return loss, lax.with_sharding_constraint(gradients, shardings), changes


def _trace(function: ModuleFunction, structure: Structure, buffers: Tensors, inputs: Any, averaged: bool) -> Program:
    try:
        return Program(function, structure, buffers, inputs)
    except NameError as error:
        if not any(f"unbound axis name: {axis}" in str(error) for axis in AXES):
            raise
    return Program(partial(_on_each_device, function, structure, averaged), structure, buffers, inputs)


def _on_each_device(function: ModuleFunction, structure: Structure, averaged: bool, module: Any, batch: Any) -> Any:
    """Code that names a mesh axis is written for one device's rows, and runs there.

    Its results are `averaged` over the devices, or else joined by rows.
    """
    graph, values = take_apart(module)
    if len(values) > len(graph.parameters):
        raise EquishardError(
            "The loss or the module names a mesh axis, but a module with state runs on the global batch, where sums "
            "and statistics already cover all devices. Remove the collective, or the layer's axis_name."
        )
    check_rows(batch, structure.plan.mesh.size(*BATCH))

    def on_device(weights: Tensors, batch: Any) -> Any:
        result = with_own_losses(lambda: function(graph.build(weights), batch))
        return lax.pmean(result, AXES) if averaged else result

    outputs = PartitionSpec() if averaged else PartitionSpec(BATCH)
    return structure.on_devices(on_device, (PartitionSpec(), row_specs(batch)), outputs)(values, batch)


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Flag:
    value: bool | str


def hide_flags(inputs: Any) -> Any:
    """Make Python's booleans and strings constants of the trace, so that a module can branch on `train=False`."""
    return jax.tree.map(lambda x: _Flag(x) if isinstance(x, bool | str) else x, inputs)


def forward(module: Any, inputs: Any) -> Any:
    """`module(*args, **kwargs)`. `inputs` is `hide_flags((args, kwargs))`."""
    args, kwargs = jax.tree.map(
        lambda x: x.value if isinstance(x, _Flag) else x, inputs, is_leaf=lambda x: isinstance(x, _Flag | nnx.Variable)
    )
    return module(*args, **kwargs)


@partial(jax.jit, static_argnums=0)
def call(structure: Structure, weights: Tensors, buffers: Tensors, inputs: Any) -> tuple[Any, Changes]:
    """`forward` and the module's changes."""
    return _trace(forward, structure, buffers, inputs, averaged=False).run(weights, {})


@partial(jax.jit, static_argnums=0)
def edit_masters(structure: Structure, masters: Tensors, weights: Tensors) -> Tensors:
    """The masters of `weights` that a forward rewrote. An element that kept its value keeps its low bits."""
    edited = {
        name: jnp.where(masters[name].astype(x.dtype) == x, masters[name], x)
        for name, x in weights.items()
        if name in masters
    }
    return lax.with_sharding_constraint(edited, jax.tree.map(structure.sharding, structure.specs(edited, 1)))
