"""Runs pytest in a child process, with a time limit that also ends the processes it started."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass
class Finished:
    """`status` is the exit status, or None if the limit stopped the command."""

    status: int | None
    output: str

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2].strip("= ")[:200]


def run_pytest(arguments: Sequence[str], limit: float, log: Path) -> Finished:
    """Run pytest in the current folder for at most `limit` seconds, and add its output to `log`."""
    command = [sys.executable, "-m", "pytest", "--color=no", *arguments]
    # equishard may not be installed, and tests start it from other folders.
    path = os.pathsep.join(filter(None, [os.getcwd(), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as file:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=file, stderr=file, env=environment)
        try:
            status = process.wait(limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            _kill_with_descendants(process)
            file.seek(0)
            output = file.read()
            with log.open("a", encoding="utf-8") as stream:
                print(f"--- {shlex.join(command)}\n{output}", file=stream)
    return Finished(status, output)


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """Ranks may have process groups of their own, so a signal to this one's would miss them."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        for member in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
