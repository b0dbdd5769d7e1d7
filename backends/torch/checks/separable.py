"""Checks that a traced loss of two rows is what its formula makes of each row's terms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.checks.loss_trace import Formula, NotSeparable
from equishard.backends.torch.utils.randomness import fingerprint, seeded

_CPU = torch.device("cpu")


@torch.no_grad()
def find_counts(run: Callable[[Any], Formula], batches: Sequence[Any], tolerance: float) -> tuple[str, tuple[int, ...]]:
    """The formula's structure and `counts`, or `NotSeparable`. `batches` are two parts, and then both together."""
    with seeded(0, _CPU):
        before = fingerprint(_CPU)
        first, second, both = map(run, batches)
        random = fingerprint(_CPU) != before
    if not first.structure == second.structure == both.structure:
        raise NotSeparable("it is computed differently for different rows")
    counts = []
    for index, (a, b, whole) in enumerate(
        zip(*(map(_number, f.constants) for f in (first, second, both)), strict=True)
    ):
        if not a == b == whole:
            if abs(a + b - whole) > tolerance * abs(whole):
                raise NotSeparable("it uses a number that depends on the batch, and is not a count")
            counts.append(index)
    first.counts = second.counts = both.counts = tuple(counts)
    if random:  # such as random masking: the values cannot be compared, but the sizes can
        sizes = zip(first.reductions, second.reductions, both.reductions, strict=True)
        separable = all(a.size + b.size == whole.size for a, b, whole in sizes)
    else:
        joined, whole = first.terms() + second.terms(), both.terms()
        scale = first.terms().abs() + second.terms().abs()
        separable = bool(((joined - whole).abs() <= tolerance * scale + 1e-9).logical_or(joined == whole).all())
    if not separable:
        raise NotSeparable("the rows of a batch change each other's losses, as in a contrastive or a balancing loss")
    return both.structure, tuple(counts)


def _number(constant: Any) -> float:
    return float(constant.value.item() if isinstance(constant.value, Tensor) else constant.value)
