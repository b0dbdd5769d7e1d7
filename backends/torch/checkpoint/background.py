"""Saves that finish in a thread while training goes on. There is one at a time."""

import copy
import threading
import warnings
import weakref
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import ProcessGroups, World
from equishard.errors import EquishardError


class Saving:
    """A save under way. If nobody waits for it, the next `save`, `load` or `export` does."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._run, args=(work,), name="equishard save")
        self._thread.start()

    def done(self) -> bool:
        return not self._thread.is_alive()

    def wait(self) -> None:
        """Return once the checkpoint is committed. If any rank failed, raise, once, on every rank."""
        self._thread.join()
        error, self._error = self._error, None
        if error is not None:
            raise EquishardError(f"The background save failed, and earlier checkpoints are intact: {error}") from error

    def _run(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._error = error
            warnings.warn(f"A background save failed: {error}", stacklevel=1)  # the program may end without waiting


# The thread talks over a group of its own, which lasts as long as the run's other groups.
_GROUPS: weakref.WeakKeyDictionary[ProcessGroups, Group] = weakref.WeakKeyDictionary()
_LATEST: weakref.WeakKeyDictionary[ProcessGroups, Saving] = weakref.WeakKeyDictionary()


def start_saving(world: World, work: Callable[[World], None]) -> Saving:
    """Run `work` in a thread, on a world whose `all` group nothing else uses. Collective."""
    process_groups, apart = world.process_groups, copy.copy(world)
    if process_groups.size > 1:
        if process_groups not in _GROUPS:
            host = dist.new_group(timeout=timedelta(seconds=process_groups.timeout), backend="gloo")
            _GROUPS[process_groups] = Group("background save", process_groups.rank, process_groups.size, host, host)
        apart.all = _GROUPS[process_groups]
    _LATEST[process_groups] = Saving(lambda: work(apart))
    return _LATEST[process_groups]


def finish_saving(world: World) -> None:
    if (saving := _LATEST.pop(world.process_groups, None)) is not None:
        saving.wait()
