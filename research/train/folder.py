"""A run's folder: run.json, metrics.jsonl, loss.png, the checkpoints step-N and the final model."""

import contextlib
import fcntl
import itertools
import json
import math
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO, Any

from equishard.checkpoint import is_checkpoint
from equishard.checkpoint.contents import MANIFEST
from equishard.checkpoint.files import reporting, sync_folder, write_json
from equishard.checkpoint.writer import is_unfinished
from equishard.errors import EquishardError

_OWN = re.compile(r"run\.(json|tmp)|metrics\.jsonl|loss\.png|(step|set-aside)-[0-9]+|model|tokenizer|tensorboard|wandb")
_MAX_ROW = 2**16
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


def is_run_output(path: Path) -> bool:
    """Whether a run wrote this file or folder. It is not data, even if it lies in a data folder."""
    if not _OWN.fullmatch(path.name):
        return False
    folder = RunFolder(path.parent)
    return folder.metrics.is_file() and (folder.record.is_file() or not folder.metrics.stat().st_size)


class RunFolder:
    """Any rank may read it. One rank writes, after `open`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record, self.metrics = path / "run.json", path / "metrics.jsonl"
        self.plot, self.model, self.tokenizer = path / "loss.png", path / "model", path / "tokenizer"
        self.draft = path / ".draft"
        """A folder is written here, and then moved to its place."""
        self._log: IO[bytes] | None = None

    def resume_command(self, *flags: object) -> str:
        return shlex.join(["equishard", "train", "--resume", "--out", str(self.path), *map(str, flags)])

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

    def open(self, resume: bool) -> None:
        """Create the folder and lock it against other runs."""
        if self._log:
            return
        if not resume:
            self.check_unused()
        with reporting(f"write to {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            self._log = self.metrics.open("ab", buffering=0)  # so that a row that failed is not tried again on closing
        try:
            fcntl.flock(self._log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise EquishardError(f"Another run is writing to {self.path}. Stop it, or choose another --out.") from None
        except OSError:
            pass  # some network file systems have no locks

    def close(self) -> None:
        if self._log:
            self._log.close()

    def set_aside(self, after: int) -> str | None:
        """Move the checkpoints after a step, and the model, to a new subfolder, whose name is returned."""
        later = [self.checkpoint(step) for step in reversed(self.saved_steps()) if step > after]
        if not (moved := [path for path in (self.model, *later) if path.exists()]):
            return None
        target = self.path / f"set-aside-{max(_numbered(self.path, 'set-aside'), default=0) + 1}"
        with reporting(f"write to {target}"):
            target.mkdir()
            for path in self.record, self.metrics:
                shutil.copyfile(path, target / path.name)
            for path in moved:
                path.rename(target / path.name)
        sync_folder(self.path)
        return str(target)

    def remove_leftovers(self) -> None:
        """Remove what a save, an export or a removal left when it was killed or failed."""
        with contextlib.suppress(OSError):
            unfinished = [path for path in _numbered(self.path, "step").values() if is_unfinished(path)]
            for path in self.draft, *unfinished, *self.model.glob(".export-*"):
                shutil.rmtree(path, ignore_errors=True)

    def begin(self, record: Mapping[str, Any], step: int, last_row: Mapping[str, Any] | None = None) -> None:
        """Write the settings, and drop the metrics after `step`, because those steps will run again.

        `last_row` is the metrics of `step`, which a full disk may have kept out of the file.
        """
        draft = self.record.with_suffix(".tmp")
        try:
            with reporting(f"write {self.record}"):
                write_json(draft, record)
                draft.replace(self.record)
        finally:
            draft.unlink(missing_ok=True)
        with reporting(f"write {self.metrics}"):
            kept = [(row, size) for row, size in self._rows() if row["step"] <= step]
            if (size := sum(size for _, size in kept)) != self.metrics.stat().st_size:
                os.truncate(self.metrics, size)
        if last_row and not (kept and kept[-1][0]["step"] == step):
            self.log(last_row)

    def _rows(self) -> list[tuple[dict[str, Any], int]]:
        """Each metrics row with its size in bytes. Stops at a row that a crash truncated."""
        rows = []
        with self.metrics.open("rb") as file, contextlib.suppress(ValueError):
            while (line := file.readline(_MAX_ROW)).endswith(b"\n"):
                if not isinstance(row := json.loads(line), dict) or not isinstance(row.get("step"), int):
                    break
                rows.append((row, len(line)))
        return rows

    def read_metrics(self) -> list[dict[str, Any]]:
        with reporting(f"read {self.metrics}"):
            return [row for row, _ in self._rows()]

    def log(self, row: Mapping[str, Any]) -> None:
        """Append a step. JSON has no infinity or NaN, so these become null."""
        assert self._log
        line = json.dumps({key: value if math.isfinite(value) else None for key, value in row.items()}).encode() + b"\n"
        with reporting(f"write {self.metrics}"):
            size = os.fstat(self._log.fileno()).st_size
            try:
                while line:
                    line = line[self._log.write(line) :]
            except OSError:
                with contextlib.suppress(OSError):
                    self._log.truncate(size)  # leave no half of a row
                raise

    def sync_metrics(self) -> None:
        if self._log:
            with contextlib.suppress(OSError):
                os.fsync(self._log.fileno())

    def save_tokenizer(self, tokenizer: Any) -> None:
        """Each file is replaced in one rename, so an earlier copy is never left half written."""
        try:
            tokenizer.save_pretrained(self.draft)
            self.tokenizer.mkdir(exist_ok=True)
            for file in filter(Path.is_file, self.draft.iterdir()):
                file.replace(self.tokenizer / file.name)
        except Exception as error:  # the tokenizers library raises plain Exception
            raise EquishardError(f"Cannot write {self.tokenizer}: {error}.") from error
        finally:
            shutil.rmtree(self.draft, ignore_errors=True)

    def remove_checkpoints(self, steps: Collection[int]) -> None:
        with reporting(f"remove an old checkpoint from {self.path}"):
            for path in map(self.checkpoint, steps):
                if path.is_symlink():  # the user moved it away
                    continue
                (path / MANIFEST).unlink()  # first, so that a half-deleted checkpoint is not loaded
                shutil.rmtree(path)
