"""Live and peak tensor bytes on a CPU, where torch keeps no count of its own."""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from equishard.backends.torch.parts.part import Wrapper
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.utils.trees import tensors_in

__all__ = ["Allocations"]


class Allocations(TorchDispatchMode):
    """Inside `with Allocations(model) as seen:`, counts each storage that an operator makes, until it is freed.

    Older storages are not counted, nor is an operator's own scratch memory. A sharded `model` adds the weights that
    stage 3 gathers, whose storage grows with no operator.

    Attributes:
        live, peak: bytes that would be on a GPU.
        host, host_peak: bytes of the chunks that FPDT has offloaded.
    """

    def __init__(self, model: nn.Module | None = None) -> None:
        super().__init__()
        buckets = sharded(model).engine.buckets if model is not None else []
        self._gathered = [bucket.whole.untyped_storage() for bucket in buckets if not bucket.resident]
        self._counted: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._bytes = {False: 0, True: 0}  # by whether they are on the host
        self.peak = self.host_peak = 0

    @property
    def live(self) -> int:
        return self._bytes[False] + sum(storage.nbytes() for storage in self._gathered)

    @property
    def host(self) -> int:
        return self._bytes[True]

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented  # a part has no memory, and its operators on the piece come back here
        result = operator(*args, **(kwargs or {}))
        if not operator.is_view and (made := tensors_in(result)):
            given = {id(tensor.untyped_storage()) for tensor in tensors_in((args, kwargs)) if _dense(tensor)}
            for storage in (tensor.untyped_storage() for tensor in made if _dense(tensor)):
                if id(storage) not in given and id(storage) not in self._counted:
                    self._count(storage, operator is torch.ops.aten.empty.memory_format and _offloading())
            self.peak, self.host_peak = max(self.peak, self.live), max(self.host_peak, self.host)
        return result

    def _count(self, storage: torch.UntypedStorage, on_host: bool) -> None:
        key, size = id(storage), storage.nbytes()

        def freed(_: object) -> None:
            self._bytes[on_host] -= size
            del self._counted[key]

        self._bytes[on_host] += size
        self._counted[key] = weakref.ref(storage, freed)


def _dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta


def _offloading() -> bool:
    """On a CPU, only its caller tells a host buffer from a device's."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not Store.put.__code__:
        frame = frame.f_back
    return frame is not None
