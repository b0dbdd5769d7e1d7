"""The file in which chunks wait. It has no name, so it is gone when the process ends, however that ends."""

import concurrent.futures
import functools
import os
import shutil
import tempfile
from collections import deque
from pathlib import Path
from typing import IO

import psutil
from torch import Tensor

from equishard.backends.torch.sequence import host_memory
from equishard.backends.torch.sequence.pinned import Buffer
from equishard.backends.torch.sequence.ranges import Ranges, aligned
from equishard.backends.torch.utils.streams import Event

_USABLE = 0.95  # of the free space
_BETWEEN_TRIMS = 2**21  # bytes moved
Transfer = concurrent.futures.Future[None]


class Place:
    """A range of the file. It is free again when this is dropped."""

    def __init__(self, disk: "Disk", start: int, size: int) -> None:
        self.disk, self.start, self.size = disk, start, size

    def __del__(self) -> None:
        self.disk.dropped.append((self.start, self.size))


class Disk:
    """One thread makes all transfers, in the order in which they were started.

    Attributes:
        failure: the first error since it was last cleared. A read that fails gives NaN, and a write that fails is lost.
    """

    def __init__(self, folder: str | None, computes_on_host: bool) -> None:
        self._trims, self._moved = computes_on_host, 0
        self.folder = folder or tempfile.gettempdir()
        self.failure: str | None = None
        self.dropped: deque[tuple[int, int]] = deque()
        self._ranges = Ranges(2**62)
        self._claimed = 0

    def free_bytes(self) -> int:
        """0 for a folder that lies in memory."""
        path = Path(self.folder).resolve()
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        mounts = [mount for mount in psutil.disk_partitions(all=True) if existing.is_relative_to(mount.mountpoint)]
        kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
        return 0 if kind in ("tmpfs", "ramfs") else int(_USABLE * shutil.disk_usage(existing).free)

    def claim(self, size: int) -> None:
        """So that a full disk shows before any work is spent."""
        try:
            if size > self._claimed and hasattr(os, "posix_fallocate"):
                os.posix_fallocate(self._file.fileno(), 0, size)
                self._claimed = size
        except OSError as error:
            self._fail(error)

    def write(self, buffer: Buffer) -> tuple[Place, Transfer]:
        while self.dropped:
            self._ranges.give_back(*self.dropped.popleft())
        size = aligned(len(buffer.bytes))
        place = Place(self, self._ranges.take(size) or 0, size)
        return place, self.start(buffer, place, writes=True)

    def read(self, place: Place, buffer: Buffer) -> Transfer:
        return self.start(buffer, place, writes=False)

    def start(self, buffer: Buffer, place: Place, writes: bool) -> Transfer:
        """It begins when the buffer's copies have ended."""
        self._moved += len(buffer.bytes)
        if self._trims and self._moved >= _BETWEEN_TRIMS:
            self._moved = 0
            host_memory.give_back_freed()
        return self._thread.submit(self._transfer, buffer, list(buffer.copies), place, writes)

    @functools.cached_property
    def _thread(self) -> concurrent.futures.Executor:
        return concurrent.futures.ThreadPoolExecutor(1, "equishard-disk")

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        os.makedirs(self.folder, exist_ok=True)
        return tempfile.TemporaryFile(dir=self.folder)

    def _transfer(self, buffer: Buffer, copies: list[Event], place: Place, writes: bool) -> None:
        for copy in copies:
            copy.synchronize()
        self.move(buffer.bytes, place.start, writes)

    def move(self, memory: Tensor, start: int, writes: bool) -> None:
        """Between `memory` and the file, now."""
        rest = memory.numpy().data
        try:
            while len(rest) and self.failure is None:
                done = (os.pwritev if writes else os.preadv)(self._file.fileno(), [rest], start)
                if not done:
                    raise OSError(0, "the file ends early")
                rest, start = rest[done:], start + done
        except OSError as error:
            self._fail(error)
        if self.failure is not None and not writes:
            memory.numpy().fill(255)

    def _fail(self, error: OSError) -> None:
        self.failure = self.failure or (
            f"FPDT cannot keep its chunks in {self.folder}: {error.strerror}. The weights and the optimizer are as "
            "after the last step. Free some space, or set Offload.path to a folder on another disk."
        )
