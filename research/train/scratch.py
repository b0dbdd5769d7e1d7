"""Temporary folders that a later run removes if their process was killed. A folder is in use while it is locked."""

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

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
