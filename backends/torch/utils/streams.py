"""Side streams. On a CPU the same calls run in order, so scheduling code is the same on both."""

import contextlib
from collections.abc import Iterator

import torch


class Event:
    """The end of some work on a side stream."""

    def __init__(self) -> None:
        self.event: torch.cuda.Event | None = None

    def wait(self) -> None:
        """Make the current stream wait. The host goes on."""
        if self.event is not None:
            self.event.wait()

    def synchronize(self) -> None:
        """Make the host wait."""
        if self.event is not None:
            self.event.synchronize()


class SideStream:
    """A side stream.

    Allocate its device buffers before entering it, and hold them until the current stream has waited for the work.
    Memory then never needs `record_stream`, which lets a host that runs ahead exhaust the device.
    """

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def running(self, after: Event | None = None) -> Iterator[Event]:
        """Queue the body behind `after` and behind everything on the current stream."""
        done = Event()
        if self.stream is None:
            yield done
            return
        self.stream.wait_stream(torch.cuda.current_stream(self.stream.device))
        with torch.cuda.stream(self.stream):
            if after is not None:
                after.wait()
            yield done
            done.event = self.stream.record_event()


class LateValues:
    """A small tensor of the device, copied to the host now and read later, so that the host need not wait for it."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._values = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        self._values.copy_(tensor, non_blocking=True)
        self._copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def read(self) -> torch.Tensor:
        if self._copied is not None:
            self._copied.synchronize()
        return self._values


class LateFlag:
    """The same for a true or false."""

    def __init__(self, flag: torch.Tensor) -> None:
        self._flags = LateValues(flag)

    def read(self) -> bool:
        return all(self.read_each())

    def read_each(self) -> list[bool]:
        """For a vector of flags."""
        return self._flags.read().flatten().tolist()
