"""Counts what the first device sends, from the collectives in the trace of each program that runs."""

import functools
import math
from collections import Counter
from typing import Any

from jax.extend.core import Jaxpr, jaxprs_in_params

from equishard.backends.jax.structure import Structure
from equishard.mesh import AXES, Mesh

_GROUPS = {  # as the torch backend names them; of two with the same ranks, the first
    "shard": ("data", "sequence"),
    "tensor": ("tensor",),
    "replica": ("replica",),
    "sequence": ("sequence",),
    "batch": ("replica", "data"),
    "tokens": ("replica", "data", "sequence"),
    "model": ("sequence", "tensor"),
    "world": AXES,
}
_COLLECTIVES = {"psum": "all_reduce", "pmax": "all_reduce", "ppermute": "permute"} | {
    name: name for name in ("all_gather", "reduce_scatter", "all_to_all")
}

Counts = Counter[tuple[str, str, int]]
"""Calls by collective, group and bytes sent."""


def counted(program: Any, structure: Structure, *inputs: Any) -> Any:
    """`program(structure, *inputs)`, for a jitted one."""
    note(structure, program.trace(structure, *inputs).jaxpr.jaxpr)
    return program(structure, *inputs)


def note(structure: Structure, jaxpr: Jaxpr) -> None:
    for (collective, group, sent), calls in _count(jaxpr, structure.plan.mesh).items() if not structure.rank else ():
        structure.traffic.add(collective, group, sent, calls)


@functools.lru_cache(256)
def _count(jaxpr: Jaxpr, mesh: Mesh) -> Counts:
    found = Counts()
    for equation in jaxpr.eqns:
        inner = [_count(one, mesh) for one in jaxprs_in_params(equation.params)]
        for counts in [max(inner, key=Counter.total)] if equation.primitive.name == "cond" else inner:
            found.update({key: calls * equation.params.get("length", 1) for key, calls in counts.items()})
        if collective := _COLLECTIVES.get(equation.primitive.name):
            found.update(_collective(collective, equation, mesh))
    return found


def _collective(collective: str, equation: Any, mesh: Mesh) -> Counts:
    """Bytes are those of a ring."""
    named = equation.params.get("axes", equation.params.get("axis_name"))
    axes = _in_use(mesh, named if isinstance(named, tuple) else (named,))
    subsets = equation.params.get("axis_index_groups")
    ranks = len(subsets[0]) if subsets else math.prod(map(mesh.size, axes))
    if ranks == 1:
        return Counts()
    group = next((name for name, own in _GROUPS.items() if _in_use(mesh, own) == axes), " × ".join(sorted(axes)))
    if collective == "all_to_all":
        group = "sequence" if axes == {"sequence"} and not subsets else "expert"
    given = sum(one.aval.size * one.aval.dtype.itemsize for one in equation.invars)
    laps = {"all_reduce": 2, "all_gather": ranks}.get(collective, 1)
    return Counts({(collective, group, given if collective == "permute" else laps * given * (ranks - 1) // ranks): 1})


def _in_use(mesh: Mesh, axes: tuple[str, ...]) -> set[str]:
    return {axis for axis in axes if axis != "pipeline" and mesh.size(axis) > 1}
