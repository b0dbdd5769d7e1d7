"""Checks that a traced loss of two rows is what its formula makes of each row's terms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.checks.loss_trace import Formula, NotSeparable, Roles
from equishard.backends.torch.utils.randomness import fingerprint, seeded

_CPU = torch.device("cpu")


@torch.no_grad()
def find_roles(run: Callable[[Any], Formula], batches: Sequence[Any], tolerance: float) -> tuple[str, Roles]:
    """The formula's structure and roles, or `NotSeparable`. `batches` are two parts, and then both together."""
    with seeded(0, _CPU):
        before = fingerprint(_CPU)
        first, second, both = formulas = list(map(run, batches))
        random = fingerprint(_CPU) != before
    if not first.structure == second.structure == both.structure:
        raise NotSeparable("it is computed differently for different rows")
    counts = []
    for index, (a, b, whole) in enumerate(zip(*(map(_number, f.constants) for f in formulas), strict=True)):
        if not a == b == whole or whole == 0:  # a 0 may be a count of what these rows lack, and adding it is harmless
            if abs(a + b - whole) > tolerance * abs(whole):
                raise NotSeparable("it uses a number that depends on the batch, and is not a count")
            counts.append(index)
    reductions = list(zip(*(formula.reductions for formula in formulas), strict=True))
    shared = [index for index, (a, b, whole) in enumerate(reductions) if 0 < a.size == b.size == whole.size]
    for index, (a, b, whole) in enumerate(reductions):
        if index in shared:
            separable = bool(a.total == b.total == whole.total)
        elif random:  # such as random masking: the values cannot be compared, but the sizes can
            separable = a.size + b.size == whole.size
        else:
            separable = _adds_up(a.total, b.total, whole.total, tolerance)
            separable &= a.count is None or _adds_up(a.count, b.count, whole.count, tolerance)
        if not separable:
            raise NotSeparable(
                "the rows of a batch change each other's losses, as in a contrastive or a balancing loss"
            )
    return both.structure, Roles(tuple(counts), tuple(shared))


def _adds_up(a: Any, b: Any, whole: Any, tolerance: float) -> bool:
    return bool(a + b == whole or abs(a + b - whole) <= tolerance * (abs(a) + abs(b)) + 1e-9)


def _number(constant: Any) -> float:
    return float(constant.value.item() if isinstance(constant.value, Tensor) else constant.value)
