"""Between torch tensors and the numpy arrays of the checkpoint format. On the CPU, both ways share memory."""

import numpy as np
import torch

from equishard.checkpoint import Lazy
from equishard.checkpoint.files import DTYPES
from equishard.errors import EquishardError
from equishard.layout import Box

_TO_NUMPY = {getattr(torch, dtype.name): dtype for dtype in DTYPES.values()}
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    if dtype not in _TO_NUMPY:
        raise EquishardError(f"A checkpoint cannot hold a tensor of {dtype}. Convert it first.")
    return _TO_NUMPY[dtype]


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    return getattr(torch, dtype.name)


def to_array(tensor: torch.Tensor) -> np.ndarray:
    dtype = numpy_dtype(tensor.dtype)
    return tensor.detach().to_dense().cpu().resolve_conj().view(_BITS[dtype.itemsize]).numpy().view(dtype)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(torch_dtype(array.dtype))


def lazy(tensor: torch.Tensor) -> Lazy:
    """A tensor on any device, which comes to the host only as it is read."""

    def fill(box: Box, out: np.ndarray) -> None:
        np.copyto(out, to_array(tensor[box.slices()]), casting="unsafe")

    return Lazy(tuple(tensor.shape), numpy_dtype(tensor.dtype), fill)
