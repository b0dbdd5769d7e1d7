"""Where chunks wait: on the device, in pinned host memory, or on disk. All copies run beside the compute."""

import itertools
import math
from collections import deque
from collections.abc import Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from equishard.backends.torch.sequence.disk import Disk, Place, Transfer
from equishard.backends.torch.sequence.pinned import Buffer, HostBuffers
from equishard.backends.torch.sequence.ranges import aligned
from equishard.backends.torch.utils.labels import labelled
from equishard.backends.torch.utils.streams import Event, SideStream

Tensors = tuple[Tensor, ...]

_IN_FLIGHT = 4
"""Entries on their way out, whose memory is still held: a chunk's three, and one more to hide the last copy."""


class Tiers:
    """What the stores of one model share. The host link carries both directions at once."""

    def __init__(self, device: torch.device, folder: str | None = None) -> None:
        self.device, self.out, self.back = device, SideStream(device), SideStream(device)
        self.buffers = HostBuffers(device)
        self.disk = Disk(folder, computes_on_host=device.type == "cpu")


@dataclass(eq=False)
class _Entry:
    """It may be in several places at once. `reading` fills `host` from `disk`."""

    kinds: list[tuple[torch.Size, torch.dtype]]
    device: Tensors | None
    host: Buffer | None = None
    disk: Place | None = None
    left: Event | None = None
    reading: Transfer | None = None
    arriving: tuple[Tensors, Event] | None = None

    @property
    def sizes(self) -> list[int]:
        return [shape.numel() * dtype.itemsize for shape, dtype in self.kinds]

    @property
    def host_size(self) -> int:
        return sum(map(aligned, self.sizes))

    def on_host(self) -> list[Tensor]:
        assert self.host is not None
        starts = itertools.accumulate(map(aligned, self.sizes), initial=0)
        runs = [self.host.bytes[start : start + size] for start, size in zip(starts, self.sizes, strict=False)]
        return [run.view(dtype).view(shape) for run, (shape, dtype) in zip(runs, self.kinds, strict=True)]

    def __del__(self) -> None:
        """The device memory must not be reused under a copy."""
        if self.arriving is not None:
            self.arriving[1].wait()
        if self.device is not None and self.left is not None:
            self.left.wait()


class Store:
    """With `offload`, entries beyond `budget` bytes go to the host, and beyond `host_budget` on to the disk.

    The host is the disk's cache. The first to leave it are the entries that `rest` and will be read once, then those
    that rest and will be read often, and then the least recently used.
    """

    def __init__(self, tiers: Tiers | None, offload: bool, budget: int = 0, host_budget: float = math.inf) -> None:
        self.tiers: Any = tiers  # needed only with `offload`
        self.offload = offload
        self.room = budget
        self.host_room = host_budget
        self.entries: dict[Hashable, _Entry] = {}
        self._leaving: deque[_Entry] = deque()
        self._queues: list[dict[_Entry, None]] = [{}, {}, {}]  # of the entries on the host that may leave it
        self._writes: deque[Transfer] = deque()

    def __contains__(self, key: Hashable) -> bool:
        return key in self.entries

    def put(self, key: Hashable, *tensors: Tensor) -> None:
        self.drop(key)
        tensors = tuple(tensor.detach().contiguous() for tensor in tensors)
        entry = self.entries[key] = _Entry([(tensor.shape, tensor.dtype) for tensor in tensors], tensors)
        if not self.offload or sum(entry.sizes) <= self.room:
            self.room -= sum(entry.sizes)
            return
        buffer = self._host_buffer(entry)
        with labelled("copy"), self.tiers.out.running() as entry.left:
            for earlier in buffer.copies:
                earlier.wait()
            for target, tensor in zip(entry.on_host(), tensors, strict=True):
                target.copy_(tensor, non_blocking=True)
        buffer.copies = [entry.left]
        self._queue(entry)
        self._leaving.append(entry)
        self.flush(keep=_IN_FLIGHT)

    def rest(self, key: Hashable, read_once: bool = True) -> None:
        """Say that `key`, if it exists, is not needed before backward."""
        entry = self.entries.get(key)
        if entry is not None and entry.host is not None:
            self._queue(entry, 0 if read_once else 1)

    def recall(self, key: Hashable, if_room: bool = False) -> None:
        """Start reading `key` into host memory, if it is on disk. It stays there until it is used."""
        entry = self.entries.get(key)
        if entry is None or entry.disk is None or (if_room and entry.host_size > self.host_room):
            return
        if entry.host is None:
            entry.reading = self.tiers.disk.read(entry.disk, self._host_buffer(entry))
        self._queue(entry, None)

    def prefetch(self, key: Hashable) -> None:
        """Start bringing `key` back, if it exists. Call it before the compute that should hide the copy."""
        entry = self.entries.get(key)
        if entry is None or entry.left is None or entry.arriving is not None:
            return
        if entry.device is not None:
            entry.arriving = entry.device, Event()
            return
        self.recall(key)
        assert entry.host is not None
        if entry.reading is not None:
            entry.reading.result()
            entry.reading = None
        tensors = tuple(torch.empty(shape, dtype=dtype, device=self.tiers.device) for shape, dtype in entry.kinds)
        with labelled("copy"), self.tiers.back.running(after=entry.left) as done:
            for target, tensor in zip(tensors, entry.on_host(), strict=True):
                target.copy_(tensor, non_blocking=True)
        entry.host.copies = [done]
        entry.arriving = tensors, done
        self._queue(entry)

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
        if entry is not None and entry.left is None:
            self.room += sum(entry.sizes)
        elif entry is not None and entry.host is not None:
            self._leave_host(entry)

    def saving(self, name: tuple[Hashable, ...], elements: int) -> AbstractContextManager[None]:
        """Inside, what autograd saves for backward waits here, under (*name, 0) and so on, if it has `elements`."""
        count = itertools.count()

        def pack(tensor: Tensor) -> object:
            if tensor.numel() != elements:
                return tensor if tensor.is_leaf else tensor.detach()  # a result that held its own node would leak
            self.put(key := (*name, next(count)), tensor)
            self.rest(key)
            return key

        return saved_tensors_hooks(pack, lambda held: held if isinstance(held, Tensor) else self.pop(held)[0])

    def flush(self, keep: int = 0) -> None:
        """Let go of the memory of all but the last `keep` entries that are leaving the device, and the host."""
        while len(self._leaving) > keep:
            entry = self._leaving.popleft()
            assert entry.left is not None
            entry.left.wait()
            entry.device = None
        while len(self._writes) > keep:
            self._writes.popleft().result()

    def _host_buffer(self, entry: _Entry) -> Buffer:
        self.host_room -= entry.host_size
        while self.host_room < 0 and (queue := next(filter(None, self._queues), None)):
            oldest = next(iter(queue))
            if oldest.disk is None:
                oldest.disk, write = self.tiers.disk.write(oldest.host)
                self._writes.append(write)
            self._leave_host(oldest)
        while len(self._writes) > _IN_FLIGHT:
            self._writes.popleft().result()
        buffer = entry.host = self.tiers.buffers.take(entry.host_size)
        return buffer

    def _leave_host(self, entry: _Entry) -> None:
        self._queue(entry, None)
        self.host_room += entry.host_size
        entry.host = None

    def _queue(self, entry: _Entry, rank: int | None = -1) -> None:
        """Put it at the end of one queue, or with None in none."""
        for queue in self._queues:
            queue.pop(entry, None)
        if rank is not None:
            self._queues[rank][entry] = None
