"""Puts FPDT's disk on the clock, as one more stream. Its transfers are checked for races like any other work."""

from typing import Any

from equishard.backends.torch.sequence.disk import Disk, Place
from equishard.backends.torch.sequence.pinned import Buffer
from equishard.research.simulated_gpu.cuda_api import wrap
from equishard.research.simulated_gpu.durations import Duration
from equishard.research.simulated_gpu.gpu import SimulatedGPU, accesses
from equishard.research.simulated_gpu.profiles import DISK
from equishard.research.simulated_gpu.streams import Stream


class _Transfer:
    """It holds its buffer, as the real one does until it has ended."""

    def __init__(self, gpu: SimulatedGPU, stream: Stream, buffer: Buffer) -> None:
        self._gpu, self._end, self._buffer = gpu, stream.clock.copy(), buffer

    def result(self) -> None:
        self._gpu.host_clock.merge(self._end)

    __del__ = result


def patch_disk(gpu: SimulatedGPU) -> None:
    streams: list[Stream] = []

    def start(_: Any, disk: Disk, buffer: Buffer, place: Place, writes: bool) -> _Transfer:
        streams[:] = streams or [Stream(gpu, "disk")]
        for copy in list[Any](buffer.copies):
            copy.event.wait(streams[0])
        duration = Duration("disk", len(buffer.bytes) / gpu.profile.rates.disk.value, 0.0)
        gpu.launch("disk write" if writes else "disk read", accesses([buffer.bytes], not writes), duration, streams[0])
        if gpu.values:
            with gpu.bypassed():
                disk.move(buffer.bytes, place.start, writes)
        return _Transfer(gpu, streams[0], buffer)

    wrap(Disk, "start", start)
    if not gpu.values:  # chunks then take no real space
        wrap(Disk, "free_bytes", lambda *_: DISK)
        wrap(Disk, "claim", lambda *_: None)
