"""When a stage raises or dies, every rank raises an error that names it.

The ranks of a stage agree after each pass on whether one of them has raised. If so, the stage runs no more passes, but
still receives what it is sent, and sends the error in place of its results. So all messages stay matched, and the model
can be used again. On GPUs that needs the stage's ranks to have launched the same collectives, which is checked at the
end. If a rank is gone, or cannot get an answer from its stage, it leaves word and raises at once.
"""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

from equishard.backends.torch.comm.control import OutOfStep, leave_word
from equishard.backends.torch.comm.world import World, why_out_of_step
from equishard.backends.torch.utils.patches import temporarily
from equishard.checkpoint.signals import Interrupted
from equishard.errors import EquishardError

_PATIENCE = 20.0  # seconds for which a rank that has raised waits for its stage, which may be stuck in a collective


class Failure:
    """Of one run of a schedule.

    Attributes:
        message: the first error that this rank has heard of. None while all is well.
    """

    def __init__(self, world: World) -> None:
        self.world = world
        self.message: str | None = None
        self._own: Exception | None = None

    @contextlib.contextmanager
    def catching(self, stage: int) -> Iterator[None]:
        """Around one pass. Collective within the stage."""
        world = self.world
        try:
            yield
        except Exception as error:
            self._own = error
            error.add_note(f"This was raised in stage {stage} of the pipeline.")
        text = self._own and (str(self._own) if isinstance(self._own, EquishardError) else repr(self._own))
        own = text and f"Stage {stage} of the pipeline failed on rank {world.rank}: {text}"
        try:
            if not self._any_failed():
                return
            said = world.stage.exchange([isinstance(self._own, OutOfStep), own])
        except EquishardError as error:
            self._end_run(own or f"Stage {stage} of the pipeline failed: {error}", self._own or error)
        self.message = min((secondary, message) for secondary, message in said if message)[1]
        self._own = None if isinstance(self._own, OutOfStep) else self._own

    @contextlib.contextmanager
    def talking_to(self, stage: int, rank: int) -> Iterator[None]:
        """Around a send or a receive."""
        try:
            yield
        except EquishardError as error:
            self._end_run(f"Stage {stage} of the pipeline, on rank {rank}, has stopped: {error}", error)

    def take(self, message: str) -> None:
        """A neighbour has failed in the middle of this stage's pass. What that has raised here is only a result."""
        self.message, self._own = message, None

    def finish(self, note: str) -> list[str]:
        """Raise on every rank if any stage has failed. Else return each rank's `note`. Collective."""
        try:
            notes = self.world.control.meet("the end of a pipeline's schedule", "failed" if self.message else note)
        except EquishardError as error:
            self._end_run(self.message or str(error), error)
        if "failed" in notes:
            process_groups = self.world.process_groups
            messages, launches = zip(*self.world.all.exchange([self.message, process_groups.launches()]), strict=True)
            message = next(filter(None, messages))
            if why := why_out_of_step(list(launches)):
                process_groups.end(f"{message} {why}")
                raise EquishardError(f"{message} {why}") from self._own
            if number := max(self.world.all.exchange(self._own.number if isinstance(self._own, Interrupted) else 0)):
                raise Interrupted(number)
            raise self._own or EquishardError(message)
        return notes

    def _any_failed(self) -> bool:
        control = self.world.control
        while self.world.stage.size > 1:
            # The others may be waiting for this rank somewhere in their pass. They then raise too, and come here.
            with temporarily([(control, "patience", self._own and _PATIENCE)]), contextlib.suppress(OutOfStep):
                return "failed" in control.meet("the end of a stage's pass", "failed" if self._own else "")
        return self._own is not None

    def _end_run(self, message: str, cause: Exception) -> NoReturn:
        raise EquishardError(leave_word(message)) from cause
