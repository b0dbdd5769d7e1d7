"""The signals with which a launcher or a scheduler asks a run to save and stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any


class Interrupted(Exception):
    """All ranks have given up the running step, because one of them got the signal `number`."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number

    def __str__(self) -> str:
        return f"Stopped by {signal.Signals(self.number).name}"


@contextlib.contextmanager
def on_stop_signal(action: Callable[[int], object], notice: int = signal.SIGUSR1) -> Iterator[None]:
    """Inside, SIGTERM calls `action` instead of ending the process. Does nothing outside the main thread.

    Args:
        action: gets the signal's number. The program's own handler of SIGTERM is called after it.
        notice: the signal with which a scheduler warns of the time limit. It is treated alike, unless the program has
            a use of its own for it.
    """
    previous: dict[int, Any] = {}

    def handle(number: int, frame: FrameType | None) -> None:
        action(number)
        # The signal may end a DataLoader's workers too, and torch's SIGCHLD handler would then raise during the save.
        if signal.SIGCHLD not in previous and callable(signal.getsignal(signal.SIGCHLD)):
            previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        if callable(previous.get(number)):
            previous[number](number, frame)

    if threading.current_thread() is threading.main_thread():
        for number in {signal.SIGTERM, *([notice] if signal.getsignal(notice) == signal.SIG_DFL else [])}:
            previous[number] = signal.signal(number, handle)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


class StopRequest:
    """What this process has heard.

    Attributes:
        number: of the first signal, or 0.
    """

    def __init__(self) -> None:
        self.number = 0

    def listening(self, notice: int = signal.SIGUSR1) -> contextlib.AbstractContextManager[None]:
        return on_stop_signal(self._note, notice)

    def _note(self, number: int) -> None:
        self.number = self.number or number
