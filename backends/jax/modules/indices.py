"""Gives every gather and scatter of a program 32-bit indices.

XLA pads a scatter's indices with an int32 where rows do not divide by the devices, and aborts the process if they have
another type. A gather's backward is a scatter with the same indices.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal

_LARGEST = 2**31 - 1


def with_int32_indices(value: Any) -> Any:
    """`value` is a program, or a parameter of one of its steps, which may hold further programs."""
    if isinstance(value, ClosedJaxpr):
        return value.replace(jaxpr=with_int32_indices(value.jaxpr))
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[new for step in value.eqns for new in _steps_for(step)])
    return tuple(map(with_int32_indices, value)) if type(value) is tuple else value


def _steps_for(step: JaxprEqn) -> list[JaxprEqn]:
    if not step.primitive.name.startswith(("gather", "scatter")):
        return [step.replace(params={name: with_int32_indices(value) for name, value in step.params.items()})]
    table, indices, *updates = list[Any](step.invars)
    if isinstance(indices, Literal) or indices.aval.dtype == jnp.int32 or max(table.aval.shape, default=0) > _LARGEST:
        return [step]
    (cast,) = jax.make_jaxpr(_to_int32)(indices.aval).jaxpr.eqns
    return [cast.replace(invars=[indices]), step.replace(invars=[table, *cast.outvars, *updates])]


@jax.jit
def _to_int32(indices: Array) -> Array:
    """An index that is out of bounds stays so."""
    limits = jnp.iinfo(indices.dtype)
    return jnp.clip(indices, max(limits.min, -_LARGEST), min(limits.max, _LARGEST)).astype(jnp.int32)
