"""Inputs for the contenders that time one function. Each process is seeded, so all draw the same."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from equishard.research.bench.records import Size


def randn(size: Size, device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=size.dtype, device=device)


def differentiate(
    forward: Callable[..., Tensor | tuple[Tensor, ...]], inputs: Mapping[str, Tensor], *grads: Tensor
) -> Callable[[], dict[str, Tensor]]:
    """A step that returns the first output of `forward`, and the gradient of each input under the input's name."""
    leaves = [tensor.requires_grad_() for tensor in inputs.values()]

    def step() -> dict[str, Tensor]:
        out = forward(*leaves)
        found = torch.autograd.grad(out, leaves, grads)
        return {"out": out[0] if isinstance(out, tuple) else out} | dict(zip(inputs, found, strict=True))

    return step
