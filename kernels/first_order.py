"""Refuses to differentiate a fused backward again."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from equishard.errors import EquishardError

Backward = Callable[..., Any]
_PLAIN_TORCH = "Use Plan(kernels=False), or pass fused=False to the kernel."


def first_order(name: str, remedy: str = _PLAIN_TORCH) -> Callable[[Backward], Backward]:
    """For the backward of an autograd function whose gradients have no graph.

    torch's `once_differentiable` takes their derivative to be zero if the incoming gradient is a constant.
    """

    def decorate(backward: Backward) -> Backward:
        @functools.wraps(backward)
        def checked(*args: Any) -> Any:
            if torch.is_grad_enabled():
                raise EquishardError(f"{name} has no second derivative, so create_graph=True cannot pass it. {remedy}")
            return backward(*args)

        return checked

    return decorate
