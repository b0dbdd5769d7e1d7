"""Sends the metrics to TensorBoard and to Weights & Biases. Once a run has begun, their failures do not stop it."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError


class _TensorBoard:
    """Writes the events itself. `SummaryWriter` writes in a thread, which dies with a traceback on a full disk."""

    def __init__(self, folder: Path, record: Mapping[str, Any], step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder / "tensorboard").mkdir(exist_ok=True)
        name = f"events.out.tfevents.{int(time.time())}.{len(record['launches']):05}"
        self.writer = RecordWriter((folder / "tensorboard" / name).open("wb", buffering=0))
        self._write(file_version="brain.Event:2")
        self._write(step=step + 1, session_log={"status": SessionLog.START})  # hides earlier events from this step on

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.writer.write(Event(wall_time=time.time(), **fields).SerializeToString())

    def log(self, row: Mapping[str, float]) -> None:
        values = [{"tag": name, "simple_value": value} for name, value in row.items() if name != "step"]
        self._write(step=row["step"], summary={"value": values})

    def close(self, failed: bool) -> None:
        self.writer.close()


class _Wandb:
    def __init__(self, folder: Path, record: Mapping[str, Any], step: int) -> None:
        import wandb

        self.run = wandb.init(
            dir=folder,
            id=record["id"],
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", "equishard"),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            settings=wandb.Settings(console="off"),
        )
        self.run.config.update({**record["recipe"], "plan": record["plan"]}, allow_val_change=True)
        self.run.define_metric("*", step_metric="step")  # wandb's own counter cannot go back to a checkpoint

    def log(self, row: Mapping[str, float]) -> None:
        self.run.log({name: value for name, value in row.items() if math.isfinite(value)})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


class Trackers:
    """The trackers of rank 0. `close` ends them."""

    def __init__(self) -> None:
        self._open: dict[str, _TensorBoard | _Wandb] = {}

    def start(self, name: str, folder: Path, record: Mapping[str, Any], step: int) -> None:
        """Begin to report the steps after `step`."""
        try:
            self._open[name] = (_Wandb if name == "wandb" else _TensorBoard)(folder, record, step)
        except Exception as error:  # each has errors of its own
            login = "Run `wandb login`, set WANDB_MODE=offline, or use" if name == "wandb" else "Fix that, or use"
            cause = " ".join(str(error).split())[:300].rstrip(".")
            raise EquishardError(f"--report-to {name} cannot start: {cause}. {login} --report-to none.") from error

    def log(self, row: Mapping[str, float]) -> None:
        for name, tracker in list(self._open.items()):
            try:
                tracker.log(row)
            except Exception as error:
                with contextlib.suppress(Exception):
                    self._open.pop(name).close(failed=True)
                warnings.warn(f"{name} failed, and gets no more metrics: {error}", stacklevel=1)

    def close(self, failed: bool) -> None:
        while self._open:
            with contextlib.suppress(Exception):
                self._open.popitem()[1].close(failed)
