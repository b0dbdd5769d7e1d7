"""Finds the modules of a stock decoder that draw noise for each token, dropout aside, as a router's jitter does."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from equishard.backends.torch.parts.watch import RANDOM
from equishard.backends.torch.utils.module_state import ModuleState


class _Draws(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.running: list[nn.Module] = []
        self.found: dict[str, None] = {}

    def leave(self) -> None:
        self.running.pop()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", "") in RANDOM and result.numel() > 1 and self.running:
            self.found[type(self.running[-1]).__name__] = None
        return result


@torch.no_grad()
def find_noisy(stand_in: Any, ids: Tensor) -> list[str]:
    """The names of their classes."""
    draws = _Draws()
    with ModuleState(stand_in).restored(), draws:
        for module in stand_in.train().modules():
            module.register_forward_pre_hook(lambda module, _: draws.running.append(module))
            module.register_forward_hook(lambda *_: draws.leave())
        stand_in(input_ids=ids, use_cache=False)
    return list(draws.found)
