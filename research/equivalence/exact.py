"""Keeps a model in float64 throughout. transformers casts to float32 in norms, RoPE, routers and its loss.

Such a cast turns a last-bit difference into one of 1e-7. We remove the casts only from the modules that make them, and
only on one model instance, so the code around them, the backends included, runs unchanged.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class Float64(torch.overrides.TorchFunctionMode):
    """A mode in which every request for float32 gives float64. It calls `noticed` at each such request."""

    def __init__(self, noticed: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self.noticed = noticed

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        function, *args = map(self._widen, (function, *args))
        return function(*args, **{key: self._widen(value) for key, value in (kwargs or {}).items()})

    def _widen(self, value: Any) -> Any:
        if value is not torch.float32 and value is not Tensor.float:
            return value
        self.noticed()
        return torch.float64 if value is torch.float32 else Tensor.double


def remove_casts(model: nn.Module, run: Callable[[nn.Module], object]) -> None:
    """Remove the float32 casts from every module whose twin makes one during `run(a copy of the model)`."""
    twin, running, casting = copy.deepcopy(model), list[str](), set[str]()

    def leave(*_: object) -> None:
        running.pop()

    for name, module in twin.named_modules():
        module.register_forward_pre_hook(functools.partial(lambda name, *_: running.append(name), name))
        module.register_forward_hook(leave)
    with torch.no_grad(), Float64(lambda: casting.update(running[-1:])):
        run(twin)
    for module in map(model.get_submodule, casting):
        vars(module)["forward"] = _ExactForward(module)
    for module in model.modules():  # a backend falls back on the model's own loss for a head that it does not know
        if hasattr(type(module), "loss_function") and hasattr(type(module), "generate"):
            module.loss_function = functools.partial(_exactly, module.loss_function, ())  # type: ignore[arg-type,assignment]


class _ExactForward:
    """Unlike a closure, it follows its module through `copy.deepcopy` and `pickle`."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def __wrapped__(self) -> Callable[..., Any]:  # `inspect.signature` reads it
        return functools.partial(type(self.module).forward, self.module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _exactly(self.__wrapped__, list(self.module.parameters()), *args, **kwargs)


def _exactly(function: Callable[..., Any], weights: Sequence[Tensor], /, *args: Any, **kwargs: Any) -> Any:
    if not any(isinstance(x, Tensor) and x.dtype == torch.float64 for x in (*args, *kwargs.values(), *weights)):
        return function(*args, **kwargs)  # on a float32 copy, such as the backend probes
    with Float64():
        return function(*args, **kwargs)
