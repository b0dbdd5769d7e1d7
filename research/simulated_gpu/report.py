"""What a simulated GPU found and counted, and the source lines that it blames."""

import functools
import json
import os
import sys
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import IO, Any, NamedTuple

from equishard.tables import format_table

Site = tuple[tuple[str, int], ...]
"""The innermost files and lines of a call that are neither torch's nor the simulator's."""

_SITE_DEPTH = 3
_LISTED = 12


@functools.cache
def _is_library(filename: str) -> bool:
    folders = [os.path.dirname(__file__)]
    folders += [
        os.path.dirname(sys.modules[name].__file__ or "") for name in ("torch", "triton") if name in sys.modules
    ]
    return filename.startswith(("<frozen", *(folder + os.sep for folder in folders))) or "contextlib" in filename


def call_site() -> Site:
    frame: FrameType | None = sys._getframe(1)
    found: list[tuple[str, int]] = []
    while frame is not None and len(found) < _SITE_DEPTH:
        if not _is_library(frame.f_code.co_filename):
            found.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(found)


def format_site(site: Site) -> str:
    return " < ".join(f"{os.sep.join(filename.split(os.sep)[-2:])}:{line}" for filename, line in site)


class Span(NamedTuple):
    """One operation on a stream, in modelled seconds since its report began."""

    stream: str
    name: str
    kind: str
    start: float
    seconds: float


@dataclass
class Report:
    """One process's findings and counts.

    Attributes:
        findings: how often each fault occurred. Each names its kind, file and line.
        host_waits: how often the host waited for the GPU, by cause, file and line.
        operations: launches on the GPU, by the name of the operator, Triton kernel or collective.
        product_flops: floating-point operations in matrix products, attention aside.
        cudnn_plans: the distinct shapes for which cuDNN would have built a plan.
        bytes_to_device, bytes_to_host: what crossed the host link.
        peak_device_bytes, peak_pinned_bytes: the most that tensors held at one time.
        seconds: the modelled time from the last report until all work has ended.
        exposed: the seconds for which the default stream did not compute, by what it waited for.
        busy: the seconds of work on all streams, by kind.
        spans: every operation, if the GPU was installed with `trace=True`.
    """

    findings: Counter[str] = field(default_factory=Counter)
    host_waits: Counter[str] = field(default_factory=Counter)
    operations: Counter[str] = field(default_factory=Counter)
    product_flops: int = 0
    cudnn_plans: int = 0
    bytes_to_device: int = 0
    bytes_to_host: int = 0
    peak_device_bytes: int = 0
    peak_pinned_bytes: int = 0
    seconds: float = 0.0
    exposed: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    busy: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    spans: list[Span] = field(default_factory=list)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Report":
        typed: dict[str, Any] = {key: Counter(values[key]) for key in ("findings", "host_waits", "operations")}
        typed |= {key: defaultdict(float, values[key]) for key in ("exposed", "busy")}
        typed["spans"] = [Span(*span) for span in values["spans"]]
        return cls(**(values | typed))


def write_trace(reports: Sequence[Report], file: IO[str]) -> None:
    """Write the reports' spans in Chrome's trace format, which Perfetto opens, with a row for each stream.

    Args:
        reports: one for each process, from GPUs that were installed with `trace=True`.
        file: open for writing text.

    Example:
        write_trace(ranks.reports, file)
    """
    events: list[dict[str, Any]] = []
    for process, report in enumerate(reports, 1):
        events.append({"ph": "M", "name": "process_name", "pid": process, "args": {"name": f"GPU {process - 1}"}})
        streams = dict.fromkeys(["compute", *(span.stream for span in report.spans)])
        rows = {stream: {"pid": process, "tid": 1000 * process + index} for index, stream in enumerate(streams)}
        events += [{"ph": "M", "name": "thread_name", "args": {"name": name}} | row for name, row in rows.items()]
        for span in report.spans:
            # In whole nanoseconds, so that no rounding makes two neighbours overlap.
            start, end = (round(1e9 * time) for time in (span.start, span.start + span.seconds))
            times = {"ts": start / 1000, "dur": max(end - start - 1, 0) / 1000}
            events.append({"ph": "X", "name": span.name, "cat": span.kind} | times | rows[span.stream])
    json.dump({"traceEvents": events}, file)


def summarise(reports: Sequence[Report]) -> str:
    """A table with a column for each process, then the host waits and the findings of all."""
    counts = {
        "operations": [sum(report.operations.values()) for report in reports],
        "Triton launches": [
            sum(n for k, n in report.operations.items() if k.startswith("triton.")) for report in reports
        ],
    }
    for name in ("product_flops", "cudnn_plans", "bytes_to_device", "bytes_to_host", "peak_device_bytes"):
        counts[name.replace("_", " ")] = [getattr(report, name) for report in reports]
    counts["peak pinned bytes"] = [report.peak_pinned_bytes for report in reports]
    headers = ["", *(f"process {index}" for index in range(len(reports)))]
    rows = [[name, *(f"{count:,}" for count in row)] for name, row in counts.items()]
    rows.append(["modelled seconds", *(f"{report.seconds:.4f}" for report in reports)])
    for cause in sorted({cause for report in reports for cause in report.exposed}):
        rows.append([f"  waiting for {cause}", *(f"{report.exposed.get(cause, 0):.4f}" for report in reports)])
    lines = [format_table(rows, headers, right=range(1, len(headers)))] if reports else []
    for title, attribute in (("Host waits", "host_waits"), ("Findings", "findings")):
        total = sum((getattr(report, attribute) for report in reports), Counter[str]())
        lines.append(f"{title}:{'' if total else ' none'}")
        lines += [f"  {count:>6} × {what}" for what, count in total.most_common(_LISTED)]
        lines += [f"  and {len(total) - _LISTED} more, which --json lists"] * (len(total) > _LISTED)
    return "\n".join(lines)
