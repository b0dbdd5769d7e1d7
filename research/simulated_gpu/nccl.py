"""NCCL process groups. Gloo moves the data at once; the clocks see it move on a stream of the group's own."""

import functools
import inspect
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor

from equishard.research.simulated_gpu.cuda_api import wrap
from equishard.research.simulated_gpu.gpu import SimulatedGPU, Stream, accesses, allocation_of, place_of
from equishard.research.simulated_gpu.operators import tensors_in

_COLLECTIVES = (
    *("all_reduce", "broadcast", "reduce", "all_to_all_single"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
)
"""Each writes its first argument, and reads any other tensors."""


class Work:
    """A collective's handle. Like NCCL's, it keeps the tensors alive until it is waited for."""

    def __init__(self, stream: Stream, tensors: list[Tensor], leaving: Any = None) -> None:
        self._stream, self._event, self._tensors = stream, stream.record_event(), tensors
        self._leaving = leaving  # gloo's send

    def wait(self, timeout: Any = None) -> bool:
        if self._leaving is not None:
            self._leaving.wait()
        self._event.wait()
        self._tensors, self._leaving = [], None
        return True

    def __del__(self) -> None:
        for allocation in filter(None, map(allocation_of, self._tensors)):
            allocation.recorded.add(self._stream)


class Nccl:
    def __init__(self, gpu: SimulatedGPU) -> None:
        self.gpu = gpu
        self.backends: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self.streams: weakref.WeakKeyDictionary[Any, Stream] = weakref.WeakKeyDictionary()

    def patch(self) -> None:
        for name in ("init_process_group", "new_group"):
            wrap(dist, name, self._make_group)
        wrap(dist, "get_backend", lambda original, group=None: self._backend(group) or original(group))
        wrap(dist, "get_backend_config", self._backend_config)
        for name in _COLLECTIVES:
            if hasattr(dist, name):
                wrap(dist, name, functools.partial(self._collective, name, inspect.signature(getattr(dist, name))))
        for name in ("isend", "irecv"):
            wrap(dist, name, functools.partial(self._point_to_point, name))

    def _backend(self, group: Any) -> str | None:
        """What the group was asked to be, if that includes NCCL."""
        return self.backends.get(group or dist.group.WORLD)

    def _backend_config(self, original: Any, group: Any = None) -> str:
        backend = self._backend(group)
        return original(group) if backend is None else "cuda:nccl" if backend == "nccl" else backend

    def _make_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        backend = call.arguments.get("backend") or (self._backend(None) if dist.is_initialized() else "nccl")
        if "nccl" not in str(backend):
            return original(*args, **kwargs)
        call.arguments["backend"] = "gloo"
        call.arguments.pop("device_id", None)
        made = original(*call.args, **call.kwargs)
        group = dist.group.WORLD if made is None else made
        if isinstance(group, dist.ProcessGroup):
            self.backends[group], self.streams[group] = str(backend), Stream(self.gpu)
        return made

    def _collective(self, name: str, signature: inspect.Signature, original: Any, *args: Any, **kwargs: Any) -> Any:
        gpu, call = self.gpu, signature.bind(*args, **kwargs)
        group, backend = call.arguments.get("group") or dist.group.WORLD, self._backend(call.arguments.get("group"))
        first, *others = call.arguments.values()
        written, read = tensors_in(first), tensors_in(others)
        on_gpu = [place_of(tensor) == "gpu" for tensor in written + read]
        if backend is None or (backend != "nccl" and not any(on_gpu)):
            if any(on_gpu):
                gpu.host_waits(f"{name} of a GPU tensor over gloo")
            return original(*args, **kwargs)
        if not all(on_gpu):
            gpu.fail("mixed devices", f"NCCL's {name} got a tensor on the host")
        if not all(tensor.is_contiguous() for tensor in written + read):
            gpu.fail("operator contract", f"NCCL's {name} needs contiguous tensors")

        asynchronous = call.arguments.get("async_op", False)
        stream = self.streams[group] if asynchronous else gpu.current_stream()
        stream.wait_stream(gpu.current_stream())
        with gpu.bypassed():
            gpu.launch(f"nccl.{name}", accesses(read, False) + accesses(written, True), stream)
            for key, value in list(call.arguments.items())[1:]:  # NCCL lets the input be a part of the output
                call.arguments[key] = value.clone() if isinstance(value, Tensor) else value
            call.arguments["async_op"] = False
            original(*call.args, **call.kwargs)
        return Work(stream, written + read) if asynchronous else None

    def _point_to_point(self, name: str, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A send must not wait for its receiver, so gloo gets a copy, which lives until it has left."""
        gpu, group, sends = self.gpu, kwargs.get("group") or dist.group.WORLD, name == "isend"
        backend, on_gpu = self._backend(group), place_of(tensor) == "gpu"
        if backend is None or (backend != "nccl" and not on_gpu):
            if on_gpu:
                gpu.fail("mixed devices", f"gloo's {name} got a tensor on the GPU")
            return original(tensor, *args, **kwargs)
        if not on_gpu:
            gpu.fail("mixed devices", f"NCCL's {name} got a tensor on the host")
        if not tensor.is_contiguous():
            gpu.fail("operator contract", f"NCCL's {name} needs a contiguous tensor")
        stream = self.streams[group]
        stream.wait_stream(gpu.current_stream())
        with gpu.bypassed():
            gpu.launch(f"nccl.{name}", accesses([tensor], not sends), stream)
            moving = original(tensor.clone() if sends else tensor, *args, **kwargs)
            if not sends:
                moving.wait()
        return Work(stream, [tensor], moving if sends else None)
