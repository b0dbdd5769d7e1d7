"""Shows that a function treats each row alone, so that micro-batches cannot change its result.

The function is traced with a symbolic number of rows, so every array's shape tells where its rows are. Sample values
would miss a dependence that they happen to hide, such as one behind a gate that starts at zero.
"""

import math
from typing import Any

from jax.export import is_symbolic_dim
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from equishard.backends.jax.parallel.elementwise import POINTWISE

_BY_SHAPE = POINTWISE | frozenset(
    """acos argmax argmin asin atan atan2 broadcast_in_dim concatenate cosh dot_general dynamic_slice erf_inv erfc name
    reduce_and reduce_max reduce_min reduce_or reduce_precision reduce_prod reduce_sum sinh slice split squeeze stack
    tan transpose unstack""".split()  # noqa: SIM905
)
"""These cannot mix rows without changing the size of their dimension."""
_AXES = {"rev": "dimensions", "sort": "dimension", "iota": "dimension", "top_k": "axis"} | dict.fromkeys(
    ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"
)
"""These work along the dimensions in the given parameter."""
_CALLS = frozenset({"jit", "remat2", "checkpoint", "custom_jvp_call", "cond", "while", "scan"})


def mixing_operation(jaxpr: Jaxpr) -> str | None:
    """The name of the first operation that may mix rows, or read their number or order. None if there is none."""
    for step in jaxpr.eqns:
        if step.primitive.name in _CALLS and not is_symbolic_dim(step.params.get("length", 0)):
            if found := next(filter(None, map(mixing_operation, jaxprs_in_params(step.params))), None):
                return found
        elif not _keeps_rows(step):
            return step.primitive.name
    return None


def _row_dims(var: Any) -> list[int]:
    return [dim for dim, size in enumerate(var.aval.shape) if is_symbolic_dim(size)]


def _keeps_rows(step: JaxprEqn) -> bool:
    name, params = step.primitive.name, step.params
    # A custom gradient of a weight need not be a sum over the rows.
    if name in ("dim_as_value", "custom_vjp_call"):
        return False
    with_rows = [var for var in (*step.invars, *step.outvars) if _row_dims(var)]
    if not with_rows:
        return True
    if not all(len(_row_dims(var)) == 1 for var in (*with_rows, *step.outvars)):
        return False
    first: Any = with_rows[0]
    shapes = [(var.aval.shape, _row_dims(var)[0]) for var in with_rows]  # type: ignore[attr-defined]
    if name == "reshape":
        return params["dimensions"] is None and len({math.prod(shape[:dim]) for shape, dim in shapes}) == 1
    if len({shape[dim] for shape, dim in shapes}) > 1:
        return False
    (dim,) = _row_dims(first)
    if name in _AXES:
        along = params[_AXES[name]]
        return dim not in (along if isinstance(along, tuple) else (along,))
    if name == "pad":
        return params["padding_config"][dim] == (0, 0, 0)
    if name == "gather":
        return first is not step.invars[0] or dim not in params["dimension_numbers"].start_index_map
    if name == "conv_general_dilated":
        return not _row_dims(step.invars[1]) and dim == params["dimension_numbers"].lhs_spec[0]
    if name in ("reduce_window_sum", "reduce_window_max", "reduce_window_min"):
        return params["window_dimensions"][dim] == 1 and params["padding"][dim] == (0, 0)
    return name in _BY_SHAPE
