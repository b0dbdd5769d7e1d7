"""The verdicts, and the results as Markdown, JSON and a plot."""

import contextlib
import dataclasses
import importlib.metadata
import json
import math
import os
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from equishard.research.bench.records import Row, Target
from equishard.tables import format_table

_PACKAGES = ("equishard", "torch", "transformers", "triton", "deepspeed", "liger-kernel", "flash-attn")


@dataclass
class Verdict:
    name: str
    figure: float | None
    goal: str
    verdict: str


@dataclass
class Result:
    """`timing` is empty for a workload that this machine cannot run."""

    name: str
    summary: str
    timing: dict[str, Any]
    rows: list[Row]
    targets: list[Verdict]
    counts: list[dict[str, Any]]


def judge(targets: Sequence[Target], rows: Sequence[Row], full: bool) -> list[Verdict]:
    """A target counts only at full size, and only if its contenders computed the same."""
    ran, verdicts = {row.label: row for row in rows if not row.problem}, list[Verdict]()
    for target in targets:
        found = [ran[label] for label in target.labels if label in ran]
        figure = target.figure(*found) if len(found) == len(target.labels) else None
        goal = f"≥ {target.least:g}" if target.least else f"≤ {target.most:g}" if target.most else ""
        if figure is None:
            verdict = "not measured"
        elif not all(row.agrees for row in found):
            verdict = "results differ"
        elif not (full and goal):
            verdict = "" if full else "not judged at this size"
        else:
            verdict = "met" if (target.least or -math.inf) <= figure <= (target.most or math.inf) else "missed"
        verdicts.append(Verdict(target.name, figure, f"or {goal}" if target.alternative else goal, verdict))
        if target.alternative and "met" in (verdict, verdicts[-2].verdict):
            for either in verdicts[-2:]:
                either.verdict = either.verdict.replace("missed", "not needed")
    return verdicts


def machine() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    found = {"CPU": f"{model[1] if model else platform.machine()} × {os.cpu_count()}"}
    found["GPU"] = torch.cuda.get_device_name() if torch.cuda.is_available() else "none"
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[package] = importlib.metadata.version(package)
    return found


def markdown(result: Result) -> str:
    targets = [
        {"Target": v.name, "Figure": _number(v.figure), "Goal": v.goal, "Verdict": v.verdict} for v in result.targets
    ]
    how = ", ".join(f"{key} {value}" for key, value in result.timing.items()) or "not measured, as it needs a GPU"
    tables = [table(lines) for lines in (list(map(_cells, result.rows)), targets, result.counts) if lines]
    return "\n\n".join([f"## {result.name}", f"{result.summary}. This run: {how}.", *tables]) + "\n"


def _cells(row: Row) -> dict[str, str]:
    ran = not row.problem
    difference = f"{row.difference:.1e} from {row.reference.split(': ')[-1]}" if row.difference is not None else ""
    figures = {
        "Step, s": ran and _number(row.wall),
        "Range": ran and f"{_number(min(row.wall_seconds))}–{_number(max(row.wall_seconds))}",
        "CPU, s": ran and _number(row.cpu),
        "TFLOP/s": ran and row.flops and _number(row.flops / row.wall / 1e12),
        "GB/s": ran and row.traffic and _number(row.traffic / row.wall / 1e9),
        "Device, MiB": ran and row.peak_device and f"{row.peak_device / 2**20:,.0f}",
        "Host, MiB": ran and f"{row.peak_host / 2**20:,.0f}",
        "Difference": difference if row.agrees else f"WRONG: {difference or 'not finite'}",
    }
    cells = {key: str(value or "") for key, value in figures.items()}
    return {"Contender": row.label, **cells, "Note": row.problem or row.note}


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"


def table(lines: Sequence[dict[str, Any]]) -> str:
    """A Markdown table, without the columns that are empty."""
    keys = [key for key in lines[0] if any(line[key] != "" for line in lines)]
    cells = [[" ".join(str(line[key]).replace("|", "/").split()) for key in keys] for line in lines]
    return format_table(cells, keys, markdown=True)


def write(folder: Path, about: dict[str, str], results: Sequence[Result]) -> None:
    head = ", ".join(f"{key} {value}" for key, value in about.items())
    (folder / "results.md").write_text("\n".join([f"# equishard bench\n\n{head}\n", *map(markdown, results)]), "utf-8")
    records = [dataclasses.asdict(result) for result in results]
    for result, record in zip(results, records, strict=True):
        for row, line in zip(result.rows, record["rows"], strict=True):
            line["values"] = {key: row.values[key] for key in ("loss", "grad_norm") if key in row.values}
            line["median_seconds"] = None if row.problem else row.wall
    plain = json.loads(json.dumps({"machine": about, "workloads": records}), parse_constant=lambda _: None)  # no NaN
    (folder / "results.json").write_text(json.dumps(plain, indent=1) + "\n", "utf-8")


def plot(path: Path, result: Result) -> None:
    """Each contender's median time with its range, and its peak memory."""
    from matplotlib.figure import Figure

    rows = [row for row in reversed(result.rows) if not row.problem]
    if not rows:
        return
    figure = Figure(figsize=(10, 1.4 + 0.3 * len(rows)), layout="constrained")
    time, memory = figure.subplots(1, 2, sharey=True)
    labels = [row.label if row.agrees else f"{row.label} (wrong result)" for row in rows]
    colours = ["tab:blue" if row.ours else "tab:gray" for row in rows]
    spread = [[row.wall - min(row.wall_seconds) for row in rows], [max(row.wall_seconds) - row.wall for row in rows]]
    time.barh(labels, [row.wall for row in rows], xerr=spread, color=colours)
    wide = max(row.wall for row in rows) > 50 * min(row.wall for row in rows)
    time.set(xlabel="Seconds a step", xscale="log" if wide else "linear")
    memory.barh(labels, [(row.peak_device or row.peak_host) / 2**30 for row in rows], color=colours)
    memory.set(xlabel=f"Peak {'device' if rows[0].peak_device else 'resident'} memory of a rank, GiB")
    figure.suptitle(f"{result.name}, {result.timing['size']} size, on the {result.timing['device']}")
    figure.savefig(path, dpi=120)
