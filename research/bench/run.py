"""Runs workloads, and writes the results after each."""

from collections.abc import Sequence
from pathlib import Path

import torch

from equishard.errors import EquishardError, suggest
from equishard.research.bench.measure import Timing, measure
from equishard.research.bench.report import Result, judge, machine, markdown, plot, write
from equishard.research.bench.workloads import WORKLOADS


def start_file(path: Path) -> None:
    """Make an empty file and its folder, so that a bad --out is found before any work."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("")
    except OSError as error:
        raise EquishardError(f"Cannot write to {path.parent}: {error.strerror}. Choose another --out.") from None


def run_workloads(
    names: Sequence[str], out: Path, tiny: bool = False, only: Sequence[str] = (), timeout: float = 900, **counts: int
) -> int:
    """Returns 1 if one of ours failed or gave another result than its reference, else 0.

    `only` names the contenders to run, by default all. `counts` override `warmup`, `steps` and `rounds`.
    """
    for name in names:
        if name not in WORKLOADS:
            raise EquishardError(f"There is no workload {name!r}. {suggest(name, WORKLOADS)}")
    chosen = {name: WORKLOADS[name] for name in names or WORKLOADS}
    known = dict.fromkeys(contender.name for workload in chosen.values() for contender in workload.contenders)
    for name in only:
        if name not in known:
            raise EquishardError(f"There is no contender {name!r} in {', '.join(chosen)}. {suggest(name, known)}")
    log = out.resolve() / "log.txt"
    start_file(log)

    about, results = machine(), []
    for name, workload in chosen.items():
        cuda, rows, how = workload.gpu and torch.cuda.is_available(), [], {}
        if cuda or tiny or not workload.gpu:
            repeats = workload.repeats(tiny) | counts
            how = {"size": "tiny" if tiny else "full", "device": "GPU" if cuda else "CPU", **repeats}
            contenders = [contender for contender in workload.contenders if not only or contender.name in only]
            size = workload.size(tiny, cuda)
            rows = measure(contenders, size, Timing(cuda=cuda, timeout=timeout, log=log, **repeats))
        verdicts = judge(workload.targets, rows, full=not tiny)
        results.append(Result(name, workload.summary, how, rows, verdicts, workload.counts(workload.full)))
        print(markdown(results[-1]), flush=True)
        write(out, about, results)
        plot(out / f"{name}.png", results[-1])
    print(f"The tables, JSON, plots and the contenders' own output are in {out}.")
    return int(any(row.ours and (row.problem or not row.agrees) for result in results for row in result.rows))
