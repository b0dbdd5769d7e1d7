"""Runs a traced module on sharded weights. At stage 3, each weight is gathered by the operation that reads it.

The module is traced once with whole weights, and `evaluate` replays that jaxpr. An operation that reads a weight
gathers it, and saves only the shard. Its backward gathers the weight again, and reduces the gradient at once. The
operation is not recomputed unless its backward needs its result, which a matmul's or a convolution's does not.
"""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, primitives
from jax.sharding import NamedSharding

from equishard.backends.jax.parallel.layout import Layout


@dataclass(frozen=True)
class Placement:
    """Where a weight is stored, and the ZeRO stage."""

    layout: Layout
    mesh: jax.sharding.Mesh
    stage: int

    def constrain(self, stored: Array, sharded: bool) -> Array:
        return lax.with_sharding_constraint(stored, NamedSharding(self.mesh, self.layout.spec(sharded)))


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Ungathered:
    """A stored weight. Its gradient goes to `grad_slot`, as in `zero.py`; a frozen weight has none.

    `pending` holds the operations on this weight alone, such as a cast or a transpose. They wait for the gather.
    """

    stored: Array
    grad_slot: Array | None
    placement: Placement = field(metadata={"static": True})
    pending: tuple[Callable[[Array], Array], ...] = field(default=(), metadata={"static": True})


def _whole(placement: Placement, stored: Array) -> Array:
    # Without the first constraint, XLA may move the gather up to where the weight comes from.
    return placement.layout.whole(placement.constrain(placement.constrain(stored, placement.stage == 3), False))


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _use(placement: Placement, dtype: Any, stored: Array, grad_slot: Array) -> Array:
    return _whole(placement, stored)


def _reduce(placement: Placement, dtype: Any, _: None, gradient: Array) -> tuple[None, Array]:
    return None, placement.constrain(placement.layout.store(gradient.astype(dtype)), placement.stage >= 2)


_use.defvjp(lambda *arguments: (_use(*arguments), None), _reduce)


def gather(value: Any) -> Any:
    """An `Ungathered` weight in its whole shape, still split over the tensor ranks. Other values pass through."""
    if not isinstance(value, Ungathered):
        return value
    if value.grad_slot is None:
        whole = _whole(value.placement, value.stored)
    else:
        whole = _use(value.placement, value.grad_slot.dtype, value.stored, value.grad_slot)
    for operation in value.pending:
        whole = operation(whole)
    return whole


def evaluate(traced: ClosedJaxpr, *inputs: Any) -> list[Any]:
    """The outputs of `traced`. Inputs and outputs may be `Ungathered`."""
    jaxpr = traced.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*traced.consts, *inputs], strict=True))

    def read(var: Any) -> Any:
        return var.val if isinstance(var, Literal) else values[var]

    for step in jaxpr.eqns:
        values.update(zip(step.outvars, _run(step, [read(var) for var in step.invars]), strict=True))
    return [read(var) for var in jaxpr.outvars]


def _bind(step: JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    with step.ctx.manager:
        results = step.primitive.bind(*inputs, **step.primitive.get_bind_params(step.params))
    return list(results) if step.primitive.multiple_results else [results]


def _run(step: JaxprEqn, inputs: list[Any]) -> Sequence[Any]:
    weights, params = [index for index, x in enumerate(inputs) if isinstance(x, Ungathered)], step.params
    if not weights:
        return _bind(step, inputs)
    if step.primitive is primitives.jit_p:
        return evaluate(params["jaxpr"], *inputs)
    if step.primitive is primitives.remat_p:
        body = partial(evaluate, ClosedJaxpr(params["jaxpr"], ()))
        return jax.checkpoint(body, policy=params["policy"])(*inputs)
    if step.primitive is primitives.scan_p and any(
        map(_is_stack, inputs[params["num_consts"] + params["num_carry"] :])
    ):
        return _scan_layers(step, inputs)
    if sum(not isinstance(var, Literal) for var in step.invars) == len(step.outvars) == 1 and not step.effects:
        (index,) = weights
        before, after = inputs[:index], inputs[index + 1 :]
        pending = (*inputs[index].pending, lambda whole: _bind(step, [*before, whole, *after])[0])
        return [dataclasses.replace(inputs[index], pending=pending)]
    return _run_gathered(step, inputs, inputs[weights[0]].placement.mesh.devices.flat[0].platform)


def _run_gathered(step: JaxprEqn, inputs: list[Any], platform: str) -> Sequence[Any]:
    """One operation with the gathers of its weights, in forward and again in backward."""
    leaves, tree = jax.tree.flatten(inputs)

    def operation(*leaves: Any) -> Sequence[Any]:
        return _bind(step, [gather(x) for x in jax.tree.unflatten(tree, leaves)])

    def pull_back(varied: dict[int, Array], fixed: dict[int, Array], cotangents: dict[int, Array]) -> Any:
        def results(varied: dict[int, Array]) -> dict[int, Array]:
            outputs = operation(*(x for _, x in sorted((varied | fixed).items())))
            return {index: outputs[index] for index in cotangents}

        return jax.vjp(results, varied)[1](cotangents)[0]

    @jax.custom_vjp
    def run(*leaves: Any) -> Any:
        return when_ready(platform, operation, *leaves)

    def forward(*primals: Any) -> tuple[Any, Any]:
        saved = [{i: x.value for i, x in enumerate(primals) if x.perturbed == side} for side in (True, False)]
        return run(*(x.value for x in primals)), saved

    def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        given = {i: x for i, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}
        gradients = when_ready(platform, pull_back, *saved, given)
        return tuple(gradients.get(index) for index in range(len(leaves)))

    run.defvjp(forward, backward, symbolic_zeros=True)
    return run(*leaves)


def when_ready(platform: str, function: Callable[..., Any], *inputs: Any) -> Any:
    """`function(*inputs)`, of which nothing starts until all inputs exist. XLA would run all gathers at the start."""
    if platform != "cpu":
        return function(*lax.optimization_barrier(inputs))

    # The CPU compiler drops barriers before it schedules, but it schedules a branch as one unit. This one always runs.
    def never(*inputs: Any) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *inputs))

    return lax.cond(lax.optimization_barrier(True), function, never, *inputs)


def _is_stack(value: Any) -> bool:
    """True for a weight of which each device has a part of every layer."""
    return isinstance(value, Ungathered) and not value.pending and not value.placement.layout.axes(0)


def _scan_layers(step: JaxprEqn, inputs: list[Any]) -> list[Any]:
    """A scan over stacked layers, which slices their shards and gathers one layer in each iteration."""
    params = step.params
    first, last = params["num_consts"], params["num_consts"] + params["num_carry"]
    constants, carry = [gather(x) for x in inputs[:first]], [gather(x) for x in inputs[first:last]]

    def unstacked(weight: Ungathered) -> Ungathered:
        old = weight.placement.layout
        dim = None if old.dim is None else old.dim - 1
        layout = dataclasses.replace(old, shape=old.shape[1:], dim=dim, shard_dim=old.shard_dim - 1)
        return dataclasses.replace(weight, placement=dataclasses.replace(weight.placement, layout=layout))

    def body(carry: list[Any], layer: list[Any]) -> tuple[list[Any], list[Any]]:
        outputs = [gather(x) for x in evaluate(params["jaxpr"], *constants, *carry, *layer)]
        return outputs[: len(carry)], outputs[len(carry) :]

    layers = [unstacked(x) if _is_stack(x) else gather(x) for x in inputs[last:]]
    carry, outputs = lax.scan(body, carry, layers, params["length"], params["reverse"], params["unroll"])
    return [*carry, *outputs]
