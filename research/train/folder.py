"""A run's folder: run.json, metrics.jsonl, loss.png, the checkpoints step-N and the final model."""

import contextlib
import fcntl
import itertools
import json
import math
import re
import shutil
from pathlib import Path
from typing import IO, Any

from equishard.checkpoint import is_checkpoint
from equishard.checkpoint.contents import MANIFEST
from equishard.checkpoint.files import read_json, reporting, write_json
from equishard.errors import EquishardError

RUNS = Path("runs")
"""Runs without a folder of their own are numbered here."""


def _numbered(folder: Path, prefix: str) -> dict[int, Path]:
    found = ((re.fullmatch(rf"{prefix}-([0-9]+)", path.name), path) for path in folder.glob(f"{prefix}-*"))
    return dict(sorted((int(match[1]), path) for match, path in found if match))


def latest_folder() -> str:
    if not (runs := _numbered(RUNS, "train")):
        raise EquishardError(f"There is no run in {RUNS}/ to resume. Name its folder with --out.")
    return str(runs[max(runs)])


def new_folder() -> str:
    """Make the next numbered folder."""
    with reporting(f"create a folder in {RUNS}"):
        for number in itertools.count(max(_numbered(RUNS, "train"), default=0) + 1):
            with contextlib.suppress(FileExistsError):
                (path := RUNS / f"train-{number}").mkdir(parents=True)
                break
    return str(path)


class RunFolder:
    """Any rank may read it. One rank writes, after `open`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record, self.metrics = path / "run.json", path / "metrics.jsonl"
        self.plot, self.model, self.tokenizer = path / "loss.png", path / "model", path / "tokenizer"
        self._log: IO[str] | None = None

    def checkpoint(self, step: int) -> Path:
        return self.path / f"step-{step}"

    def saved_steps(self) -> list[int]:
        """The steps that have a whole checkpoint, in order."""
        return [step for step, path in _numbered(self.path, "step").items() if is_checkpoint(path)]

    def check_unused(self) -> None:
        trained = self.metrics.exists() and self.metrics.stat().st_size
        foreign = not self.metrics.exists() and (self.record.exists() or self.plot.exists())
        if trained or foreign or self.model.exists() or self.tokenizer.exists() or _numbered(self.path, "step"):
            raise EquishardError(
                f"{self.path} already holds a run. Continue it with --resume, choose another --out, or delete it."
            )

    def read_record(self) -> dict[str, Any]:
        """What the run to be resumed was started with."""
        if not self.record.is_file():
            raise EquishardError(f"{self.path} holds no run to resume. Check --out, or leave out --resume.")
        if self.model.exists() and not self.saved_steps():
            raise EquishardError(
                f"The run in {self.path} finished without checkpoints. "
                f"Start a new one from its weights with --model {self.model}, and add --save-every."
            )
        return read_json(self.record)

    def open(self, resume: bool) -> None:
        """Create the folder and lock it against other runs."""
        if not resume:
            self.check_unused()
        with reporting(f"write to {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            self._log = self.metrics.open("a", encoding="utf-8", buffering=1)
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EquishardError(f"Another run is writing to {self.path}. Stop it, or choose another --out.") from None
        except OSError:
            pass  # some network file systems have no locks

    def close(self) -> None:
        if self._log:
            self._log.close()

    def begin(self, record: dict[str, Any], step: int) -> None:
        """Write the settings, and drop the metrics after `step`, because those steps will run again."""
        with reporting(f"write to {self.path}"):
            write_json(draft := self.record.with_suffix(".tmp"), record)
            draft.replace(self.record)
            with self.metrics.open("r+b") as file:
                file.truncate(sum(size for row, size in self._rows() if row["step"] <= step))

    def _rows(self) -> list[tuple[dict[str, Any], int]]:
        """Each metrics row with its size in bytes. Stops at a row that a crash truncated."""
        rows = []
        with self.metrics.open("rb") as file, contextlib.suppress(ValueError):
            for line in file:
                rows.append((json.loads(line), len(line)))
        return rows

    def read_metrics(self) -> list[dict[str, Any]]:
        return [row for row, _ in self._rows()]

    def log(self, row: dict[str, float]) -> None:
        """Append a step. JSON has no infinity or NaN, so these become null."""
        with reporting(f"write {self.metrics}"):
            print(
                json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}), file=self._log
            )

    def save_tokenizer(self, tokenizer: Any) -> None:
        with reporting(f"write to {self.path}"):
            tokenizer.save_pretrained(self.tokenizer)

    def prune(self, keep: int) -> None:
        """Remove all but the last `keep` checkpoints, and the saves before them that never finished."""
        kept = self.saved_steps()[-keep:]
        with reporting(f"remove an old checkpoint from {self.path}"):
            for step, path in _numbered(self.path, "step").items():
                if step not in kept and step < kept[-1]:
                    (path / MANIFEST).unlink(missing_ok=True)  # first, so that a half-deleted checkpoint is not loaded
                    shutil.rmtree(path)
