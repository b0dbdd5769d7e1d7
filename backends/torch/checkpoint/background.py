"""Saves that finish in a thread while training goes on. There is one at a time."""

import contextlib
import copy
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Callable

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import ProcessGroups, World
from equishard.errors import EquishardError


class Saving:
    """A save under way. If nobody waits for it, the next `save`, `load` or `export` does, or the end of the program."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._ended = threading.Event()
        self._awaited = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(work,), name="equishard save", daemon=False)
        self._thread.start()

    def done(self) -> bool:
        return self._ended.is_set()

    def wait(self) -> None:
        """Return once the checkpoint is committed. If any rank failed, raise, once, on every rank."""
        self._ended.wait()
        self._awaited.set()
        self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise EquishardError(_failure(error)) from error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
        finally:
            self._ended.set()
        if self._error is not None:
            self._report(_failure(self._error))

    def _report(self, message: str) -> None:
        """A program that ends without having heard of the failure must not end with status 0."""
        try:
            if not self._awaited.wait(0.1):
                warnings.warn(message, stacklevel=1)
        finally:
            while not self._awaited.wait(0.1):
                if not threading.main_thread().is_alive():
                    _exit_with(message)


def _failure(error: Exception) -> str:
    return f"The background save failed, and earlier checkpoints are intact: {error}"


def _exit_with(message: str) -> None:
    """Once the main thread has ended, no exception and no exit handler can change the status."""
    with contextlib.suppress(OSError, ValueError):  # the streams may be closed, or on the disk that is full
        sys.stdout.flush()
    with contextlib.suppress(OSError, ValueError):
        print(f"equishard: {message}", file=sys.stderr, flush=True)
    os._exit(1)


# The thread talks over a group of its own, which lasts as long as the run's other groups.
_GROUPS: weakref.WeakKeyDictionary[ProcessGroups, Group] = weakref.WeakKeyDictionary()
_LATEST: weakref.WeakKeyDictionary[ProcessGroups, Saving] = weakref.WeakKeyDictionary()


def start_saving(world: World, work: Callable[[World], None]) -> Saving:
    """Run `work` in a thread, on a world whose `all` group nothing else uses. Collective."""
    process_groups, apart = world.process_groups, copy.copy(world)
    if process_groups.size > 1:
        if process_groups not in _GROUPS:
            _GROUPS[process_groups] = world.all.apart("background save", process_groups.timeout)
        apart.all = _GROUPS[process_groups]
    _LATEST[process_groups] = Saving(lambda: work(apart))
    return _LATEST[process_groups]


def finish_saving(world: World) -> None:
    if (saving := _LATEST.pop(world.process_groups, None)) is not None:
        saving.wait()
