"""Gives a process, and the processes that it starts, a simulated GPU each."""

import atexit
import functools
import importlib.util
import json
import multiprocessing.connection
import multiprocessing.spawn
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from equishard.backends.torch.sequence import host_memory
from equishard.errors import EquishardError, suggest
from equishard.rates import NODE
from equishard.research.simulated_gpu.cuda_api import patch_torch, wrap
from equishard.research.simulated_gpu.disk import patch_disk
from equishard.research.simulated_gpu.gpu import SimulatedGPU
from equishard.research.simulated_gpu.nccl import Nccl
from equishard.research.simulated_gpu.profiles import HOST_MEMORY, PROFILES
from equishard.research.simulated_gpu.report import Report

_ATTRIBUTE = "_simulated_gpu"


def install(
    profile: str = "h100",
    *,
    gpus: int = 1,
    values: bool = True,
    trace: bool = False,
    stands_for: int = 1,
    host: int = HOST_MEMORY,
    folder: Path | None = None,
) -> SimulatedGPU:
    """Give this process a simulated GPU. It changes torch and Triton for good, so call it in a process of its own.

    Args:
        profile: "h100", "h200", "a100" or "rocm".
        gpus: how many `torch.cuda.device_count()` reports. A process uses one of them.
        values: False skips the arithmetic on large tensors, so that a real model's bytes and operations can be counted.
        trace: keep each operation's start and length in the reports, for `write_trace`.
        stands_for: be the first of this many ranks, eight to a machine. The others do not exist, so collectives take
            their time but bring no values.
        host: without values, the bytes of host memory that are free for each GPU.
        folder: where this process, and those that `multiprocessing` starts from it, each write their report.

    Example:
        gpu = install("h200", values=False)
    """
    if profile not in PROFILES:
        raise EquishardError(f"There is no GPU profile {profile!r}. {suggest(profile, PROFILES)}")
    if current() is not None:
        raise EquishardError("This process already has a simulated GPU. Use `current()` to get it.")
    gpu = vars(torch.cuda)[_ATTRIBUTE] = SimulatedGPU(PROFILES[profile], values, trace)
    if importlib.util.find_spec("triton"):
        from equishard.research.simulated_gpu.triton_kernels import patch_triton

        patch_triton(gpu)
    Nccl(gpu).patch()
    patch_torch(gpu, gpus)
    patch_disk(gpu)
    if not values:  # chunks then take no real memory
        wrap(host_memory, "available", lambda _: host * min(max(gpus, stands_for), NODE))
    atexit.register(setattr, gpu, "running", False)
    if stands_for > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=0, world_size=stands_for, store=FakeStore())
    inheritance = _Inheritance(
        functools.partial(install, profile, gpus=gpus, values=values, trace=trace, host=host, folder=folder)
    )
    wrap(multiprocessing.spawn, "get_preparation_data", lambda original, name: original(name) | {"gpu": inheritance})
    if folder is not None:
        _keep_report_written(gpu, folder)
    return gpu


def current() -> SimulatedGPU | None:
    """This process's simulated GPU, if it has one.

    Example:
        seconds = current().take_report().seconds
    """
    return vars(torch.cuda).get(_ATTRIBUTE)


def read_reports(folder: Path) -> list[Report]:
    """The reports of the processes that used their GPU, in the order of their process ids."""
    paths = sorted(folder.glob("*.json"), key=lambda path: int(path.stem))
    reports = [Report.from_dict(json.loads(path.read_text())) for path in paths]
    return [report for report in reports if report.operations or report.findings]


@dataclass(frozen=True)
class _Inheritance:
    """Travels with a new process's start-up data, and installs its GPU as it is unpickled."""

    install: Callable[[], SimulatedGPU]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.install, ()


def _keep_report_written(gpu: SimulatedGPU, folder: Path) -> None:
    """A launcher may kill its ranks once they have answered, so a report is written before each message too."""

    def write() -> None:
        if folder.exists():
            partial = folder / f"{os.getpid()}.partial"
            partial.write_text(json.dumps(vars(gpu.peek_report())))
            partial.replace(partial.with_suffix(".json"))

    def send(original: Any, *args: Any) -> None:
        write()
        original(*args)

    gpu.on_finding = write
    atexit.register(write)
    for name in ("send", "send_bytes"):
        wrap(multiprocessing.connection.Connection, name, send)
