"""The parts that measure: one for each contender of each workload, and the results that they add up to."""

import copy
import functools
from dataclasses import dataclass
from pathlib import Path

from equishard.research.bench.gpu.runner import Part, outcome_of
from equishard.research.bench.gpu.state import FAILED, PASSED, SKIPPED, Outcome, State
from equishard.research.bench.measure import Timing, compare_cases, measure
from equishard.research.bench.records import OURS, Contender, Row, Size, Workload
from equishard.research.bench.report import Result, judge


@dataclass(frozen=True)
class Benchmark:
    """A workload as `make gpu` runs it. `cuda` says whether it runs on a GPU."""

    name: str
    workload: Workload
    tiny: bool
    cuda: bool
    log: Path

    @property
    def size(self) -> Size:
        return self.workload.size(self.tiny, self.cuda)

    @property
    def repeats(self) -> dict[str, int]:
        """A contender is one part, so the timed steps of all its rounds run in one."""
        usual = self.workload.repeats(self.tiny)
        return usual | {"steps": usual["steps"] * usual["rounds"], "rounds": 1}

    def parts(self) -> list[Part]:
        parts = []
        for contender in self.workload.contenders:
            size, run = contender.resize(self.size), functools.partial(self._run, contender)
            signature = f"{size} {self.repeats}"
            parts.append(Part(f"{self.name}/{contender.label}", run, _expected_seconds(size), signature))
        return parts

    def result(self, state: State) -> Result:
        """The rows so far, compared with each other and judged."""
        rows = []
        for contender, part in zip(self.workload.contenders, self.parts(), strict=True):
            outcome = outcome_of(part, state)
            if outcome and outcome.row:
                rows.append(copy.copy(outcome.row))
            else:
                problem = f"failed: {outcome.detail}" if outcome else "not run yet"
                rows.append(Row(contender.label, contender.name.startswith(OURS), contender.resize(self.size), problem))
        compare_cases(self.workload.contenders, rows)
        how = {"size": "tiny" if self.tiny else "full", "device": "GPU" if self.cuda else "CPU", **self.repeats}
        verdicts = judge(self.workload.targets, rows, full=not self.tiny)
        return Result(self.name, self.workload.summary, how, rows, verdicts, self.workload.counts(self.workload.full))

    def _run(self, contender: Contender, limit: float) -> Outcome:
        (row,) = measure([contender], self.size, Timing(cuda=self.cuda, timeout=limit, log=self.log, **self.repeats))
        if not row.problem:
            return Outcome(PASSED, f"{row.wall:.3g} s a step", row)
        missing_peer = not row.ours and row.problem.startswith("not run")
        return Outcome(SKIPPED if missing_peer else FAILED, row.problem.partition("\n")[0], row)


def _expected_seconds(size: Size) -> float:
    return 300 if size.tokens > 2**17 else 120 if size.tokens == 2**17 else 45
