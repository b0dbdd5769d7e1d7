"""Runs each contender in fresh processes, and compares their results."""

import importlib.util
import math
import os
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
import torch.distributed as dist
from torch import Tensor

from equishard.errors import EquishardError
from equishard.research.bench.records import OURS, Contender, Row, Size, Trial, Unavailable
from equishard.research.ranks import RankFailure, Ranks
from equishard.research.train.memory import peak_resident

TOLERANCE = {"fp32": 1e-4, "bf16": 2e-2}
"""The most that ‖values − reference‖ / ‖reference‖ may be."""

_SAMPLE = 4096  # elements of a tensor that are compared


@dataclass(frozen=True)
class Timing:
    cuda: bool
    warmup: int
    steps: int
    rounds: int
    timeout: float
    log: Path


def measure(contenders: Sequence[Contender], size: Size, timing: Timing) -> list[Row]:
    """Contenders take turns, a round at a time, so that a drift in the machine's speed reaches all of them."""
    rows = [Row(c.label, c.name.startswith(OURS), c.resize(size)) for c in contenders]
    for turn in range(timing.rounds):
        for contender, row in zip(contenders, rows, strict=True):
            if not row.problem:
                print(f"  round {turn + 1} of {timing.rounds}: {row.label}", file=sys.stderr, flush=True)
                _run(contender, row, timing)
    compare_cases(contenders, rows)
    return rows


def compare_cases(contenders: Sequence[Contender], rows: Sequence[Row]) -> None:
    """Within each case, compare the rows of the contenders that ran."""
    for case in {contender.case for contender in contenders}:
        compare([row for c, row in zip(contenders, rows, strict=True) if c.case == case and not row.problem])


def compare(rows: Sequence[Row]) -> None:
    """Set each row's difference from the first peer, over the values that both have."""
    reference = next((row for row in rows if not row.ours), None)
    for row in rows:
        row.agrees = all(math.isfinite(value) for values in row.values.values() for value in values)
        if reference is not None and row is not reference:
            pairs = [(np.array(row.values[k]), np.array(v)) for k, v in reference.values.items() if k in row.values]
            errors = [np.linalg.norm(own - other) / (np.linalg.norm(other) + 1e-30) for own, other in pairs]
            row.reference, row.difference = reference.label, float(np.max(errors))
            row.agrees &= row.difference <= TOLERANCE[row.size.precision]


def _run(contender: Contender, row: Row, timing: Timing) -> None:
    for module in contender.needs if timing.cuda else ():
        if importlib.util.find_spec(module) is None:
            row.problem = _not_installed(module)
            return
    with timing.log.open("a") as log:
        print(f"--- {row.label}", file=log, flush=True)
        try:
            with Ranks(cuda=timing.cuda, timeout=timing.timeout) as ranks:
                found = ranks.run(row.size.ranks, _on_rank, contender.build, row.size, timing)
        except EquishardError as error:
            row.problem = str(error)
            return
        except RankFailure as error:
            print(error, file=log)
            row.problem = f"failed: {error}"
            return
    row.wall_seconds += np.max([rank.pop("wall") for rank in found], axis=0).tolist()
    row.cpu_seconds += np.mean([rank.pop("cpu") for rank in found], axis=0).tolist()
    row.values = {key: np.mean([rank["values"][key] for rank in found], axis=0).tolist() for key in found[0]["values"]}
    for key in found[0]["memory"]:
        setattr(row, key, max(getattr(row, key) or 0, *(rank["memory"][key] for rank in found)))
    vars(row).update(found[0]["facts"])


def _on_rank(build: Callable[[Size, torch.device], Trial], size: Size, timing: Timing) -> dict[str, Any]:
    with timing.log.open("a") as log:  # peers print a lot, some of it from C++
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    device = torch.device("cuda", torch.cuda.current_device()) if timing.cuda else torch.device("cpu")
    if timing.cuda:  # an offloaded optimizer needs the cores
        torch.set_num_threads(max(_cores() // size.ranks, 1))
    torch.manual_seed(0)
    try:
        return time_trial(build(size, device), timing)
    except Unavailable as error:
        raise EquishardError(f"not run: {error}") from None
    except Exception as error:
        traceback.print_exc()
        if isinstance(error, ModuleNotFoundError):
            raise EquishardError(_not_installed(error.name)) from None
        reason = str(error).strip().partition("\n")[0][:200]
        raise EquishardError(f"failed: {type(error).__name__}: {reason}") from None


def _not_installed(module: str | None) -> str:
    return f"not run: {module} is not installed (see the `peers` extra)"


def _cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(min(psutil.cpu_count(logical=False) or 1, allowed))


def time_trial(trial: Trial, timing: Timing) -> dict[str, Any]:
    values: dict[str, list[float]] = {}
    wall, cpu = [], []
    for index in range(timing.warmup + timing.steps):
        if timing.cuda and index == timing.warmup:
            torch.cuda.reset_peak_memory_stats()
        calls = trial.calls if index else 1
        dist.barrier()
        start = _clocks(timing.cuda)
        for _ in range(calls - 1):
            trial.step()
        results = trial.step()
        elapsed = (_clocks(timing.cuda) - start) / calls
        wall.append(elapsed[0])
        cpu.append(elapsed[1])
        for key in results:
            if not index or key in trial.compared_every_step:
                values.setdefault(key, []).extend(_sample(results[key]))
        del results
    memory = {"peak_host": peak_resident()}
    if timing.cuda:
        memory |= {"peak_device": torch.cuda.max_memory_allocated(), "resting_device": torch.cuda.memory_allocated()}
    facts = {key: getattr(trial, key) for key in ("flops", "traffic", "parameters", "note")}
    timed = slice(timing.warmup, None)
    return {"wall": wall[timed], "cpu": cpu[timed], "values": values, "memory": memory, "facts": facts}


def _clocks(cuda: bool) -> Any:
    if cuda:
        torch.cuda.synchronize()
    return np.array([time.perf_counter(), time.process_time()])


def _sample(tensor: Tensor) -> list[float]:
    flat = tensor.detach().reshape(-1)
    if len(flat) > _SAMPLE:
        flat = flat[torch.randint(len(flat), (_SAMPLE,), generator=torch.Generator().manual_seed(0)).to(flat.device)]
    return flat.double().tolist()
