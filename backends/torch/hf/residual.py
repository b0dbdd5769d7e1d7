"""Runs a stock block's residual additions inside its norms' kernels. The block's `forward` stays as it is.

In place of its hidden states the block gets a `Residual`, which puts an addition off until a norm asks for the sum.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.halves import Halves, halves_of, in_halves, joined
from equishard.backends.torch.utils.trees import first_tensor, map_tensors


class Residual:
    """`value` + `addend`. It has no other use than a pre-norm block makes, so any other fails the probe."""

    def __init__(self, value: Tensor, addend: Tensor | None = None) -> None:
        self.value = value
        self.addend = addend

    def __add__(self, addend: Tensor) -> "Residual":
        return Residual(self.total(), addend)

    __radd__ = __add__

    def total(self) -> Tensor:
        if type(self.addend) is not Halves:
            return self.value if self.addend is None else self.value + self.addend
        pairs = zip(halves_of(self.value), self.addend.halves, strict=True)
        with torch_compat.unguarded():
            shape = self.addend.shape
        return torch.cat([value() + addend() for value, addend in pairs]).view(shape)

    def normalised(self, add_and_norm: Callable[[Tensor, Tensor | None], tuple[Tensor, Tensor]]) -> Tensor:
        """Make the addition, in a kernel that also gives the norm of the sum. Halves stay halves."""
        value, addend, self.addend = self.value, self.addend, None
        if type(addend) is not Halves:
            self.value, result = add_and_norm(joined(value), addend)
            return result

        pairs = list(zip(halves_of(value), addend.halves, strict=True))

        @functools.cache
        def both(half: int) -> tuple[Tensor, Tensor]:
            return add_and_norm(pairs[half][0](), pairs[half][1]())

        self.value = in_halves(value, [lambda: both(0)[0], lambda: both(1)[0]])
        return in_halves(value, [lambda: both(0)[1], lambda: both(1)[1]])


def with_fused_residual(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = first_tensor(Residual, args, kwargs)  # type: ignore[arg-type]
    return map_tensors(Residual.total, type(block).forward(block, *args, **kwargs), Residual)
