"""Runs `equishard train` in real processes, forked from one that has done the slow imports."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest


class Run:
    """A running command, alone in its session."""

    def __init__(self, server, args, cwd, logs):
        self.server, self.logs = server, logs
        print(json.dumps([["train", *map(str, args)], str(cwd), str(logs)]), file=server.stdin, flush=True)
        self.pid, self.status = int(server.stdout.readline()), None

    def wait(self):
        if self.status is None:
            self.status = int(self.server.stdout.readline())
            self.out, self.err = ((self.logs / name).read_text() for name in "12")
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.pid and process.status() != psutil.STATUS_ZOMBIE:
                    found.append(process)
        return found

    def end(self):
        if self.processes():
            os.killpg(self.pid, signal.SIGKILL)
        self.wait()


class Runner:
    def __init__(self, server, folder):
        self.server, self.folder, self.runs = server, folder, []

    def start(self, *args):
        self.runs.append(Run(self.server, args, self.folder, Path(tempfile.mkdtemp(dir=self.folder, prefix=".logs"))))
        return self.runs[-1]

    def __call__(self, *args):
        run = self.start(*args).wait()
        assert run.status == 0, run.err
        return run

    def refuse(self, *args):
        """The one message of a run that exits 2."""
        run = self.start(*args).wait()
        assert run.status == 2 and run.err.count("equishard: error") == 1 and "Traceback" not in run.err, run.err
        return run.err


def metrics(folder, *keys):
    """The rows of a run's metrics, or only the values of `keys`, in one list."""
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [row[key] for row in rows for key in keys] if keys else rows


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def server():
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", __name__], cwd=Path(__file__).parents[2], env=environment, **pipes
    ) as process:
        yield process


@pytest.fixture
def train(server, tmp_path):
    runner = Runner(server, tmp_path)
    yield runner
    for run in runner.runs:
        run.end()


def serve():
    from equishard.cli import main
    from equishard.research.ranks import import_before_forking

    import_before_forking(
        "equishard.research.train.loop",
        "equishard.research.train.torch_engine",
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "peft",
    )
    for line in sys.stdin:
        args, cwd, logs = json.loads(line)
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        os.setsid()
        print(os.getpid(), flush=True)
        os.chdir(cwd)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for stream in 1, 2:
            os.dup2(os.open(f"{logs}/{stream}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), stream)
        status = main(args)
        sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    serve()
