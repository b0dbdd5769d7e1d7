"""The state of one process's simulated GPU: its streams, its memory, and the order of the work on them.

Every operation runs at once on the CPU. Vector clocks record the order that a real GPU would guarantee: each stream
numbers its operations, and a clock says up to which number each stream is known to have finished. Two accesses to the
same bytes race if one writes and neither clock covers the other.
"""

import concurrent.futures
import contextlib
import copy
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from equishard.backends.torch.quantized.weight import QuantizedWeight
from equishard.backends.torch.utils.trees import tensors_in
from equishard.research.simulated_gpu.durations import Duration, Durations
from equishard.research.simulated_gpu.profiles import Profile
from equishard.research.simulated_gpu.report import Report, Site, call_site, format_site
from equishard.research.simulated_gpu.streams import Clock, Stream
from equishard.research.simulated_gpu.timeline import Timeline

Place = Literal["gpu", "pinned", "host"]

LARGE = 2**20
"""Floating-point elements from which a tensor has no values on a GPU that was installed with `values=False`."""
HUGE = 2**24
"""The same for integers, which hold positions and masks, and for tensors on the host."""

_GRAIN = 512  # bytes; torch's caching allocator rounds every block up to this


class Transfer(NamedTuple):
    """Operation number `tick` of `stream`, which ends only when another rank has launched its counterpart."""

    stream: Stream
    tick: int
    what: str
    done: concurrent.futures.Future[None]


class Access(NamedTuple):
    """The bytes from `start` to `stop` of an allocation, read or written."""

    allocation: "Allocation"
    start: int
    stop: int
    write: bool


class Allocation:
    """A block of device or pinned memory. It hangs on a storage, and is freed with it."""

    def __init__(self, gpu: "SimulatedGPU", place: Place) -> None:
        self.gpu, self.place, self.size = gpu, place, 0
        self.stream = gpu.current_stream()
        self.recorded: set[Stream] = set()  # by `record_stream`
        self.history: dict[Stream, dict[tuple[int, int, bool], tuple[int, Site]]] = {}

    def resize(self, nbytes: int) -> None:
        """Free the block and take a new one. Earlier work on the current stream may still be using that memory."""
        self._free()
        gpu, self.stream = self.gpu, self.gpu.current_stream()
        gpu.count_bytes(self.place, -(-nbytes // _GRAIN) * _GRAIN)
        self.size = -(-nbytes // _GRAIN) * _GRAIN
        if self.place == "gpu" and nbytes:
            self.history[self.stream] = {(0, nbytes, True): (self.stream.clock[self.stream], call_site())}

    def check(self, access: Access, clock: Clock, site: Site) -> None:
        for stream, earlier in self.history.items():
            known = clock.get(stream, 0)
            if known >= stream.clock[stream]:
                continue
            for (start, stop, wrote), (tick, there) in earlier.items():
                if tick > known and (wrote or access.write) and start < access.stop and access.start < stop:
                    self.gpu.find(
                        f"race: the {'write' if access.write else 'read'} at {format_site(site)} does not wait for "
                        f"the {'write or allocation' if wrote else 'read'} at {format_site(there)}"
                    )

    def _free(self) -> None:
        """The allocator hands a device block to its own stream at once. It keeps pinned memory until copies end."""
        for stream, earlier in self.history.items() if self.place == "gpu" else ():
            tick, there = max(earlier.values())
            finished = max(self.stream.clock.get(stream, 0), self.gpu.host_clock.get(stream, 0))
            if tick > finished and stream not in self.recorded:
                self.gpu.find(
                    f"freed in use: a buffer is freed at {format_site(call_site())} while another stream may still "
                    f"use it at {format_site(there)}"
                )
        self.gpu.count_bytes(self.place, -self.size)
        self.size, self.history, self.recorded = 0, {}, set()

    def __del__(self) -> None:
        if self.gpu.running:
            self._free()


def storage_of(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if torch._C._has_storage(tensor) else None


def allocation_of(tensor: Tensor) -> Allocation | None:
    """None for ordinary host memory."""
    return getattr(storage_of(tensor), "_allocation", None)


def is_wrapper(kind: type[Tensor]) -> bool:
    """Whether it is a subclass that keeps its values in other tensors, and runs each operator on those."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def place_of(tensor: Tensor) -> Place:
    if is_wrapper(type(tensor)):
        held = [tensor.source.codes] if isinstance(tensor, QuantizedWeight) else tensors_in(list(vars(tensor).values()))
        return next((place_of(inner) for inner in held if not inner.is_meta), "host")
    allocation = allocation_of(tensor)
    return "host" if allocation is None else allocation.place


def byte_range(tensor: Tensor) -> tuple[int, int]:
    """From a tensor's first byte in its storage to its last, gaps included."""
    start = int(tensor.storage_offset())
    length = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
    return start * tensor.itemsize, (start + length * bool(tensor.numel())) * tensor.itemsize


def accesses(tensors: Iterable[Tensor], write: bool) -> list[Access]:
    return [Access(found, *byte_range(t), write) for t in tensors if (found := allocation_of(t)) is not None]


class _ThreadState(threading.local):
    stream: Stream | None = None
    inside_torch = False  # torch's own code is running, and must see tensors as the CPU tensors that they are
    target: Place | None = None  # where the running call was asked to put its result
    inherited: Place = "host"  # where the tensors go that torch makes for itself


class SimulatedGPU:
    """The GPU of this process, as `install` returns it.

    Attributes:
        profile: which GPU it is.
        report: the findings and counts since the last `take_report`.
        values: False if operations on large tensors only allocate their results.
        used: bytes that tensors hold now, by place.
        patience: the real seconds after which a rank that NCCL waits for is taken never to come.
    """

    def __init__(self, profile: Profile, values: bool, trace: bool) -> None:
        self.profile = profile
        self.values = values
        self.report = Report()
        self.patience = 300.0
        self.device = torch.device("cuda", 0)
        self.thread = _ThreadState()
        self.streams: list[Stream] = []
        self.default_stream = Stream(self, "compute")
        self.host_clock = Clock()
        self.durations = Durations(profile.rates)
        self.timeline = Timeline(self.host_clock, self.default_stream, trace)
        self._unfinished: list[Transfer] = []
        self.used = {"gpu": 0, "pinned": 0}
        self.most_used = 0  # since `torch.cuda.reset_peak_memory_stats`
        self.generator = torch.Generator()
        self.cudnn_plans: set[object] = set()
        self.sync_debug_mode = 0
        self.running = True  # False once the interpreter shuts down
        self.on_finding: Callable[[], None] = lambda: None

    def take_report(self) -> Report:
        """The report so far. The next one starts from zero, and its peaks from what is held now."""
        report = self.report
        self.timeline.restart(self.timeline.close(report))
        self.report = Report(peak_device_bytes=self.used["gpu"], peak_pinned_bytes=self.used["pinned"])
        return report

    def peek_report(self) -> Report:
        """A copy of the report so far, which goes on."""
        report = copy.copy(self.report)
        report.exposed = report.exposed.copy()
        self.timeline.close(report)
        return report

    def has_values(self, tensors: Iterable[Tensor]) -> bool:
        """Whether an operation on these tensors of the GPU is computed."""
        return self.values or all(t.numel() < (LARGE if t.is_floating_point() else HUGE) for t in tensors)

    def current_stream(self) -> Stream:
        return self.thread.stream or self.default_stream

    def find(self, message: str) -> None:
        self.report.findings[message] += 1
        if self.report.findings[message] == 1:
            self.on_finding()

    def fail(self, kind: str, message: str) -> NoReturn:
        """A fault for which a real GPU raises, or worse."""
        self.find(f"{kind}: {message}, at {format_site(call_site())}")
        raise RuntimeError(f"Simulated GPU, {kind}: {message}.")

    def allocate(self, tensor: Tensor, place: Place) -> Tensor:
        """Declare the new storage of `tensor` to be in `place`."""
        storage = storage_of(tensor)
        real = storage is not None and storage.device.type == "cpu"
        if place != "host" and real and not hasattr(storage, "_allocation"):
            storage._allocation = Allocation(self, place)
            storage._allocation.resize(storage.nbytes())
        return tensor

    def count_bytes(self, place: Place, change: int) -> None:
        if place == "gpu" and self.used[place] + change > self.profile.memory:
            raise torch.OutOfMemoryError(f"{self.profile.name} is out of memory: tried to allocate {change:,} bytes.")
        self.used[place] += change
        self.most_used = max(self.most_used, self.used["gpu"])
        self.report.peak_device_bytes = max(self.report.peak_device_bytes, self.used["gpu"])
        self.report.peak_pinned_bytes = max(self.report.peak_pinned_bytes, self.used["pinned"])

    def launch(self, name: str, touched: Iterable[Access], duration: Duration, stream: Stream | None = None) -> None:
        """Queue one operation on `stream`, by default the current one."""
        stream, site = stream or self.current_stream(), call_site()
        self.timeline.launch(duration)
        stream.clock.merge(self.host_clock)
        self.timeline.run(self.report, stream, name, duration)
        stream.clock[stream] += 1
        self.report.operations[name] += 1
        for access in touched:
            if access.start < access.stop:
                access.allocation.check(access, stream.clock, site)
                access.allocation.history.setdefault(stream, {})[access[1:]] = stream.clock[stream], site

    def add_unfinished(self, stream: Stream, name: str, done: concurrent.futures.Future[None]) -> Transfer:
        """The operation that was last launched on `stream` ends only when `done` is."""
        transfer = Transfer(stream, stream.clock[stream], f"{name} at {format_site(call_site())}", done)
        self._unfinished = [other for other in self._unfinished if not other.done.done()] + [transfer]
        return transfer

    def finish(self, transfer: Transfer) -> None:
        try:
            transfer.done.result(self.patience)
        except TimeoutError:
            self.fail("deadlock", f"no rank launches the counterpart of {transfer.what}, for which the host waits")

    def host_touches(self, touched: Iterable[Access]) -> None:
        for access in touched:
            access.allocation.check(access, self.host_clock, call_site())

    def host_waits(self, cause: str, clocks: Iterable[Clock] | None = None, debugged: bool = True) -> None:
        """The host waits for `clocks`, by default the current stream's. Sync debug mode sees `debugged` waits."""
        for clock in [self.current_stream().clock] if clocks is None else clocks:
            self.host_clock.merge(clock)
        for transfer in self._unfinished:
            if self.host_clock.get(transfer.stream, 0) >= transfer.tick:
                self.finish(transfer)
        self.report.host_waits[f"{cause} at {format_site(call_site())}"] += 1
        if debugged and self.sync_debug_mode == 2:
            self.fail("host wait", f"{cause} called a synchronizing CUDA operation")
        if debugged and self.sync_debug_mode == 1:
            warnings.warn(f"{cause} called a synchronizing CUDA operation.", stacklevel=2)

    @contextlib.contextmanager
    def bypassed(self) -> Iterator[None]:
        """Inside, torch runs as it does without the simulator."""
        outer, self.thread.inside_torch = self.thread.inside_torch, True
        try:
            with torch._C.DisableTorchFunction(), _disable_current_modes():
                yield
        finally:
            self.thread.inside_torch = outer
