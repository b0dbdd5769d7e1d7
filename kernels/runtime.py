"""What every kernel module shares: Triton if it is installed, and the choice between a kernel and its reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = tl = None

DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which values of `dtype` are computed and added up."""
    return torch.promote_types(dtype, torch.float32)


def supported(device: torch.device) -> bool:
    """Whether the kernels run on `device`: Triton is installed, and the GPU is AMD's, or Ampere or later."""
    if triton is None or device.type != "cuda":
        return False
    return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)


def use_triton(fused: bool, first: Tensor, *others: Tensor | None) -> bool:
    """Whether an operation on these tensors runs as a kernel rather than as its reference."""
    tensors = [first, *(tensor for tensor in others if tensor is not None)]
    if any(hasattr(type(tensor), "map_piece") for tensor in tensors):  # a part has no memory of its own
        return False
    return fused and supported(first.device) and all(tensor.dtype in DTYPES and tensor.numel() for tensor in tensors)


def jit(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """`triton.jit`, with no new compilation for a new value or alignment of the arguments named in `varying`.

    Triton reads a kernel's annotations: `int` makes an argument 32 bits wide, so strides are `tl.int64`.
    """
    return triton.jit(do_not_specialize=varying) if triton else lambda function: function


def launch(kernel: Any, programs: int, first: Tensor, *args: Any, **constants: Any) -> None:
    """Run `kernel` on the current stream of `first`'s GPU. Grids have one axis, as the others end at 65,535."""
    with torch.cuda.device_of(first):
        kernel[(programs,)](first, *args, **constants)


def cdiv(size: int, block: int) -> int:
    """The number of blocks that cover `size`."""
    return -(-size // block)


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def dense_rows(tensor: Tensor) -> Tensor:
    """`tensor` with a unit stride in its last dimension, copied only if it has another."""
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def as_rows(tensor: Tensor) -> Tensor:
    """`tensor` as a matrix with dense rows: a view wherever its strides allow one."""
    return dense_rows(tensor.reshape(-1, tensor.shape[-1]))


@jit()
def tanh(x: tl.tensor) -> tl.tensor:
    """tanh within a kernel, to an absolute error of a few 1e-7, from one exponential."""
    return 1 - 2 / (tl.exp2(x * 2.8853900817779268) + 1)
