"""Runs the parts that are left, in order, within a limit for each and a budget for all."""

import itertools
import math
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from equishard.errors import EquishardError, suggest
from equishard.research.bench.gpu.state import FAILED, PASSED, TIMED_OUT, Outcome, State

LIMIT = 510
"""The most seconds that a part gets. With start-up and the report, a call of one part stays under 9 minutes."""


@dataclass(frozen=True)
class Part:
    """A piece of work whose outcome is recorded as a whole.

    Attributes:
        name: its group, such as `tests` or a workload, and after a slash its place in the group.
        run: does the work, and stops it after the given number of seconds.
        expected: a guess at its seconds, which only decides whether to start it near the end of a budget.
        signature: what it covers. An outcome recorded under another signature does not count.
    """

    name: str
    run: Callable[[float], Outcome]
    expected: float
    signature: str = ""
    limit: float = LIMIT


def check_prefixes(parts: Sequence[Part], prefixes: Sequence[str]) -> None:
    for prefix in prefixes:
        if not any(part.name.startswith(prefix) for part in parts):
            groups = dict.fromkeys(part.name.partition("/")[0] for part in parts)
            raise EquishardError(f"No part's name starts with {prefix!r}. {suggest(prefix, groups)}")


def select(parts: Sequence[Part], prefixes: Sequence[str]) -> list[Part]:
    """The parts whose names start with one of `prefixes`; all if there are none."""
    return [part for part in parts if not prefixes or part.name.startswith(tuple(prefixes))]


def outcome_of(part: Part, state: State) -> Outcome | None:
    """None if the part has yet to run."""
    outcome = state.outcomes.get(part.name)
    return outcome if outcome and outcome.signature == part.signature else None


def forget(parts: Sequence[Part], state: State, keep_passed: bool) -> None:
    """Drop the outcomes of `parts`, so that this call or a later one runs them again."""
    for part in parts:
        if (outcome := outcome_of(part, state)) and not (keep_passed and outcome.status == PASSED):
            del state.outcomes[part.name]
    state.save()


def run_parts(
    parts: Callable[[], Sequence[Part]],
    state: State,
    deadline: float = math.inf,
    clock: Callable[[], float] = time.monotonic,
) -> None:
    """Run the parts without an outcome until `clock` reaches `deadline`, and save the state after each.

    `parts` is called anew each time, as one part's outcome can add others. A part that the deadline cuts short is left
    for the next call, unless it was this call's first: that one is recorded, so that repeated calls come to an end.
    """
    for index in itertools.count():
        part, start = next((part for part in parts() if not outcome_of(part, state)), None), clock()
        if part is None or deadline - start <= (part.expected if index else 0):
            return
        limit = min(part.limit, deadline - start)
        print(f"{part.name}: running, for at most {limit:.0f} s", flush=True)
        try:
            outcome = part.run(limit)
        except Exception as error:
            traceback.print_exc()
            outcome = Outcome(FAILED, f"{type(error).__name__}: {error}")
        outcome.seconds, outcome.signature = clock() - start, part.signature
        if outcome.failed and outcome.seconds >= limit:
            if index and limit < part.limit:
                print(f"{part.name}: stopped at the end of the budget, and left for the next call", flush=True)
                return
            outcome.status = TIMED_OUT
        state.outcomes[part.name] = outcome
        state.save()
        print(f"{part.name}: {outcome.status} after {outcome.seconds:.0f} s. {outcome.detail}", flush=True)
