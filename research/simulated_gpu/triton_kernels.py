"""Launches Triton kernels on the simulated GPU: each runs in Triton's interpreter, on its arguments' own memory."""

import ctypes
import inspect
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray

from equishard.research.simulated_gpu.cuda_api import wrap
from equishard.research.simulated_gpu.gpu import Access, SimulatedGPU, accesses, place_of, storage_of
from equishard.research.simulated_gpu.interpreter import Interpreter
from equishard.research.simulated_gpu.operators import tensors_in


class KernelMemory:
    """The storages that one launch was given. It checks each load and store, and notes the bytes that they touch."""

    def __init__(self, gpu: SimulatedGPU, kernel: str, tensors: list[torch.Tensor]) -> None:
        self.gpu, self.kernel = gpu, kernel
        self.storages = {storage.data_ptr(): storage for storage in map(storage_of, tensors)}
        self.touched: dict[tuple[Any, bool], Access] = {}

    def locate(self, addresses: NDArray[np.uint64], dtype: np.dtype, write: bool) -> tuple[NDArray[Any], NDArray[Any]]:
        """The storage that holds `addresses`, as an array of `dtype`, and their indices in it."""
        first, last = int(addresses.min()), int(addresses.max()) + dtype.itemsize
        for base, storage in self.storages.items():
            if base <= first and last <= base + storage.nbytes():
                new = Access(storage._allocation, first - base, last - base, write)
                old = self.touched.get((base, write), new)
                self.touched[base, write] = new._replace(start=min(old.start, new.start), stop=max(old.stop, new.stop))
                # Not Tensor.numpy, after which a storage can never be resized.
                data = np.frombuffer((ctypes.c_uint8 * storage.nbytes()).from_address(base), np.uint8)
                values = data[: len(data) // dtype.itemsize * dtype.itemsize].view(dtype)
                return values, (addresses - np.uint64(base)).view(np.int64) // dtype.itemsize
        verb = "stores" if write else "loads"
        self.gpu.fail("out of bounds", f"the Triton kernel {self.kernel} {verb} outside the tensors that it was given")


def patch_triton(gpu: SimulatedGPU) -> None:
    interpreter = Interpreter()

    def run(_: Any, kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        name, tensors = kernel.fn.__name__, tensors_in([args, list(kwargs.values())])
        if any(place_of(tensor) == "host" for tensor in tensors):
            gpu.fail("mixed devices", f"the Triton kernel {name} got a tensor on the host")
        known = inspect.signature(kernel.fn).parameters
        arguments = inspect.getcallargs(kernel.fn, *args, **{key: v for key, v in kwargs.items() if key in known})
        with gpu.bypassed():
            touched = accesses(tensors, False)
            if gpu.has_values(tensors):
                memory = KernelMemory(gpu, name, tensors)
                interpreter.launch(kernel, grid(arguments) if callable(grid) else grid, arguments, memory)
                touched = list(memory.touched.values())
            module = kernel.fn.__module__.rpartition(".")[2]
            gpu.launch(f"triton.{module}.{name}", touched, gpu.durations.triton(name, arguments))

    def run_first_config(_: Any, tuner: Any, *args: Any, **kwargs: Any) -> Any:
        return tuner.fn.run(*args, **kwargs, **tuner.configs[0].all_kwargs())

    wrap(triton.JITFunction, "run", run)
    wrap(triton.runtime.Autotuner, "run", run_first_config)
