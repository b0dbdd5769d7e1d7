"""Applies a function written for full tensors, such as an optax update, to sharded ones.

An elementwise function runs directly on the shards. Any other function gets gathered tensors, so it is correct too. We
tell them apart by their jaxpr, because sample values would miss a clip that rarely applies or a rule that starts at
step 1000.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal
from jax.sharding import NamedSharding

from equishard.backends.jax.parallel.layout import Layout
from equishard.backends.jax.structure import Structure

POINTWISE = frozenset(
    """abs add add_any and cbrt ceil clamp convert_element_type copy cos div eq erf exp exp2 expm1 floor ge gt
    integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n sign sin sqrt
    square stop_gradient sub tanh xor""".split()  # noqa: SIM905
)
CALLS = frozenset({"jit", "cond", "custom_jvp_call"})


def parameter_in(structure: Structure, path: Sequence[Any]) -> str | None:
    """The parameter whose name is in the path of a state leaf."""
    names = [key.key for key in path if isinstance(key, jax.tree_util.DictKey) and key.key in structure.layouts]
    return names[-1] if names else None


def owner(structure: Structure, path: Sequence[Any], leaf: Any) -> str | None:
    """The parameter that a state leaf belongs to: its name is in the leaf's path, and its shape is the leaf's."""
    name = parameter_in(structure, path)
    return name if name is not None and structure.layouts[name].shape == leaf.shape else None


def find_layouts(structure: Structure, whole: Any) -> Any:
    """A leaf that belongs to a parameter gets that parameter's layout. All other leaves are replicated."""

    def layout(path: Sequence[Any], leaf: Any) -> Layout:
        name = owner(structure, path, leaf)
        return Layout(leaf.shape) if name is None else structure.layouts[name]

    return jax.tree.map_with_path(layout, whole)


def apply(structure: Structure, function: Callable[..., Any], layouts: tuple[Any, ...], *stored: Any) -> Any:
    """Inside `jit`: `function(*whole)` in stored form. `layouts` has a layout for each leaf of `stored`."""

    def abstract(shape: Callable[[Layout], Any]) -> Any:
        return jax.tree.map(lambda layout, x: jax.ShapeDtypeStruct(shape(layout), jnp.result_type(x)), layouts, stored)

    trace, result = jax.make_jaxpr(function, return_shape=True)(*abstract(lambda layout: layout.shape))
    outputs = find_layouts(structure, result)
    if _keeps_layouts(trace.jaxpr, jax.tree.leaves(layouts), jax.tree.leaves(outputs)):
        equations = list(_equations(trace))
        # A rule may also read a shape, as in x / x.size. Then the shards give another trace.
        if None not in equations and equations == _try_equations(function, abstract(lambda layout: layout.shard_shape)):
            return structure.on_devices(function, *jax.tree.map(Layout.spec, (layouts, outputs)))(*stored)
    result = jax.tree.map(Layout.store, outputs, function(*jax.tree.map(Layout.whole, layouts, stored)))
    shardings = jax.tree.map(lambda layout: NamedSharding(structure.mesh, layout.spec()), outputs)
    return jax.lax.with_sharding_constraint(result, shardings)


def _try_equations(function: Callable[..., Any], arguments: Any) -> list[Any] | None:
    try:
        return list(_equations(jax.make_jaxpr(function)(*arguments)))
    except (TypeError, ValueError):  # the function only accepts the full shapes
        return None


def _keeps_layouts(jaxpr: Jaxpr, inputs: list[Layout], outputs: list[Layout]) -> bool:
    """True if no operation mixes tensors of different layouts, and each output has the layout of its inputs."""
    known = {id(var): {layout} for var, layout in zip(jaxpr.invars, inputs, strict=True) if layout.shape}
    for step in jaxpr.eqns:
        met = set().union(*(known.get(id(var), set()) for var in step.invars))
        if len(met) > 1:
            return False
        known |= {id(var): met for var in step.outvars}
    return all(
        known.get(id(var), set()) <= {layout} and (not layout.shape or layout in inputs)
        for var, layout in zip(jaxpr.outvars, outputs, strict=True)
    )


def _equations(trace: ClosedJaxpr) -> Iterator[Any]:
    """Describe a jaxpr without its shapes. None marks an operation that is not elementwise."""
    jaxpr, numbers = trace.jaxpr, dict[int, int]()

    def describe(var: Any) -> Any:
        return _constant(var.val) if isinstance(var, Literal) else numbers.setdefault(id(var), len(numbers))

    yield from map(_constant, trace.consts)
    yield from map(describe, jaxpr.invars)
    for step in jaxpr.eqns:
        name = step.primitive.name
        yield from map(describe, (*step.invars, *step.outvars))
        if name in CALLS:
            inner = [value for value in jax.tree.leaves(step.params) if isinstance(value, ClosedJaxpr)]
            yield from (entry for called in inner for entry in _equations(called)) if inner else [None]
        elif name == "broadcast_in_dim" and not _ndim(step.invars[0]):
            yield name
        elif name in POINTWISE or not any(map(_ndim, (*step.invars, *step.outvars))):
            yield name, str({key: value for key, value in step.params.items() if "sharding" not in key})
        else:
            yield None
    yield from map(describe, jaxpr.outvars)


def _ndim(var: Any) -> int:
    return len(var.aval.shape)


def _constant(value: Any) -> str | None:
    return None if np.ndim(value) else repr(value)
