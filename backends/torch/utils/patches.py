"""Reversible changes to the objects of one model. No class and no library is ever patched."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

_MISSING = object()


class Patches:
    def __init__(self) -> None:
        self._changes: list[tuple[object, str, object, object]] = []
        self._handles: list[Any] = []
        self._latest: dict[tuple[int, str], object] = {}

    def set(self, target: object, name: str, value: object) -> None:
        """Set an instance attribute."""
        self._changes.append((target, name, vars(target).get(name, _MISSING), value))
        vars(target)[name] = self._latest[id(target), name] = value

    def is_outermost(self, target: object, name: str) -> bool:
        """Whether the attribute is still the one that was last set here."""
        return vars(target).get(name) is self._latest.get((id(target), name), _MISSING)

    def wrap(self, module: nn.Module, around: Callable[..., Any], method: str = "forward") -> None:
        """Make `module.method(...)` call `around(inner, ...)`."""
        inner = getattr(module, method)

        @functools.wraps(inner)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(inner, *args, **kwargs)

        self.set(module, method, wrapper)

    def hook_gradient(self, parameter: Tensor, register: Callable[..., Any], hook: Callable[..., Any]) -> None:
        """`register(parameter, hook)`, also for a frozen parameter, which may be unfrozen later."""
        if parameter.is_floating_point():
            trainable = parameter.requires_grad
            self._handles.append(register(parameter.requires_grad_(), hook))
            parameter.requires_grad_(trainable)

    def restore_removed(self) -> None:
        """Put back what another library has deleted. transformers' `use_kernels = False` deletes `forward`s."""
        for target, name, _, value in reversed(self._changes):
            vars(target).setdefault(name, value)

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def undo(self) -> None:
        """Of the attributes. Hooks stay until `remove_hooks`."""
        for target, name, old, _ in reversed(self._changes):
            if old is _MISSING:
                vars(target).pop(name, None)
            else:
                vars(target)[name] = old

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.undo()
        try:
            yield
        finally:
            for target, name, _, value in self._changes:
                vars(target)[name] = value


@contextlib.contextmanager
def temporarily(changes: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Inside, each (object, name, value) is set."""
    patches = Patches()
    for change in changes:
        patches.set(*change)
    try:
        yield
    finally:
        patches.undo()
