"""The GPU workloads on the simulated GPU's clock. Nothing here is measured."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from equishard.errors import EquishardError, suggest
from equishard.records import check_choice
from equishard.research.bench import long_context, many_ranks, scaling, training
from equishard.research.bench.records import OURS, Contender, Size, Trial, Workload
from equishard.research.bench.report import table
from equishard.research.bench.run import start_file
from equishard.research.bench.workloads import TINY, WORKLOADS, K
from equishard.research.simulated_gpu import Report, SimulatedRanks, current, write_trace
from equishard.research.simulated_gpu.durations import COMPUTE
from equishard.research.simulated_gpu.profiles import PROFILES

Table = tuple[str, list[dict[str, str]]]
"""What it shows, and its lines."""

MEASURED = {"FSDP2, 4 × 4K": 0.342, "B, 1 × 32K": 1.10, "B, 1 × 128K": 11.1}
"""Seconds of peers' steps on one H200, with torch 2.11 and transformers 5.17. No rate was fitted to them."""

_LIKE_FSDP2 = partial(training.ours, fp32_gradients=False, kernels=False, whole_logits=True)
_LIKE_B = partial(training.ours, fp32_gradients=False, checkpointing=True)
_CHECK = Workload(
    summary="The clock against three measured steps of peers, each modelled by our plan that does the same work",
    full=Size(tokens=128 * K),
    tiny=TINY,
    contenders=(
        Contender(OURS, _LIKE_FSDP2, "FSDP2, 4 × 4K", lambda size: replace(size, rows=4, tokens=size.tokens // 32)),
        Contender(OURS, _LIKE_B, "B, 1 × 32K", lambda size: replace(size, tokens=size.tokens // 4)),
        Contender(OURS, _LIKE_B, "B, 1 × 128K"),
    ),
    targets=(),
)

MODELLED = {"clock-check": _CHECK} | {name: w for name, w in WORKLOADS.items() if w.gpu and w.modelled}


def model_step(ranks: SimulatedRanks, contender: Contender, size: Size) -> Report:
    """The report of one step. The processes end, since the simulated GPU keeps what a contender has cached."""
    try:
        return ranks.run(1, _one_step, contender.build, contender.resize(size))[0]
    finally:
        ranks.close()


def _one_step(build: Callable[[Size, torch.device], Trial], size: Size) -> Report:
    """The first step makes the optimizer's state and runs the safety net, so the second counts."""
    gpu = current()
    assert gpu is not None
    trial = build(size, gpu.device)
    trial.step()
    findings = gpu.take_report().findings
    trial.step()
    report = gpu.take_report()
    gpu.report.findings += findings + report.findings
    return report


def run_modelled(names: Sequence[str], profile: str, out: Path, tiny: bool) -> int:
    """Print a table for each workload, and write those and each step's trace into `out`."""
    check_choice("--profile", profile, tuple(PROFILES))
    for name in names:
        if name not in (known := [*MODELLED, *_AT_SCALE]):
            raise EquishardError(f"There is no modelled workload {name!r}. {suggest(name, known)}")
    start_file(out / "results.md")
    sections = [f"# equishard bench --modelled\n\nModelled on the simulated {profile.upper()}, not measured.\n"]
    print(sections[0])
    for name in names or MODELLED:
        summary, lines = (
            _AT_SCALE[name](profile, out, tiny) if name in _AT_SCALE else _one_gpu(name, profile, out, tiny)
        )
        sections.append(f"## {name}\n\n{summary}.\n\n{table(lines)}\n")
        print(sections[-1], flush=True)
        (out / "results.md").write_text("\n".join(sections), "utf-8")
    print(f"The tables, and a trace of each step for Perfetto, are in {out}.")
    return 0


def _one_gpu(name: str, profile: str, out: Path, tiny: bool) -> Table:
    workload, lines = MODELLED[name], []
    with SimulatedRanks(profile, values=False, trace=True, timeout=3600) as ranks:
        for index, contender in enumerate(c for c in workload.contenders if c.name.startswith(OURS)):
            print(f"  {name}: {contender.label}", file=sys.stderr, flush=True)
            report = model_step(ranks, contender, workload.size(tiny, cuda=True))
            measured = MEASURED.get(contender.case) if profile == "h200" and not tiny else None
            lines.append({"Contender": contender.label} | _cells(report, measured))
            _save_trace(report, out / f"{name}-{index + 1}.trace.json")
    return workload.summary, lines


def _scaling(profile: str, out: Path, tiny: bool) -> Table:
    lines = []
    for index, (label, case) in enumerate(scaling.CASES.items()):
        print(f"  scaling: {label}", file=sys.stderr, flush=True)
        case = case.with_layers(1) if tiny else case
        report = scaling.model_step(case, profile)
        lines.append({"Plan, ranks": label} | scaling.cells(case, report))
        _save_trace(report, out / f"scaling-{index + 1}.trace.json")
    return "A step on many GPUs, of which one stands for all", lines


def _many_ranks(_: str, __: Path, tiny: bool) -> Table:
    config = many_ranks.NARROW_8B | ({"num_hidden_layers": 1, "vocab_size": 1024} if tiny else {})
    seconds = {ranks: many_ranks.host_seconds(ranks, config) for ranks in ((8, 64) if tiny else (64, 512, 4096))}
    lines = [{"Ranks": f"{n:,}"} | {f"{what}, s": f"{s:.2f}" for what, s in own.items()} for n, own in seconds.items()]
    return "CPU time on rank 0, with one process standing for all ranks", lines


def _long_rows(_: str, __: Path, tiny: bool) -> Table:
    lines = []
    for label, (case, *machine) in long_context.CASES.items():
        print(f"  long-rows: {label}", file=sys.stderr, flush=True)
        report = scaling.model_step(case.with_layers(1)._replace(tokens=2**16) if tiny else case, *machine)  # type: ignore[arg-type]
        lines.append({"Case": label} | long_context.cells(report))
    idle = long_context.idle_share(layers=4, chunks=2) if tiny else long_context.idle_share()
    return f"A step on one long row. Four stages that share a row are idle for {idle:.0%} of it", lines


_AT_SCALE = {"scaling": _scaling, "many-ranks": _many_ranks, "long-rows": _long_rows}


def _save_trace(report: Report, path: Path) -> None:
    with path.open("w") as file:
        write_trace([report], file)


def _cells(report: Report, measured: float | None) -> dict[str, str]:
    return {
        "Modelled, s": f"{report.seconds:#.4g}",
        "Measured, s": f"{measured} ({report.seconds / measured - 1:+.1%})" if measured else "",
        **{f"{kind.capitalize()}, s": f"{report.busy[kind]:#.3g}" if report.busy[kind] else "" for kind in COMPUTE},
        "Exposed, s": f"{sum(report.exposed.values()):#.2g}",
        "Device, GiB": f"{report.peak_device_bytes / 2**30:.2f}",
    }
