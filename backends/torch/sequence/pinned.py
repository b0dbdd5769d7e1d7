"""Host buffers for chunks. torch rounds each pinned tensor up to a power of two, so they are cut from large slabs."""

import dataclasses
from collections import deque

import torch
from torch import Tensor

from equishard.backends.torch.sequence.ranges import Ranges, aligned
from equishard.backends.torch.utils.streams import Event

_LARGEST_SLAB = 2**32


@dataclasses.dataclass(eq=False)
class _Slab:
    """`busy` has the ranges that were given back while a copy may still use them."""

    memory: Tensor
    ranges: Ranges
    busy: list[tuple[int, int, list[Event]]] = dataclasses.field(default_factory=list)


class Buffer:
    """Its `bytes` go back to their slab when it is dropped.

    Attributes:
        copies: those that may still use it. Wait for them before writing.
    """

    def __init__(self, memory: Tensor, copies: list[Event], home: "tuple[HostBuffers, _Slab, int] | None") -> None:
        self.bytes = memory
        self.copies = copies
        self._home = home

    def __del__(self) -> None:
        if self._home is not None:
            buffers, slab, start = self._home
            buffers.dropped.append((slab, start, len(self.bytes), self.copies))


class HostBuffers:
    """A run pins memory in its first step, and then reuses it.

    Attributes:
        expected: the bytes that will be in use at once. New slabs are sized to reach that.
    """

    def __init__(self, device: torch.device) -> None:
        self.expected = 0
        self.dropped: deque[tuple[_Slab, int, int, list[Event]]] = deque()  # by any thread, at any time
        self._pins = device.type == "cuda"
        self._slabs: list[_Slab] = []

    def take(self, size: int) -> Buffer:
        if not self._pins or not size:
            return Buffer(torch.empty(size, dtype=torch.uint8, device="cpu"), [], None)
        while self.dropped:
            slab, start, length, copies = self.dropped.popleft()
            slab.ranges.give_back(start, length)
            slab.busy.append((start, start + length, copies))
        size = aligned(size)
        for slab in self._slabs:
            if (first := slab.ranges.take(size)) is not None:
                return self._cut(slab, first, first + size)
        missing = min(self.expected - sum(len(slab.memory) for slab in self._slabs), _LARGEST_SLAB)
        length = max(1 << (size - 1).bit_length(), 1 << max(missing, 1).bit_length() - 1)
        self._slabs.append(_Slab(torch.empty(length, dtype=torch.uint8, device="cpu", pin_memory=True), Ranges(length)))
        return self.take(size)

    def _cut(self, slab: _Slab, first: int, last: int) -> Buffer:
        copies = [copy for start, stop, own in slab.busy if start < last and first < stop for copy in own]
        ends = [(start, min(stop, first), own) for start, stop, own in slab.busy]
        ends += [(max(start, last), stop, own) for start, stop, own in slab.busy]
        slab.busy = [end for end in ends if end[0] < end[1]]
        return Buffer(slab.memory[first:last], copies, (self, slab, first))
