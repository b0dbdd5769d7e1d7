"""Faults for one run of `equishard train`. They are installed in its own process, and its ranks inherit them."""

import errno
import functools
import os
import re
import resource
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import psutil

_CHANGES = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree")


def install(
    kill=None,
    full=None,
    after=0,
    fills=("run",),
    room_after=None,
    log_too=False,
    rates=None,
    stop_at=None,
    stop_inside=None,
    slow_save=None,
    memory=None,
    plot=False,
):
    """Arrange the faults.

    Args:
        kill: a pattern. All processes are killed just before a change to a path in run/ that matches it.
        full: a pattern. From such a change on, the disk is full.
        after: how many matching changes pass first.
        fills: the folders on that disk.
        room_after: the number of failed writes after which there is room again.
        log_too: the standard streams go to that disk.
        rates: learning rates by step, in place of the schedule's.
        stop_at: the step at whose start SIGTERM arrives.
        stop_inside: the step in whose forward SIGTERM arrives, on the last rank alone. Steps then count as slow.
        slow_save: the step whose checkpoint can be written only once the next step has begun.
        memory: the bytes by which the address space may grow.
        plot: draw the loss, which takes longer than a small run.
    """
    from equishard.research.train import checkpoints, job, report

    if kill or full:
        sys.addaudithook(_Disk(kill or full, bool(kill), after, fills, room_after, log_too))
    if memory:
        limit = psutil.Process().memory_info().vms + memory
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    scheduled = job.Recipe.learning_rate

    running = [0]
    if stop_inside:
        _stop_inside_a_block(lambda: running[0] == stop_inside)
    if slow_save:
        sys.addaudithook(functools.partial(_wait_for_the_next_step, running, slow_save))

    def learning_rate(recipe, step):
        running[0] = step
        if step == stop_at:
            signal.raise_signal(signal.SIGTERM)
        return (rates or {}).get(str(step), scheduled(recipe, step))

    job.Recipe.learning_rate = learning_rate
    checkpoints._RETRY = 0.01
    if not plot:
        report.plot_loss = mock.Mock(return_value=None)


def _stop_inside_a_block(due):
    from transformers.models.llama.modeling_llama import LlamaMLP

    from equishard.backends.torch.runtime import stopping

    plain = LlamaMLP.forward

    def forward(self, x):
        if due() and int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1:
            signal.raise_signal(signal.SIGTERM)
        return plain(self, x)

    LlamaMLP.piecewise = True  # so that this run takes the paths of a stock model
    LlamaMLP.forward, stopping.SLOW_STEP = forward, 0.0


def _wait_for_the_next_step(running, step, event, arguments):
    if event == "open" and f"step-{step}/rank-" in str(arguments[0]):
        deadline = time.monotonic() + 60
        while running[0] <= step:
            assert time.monotonic() < deadline, "training waits for the save"
            time.sleep(0.01)


class _Disk:
    def __init__(self, pattern, kills, after, fills, room_after, log_too):
        self.pattern, self.kills, self.after, self.room_after = pattern, kills, after, room_after
        self.log_too = log_too
        self.fills, self.full = [Path(folder).absolute() for folder in fills], False

    def __call__(self, event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (writes or event in _CHANGES) or isinstance(arguments[0], int):
            return
        path = Path(os.fsdecode(arguments[0])).absolute()
        if not self.full and path.is_relative_to(self.fills[0]) and re.search(self.pattern, f"{event} {path}"):
            self.after -= 1
            if self.after == -1:
                self.strike()
        if self.full and writes and any(map(path.is_relative_to, self.fills)):
            if self.room_after is not None:
                self.room_after -= 1
                self.full = self.room_after > 0
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def strike(self):
        if self.kills:
            os.killpg(0, signal.SIGKILL)  # the run is alone in its session
        for file in psutil.Process().open_files():
            if file.path.endswith("metrics.jsonl") and file.mode == "a" and self.room_after is None:
                os.dup2(os.open("/dev/full", os.O_WRONLY), file.fd)
        if self.log_too:
            for stream in 1, 2:
                os.dup2(os.open("/dev/full", os.O_WRONLY), stream)
        self.full = True
