"""Runs a function on two ranks that may be killed or may exit. They are forked from a process that did the imports."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from datetime import timedelta
from pathlib import Path


class Launcher:
    def __init__(self, server):
        self.server = server

    def __call__(self, function, *args):
        """The ranks' exit statuses, and all that they printed. The arguments travel as JSON."""
        with tempfile.TemporaryDirectory() as folder:
            job = [function.__module__, function.__name__, args, folder]
            print(json.dumps(job, default=str), file=self.server.stdin, flush=True)
            return json.loads(self.server.stdout.readline()), Path(folder, "log").read_text()

    def succeed(self, function, *args):
        statuses, log = self(function, *args)
        assert statuses == [0, 0], log


@contextlib.contextmanager
def started():
    command = [sys.executable, "-m", __name__]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **pipes) as server:
        yield Launcher(server)
        server.kill()


def kill_all_ranks():
    assert os.getpgid(0) != os.getpgid(os.getppid()), "the ranks are not alone in their process group"
    os.killpg(0, signal.SIGKILL)


def _rank(rank, function, args, folder):
    import torch.distributed as dist

    from equishard.research.ranks import share_cores

    for stream in 1, 2:
        os.dup2(os.open(f"{folder}/log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600), stream)
    signal.alarm(300)
    share_cores()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    status = 0
    try:
        store = dist.FileStore(f"{folder}/store", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=300))
        function(*args)
    except BaseException:  # this process must never return to the server's loop
        traceback.print_exc()
        status = 1
    threading._shutdown()  # as at the interpreter's exit
    sys.stdout.flush()
    os._exit(status)


def _serve():
    from equishard.research.ranks import import_before_forking

    import_before_forking(
        "equishard.integrations.lightning",
        "equishard.integrations.transformers",
        "transformers.models.qwen3.modeling_qwen3",
    )
    for line in sys.stdin:
        module, name, args, folder = json.loads(line)
        function, pids = getattr(importlib.import_module(module), name), []
        for rank in range(2):
            if not (pid := os.fork()):
                _rank(rank, function, args, folder)
            pids.append(pid)
            os.setpgid(pid, pids[0])
        print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids]), flush=True)


if __name__ == "__main__":
    _serve()
