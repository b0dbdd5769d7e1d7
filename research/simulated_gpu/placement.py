"""Turns the `device` and `pin_memory` of Python calls into CPU calls whose results are placed on the simulated GPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from equishard.research.simulated_gpu.gpu import Place, SimulatedGPU, accesses, place_of
from equishard.research.simulated_gpu.operators import tensors_in

_MOVES = (Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as, Tensor.pin_memory)
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_TO_PYTHON = (Tensor.tolist, Tensor.numpy, Tensor.__array__)
_BACKWARD = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)


def _place(device: Any) -> Place:
    return "gpu" if isinstance(device, int) or torch.device(device).type == "cuda" else "host"


def _is_meta(device: Any) -> bool:
    return device is not None and not isinstance(device, int) and torch.device(device).type == "meta"


class Placement(TorchFunctionMode):
    def __init__(self, gpu: SimulatedGPU) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        subclasses = [kind for kind in types if kind is not Tensor] if torch._C._is_torch_function_enabled() else []
        if any(kind.__torch_function__ != torch._C._disabled_torch_function_impl for kind in subclasses):
            return NotImplemented  # the subclass goes first, and its own calls come back here
        kwargs, thread = dict(kwargs or {}), self.gpu.thread
        if function is torch.device and args and isinstance(args[0], int):  # the accelerator of that number
            return function("cuda", args[0])
        if function in _BACKWARD or function is torch.device or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        outer = thread.inside_torch, thread.target
        thread.inside_torch = True
        try:
            return self._call(function, args, kwargs)
        finally:
            thread.inside_torch, thread.target = outer

    def _call(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        gpu, tensors = self.gpu, tensors_in([args, list(kwargs.values())])
        on_gpu = any(place_of(tensor) == "gpu" for tensor in tensors)
        gpu.thread.inherited = "gpu" if on_gpu else "host"
        if function in _MOVES and not args[0].is_meta:
            return self._move(function, args, kwargs)
        if function is Tensor.is_pinned:
            return place_of(args[0]) == "pinned"
        if function in _TO_PYTHON:
            if on_gpu and function is not Tensor.tolist and not kwargs.get("force"):
                gpu.fail("mixed devices", "can't convert a cuda tensor to numpy; use Tensor.cpu() first")
            if on_gpu:
                gpu.host_waits(function.__name__)
            gpu.host_touches(accesses(tensors, False))
        if function is F.scaled_dot_product_attention and on_gpu:
            with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # the CPU has no others
                return function(*args, **kwargs)

        device = kwargs.get("device")
        if isinstance(function, torch._ops.OpOverload) and device == torch.device("cpu") and tensors:
            return function(*args, **kwargs)  # a subclass passes on what torch has called, with the true device
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # `with torch.device(...)`
        if device is not None and not _is_meta(device):
            gpu.thread.target, kwargs["device"] = _place(device), "cpu"
        if kwargs.pop("pin_memory", False):
            gpu.thread.target = "pinned"
        if function in _FROM_DATA and not _is_meta(device):
            return self._from_data(function, args, kwargs, on_gpu)
        result = function(*args, **kwargs)
        return gpu.allocate(result, "gpu") if function is Tensor.__deepcopy__ and on_gpu else result

    def _from_data(self, function: Any, args: Any, kwargs: dict[str, Any], on_gpu: bool) -> Tensor:
        """torch builds such a tensor on the host, and then copies it."""
        place, self.gpu.thread.target = self.gpu.thread.target or ("gpu" if on_gpu else "host"), None
        needs_grad = kwargs.pop("requires_grad", False)
        result = function(*args, **kwargs)
        if place_of(result) != place and (place != "host" or place_of(result) == "gpu"):
            result = _Transfer.apply(result, self.gpu, place, result.dtype, False)
        return result.requires_grad_() if needs_grad else result

    def _move(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor:
        tensor, rest = args[0], args[1:]
        dtype, non_blocking, copy = tensor.dtype, kwargs.get("non_blocking", False), kwargs.pop("copy", False)
        place: Place = "pinned" if function is Tensor.pin_memory else "gpu" if function is Tensor.cuda else "host"
        if rest and isinstance(rest[0], Tensor):
            if rest[0].is_meta:
                return function(*args, **kwargs)
            place, dtype = "gpu" if place_of(rest[0]) == "gpu" else "host", rest[0].dtype
        elif function is Tensor.to:
            rest = tuple("cuda" if type(value) is int else value for value in rest)
            if type(kwargs.get("device")) is int:
                kwargs["device"] = "cuda"
            parse: Any = torch._C._nn._parse_to
            device, wanted, non_blocking, _ = parse(*rest, **kwargs)
            if device is None or _is_meta(device):
                return tensor.to(*rest, **(kwargs | {"copy": copy}))
            place, dtype = _place(device), wanted or dtype
        if place_of(tensor) == place or (place_of(tensor), place) == ("pinned", "host"):
            return tensor.to(dtype, copy=copy)
        if place == "host" and non_blocking:
            place = "pinned"
        return _Transfer.apply(tensor, self.gpu, place, dtype, non_blocking)


class _Transfer(torch.autograd.Function):
    """A copy to another place, whose gradient travels back."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, gpu: SimulatedGPU, place: Place, dtype: Any, non_blocking: bool) -> Tensor:
        ctx.device = gpu.device if place_of(tensor) == "gpu" else torch.device("cpu")
        gpu.thread.target = place
        try:
            result = torch.empty_like(tensor, dtype=dtype, device="cpu")
        finally:
            gpu.thread.target = None
        return result.copy_(tensor, non_blocking=non_blocking)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.to(ctx.device), None, None, None, None
