"""Where chunks wait: on the device, or in pinned host memory with copies on side streams."""

import itertools
from collections import deque
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from equishard.backends.torch.utils.labels import labelled
from equishard.backends.torch.utils.streams import Event, SideStream

Tensors = tuple[Tensor, ...]

_IN_FLIGHT = 4
"""Entries on their way out, whose device memory is still held: a chunk's three, and one more to hide the last copy."""


class CopyStreams:
    """The link carries both directions at once."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.out, self.back = device, SideStream(device), SideStream(device)


@dataclass(eq=False)
class _Entry:
    device: Tensors | None
    host: Tensors | None = None
    left: Event | None = None
    arriving: tuple[Tensors, Event] | None = None

    def __del__(self) -> None:
        """The device memory must not be reused under a copy."""
        if self.arriving is not None:
            self.arriving[1].wait()
        if self.device is not None and self.left is not None:
            self.left.wait()


class Store:
    """With `offload`, entries beyond `budget` bytes go to the host.

    Host buffers come from torch's caching pinned allocator, so a run pins memory in its first step and then reuses it.
    """

    def __init__(self, streams: CopyStreams | None, offload: bool, budget: int = 0) -> None:
        self.streams: Any = streams  # needed only with `offload`
        self.offload = offload
        self.room = budget
        self.entries: dict[Hashable, _Entry] = {}
        self._leaving: deque[_Entry] = deque()

    def __contains__(self, key: Hashable) -> bool:
        return key in self.entries

    def put(self, key: Hashable, *tensors: Tensor) -> None:
        host = self.entries[key].host if key in self.entries else None
        if host is not None and host[0].dtype != tensors[0].dtype:
            host = None
        self.drop(key)
        tensors = tuple(tensor.detach().contiguous() for tensor in tensors)
        entry = self.entries[key] = _Entry(tensors)
        if not self.offload or _size(tensors) <= self.room:
            self.room -= _size(tensors)
            return
        pin = self.streams.device.type == "cuda"
        entry.host = host or tuple(torch.empty(t.shape, dtype=t.dtype, device="cpu", pin_memory=pin) for t in tensors)
        with labelled("copy"), self.streams.out.running() as entry.left:
            for target, tensor in zip(entry.host, tensors, strict=True):
                target.copy_(tensor, non_blocking=True)
        self._leaving.append(entry)
        self.flush(keep=_IN_FLIGHT)

    def prefetch(self, key: Hashable) -> None:
        """Start bringing `key` back, if it exists. Call it before the compute that should hide the copy."""
        entry = self.entries.get(key)
        if entry is None or entry.host is None or entry.arriving is not None:
            return
        if entry.device is not None:
            entry.arriving = entry.device, Event()
            return
        tensors = tuple(torch.empty(t.shape, dtype=t.dtype, device=self.streams.device) for t in entry.host)
        with labelled("copy"), self.streams.back.running(after=entry.left) as done:
            for target, tensor in zip(tensors, entry.host, strict=True):
                target.copy_(tensor, non_blocking=True)
        entry.arriving = tensors, done

    def get(self, key: Hashable, to_change: bool = False) -> Tensors:
        """On the device. With `to_change`, the caller may write into them, and must then `put` or `drop` them."""
        self.prefetch(key)
        entry = self.entries[key]
        if to_change and entry.left is not None:  # they may be the very tensors that are being copied out
            entry.left.wait()
        if entry.arriving is None:
            assert entry.device is not None
            return entry.device
        (tensors, done), entry.arriving = entry.arriving, None
        done.wait()
        return tensors

    def pop(self, key: Hashable) -> Tensors:
        tensors = self.get(key)
        self.drop(key)
        return tensors

    def drop(self, key: Hashable) -> None:
        entry = self.entries.pop(key, None)
        if entry is not None and entry.host is None and entry.device is not None:
            self.room += _size(entry.device)

    def saving(self, name: tuple[Hashable, ...], elements: int) -> AbstractContextManager[None]:
        """Inside, what autograd saves for backward waits here, under (*name, 0) and so on, if it has `elements`."""
        count = itertools.count()

        def pack(tensor: Tensor) -> object:
            if tensor.numel() != elements:
                return tensor if tensor.is_leaf else tensor.detach()  # a result that held its own node would leak
            self.put(key := (*name, next(count)), tensor)
            return key

        return saved_tensors_hooks(pack, lambda held: held if isinstance(held, Tensor) else self.pop(held)[0])

    def flush(self, keep: int = 0) -> None:
        """Let go of the device memory of all but the last `keep` entries that are leaving."""
        while len(self._leaving) > keep:
            entry = self._leaving.popleft()
            assert entry.left is not None
            entry.left.wait()
            entry.device = None


def _size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors)
