"""From counts at a few small batches to a `Usage` that holds for any batch.

A tensor's size is a product of its dimensions, so each count is linear in the rows and quadratic in their length. Two
row counts and three lengths therefore determine it. A peak is the largest of many such counts, and which is largest
depends on the batch, so each moment of a pass gets a curve of its own.
"""

import itertools
from collections.abc import Callable, Collection, Sequence

from equishard.cost.blocks import Curve, Usage, Work
from equishard.research.measuring.passes import ATTENTION_BACKWARD, Part, Phase

_ROWS = (2, 3)  # with one row, some copies become views
_PROBES = list(itertools.product((1, 4, 64), (16, 128, 512, 2048, 8192, 2**16, 2**20)))  # rows and lengths


def batches(step: int) -> list[tuple[int, int]]:
    """The rows and the length of each batch to count."""
    return list(itertools.product(_ROWS, (step, 2 * step, 3 * step)))


def fit(counts: Sequence[int], step: int) -> Curve:
    """The curve through the `counts` of `batches(step)`."""

    def parabola(first: int, second: int, third: int) -> tuple[float, ...]:
        bend = first - 2 * second + third
        # Only an operator that changes its method with the size bends down; a straight line then errs upwards.
        if bend < 0:
            return 2 * first - second, (second - first) / step, 0
        return 3 * first - 3 * second + third, (second - first - 1.5 * bend) / step, bend / (2 * step**2)

    per_row = [more - fewer for fewer, more in zip(counts[:3], counts[3:], strict=True)]
    shared = [fewer - _ROWS[0] * each for fewer, each in zip(counts[:3], per_row, strict=True)]
    return Curve(parabola(*shared), parabola(*per_row))


def usage_of(parts: Sequence[Part], step: int) -> Usage:
    """`parts` has one part's counts for each of `batches(step)`."""

    def curve(count: Callable[[Part], int]) -> Curve:
        return fit([count(part) for part in parts], step)

    def work(phases: Sequence[Phase]) -> Work:
        return Work(*(fit([phase.work[kind] for phase in phases], step) for kind in Work._fields))

    forward, backward = [part.forward for part in parts], [part.backward for part in parts]
    peaks = _peaks(backward, backward[0].held, step)
    with_scores = sorted((peak for peak in peaks if peak.per_row[2]), key=lambda peak: peak.per_row[2])
    return Usage(
        given=curve(lambda part: part.given),
        saved=curve(lambda part: part.saved),
        kept=curve(lambda part: part.kept),
        forward=_peaks(forward, forward[0].held, step),
        backward=peaks,
        attending=_peaks(backward, ATTENTION_BACKWARD, step) or tuple(with_scores[-1:]),
        forward_work=work(forward),
        backward_work=work(backward),
    )


def _peaks(phases: Sequence[Phase], operators: Collection[str], step: int) -> tuple[Curve, ...]:
    """The curves of those calls of `operators` that are the peak for some batch."""
    moments: set[tuple[int, ...]] = set()
    for operator in operators:
        held = [phase.held.get(operator, []) for phase in phases]
        if len({len(calls) for calls in held}) == 1:
            moments.update(zip(*held, strict=True))
        elif all(held):  # a loop over tokens or chunks
            moments.add(tuple(map(max, held)))
    curves = [fit(counts, step) for counts in sorted(moments)]
    probes = itertools.product(_PROBES, (True, False)) if curves else ()
    return tuple(dict.fromkeys(max(curves, key=lambda c: c.at(*batch, squares)) for batch, squares in probes))
