"""Streams and events, with the clocks that say what each has waited for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from equishard.research.simulated_gpu.gpu import SimulatedGPU


class Clock(dict["Stream", int]):
    """A vector clock: for each stream, the number of its last operation that is known to have finished.

    Attributes:
        time: the modelled second at which all of those have finished.
        cause: the kind of work that finished last.
    """

    time = 0.0
    cause = "host"

    def merge(self, other: "Clock") -> None:
        for stream, tick in other.items():
            if tick > self.get(stream, 0):
                self[stream] = tick
        self.reach(other.time, other.cause)

    def reach(self, time: float, cause: str) -> None:
        if time > self.time:
            self.time = time
            self.cause = cause

    def copy(self) -> "Clock":
        clock = Clock()
        clock.merge(self)
        return clock


class Stream:
    """`torch.cuda.Stream`. `name` is that of its row in a trace."""

    def __init__(self, gpu: "SimulatedGPU", name: str | None = None) -> None:
        self.gpu = gpu
        self.device = gpu.device
        self.name = name or f"stream {len(gpu.streams)}"
        self.clock = Clock({self: 0})
        gpu.streams.append(self)

    def wait_stream(self, other: "Stream") -> None:
        self.clock.merge(other.clock)

    def wait_event(self, event: "Event") -> None:
        event.wait(self)

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = Event(self.gpu) if event is None else event
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.gpu.host_waits("Stream.synchronize", [self.clock])

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> None:
        self._outer = self.gpu.current_stream()
        self.gpu.thread.stream = self

    def __exit__(self, *_: object) -> None:
        self.gpu.thread.stream = self._outer


class Event:
    """`torch.cuda.Event`."""

    def __init__(self, gpu: "SimulatedGPU") -> None:
        self.gpu = gpu
        self.clock = Clock()

    def record(self, stream: Stream | None = None) -> None:
        self.clock = (stream or self.gpu.current_stream()).clock.copy()
        self.clock.reach(self.gpu.host_clock.time, "host")

    def wait(self, stream: Stream | None = None) -> None:
        (stream or self.gpu.current_stream()).clock.merge(self.clock)

    def synchronize(self) -> None:
        self.gpu.host_waits("Event.synchronize", [self.clock], debugged=False)

    def elapsed_time(self, end: "Event") -> float:
        """Modelled milliseconds."""
        return 1000 * (end.clock.time - self.clock.time)

    def query(self) -> bool:
        self.gpu.host_clock.merge(self.clock)
        return True
