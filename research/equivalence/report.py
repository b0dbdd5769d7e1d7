"""Measures how far a result is from the reference, and finds the first difference."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from equishard.research.equivalence.trial import Arrays, Outcome
from equishard.tables import format_table

TOLERANCE = 1e-10
QUANTITIES = ("loss", "gradients", "gradient norm", "weights")
_SAMPLE = 4096


@dataclass
class Report:
    """The result of a check. It is true if all results are equal, and `str` formats it as a table.

    Args:
        errors: for each backend that ran, the largest error in each quantity, relative to max(1, the tensor's largest
            value).
        differences: for each backend beyond the tolerance, where it first differs from the unsharded model.
        absent: for each backend that did not run, the reason.
        notes: what was checked, and what was changed for the check.
        tolerance: the largest error that counts as equal.
    """

    errors: dict[str, dict[str, float]] = field(default_factory=dict)
    differences: dict[str, str] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    tolerance: float = TOLERANCE

    @property
    def equal(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        rows = []
        for name, errors in self.errors.items():
            verdict = "DIFFERS" if name in self.differences else "equal"
            rows.append([name, *(f"{errors[quantity]:.1e}" for quantity in QUANTITIES), verdict])
        rows += [[name, *["-"] * len(QUANTITIES), "did not take part"] for name in self.absent]
        lines = [*self.notes, ""] if self.notes else []
        lines.append(format_table(rows, ["backend", *QUANTITIES, "result"]))
        lines += ["", f"Each figure is the largest error against one plain process; up to {self.tolerance:g} is equal."]
        lines += [f"{name} did not take part: {why}" for name, why in self.absent.items()]
        lines += [f"{name} first differs in {where}." for name, where in self.differences.items()]
        return "\n".join(lines)

    def add(self, backend: str, expected: Outcome, outcomes: list[Outcome]) -> None:
        """Compare the outcomes of a backend's ranks. All but the first are `sampled`."""
        errors = self.errors[backend] = dict.fromkeys(QUANTITIES, 0.0)
        sample = sampled(expected)
        for rank, outcome in enumerate(outcomes):
            for quantity, where, error in _compare(sample if rank else expected, outcome):
                errors[quantity] = max(errors[quantity], error)
                if error > self.tolerance:
                    size = (
                        "missing on one side, of another shape, or not finite"
                        if error == math.inf
                        else f"by {error:.1e}"
                    )
                    self.differences.setdefault(backend, f"{where}{f' on rank {rank}' * bool(rank)}, {size}")


def sampled(outcome: Outcome) -> Outcome:
    """Subsample the large tensors of `outcome`. Every rank holds the same full tensors, so only one sends them all."""

    def thin(tensors: Arrays) -> Arrays:
        return {name: value.ravel()[:: value.size // _SAMPLE + 1] for name, value in tensors.items()}

    return dataclasses.replace(outcome, gradients=list(map(thin, outcome.gradients)), weights=thin(outcome.weights))


def first_module(expected: Outcome, outcomes: list[Outcome]) -> str | None:
    """The first module with an output value that no rank has. That holds however the ranks split the output."""
    for name, outputs in expected.outputs.items():
        if pieces := [piece for outcome in outcomes for piece in outcome.outputs.get(name, [])]:
            wanted, held = np.concatenate(outputs), np.sort(np.concatenate([*pieces, [np.inf]]))
            wanted = wanted[np.isfinite(wanted)]
            margin = TOLERANCE * np.abs(wanted).max(initial=1)
            if not (held[np.searchsorted(held, wanted - margin)] <= wanted + margin).all():
                return name
    return None


def _compare(expected: Outcome, got: Outcome) -> Iterator[tuple[str, str, float]]:
    """(quantity, place, error), in the order in which training computes them."""
    for index, gradients in enumerate(expected.gradients):
        step = f"at step {index + 1}"
        yield "loss", f"the loss {step}", relative_error(expected.losses[index], got.losses[index])
        for name in reversed(gradients | got.gradients[index]):
            error = relative_error(gradients.get(name), got.gradients[index].get(name))
            yield "gradients", f"{_owner(name)}: the gradient of {name} {step}", error
        yield "gradient norm", f"the gradient norm {step}", relative_error(expected.norms[index], got.norms[index])
    for name in expected.weights | got.weights:
        error = relative_error(expected.weights.get(name), got.weights.get(name))
        yield "weights", f"{_owner(name)}: the final value of {name}", error


def _owner(name: str) -> str:
    return f"module {name.rpartition('.')[0]}" if "." in name else "the root module"


def relative_error(expected: Any, got: Any) -> float:
    if expected is None or got is None or np.shape(expected) != np.shape(got):
        return math.inf
    expected, got = np.asarray(expected, np.float64), np.asarray(got, np.float64)
    same = expected == got  # a buffer may hold infinities
    if not (same | (np.isfinite(expected) & np.isfinite(got))).all():
        return math.inf
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    return float(np.abs(expected[~same] - got[~same]).max(initial=0) / largest)
