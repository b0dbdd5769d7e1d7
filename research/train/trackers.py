"""Sends the metrics to TensorBoard and to Weights & Biases. Once a run has begun, their failures do not stop it."""

import contextlib
import math
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError


class _TensorBoard:
    def __init__(self, folder: Path, record: Mapping[str, Any], step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.writer = SummaryWriter(str(folder / "tensorboard"), purge_step=step + 1, flush_secs=10)

    def log(self, row: Mapping[str, float]) -> None:
        for name, value in row.items():
            if name != "step":
                self.writer.add_scalar(name, value, row["step"])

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
                del self._open[name]
                warnings.warn(f"{name} failed, and gets no more metrics: {error}", stacklevel=1)

    def close(self, failed: bool) -> None:
        while self._open:
            with contextlib.suppress(Exception):
                self._open.popitem()[1].close(failed)
