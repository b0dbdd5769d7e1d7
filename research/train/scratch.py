"""A run's folders in the system's temporary folder.

A scratch folder is in use while it is locked, and a later run removes it if its process was killed. A rescued
checkpoint is never removed.
"""

import contextlib
import fcntl
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from equishard.checkpoint import is_checkpoint
from equishard.checkpoint.files import reporting

_LOCK = ".lock"


def _prefix() -> str:
    return f"equishard-scratch-{socket.gethostname()}-"  # a lock may not reach other machines that share the folder


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    remove_abandoned()
    with contextlib.ExitStack() as stack:
        with reporting("create a temporary folder (TMPDIR chooses its place)"):
            folder = Path(
                stack.enter_context(tempfile.TemporaryDirectory(prefix=_prefix(), ignore_cleanup_errors=True))
            )
            lock = stack.enter_context((folder / ".new").open("w"))
        with contextlib.suppress(OSError):  # without locks, no other run removes the folder
            fcntl.flock(lock, fcntl.LOCK_EX)
            (folder / ".new").rename(folder / _LOCK)  # only now, so that no run finds it before it is locked
        yield folder


def remove_abandoned() -> None:
    with contextlib.suppress(OSError):
        for folder in Path(tempfile.gettempdir()).glob(f"{_prefix()}*"):
            with contextlib.suppress(OSError):
                if folder.lstat().st_uid == os.getuid():
                    with (folder / _LOCK).open("r+") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(folder)


def rescue_prefix(record: Mapping[str, Any]) -> str:
    """How the name of a folder for a rescued checkpoint begins. `record` is run.json; each start has its own name."""
    return f"equishard-rescued-{record.get('id')}-{len(record.get('launches', ()))}-"


def find_rescued(record: Mapping[str, Any]) -> Path | None:
    """The checkpoint for which the run's last start had no room in its own folder."""
    with contextlib.suppress(OSError):
        for path in Path(tempfile.gettempdir()).glob(f"{glob.escape(rescue_prefix(record))}*/step-*"):
            if path.parent.lstat().st_uid == os.getuid() and is_checkpoint(path):
                return path
    return None
