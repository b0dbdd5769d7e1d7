"""python -m equishard.papers.pipelines"""

import sys
from typing import Any

from matplotlib import colormaps

from equishard import Mesh, Plan
from equishard.cost import Workload
from equishard.papers import clock
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import Measured, llama, measure
from equishard.pipeline import SCHEDULES, Timeline, count_stages, make_schedule, simulate
from equishard.research.simulated_gpu import Report, SimulatedRanks
from equishard.research.simulated_gpu.durations import COMPUTE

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

    speedups = [stages * (1 - timeline("gpipe", 32, stages).bubble) for stages in (2, 4, 8)]
    paper, text = [1.8, 3.4, 6.3], "GPipe's Table 2: speed-up at m = 32, p = 2 / 4 / 8"
    study.predicted(text, listed(paper, 1), listed(speedups, 1), near(speedups, paper, 0.1))

    traces = {schedule: on_the_clock(schedule) for schedule in SCHEDULES}
    shares, expected = ([*map(idle_share, traces.values())], [timeline(one, FEW).bubble for one in SCHEDULES])
    text = f"The bubble on H100s, m = {FEW}: GPipe / 1F1B / interleaved"
    study.modelled(text, f"(p−1)/(vm+p−1) = {listed(expected)}", listed(shares), near(shares, expected, 0.2))

    few, many = ({schedule: everyone(schedule, m) for schedule in SCHEDULES} for m in (FEW, MANY))
    one = (many["gpipe"][1].peak - few["gpipe"][1].peak) / (MANY - FEW)  # the activations of a micro-batch

    def held(result: Measured) -> float:
        """On the second rank. It is counted from GPipe's peak, which has the same gradients and scratch."""
        return FEW + (result.peak - few["gpipe"][1].peak) / one

    growth = many["gpipe"][1].peak / few["gpipe"][1].peak
    study.measured(
        f"GPipe's peak memory, m = {MANY} ÷ m = {FEW}",
        "grows as m, by Megatron's account",
        f"{growth:.2f}",
        growth > 1.7,
    )
    found, text = [held(runs["1f1b"][1]) for runs in (few, many)], f"held on the second rank, m = {FEW} / {MANY}"
    holds = near(found, [RANKS - 1] * 2, 0.1) and max(found) <= RANKS
    study.measured(f"1F1B: micro-batches {text}", f"at most p = {RANKS}", listed(found), holds)

    unit = 2 * FEW * tokens * hidden * 4
    sent = [sum(result.sent["send", "pipeline"] for result in few[schedule]) / unit for schedule in SCHEDULES]
    ratio, text = sent[2] / sent[1], "Traffic of interleaving, against 1F1B's"
    why = "(vp−1)/(p−1) by our derivation, which nears v for large p"
    study.measured(text, "v = 2", f"{ratio:.2f}", near([ratio], [(2 * RANKS - 1) / (RANKS - 1)], 1e-9), why)
    alone = study.measure(config, Plan(), Workload(seq_len=tokens, batch=2 * FEW, accumulate=2), steps=2)
    gap = max(abs(few[schedule][0].losses[1] - alone.losses[1]) for schedule in SCHEDULES)
    study.measured("The loss after an update, against one rank's", "equal", f"differ by {gap:.0e}", gap < 1e-4)
    study.not_reproduced("Throughput on many devices", "nearly linear in p", "needs a device for each stage")

    study.figure.set_size_inches(14, 6)
    for (left, right), schedule in zip(study.figure.subplots(len(SCHEDULES), 2, sharex="col"), SCHEDULES, strict=True):
        draw(left, timeline(schedule, FEW), schedule)
        draw_trace(right, traces[schedule])
    left.set_xlabel("the schedule; forwards are blue, backwards orange, and a rank's second stage darker")
    right.set_xlabel("milliseconds on simulated H100s (modelled); a bar is a running kernel")


def on_the_clock(schedule: str) -> list[Report]:
    """Each rank's trace. The blocks are as wide as Llama-3-8B's."""
    plan = Plan(mesh=Mesh(pipeline=RANKS), schedule=schedule, microbatches=FEW, precision="bf16")
    with SimulatedRanks("h100", values=False, trace=True) as ranks:
        return ranks.run(RANKS, clock.pipeline_pass, llama(4096, BLOCKS, 32), plan, 8192)


def idle_share(reports: list[Report]) -> float:
    busy = sum(report.busy[kind] for report in reports for kind in COMPUTE)
    return 1 - busy / (len(reports) * max(report.seconds for report in reports))


def draw_trace(axes: Any, reports: list[Report]) -> None:
    kernels = [[span for span in report.spans if span.kind in COMPUTE] for report in reports]
    first = min(span.start for spans in kernels for span in spans)
    for rank, spans in enumerate(kernels):
        axes.broken_barh([(1e3 * (span.start - first), 1e3 * span.seconds) for span in spans], (rank - 0.45, 0.9))
    axes.set(title=f"on the clock: {idle_share(reports):.0%} idle", yticks=range(RANKS), ylim=(RANKS - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)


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
