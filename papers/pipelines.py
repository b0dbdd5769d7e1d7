"""python -m equishard.papers.pipelines"""

import sys
from typing import Any

from matplotlib import colormaps

from equishard import Mesh, Plan
from equishard.cost import Workload
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import Measured, llama, measure
from equishard.pipeline import SCHEDULES, Timeline, count_stages, make_schedule, simulate

RANKS, FEW, MANY = 4, 8, 16
BLOCKS = 2 * RANKS
FORWARD, BACKWARD = 1.0, 2.0  # the times of one micro-batch on one rank


def timeline(schedule: str, microbatches: int, ranks: int = RANKS) -> Timeline:
    stages = count_stages(schedule, ranks, 2 * ranks)
    times = ([time * ranks / stages] * stages for time in (FORWARD, BACKWARD))
    return simulate(make_schedule(schedule, ranks, microbatches, stages), *times)


def reproduce(study: Study) -> None:
    """GPipe (arXiv 1811.06965) and Megatron's 1F1B and interleaving (arXiv 2104.04473)"""
    hidden, tokens = (1024, 2048) if study.large else (64, 64)

    config = llama(hidden, BLOCKS, vocab_size=64)

    def everyone(schedule: str, microbatches: int) -> list[Measured]:
        plan = Plan(mesh=Mesh(pipeline=RANKS), schedule=schedule, microbatches=microbatches)
        # Two batches, so that the gradients of the first are there at every schedule's peak.
        workload = Workload(seq_len=tokens, batch=2 * microbatches, accumulate=2)
        return study.ranks.run(RANKS, measure, config, plan, workload, steps=2, track=True)

    idle = [timeline(schedule, FEW).idle(0) / (FORWARD + BACKWARD) for schedule in SCHEDULES]
    expected = [RANKS - 1, RANKS - 1, (RANKS - 1) / 2]
    text = "Idle time in units of F + B: GPipe / 1F1B / interleaved"
    study.predicted(text, f"p−1, and 1/v of it: {listed(expected)}", listed(idle), near(idle, expected))
    counts = (1, FEW, MANY)
    shares, expected = [timeline("gpipe", m).bubble for m in counts], [(RANKS - 1) / (m + RANKS - 1) for m in counts]
    text = f"The bubble's share of a step, m = {' / '.join(map(str, counts))}"
    study.predicted(text, f"(p−1)/(m+p−1) = {listed(expected)}", listed(shares), near(shares, expected))
    share, why = timeline("gpipe", 4 * RANKS).bubble, "the formula gives up to 20%"
    study.predicted("The bubble at m = 4p", "negligible", f"{share:.0%}", 0.1 < share < 0.2, differs=why)

    few, many = ({schedule: everyone(schedule, m) for schedule in SCHEDULES} for m in (FEW, MANY))
    one = (many["gpipe"][1].peak - few["gpipe"][1].peak) / (MANY - FEW)  # the activations of a micro-batch

    def held(result: Measured) -> float:
        """On the second rank. It is counted from GPipe's peak, which has the same gradients and scratch."""
        return FEW + (result.peak - few["gpipe"][1].peak) / one

    growth = many["gpipe"][1].peak / few["gpipe"][1].peak
    study.measured(f"GPipe's peak memory, m = {MANY} ÷ m = {FEW}", "grows as m", f"{growth:.2f}", growth > 1.7)
    found, text = [held(runs["1f1b"][1]) for runs in (few, many)], f"held on the second rank, m = {FEW} / {MANY}"
    study.measured(
        f"1F1B: micro-batches {text}", f"p−1 = {RANKS - 1}", listed(found), near(found, [RANKS - 1] * 2, 0.1)
    )

    unit = 2 * FEW * tokens * hidden * 4
    sent = [sum(result.sent["send", "pipeline"] for result in few[schedule]) / unit for schedule in SCHEDULES]
    expected = [2 * (RANKS - 1), 2 * (RANKS - 1), 2 * (2 * RANKS - 1)]
    text = "Hidden states sent for each token: GPipe / 1F1B / interleaved"
    study.measured(text, f"2(vp−1) = {listed(expected, 0)}", listed(sent, 0), sent == expected)
    alone = study.measure(config, Plan(), Workload(seq_len=tokens, batch=2 * FEW, accumulate=2), steps=2)
    gap = max(abs(few[schedule][0].losses[1] - alone.losses[1]) for schedule in SCHEDULES)
    study.measured("The loss after an update, against one rank's", "equal", f"differ by {gap:.0e}", gap < 1e-4)
    study.not_reproduced("Throughput on many devices", "nearly linear in p", "needs a device for each stage")

    study.figure.set_size_inches(11, 6)
    for axes, schedule in zip(study.figure.subplots(len(SCHEDULES), sharex=True), SCHEDULES, strict=True):
        draw(axes, timeline(schedule, FEW), schedule)
    axes.set_xlabel("time on a simulated clock; forwards are blue, backwards orange, and a rank's second stage darker")


def draw(axes: Any, run: Timeline, schedule: str) -> None:
    for rank, spans in enumerate(run.spans):
        for action, start, end in spans:
            colour = colormaps["Blues" if action.kind == "forward" else "Oranges"](0.3 + 0.3 * (action.stage // RANKS))
            axes.barh(rank, end - start, 0.9, start, color=colour, edgecolor="white")
            axes.text((start + end) / 2, rank, action.microbatch, ha="center", va="center", fontsize=7)
    axes.set(title=f"{schedule}: {run.bubble:.0%} idle", ylabel="rank", yticks=range(RANKS), ylim=(RANKS - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    sys.exit(run("pipelines", reproduce))
