"""Writes Lightning's checkpoint file so that it gets its name only when it is whole.

Lightning writes it in the system's temporary folder and moves it, which between two disks is a copy over the old file.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch

from equishard.backends.torch.comm.control import digest
from equishard.checkpoint.files import reporting, sync_folder


def is_local(path: str | os.PathLike[str]) -> bool:
    return "://" not in os.fspath(path)


def write_whole(checkpoint: dict[str, Any], path: str | os.PathLike[str]) -> None:
    target = Path(path).expanduser()
    draft = target.with_name(f".saving-{digest(target.name)}")  # Lightning finds its files by parts of their names
    try:
        with reporting(f"write {target}"):
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
    sync_folder(target.parent)
