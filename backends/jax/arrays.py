"""Small array helpers that keep precision explicit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array

from equishard.errors import EquishardError


def accumulation_dtype(dtype: Any) -> np.dtype:
    """The dtype in which to accumulate values of `dtype`: float64 for float64, otherwise float32."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def check_dtype(dtype: Any) -> np.dtype:
    """Return `dtype`, or raise if JAX would silently compute in a narrower one."""
    if dtype == np.float64 and jax.dtypes.canonicalize_dtype(np.float64) != np.float64:
        raise EquishardError(
            "These values are float64, which JAX would silently round to float32. "
            'Set JAX_ENABLE_X64=1, call jax.config.update("jax_enable_x64", True), or convert them to float32.'
        )
    return np.dtype(dtype)


def precise_einsum(formula: str, a: Array, b: Array) -> Array:
    """An einsum in `b`'s dtype, accumulated in at least float32. By default, accelerators round float32 operands."""
    return jnp.einsum(
        formula, a.astype(b.dtype), b, precision="highest", preferred_element_type=accumulation_dtype(b.dtype)
    )


def pad_to(x: Array, dim: int, length: int, fill: Any = 0) -> Array:
    """`x` with `fill` appended along `dim`, up to `length`."""
    if x.shape[dim] == length:
        return x
    return jnp.pad(x, [(0, length - n if d == dim else 0) for d, n in enumerate(x.shape)], constant_values=fill)


def to_chunks(x: Array, chunk: int, fill: Any = 0) -> Array:
    """Cut the tokens of `x` into chunks. The last chunk is padded with `fill`."""
    count = -(-x.shape[1] // chunk)
    padded = pad_to(x, 1, count * chunk, fill)
    return rearrange(padded, "rows (chunks chunk) ... -> chunks rows chunk ...", chunk=chunk)


def from_chunks(x: Array, tokens: int) -> Array:
    """The inverse of `to_chunks`."""
    return rearrange(x, "chunks rows chunk ... -> rows (chunks chunk) ...")[:, :tokens]
