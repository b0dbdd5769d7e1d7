"""Modelled time. Work starts once the host has launched it and its stream has finished all that it waits for."""

from collections import deque

from equishard.research.simulated_gpu.durations import COMPUTE, Duration
from equishard.research.simulated_gpu.report import Report, Span
from equishard.research.simulated_gpu.streams import Clock, Stream

_QUEUE = 1024  # launches by which the host may run ahead of the device


class Timeline:
    """Of one GPU, whose default stream is `compute`. With `tracing`, the report keeps a span for each operation.

    Attributes:
        origin: the time at which the present report began.
    """

    def __init__(self, host: Clock, compute: Stream, tracing: bool) -> None:
        self.host = host
        self.compute = compute
        self.tracing = tracing
        self.origin = 0.0
        self._computed = 0.0  # when the compute stream's last operation ends
        self._end = Clock()  # of all work so far
        self._queued: deque[float] = deque(maxlen=_QUEUE)

    def spend_on_host(self, seconds: float) -> None:
        self.host.reach(self.host.time + seconds, "host")

    def launch(self, duration: Duration) -> None:
        """The host's part of an operation."""
        self.spend_on_host(duration.launch)
        if len(self._queued) == _QUEUE:
            self.host.reach(self._queued[0], "host")

    def run(self, report: Report, stream: Stream, name: str, duration: Duration) -> None:
        """The device's part. It starts at the time of the stream's clock."""
        clock = stream.clock
        start = max(clock.time, self.origin)
        end = start + duration.seconds
        if stream is self.compute:
            if start > self._computed:
                report.exposed[clock.cause] += start - self._computed
            if duration.kind not in COMPUTE:
                report.exposed[duration.kind] += duration.seconds
            self._computed = end
        report.busy[duration.kind] += duration.seconds
        if self.tracing:
            report.spans.append(Span(stream.name, name, duration.kind, start - self.origin, duration.seconds))
        clock.reach(end, duration.kind)
        self._end.reach(end, duration.kind)
        self._queued.append(end)

    def close(self, report: Report) -> float:
        """Count the time until all work has ended into `report`. Returns that time."""
        self._end.reach(self.host.time, "host")
        end = self._end
        report.seconds = end.time - self.origin
        if end.time > self._computed:
            report.exposed[end.cause] += end.time - self._computed
        return end.time

    def restart(self, time: float) -> None:
        """The next report begins on an idle device."""
        self.origin = self._computed = time
        self.host.reach(time, "host")
