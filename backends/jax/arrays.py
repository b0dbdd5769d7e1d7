"""Small array helpers that keep precision explicit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from equishard.errors import EquishardError


def wide(dtype: Any) -> np.dtype:
    """The dtype of sums: float32, or float64 for float64."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def check_dtype(dtype: Any) -> np.dtype:
    """`dtype`, if JAX really computes in it."""
    if dtype == np.float64 and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise EquishardError(
            "These values are float64, which JAX would silently round to float32. "
            'Set JAX_ENABLE_X64=1, call jax.config.update("jax_enable_x64", True), or convert them to float32.'
        )
    return np.dtype(dtype)


def product(formula: str, a: Array, b: Array) -> Array:
    """An einsum in `b`'s dtype with a wide result. Accelerators would round float32 operands by default."""
    return jnp.einsum(formula, a.astype(b.dtype), b, precision="highest", preferred_element_type=wide(b.dtype))


def pad_to(x: Array, dim: int, length: int, fill: Any = 0) -> Array:
    """`x` with `fill` appended along `dim`, up to `length`."""
    if x.shape[dim] == length:
        return x
    return jnp.pad(x, [(0, length - n if d == dim else 0) for d, n in enumerate(x.shape)], constant_values=fill)


def to_chunks(x: Array, chunk: int, fill: Any = 0) -> Array:
    """[rows, tokens, ...] → [chunks, rows, chunk, ...]; the last chunk is padded with `fill`."""
    count = -(-x.shape[1] // chunk)
    return pad_to(x, 1, count * chunk, fill).reshape(x.shape[0], count, chunk, *x.shape[2:]).swapaxes(0, 1)


def from_chunks(x: Array, tokens: int) -> Array:
    """The inverse of `to_chunks`."""
    return x.swapaxes(0, 1).reshape(x.shape[1], -1, *x.shape[3:])[:, :tokens]
