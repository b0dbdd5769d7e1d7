"""Schedules that follow the updates as they do in one process.

accelerate steps a scheduler once for each process. Some scripts are written for that: they multiply its lengths by
`num_processes`, or count them from a loader that is not prepared yet. The others give the number of updates.
"""

import functools
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from accelerate.scheduler import AcceleratedScheduler
from torch.optim.lr_scheduler import LambdaLR

_TOTALS = ("num_training_steps", "total_steps", "T_max", "total_iters")


class Processes(int):
    """`num_processes`, and its multiples. A scheduler that holds one shows how it was counted."""

    def __mul__(self, other: Any) -> Any:
        return Processes(int(self) * other) if isinstance(other, int) else int(self) * other

    __rmul__ = __mul__

    def __reduce__(self) -> Any:
        return int, (int(self),)


class Scheduler(AcceleratedScheduler):
    """It takes `stride` steps for each update."""

    def __init__(self, scheduler: Any, optimizers: Any, step_with_optimizer: bool, stride: int) -> None:
        super().__init__(scheduler, optimizers, step_with_optimizer, split_batches=True)
        self.stride = stride

    def step(self, *args: Any, **kwargs: Any) -> None:
        updated = self.step_with_optimizer and self.gradient_state.sync_gradients
        for _ in range(self.stride if updated else 1):
            if self.scheduler.last_epoch < getattr(self.scheduler, "total_steps", float("inf")):
                super().step(*args, **kwargs)

    def saved(self) -> dict[str, Any]:
        state = {name: int(v) if isinstance(v, Processes) else v for name, v in self.state_dict().items()}
        return {"state": state, "stride": self.stride}

    def restore(self, saved: dict[str, Any]) -> None:
        """A `LambdaLR` keeps the lengths that this run has counted. Other kinds take the saved ones."""
        self.load_state_dict(saved["state"])
        if isinstance(self.scheduler, LambdaLR):
            self.scheduler.last_epoch = self.scheduler.last_epoch // saved["stride"] * self.stride
        else:
            self.stride = saved["stride"]


def counts_processes(scheduler: Any) -> bool:
    return any(isinstance(value, Processes) for _, value in _settings(scheduler))


def counts_batches(scheduler: Any, batches: Sequence[int], accumulation: int) -> bool:
    """Whether its length is a whole number of epochs of a loader with one of these numbers of `batches`."""
    totals = [value for name, value in _settings(scheduler) if name in _TOTALS and isinstance(value, int) and value > 0]
    for total, count in ((total, count) for total in totals for count in batches if count > 1):
        epochs = -(-total * accumulation // count)
        if total % -(-count // accumulation) == 0 or epochs * count // accumulation == total:
            return True
    return False


def _settings(holder: Any) -> Iterator[tuple[str, Any]]:
    """The named values of a scheduler, of its functions, and of the schedulers that it chains."""
    if isinstance(holder, functools.partial):
        yield from holder.keywords.items()
    elif inspect.isfunction(holder):
        seen = inspect.getclosurevars(holder)
        yield from {**seen.globals, **seen.nonlocals}.items()
    else:
        yield from getattr(holder, "__dict__", {}).items()
        for inner in (*getattr(holder, "lr_lambdas", ()), *getattr(holder, "_schedulers", ())):
            yield from _settings(inner)
