"""NCCL process groups. Gloo moves the data; the clocks see it move on a stream of the group's own.

NCCL's calls only launch kernels, which then spin until their peers launch the matching ones. So the host never waits in
such a call, but it does wait for that kernel whenever it waits for the device.
"""

import concurrent.futures
import contextlib
import functools
import inspect
import threading
import weakref
import zlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from equishard.research.simulated_gpu.cuda_api import wrap
from equishard.research.simulated_gpu.durations import Duration
from equishard.research.simulated_gpu.gpu import SimulatedGPU, accesses, allocation_of, place_of
from equishard.research.simulated_gpu.operators import tensors_in
from equishard.research.simulated_gpu.report import call_site, format_site
from equishard.research.simulated_gpu.streams import Stream

_COLLECTIVES = {
    **{name: name for name in ("all_reduce", "broadcast", "reduce")},
    **dict.fromkeys(("all_gather", "all_gather_into_tensor", "all_gather_single"), "all_gather"),
    **dict.fromkeys(("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"), "reduce_scatter"),
    "all_to_all_single": "all_to_all",
}
"""With their kinds. Each writes its first argument, and reads any other tensors."""


class Work:
    """A collective's handle. Like NCCL's, it keeps the tensors alive until it is waited for."""

    def __init__(self, stream: Stream, tensors: list[Tensor], arrive: Callable[[], float] | None = None) -> None:
        self._stream = stream
        self._event = stream.record_event()
        self._tensors = tensors
        self._arrive = arrive  # fills a receive's tensor, and gives the time at which that ends

    def wait(self, timeout: Any = None) -> bool:
        if self._arrive is not None:
            self._event.clock.reach(self._arrive(), "receive")
        self._event.wait()
        self._tensors = []
        self._arrive = None
        return True

    def __del__(self) -> None:
        for allocation in filter(None, map(allocation_of, self._tensors)):
            allocation.recorded.add(self._stream)


class Communicator:
    """`backend` is what the group was asked to be: one that includes NCCL, or torch's fake one.

    Attributes:
        stalled: True once a collective has found no peers. All later ones queue behind it.
    """

    def __init__(self, gpu: SimulatedGPU, backend: str, ranks: list[int]) -> None:
        self.backend = backend
        self.ranks = ranks
        shown = ", ".join(map(str, ranks)) if len(ranks) <= 4 else f"{ranks[0]}, {ranks[1]}, …, {ranks[-1]}"
        self.stream = Stream(gpu, f"stream {len(gpu.streams)}: NCCL among {shown}")
        self.stalled = False


class Nccl:
    def __init__(self, gpu: SimulatedGPU) -> None:
        self.gpu = gpu
        self.communicators: weakref.WeakKeyDictionary[Any, Communicator] = weakref.WeakKeyDictionary()

    def patch(self) -> None:
        wrap(dist, "init_process_group", self._init_process_group)
        wrap(dist, "new_group", self._new_group)
        wrap(dist, "barrier", self._barrier)
        wrap(dist, "get_backend", lambda original, group=None: self._backend(group) or original(group))
        wrap(dist, "get_backend_config", self._backend_config)
        for name in _COLLECTIVES:
            if hasattr(dist, name):
                wrap(dist, name, functools.partial(self._collective, name, inspect.signature(getattr(dist, name))))
        for name in ("isend", "irecv"):
            wrap(dist, name, functools.partial(self._point_to_point, name, inspect.signature(getattr(dist, name))))

    def _backend(self, group: Any) -> str | None:
        communicator = self.communicators.get(group or dist.group.WORLD)
        return communicator.backend if communicator else None

    def _backend_config(self, original: Any, group: Any = None) -> str:
        backend = self._backend(group)
        if backend is None:
            return original(group)
        return "cuda:nccl" if backend in ("nccl", "fake") else backend

    def _init_process_group(self, original: Any, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        device = call.arguments.pop("device_id", None)
        self._make_group(original, call, str(call.arguments.get("backend") or "nccl"))
        if device is not None:
            world: Any = dist.group.WORLD
            world.bound_device_id = torch.device("cuda", device) if isinstance(device, int) else device

    def _new_group(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """With a device bound to the default group, torch makes each new communicator by splitting the default one.

        The members of an NCCL group split with a colour. Its other ranks split without one, and so do those of any
        other group, gloo's too, whose members do not split at all.
        """
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments.pop("device_id", None)
        backend = str(call.arguments.get("backend") or self._backend(None))
        members = sorted(call.arguments.get("ranks") or range(dist.get_world_size()))
        with _unbound() as bound:
            splits = bound and ("nccl" in backend or dist.get_rank() not in members)
            if splits and not self._meet(dist.group.WORLD, ("ncclCommSplit", members), 0.0)[0]:
                self.gpu.fail("deadlock", f"ncclCommSplit for the ranks {members} is not called by all ranks")
            return self._make_group(original, call, backend)

    def _make_group(self, original: Any, call: inspect.BoundArguments, backend: str) -> Any:
        if "nccl" in backend:
            call.arguments["backend"] = "gloo"
        made = original(*call.args, **call.kwargs)
        group = dist.group.WORLD if made is None else made
        if isinstance(group, dist.ProcessGroup) and ("nccl" in backend or backend == "fake"):
            self.communicators[group] = Communicator(self.gpu, backend, dist.get_process_group_ranks(group))
        return made

    def _barrier(self, original: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._backend(group):
            self.gpu.host_waits("barrier", debugged=False)
        kwargs.pop("device_ids", None)
        with _unbound(), self.gpu.bypassed():
            return original(group, *args, **kwargs)

    def _communicator(self, name: str, group: Any, tensors: list[Tensor]) -> Communicator | None:
        """None if the call is gloo's."""
        communicator = self.communicators.get(group)
        on_gpu = [place_of(tensor) == "gpu" for tensor in tensors]
        if communicator is None or (communicator.backend != "nccl" and not any(on_gpu)):
            return None
        if not all(on_gpu):
            self.gpu.fail("mixed devices", f"NCCL's {name} got a tensor on the host")
        if not all(tensor.is_contiguous() for tensor in tensors):
            self.gpu.fail("operator contract", f"NCCL's {name} needs contiguous tensors")
        return communicator

    def _collective(self, name: str, signature: inspect.Signature, original: Any, *args: Any, **kwargs: Any) -> Any:
        gpu = self.gpu
        call = signature.bind(*args, **kwargs)
        group = call.arguments.get("group") or dist.group.WORLD
        first, *others = call.arguments.values()
        written = tensors_in(first)
        read = tensors_in(others)
        if (communicator := self._communicator(name, group, written + read)) is None:
            if any(place_of(tensor) == "gpu" for tensor in written + read):
                gpu.host_waits(f"{name} of a GPU tensor over gloo")
            return original(*args, **kwargs)

        asynchronous = call.arguments.get("async_op", False)
        stream = communicator.stream if asynchronous else gpu.current_stream()
        stream.wait_stream(gpu.current_stream())
        kind = _COLLECTIVES[name]
        size = max(sum(tensor.nbytes for tensor in side) for side in (written, read))
        with gpu.bypassed():
            real = communicator.backend != "fake"
            if real and not communicator.stalled:
                self._wait_for_peers(group, stream, kind, 0 if kind == "all_to_all" else size)
            duration = gpu.durations.collective(kind, size, communicator.ranks, dist.get_rank())
            gpu.launch(f"nccl.{name}", accesses(read, False) + accesses(written, True), duration, stream)
            if communicator.stalled:
                gpu.add_unfinished(stream, f"NCCL's {name}", concurrent.futures.Future())
                for tensor in filter(Tensor.is_floating_point, written):
                    tensor.fill_(torch.nan)
            elif gpu.has_values(written + read):
                for key, value in list(call.arguments.items())[1:]:  # NCCL lets the input be a part of the output
                    call.arguments[key] = value.clone() if isinstance(value, Tensor) else value
                call.arguments["async_op"] = False
                original(*call.args, **call.kwargs)
        return Work(stream, written + read) if asynchronous else None

    def _wait_for_peers(self, group: Any, stream: Stream, kind: str, size: int) -> None:
        """A collective starts when the last rank is ready for it. If one never comes, the host goes on without it."""
        gpu = self.gpu
        ready = max(stream.clock.time, gpu.host_clock.time) - gpu.timeline.origin
        met, latest = self._meet(group, (kind, size), ready)
        if met:
            stream.clock.reach(gpu.timeline.origin + latest, kind)
        else:
            self.communicators[group].stalled = True
            gpu.find(f"out of step: the other ranks do not launch the {kind} at {format_site(call_site())}")

    def _meet(self, group: Any, what: object, time: float) -> tuple[bool, float]:
        """Whether all ranks come within the GPU's patience, and to do the same. Also the latest of their times."""
        mark = zlib.crc32(repr(what).encode())
        with self.gpu.bypassed():
            said = torch.tensor([time, mark, -mark], dtype=torch.float64)
            try:
                group.allreduce([said], dist.ReduceOp.MAX).wait(timedelta(seconds=self.gpu.patience))
            except RuntimeError as error:
                if "timed out" not in str(error).lower():
                    raise
                return False, time
            latest, largest, least = said.tolist()
        return largest == -least, latest

    def _point_to_point(self, name: str, signature: inspect.Signature, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Every send counts as large, so it ends only once its receive is posted. Its start time travels with it."""
        gpu = self.gpu
        call = signature.bind(*args, **kwargs)
        tensor = call.arguments.pop("tensor")
        group = call.arguments.get("group") or dist.group.WORLD
        if (communicator := self._communicator(name, group, [tensor])) is None:
            if place_of(tensor) == "gpu":
                gpu.fail("mixed devices", f"gloo's {name} got a tensor on the GPU")
            return original(*args, **kwargs)
        sends = name == "isend"
        stream = communicator.stream
        stream.wait_stream(gpu.current_stream())
        duration = gpu.durations.collective("send", tensor.nbytes, _pair(communicator, call), dist.get_rank())
        with gpu.bypassed():
            started = torch.tensor([max(stream.clock.time, gpu.host_clock.time) - gpu.timeline.origin]).double()
            posting = duration if sends else Duration("receive", 0.0, duration.launch)
            gpu.launch(f"nccl.{name}", accesses([tensor], not sends), posting, stream)
            parts = [started, tensor.clone() if sends else tensor] if gpu.has_values([tensor]) else [started]
            moving = _in_background([original(part, **call.arguments) for part in parts])
        transfer = gpu.add_unfinished(stream, f"NCCL's {name}", moving)
        if sends:
            return Work(stream, [tensor])

        def arrive() -> float:
            gpu.finish(transfer)  # sooner than on a GPU, since the next operation needs the values
            with gpu.bypassed():
                stream.clock.reach(gpu.timeline.origin + float(started), "receive")
            gpu.timeline.run(gpu.report, stream, "nccl.irecv", duration._replace(kind="receive"))
            return stream.clock.time

        return Work(stream, [tensor], arrive)


def _pair(communicator: Communicator, call: inspect.BoundArguments) -> list[int]:
    """The two ends of a send, as ranks of the whole run."""
    given = {key: value for key, value in call.arguments.items() if value is not None}
    peer = given.get("dst", given.get("src"))
    if peer is None:
        peer = communicator.ranks[given.get("group_dst", given.get("group_src", 0))]
    return [dist.get_rank(), peer]


def _in_background(works: list[Any]) -> concurrent.futures.Future[None]:
    """Gloo can tell that a send has ended only by waiting for it."""
    future = concurrent.futures.Future[None]()

    def wait() -> None:
        try:
            for work in works:
                work.wait()
        except RuntimeError as error:
            future.set_exception(error)
        else:
            future.set_result(None)

    threading.Thread(target=wait, daemon=True).start()
    return future


@contextlib.contextmanager
def _unbound() -> Iterator[bool]:
    """Hides the default group's device from torch, which has no NCCL here. It yields whether there is one."""
    world: Any = dist.group.WORLD
    device = world.bound_device_id
    world.bound_device_id = None
    try:
        yield device is not None
    finally:
        world.bound_device_id = device
