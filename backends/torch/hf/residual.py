"""Runs a stock block's residual additions inside its norms' kernels. The block's `forward` stays as it is.

In place of its hidden states the block gets a `Residual`, which puts an addition off until a norm asks for the sum.
"""

from typing import Any

from torch import Tensor, nn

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
        return self.value if self.addend is None else self.value + self.addend


def with_fused_residual(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = first_tensor(Residual, args, kwargs)  # type: ignore[arg-type]
    return map_tensors(Residual.total, type(block).forward(block, *args, **kwargs), Residual)
