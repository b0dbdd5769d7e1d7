"""The one driver of all probes: it runs a model's own code on trial, and keeps the reason if that fails."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

Result = TypeVar("Result")

_log = logging.getLogger("equishard.probes")


@dataclass(frozen=True)
class Failure:
    """A trial that raised. `why` is a clause for a message."""

    why: str
    error: Exception

    def __bool__(self) -> bool:
        return False


def attempt(what: str, trial: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result | Failure:
    """`trial(...)`, which `what` names. Models check their inputs themselves, each with errors of its own.

    Every failure is logged with its traceback, to "equishard.probes" at the level INFO.
    """
    try:
        return trial(*args, **kwargs)
    except Exception as error:
        _log.info("%s fails", what, exc_info=True)
        return Failure(f"{what} fails ({error!r})", error)
