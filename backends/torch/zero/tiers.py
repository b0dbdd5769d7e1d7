"""Where a flat buffer lives: on the device, in host memory or in a file."""

import ctypes
import mmap
import os
import tempfile
import weakref

import torch
from torch import Tensor

from equishard.errors import EquishardError

_LARGE = 4 * 2**20  # bytes; such a buffer holds a whole huge page wherever it starts


def on_huge_pages(buffer: Tensor) -> Tensor:
    """Ask Linux for huge pages under a new, large host `buffer`. Faulting in small ones costs more than filling it."""
    if type(buffer) is Tensor and buffer.is_cpu and buffer.nbytes >= _LARGE and hasattr(mmap, "MADV_HUGEPAGE"):
        start = buffer.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(buffer.nbytes), mmap.MADV_HUGEPAGE)
    return buffer


class Tier:
    """`kind` is None (the device), "cpu" or "disk".

    A disk buffer is a mapped file with no name, so it is private to the process and gone when that ends, however
    it ends. Its space is claimed at once: a full disk is an error here rather than a bus error later.
    """

    def __init__(self, kind: str | None, device: torch.device, folder: str | None = None) -> None:
        self.kind, self.folder = kind, folder
        self.device = torch.device("cpu") if kind else device
        self._pin = kind == "cpu" and device.type == "cuda"
        # On a CPU, glibc leaves freed aligned blocks as holes in its heap, which would grow to the model's size.
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if (kind, device.type) == ("disk", "cpu") else None
        self._files: weakref.WeakValueDictionary[int, mmap.mmap] = weakref.WeakValueDictionary()

    def zeros(self, size: int, dtype: torch.dtype, travels: bool = False) -> Tensor:
        """A host buffer that `travels` to or from the device is pinned."""
        if self.kind != "disk":
            return torch.zeros(size, dtype=dtype, device=self.device, pin_memory=self._pin and travels)
        length = size * dtype.itemsize
        try:
            if self.folder:
                os.makedirs(self.folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=self.folder) as file:
                if hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, length)
                file.truncate(length)
                mapping = mmap.mmap(file.fileno(), length)
        except OSError as error:
            raise EquishardError(
                f"Cannot offload {length:,} more bytes to {self.folder or tempfile.gettempdir()}: {error.strerror}. "
                "Free some space, or set Offload.path to a folder on a larger disk."
            ) from None
        buffer = torch.frombuffer(mapping, dtype=dtype)
        self._files[buffer.data_ptr()] = mapping
        return buffer

    def prefetch(self, *tensors: Tensor | None) -> None:
        """Start reading the files behind `tensors`."""
        self._advise(tensors, mmap.MADV_WILLNEED)

    def evict(self, *tensors: Tensor | None) -> None:
        """Drop their pages from this process; the kernel writes them back."""
        self._advise(tensors, mmap.MADV_DONTNEED)
        if self._trim is not None:
            self._trim(0)

    def _advise(self, tensors: tuple[Tensor | None, ...], advice: int) -> None:
        if self.kind == "disk":
            for address in {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor is not None}:
                if (mapping := self._files.get(address)) is not None:
                    mapping.madvise(advice)
