"""Runs `equishard train` in real processes, forked from one that has done the slow imports."""

import contextlib
import json
import os
import shlex
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import psutil

from tests.cli import train_faults

CONFIG = {
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 24,
    "intermediate_size": 37,
    "num_hidden_layers": 1,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "attention_bias": True,
    "initializer_range": 0.2,
}
SMALL = ("--seq-len", 41, "--batch", 5, "--lr", 0.01)


class Run:
    """A running command, alone in its session."""

    def __init__(self, server, args, cwd, logs, faults):
        self.server, self.logs = server, logs
        print(json.dumps([list(map(str, args)), str(cwd), str(logs), faults]), file=server.stdin, flush=True)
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
        self.temporary = folder / ".tmp"
        self.temporary.mkdir()

    def start(self, *args, command="train", **faults):
        """`faults` are the arguments of `train_faults.install`."""
        logs = Path(tempfile.mkdtemp(dir=self.folder, prefix=".logs"))
        self.runs.append(Run(self.server, (command, *args), self.folder, logs, faults))
        return self.runs[-1]

    def __call__(self, *args, **settings):
        run = self.start(*args, **settings).wait()
        assert run.status == 0, run.err
        return run

    def refuse(self, *args, **settings):
        """The one message of a run that exits 2."""
        run = self.start(*args, **settings).wait()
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


def write_config(folder, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def files(folder):
    """The bytes of every file under a folder, and None for each subfolder."""
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def checkpoints(folder):
    return sorted(int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/manifest.json"))


def advised(message):
    """The arguments of the `equishard train` command that ends a message."""
    return shlex.split(message.rpartition(": equishard train ")[2])


def serve():
    from equishard.cli import main
    from equishard.research.ranks import import_before_forking

    import_before_forking(
        "equishard.research.train.loop",
        "equishard.research.train.torch_process",
        "matplotlib.backends.backend_agg",
        "matplotlib.figure",
        "peft",
        "equishard.research.train.start",
        "equishard.cli.train",
    )
    for line in sys.stdin:
        args, cwd, logs, faults = json.loads(line)
        if pid := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
            continue
        os.setsid()
        print(os.getpid(), flush=True)
        os.chdir(cwd)
        tempfile.tempdir = f"{cwd}/.tmp"
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for stream in 1, 2:
            os.dup2(os.open(f"{logs}/{stream}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), stream)
        train_faults.install(**faults)
        status = 1
        try:
            status = main(args)
        except BaseException:  # this process must never return to the server's loop
            with contextlib.suppress(OSError):
                traceback.print_exc()
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


if __name__ == "__main__":
    serve()
