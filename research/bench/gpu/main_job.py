"""The first part: `long-step` at its full length on two layers, compared with a peer that needs only torch."""

import functools
import time
from dataclasses import replace
from pathlib import Path

from equishard.research.bench.gpu.runner import Part
from equishard.research.bench.gpu.state import FAILED, PASSED, Outcome
from equishard.research.bench.measure import Timing, compare, measure
from equishard.research.bench.records import OURS, Size, Workload

LIMIT = 160
"""With start-up, the first outcome comes within 3 minutes."""

PEER = "torch-only A"


def main_job(workload: Workload, tiny: bool, cuda: bool, log: Path) -> Part:
    size = replace(workload.size(tiny, cuda), layers=2)
    return Part("main-job", functools.partial(_run, workload, size, cuda, log), LIMIT, str(size), LIMIT)


def _run(workload: Workload, size: Size, cuda: bool, log: Path, limit: float) -> Outcome:
    """Two steps of each, so that the second loss checks the update."""
    deadline, rows = time.monotonic() + limit, []
    for contender in (c for c in workload.contenders if c.name in (OURS, PEER)):
        timing = Timing(cuda, warmup=1, steps=1, rounds=1, timeout=max(deadline - time.monotonic(), 0), log=log)
        rows += measure([contender], size, timing)
        if rows[-1].problem:
            return Outcome(FAILED, f"{contender.name}: {rows[-1].problem.splitlines()[0]}")
    compare(rows)
    own, peer = rows
    detail = (
        f"{size.tokens:,} tokens on {size.layers} layers: {own.wall:.3g} s a step, and {peer.wall:.3g} s for {PEER}; "
        f"their losses and gradient norms differ by {own.difference:.1e}"
    )
    return Outcome(PASSED if own.agrees else FAILED, detail)
