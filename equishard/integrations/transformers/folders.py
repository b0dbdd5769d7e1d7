"""A trainer's `checkpoint-N` folders. One gets its name when it is whole, and loses it before it is deleted."""

import json
import os
import re
import shutil
from pathlib import Path

from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, sort_checkpoints

from equishard.checkpoint.files import reporting, sync_folder

_NAME = re.compile(rf"{PREFIX_CHECKPOINT_DIR}-([0-9]+)")
_TRAINERS_OWN = re.compile(
    r"\..*|equishard.*|optimizer\.pt|scheduler\.pt|scaler\.pt|rng_state.*|(pytorch_|adapter_)?model[-.].*"
    r"|checkpoint-is-incomplete\.txt"
)


class CheckpointFolders:
    """Those in `path`. One rank alone writes.

    Attributes:
        draft: stands for `path` while a checkpoint is written.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._scratch = Path(path, "_saving")  # a push to the hub leaves out names that start like this
        self.draft = self._scratch / "draft"
        self._whole = self._scratch / "whole"

    def of_step(self, step: int) -> str:
        return os.path.join(self.path, f"{PREFIX_CHECKPOINT_DIR}-{step}")

    def last(self) -> str | None:
        """The newest whole one. Other programs name a folder first, and write the trainer's state into it last."""
        matches = (_NAME.fullmatch(folder.name) for folder in Path(self.path).glob("*"))
        steps = sorted((int(match[1]) for match in matches if match), reverse=True)
        return next(filter(_is_whole, map(self.of_step, steps)), None)

    def recover(self) -> None:
        """Give a whole checkpoint its name, if it still lacks it, and remove all else that a save has left."""
        with reporting(f"finish a checkpoint in {self.path}"):
            for folder in list(self._whole.glob("*")):
                self._name(folder)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def check_writable(self) -> None:
        with reporting(f"write checkpoints to {self.path}"):
            self._scratch.mkdir(parents=True, exist_ok=True)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def discard(self) -> None:
        shutil.rmtree(self.draft, ignore_errors=True)

    def commit(self) -> None:
        """The checkpoint in `draft` is complete."""
        with reporting(f"finish a checkpoint in {self.path}"):
            for path in self.draft.rglob("*"):
                if path.is_dir():
                    sync_folder(path)
                else:
                    with path.open("rb") as file:
                        os.fsync(file.fileno())
            self.draft.rename(self._whole)
        self.recover()

    def prune(self, limit: int | None, keep: list[str | None]) -> None:
        """Remove the oldest until `limit` remain, but none of `keep`."""
        if not limit or limit < 0:
            return
        kept = {Path(path).resolve() for path in keep if path}
        found = list(map(Path, sort_checkpoints(self.path, use_mtime=True)))
        others = [folder for folder in found if folder.resolve() not in kept]
        others.sort(key=_is_whole)  # a half-written folder is worth less than the oldest whole one
        with reporting(f"remove an old checkpoint from {self.path}"):
            for folder in others[: max(len(found) - limit, 0)]:
                self._set_aside(folder)
        shutil.rmtree(self._scratch, ignore_errors=True)

    def _name(self, folder: Path) -> None:
        """If the name is taken, what a callback or a subclass has put there is kept."""
        target = Path(self.path, folder.name)
        if target.exists():
            for entry in list(target.iterdir()):
                if not _TRAINERS_OWN.fullmatch(entry.name) and not (folder / entry.name).exists():
                    shutil.move(entry, folder / entry.name)
            self._set_aside(target)
        folder.rename(target)
        sync_folder(target.parent)

    def _set_aside(self, folder: Path) -> None:
        self._scratch.mkdir(exist_ok=True)
        folder.rename(self._scratch / folder.name)


def _is_whole(folder: str | Path) -> bool:
    try:
        json.loads(Path(folder, TRAINER_STATE_NAME).read_bytes())
    except (OSError, ValueError):
        return False
    return True
