"""Moves arrays between pipeline ranks, and runs programs whose inputs lie on several.

A compiled program runs on one mesh, and each pipeline rank has its own. So whatever crosses ranks is copied, from each
device to the one at the same place in the other mesh.
"""

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, jaxpr_as_fun
from jax.interpreters.partial_eval import dce_jaxpr
from jax.sharding import NamedSharding, PartitionSpec

from equishard.backends.jax.counting import counted, note
from equishard.backends.jax.parallel.elementwise import parameter_in
from equishard.backends.jax.structure import Structure

Tensors = dict[str, Array]


def move(tree: Any, mesh: jax.sharding.Mesh) -> Any:
    """The arrays of `tree` on `mesh`, sharded as they were. This does not wait for them."""

    def target(x: Any) -> NamedSharding:
        sharding = getattr(x, "sharding", None)
        return NamedSharding(mesh, sharding.spec if isinstance(sharding, NamedSharding) else PartitionSpec())

    return jax.device_put(tree, jax.tree.map(target, tree))


def by_rank(structure: Structure, tensors: Mapping[str, Array]) -> dict[int, Tensors]:
    """`tensors`, grouped by the pipeline rank that holds the weight of the same name."""
    groups: dict[int, Tensors] = {}
    for name, x in tensors.items():
        groups.setdefault(structure.holders[name], {})[name] = x
    return groups


def add_gradients(structure: Structure, total: Tensors, gradients: Tensors) -> Tensors:
    """The sum by name, on the ranks that hold the weights. It takes over the memory of `total`."""
    total = dict(total)
    for rank, own in by_rank(structure, gradients).items():
        own = move(own, structure.meshes[rank]) if structure.stages else own
        earlier = {name: total[name] for name in own if name in total}
        total |= own | (add_up(earlier, own) if earlier else {})
    return total


@partial(jax.jit, donate_argnums=0)
def add_up(total: Tensors, gradients: Tensors) -> Tensors:
    """The sum by name, on one rank. It takes over the memory of `total`."""
    return {name: jnp.add(x, gradients[name]) for name, x in total.items()}


def run_on_holders(function: Any, structure: Structure, setting: Any, *inputs: Any, donated: int = 0) -> Any:
    """`function(structure, setting, *inputs)`, a jitted function of all weights, such as an optimizer's update.

    Each pipeline rank runs the part of the trace that leads to the outputs of its own weights, and the first rank also
    that of the outputs that belong to no weight. A rank gets copies of the other ranks' inputs that its part reads. For
    most optimizers those are only scalars. The first `donated` inputs give up their memory.
    """
    if not structure.stages:
        return counted(function, structure, setting, *inputs)
    leaves = jax.tree.leaves(inputs)
    abstract = jax.tree.map(_abstract, inputs)
    donors = dict(enumerate(_holders(structure, inputs[:donated])))
    parts = []
    for rank, mesh in enumerate(structure.meshes):
        traced = function.trace(structure.on_rank(rank), setting, *abstract)
        wanted = [holder == rank for holder in _holders(structure, traced.out_info)]
        if any(wanted):
            jaxpr, read = dce_jaxpr(traced.jaxpr.jaxpr, wanted)
            note(structure.on_rank(rank), traced.jaxpr.jaxpr)
            given = {index: leaves[index] for index in itertools.compress(itertools.count(), read)}
            given = move(given, mesh)
            own = {index: given.pop(index) for index in list(given) if donors.get(index) == rank}
            parts.append((wanted, partial(_run, jaxpr, traced.jaxpr.consts, own, given)))
    results: dict[int, Array] = {}
    for wanted, run in parts:  # only now, when all copies have started, may a rank give up its inputs
        results.update(zip(itertools.compress(itertools.count(), wanted), run(), strict=True))
    return jax.tree.unflatten(jax.tree.structure(traced.out_info), [results[index] for index in sorted(results)])


def _abstract(x: Any) -> jax.ShapeDtypeStruct:
    kind = jax.typeof(x)
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _holders(structure: Structure, tree: Any) -> list[int]:
    names = (parameter_in(structure, path) for path, _ in jax.tree.leaves_with_path(tree))
    return [0 if name is None else structure.holders[name] for name in names]


@partial(jax.jit, static_argnums=0, donate_argnums=2)
def _run(jaxpr: Jaxpr, constants: Sequence[Any], own: dict[int, Array], others: dict[int, Array]) -> Any:
    return jaxpr_as_fun(ClosedJaxpr(jaxpr, constants))(*(x for _, x in sorted((own | others).items())))
