"""The one driver of all probes: it runs a model's own code on trial, and keeps the reason if that fails."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor

Result = TypeVar("Result")

SHORT = 4096
"""Up to this length, a trial on real inputs runs all their tokens."""

_TOKENS = 256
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


def first_tokens(tensor: Tensor, tokens: int, rows: int | None = None) -> Tensor:
    """Every dimension but `rows` that has at least `tokens` entries loses as many as leave a few hundred of those."""
    surplus = tokens - _TOKENS
    stops = [size - surplus * (size >= tokens and dim != rows) for dim, size in enumerate(tensor.shape)]
    return tensor[tuple(map(slice, stops))]
