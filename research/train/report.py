"""What a run shows: the progress bar and the loss plot."""

import contextlib
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from tqdm import tqdm

from equishard.checkpoint.files import reporting


class _Log:
    """A standard stream whose failures are ignored. It is often a file on the disk that has just filled."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Log) and other._stream is self._stream  # tqdm finds its bars by their stream

    def write(self, text: str) -> None:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError):
            self._stream.write(text.encode(encoding, "replace").decode(encoding))

    def flush(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.flush()


def print_message(text: str) -> None:
    """Print a line above the progress bar."""
    with tqdm.external_write_mode(_Log(sys.stderr)):
        print(text, file=_Log(sys.stdout), flush=True)


def progress_bar(done: int, steps: int, hidden: bool) -> tqdm:
    return tqdm(
        file=_Log(sys.stderr),
        disable=hidden,
        initial=done,
        total=steps,
        bar_format="step {n}/{total} |{bar}| {desc}{remaining} left",
        mininterval=0.1 if sys.stderr.isatty() else 10,  # a log file keeps every redraw
        miniters=1,
        dynamic_ncols=True,
    )


def advance(bar: tqdm, row: Mapping[str, float]) -> None:
    figures = (
        f"loss {row['loss']:.4f}, {row['tokens_per_second']:,.0f} tokens/s, {row['peak_memory'] / 2**30:.2f} GiB, "
    )
    bar.set_description_str(figures, refresh=False)
    bar.update()


def plot_loss(path: Path, rows: Sequence[Mapping[str, Any]], title: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), dpi=130, layout="constrained")
    axes = figure.subplots()
    for key, label in ("loss", "training"), ("eval_loss", "evaluation"):
        if points := [(row["step"], row[key]) for row in rows if row.get(key) is not None]:
            steps, losses = zip(*points, strict=True)
            marker = "o" if len(points) <= 30 else None
            axes.plot(steps, losses, marker=marker, markersize=4, label=f"{label} (last {losses[-1]:.3f})")
            axes.legend(frameon=False)
    axes.set(xlabel="step", ylabel="loss (nats per token)")
    axes.set_title(title, parse_math=False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    with reporting(f"write {path}"):
        figure.savefig(path)
