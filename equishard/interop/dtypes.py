"""The dtypes that both frameworks have, and the errors for all others."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from equishard.errors import EquishardError

_NAMES = (
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)
DTYPES: dict[torch.dtype, np.dtype] = {getattr(torch, name): jnp.dtype(name) for name in _NAMES}
_TO_TORCH = {theirs: ours for ours, theirs in DTYPES.items()}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in DTYPES:
        raise EquishardError(f"JAX has no dtype like {dtype}. Convert the tensor to one of: {', '.join(_NAMES)}.")
    return DTYPES[dtype]


def jax_dtype(dtype: torch.dtype) -> np.dtype:
    """The same dtype in JAX. Raises if JAX would silently use a narrower one."""
    same = numpy_dtype(dtype)
    if (narrow := jax.dtypes.canonicalize_dtype(same)) != same:
        raise EquishardError(
            f"This tensor is {same}, which JAX would silently turn into {narrow}. Set JAX_ENABLE_X64=1, call "
            f'jax.config.update("jax_enable_x64", True), or convert it with .to(torch.{narrow}).'
        )
    return same


def torch_dtype(dtype: Any) -> torch.dtype:
    if dtype not in _TO_TORCH:
        remedy = "jax.random.key_data" if jnp.issubdtype(dtype, jax.dtypes.prng_key) else ".astype"
        raise EquishardError(f"torch has no dtype like JAX's {dtype}. Convert the array with {remedy}.")
    return _TO_TORCH[dtype]


def narrow_indices(tensor: Tensor) -> Tensor:
    """Without JAX's x64 mode, torch's int64 labels and indices as int32. Raises if that would change a value."""
    if tensor.dtype != torch.int64 or jax.dtypes.canonicalize_dtype(np.int64) == np.int64:
        return tensor
    if not torch.equal(narrow := tensor.int(), tensor):
        raise EquishardError(
            f"An int64 tensor holds {tensor[narrow != tensor][0]}, which does not fit JAX's int32. "
            "Set JAX_ENABLE_X64=1."
        )
    return narrow


def is_differentiable(array: Any) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)


def tensor_bytes(tensor: Tensor) -> np.ndarray:
    """A tensor's elements on the host, as flat bytes. numpy cannot take bfloat16 from torch, but it can view these."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def tensor_from_bytes(data: Any, shape: tuple[int, ...], dtype: Any) -> Tensor:
    """A new CPU tensor with the elements in the array `data`, of the numpy dtype `dtype`."""
    tensor = torch.empty(shape, dtype=torch_dtype(dtype), device="cpu")
    tensor_bytes(tensor)[:] = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
    return tensor
