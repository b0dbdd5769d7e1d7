"""Reversible changes to the objects of one model. No class and no library is ever patched."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_MISSING: Any = object()


@dataclass
class _Change:
    """`around` is set for a change that `wrap` made."""

    target: object
    name: str
    old: object
    value: object
    around: Callable[..., Any] | None = None


class Patches:
    """A wrapper that the user has put around one of ours stays. Ours then passes its calls on while it is undone."""

    def __init__(self) -> None:
        self.active = True
        self._changes: list[_Change] = []
        self._handles: list[Any] = []
        self._latest: dict[tuple[int, str], object] = {}
        self._unpatched: dict[tuple[int, str], Any] = {}
        # The changed attributes, as `restore_removed` last left them.
        self._targets: list[object] = []
        self._names: list[str] = []
        self._values: list[object] = []

    def set(self, target: object, name: str, value: object) -> None:
        """Set an instance attribute."""
        if callable(value):
            self._unpatched[id(target), name] = self.unpatched(target, name)
        self._changes.append(_Change(target, name, vars(target).get(name, _MISSING), value))
        vars(target)[name] = self._latest[id(target), name] = value

    def is_outermost(self, target: object, name: str) -> bool:
        """Whether the attribute is still the one that was last set here."""
        return vars(target).get(name) is self._latest.get((id(target), name), _MISSING)

    def without_later_wrappers(self, target: object, name: str = "forward") -> contextlib.AbstractContextManager[None]:
        """Inside, the attribute is the one that was last set here."""
        return temporarily([(target, name, self._latest[id(target), name])])

    def unpatched(self, target: object, method: str = "forward") -> Any:
        """The method without the outermost wrappers that were made here."""
        return (
            self._unpatched[id(target), method] if self.is_outermost(target, method) else getattr(target, method, None)
        )

    def wrap(self, module: Any, around: Callable[..., Any], method: str = "forward") -> None:
        """Make `module.method(...)` call `around(inner, ...)`."""
        inner = getattr(module, method)
        unpatched = self.unpatched(module, method)

        @functools.wraps(inner)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(inner, *args, **kwargs) if self.active else unpatched(*args, **kwargs)

        self.set(module, method, wrapper)
        self._changes[-1].around = around

    def hook_gradient(self, parameter: Tensor, register: Callable[..., Any], hook: Callable[..., Any]) -> None:
        """`register(parameter, hook)`, also for a frozen parameter, which may be unfrozen later."""
        if parameter.is_floating_point():
            trainable = parameter.requires_grad
            self._handles.append(register(parameter.requires_grad_(), hook))
            parameter.requires_grad_(trainable)

    def restore_removed(self) -> None:
        """Put back what another library has deleted. transformers' `use_kernels = False` deletes `forward`s.

        Also put back a wrapper that was made while `ModuleState` had swapped its module's attributes.
        """
        present = map(dict.get, map(vars, self._targets), self._names)
        if len(self._values) == len(self._changes) and all(map(operator.is_, present, self._values)):
            return
        for change in reversed(self._changes):
            vars(change.target).setdefault(change.name, change.value)
        for change in self._changes:
            if change.around is not None and vars(change.target)[change.name] is change.old:
                vars(change.target)[change.name] = change.value
        self._targets = [change.target for change in self._changes]
        self._names = [change.name for change in self._changes]
        self._values = [vars(change.target)[change.name] for change in self._changes]

    def remove_hooks(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def undo(self) -> list[_Change]:
        """Of the attributes. Hooks stay until `remove_hooks`. Returns what was undone, the earliest first."""
        self.active = False
        undone = []
        for change in reversed(self._changes):
            if not callable(change.value) or vars(change.target).get(change.name, change.value) is change.value:
                _assign(change.target, change.name, change.old)
                undone.append(change)
        return undone[::-1]

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        active = self.active
        undone = self.undo() if active else []
        try:
            yield
        finally:
            self.active = active
            for change in undone:
                self._redo(change)

    def _redo(self, change: _Change) -> None:
        target, name = change.target, change.name
        if not callable(change.value) or vars(target).get(name, _MISSING) is change.old:
            vars(target)[name] = change.value
            return
        # The user has put a wrapper there meanwhile. Ours go around it.
        self._changes = [other for other in self._changes if other is not change]
        if change.around is not None:
            self.wrap(target, change.around, name)


@contextlib.contextmanager
def temporarily(changes: list[tuple[Any, str, Any]]) -> Iterator[None]:
    """Inside, each (object, name, value) is set."""
    before = [(target, name, vars(target).get(name, _MISSING)) for target, name, _ in changes]
    for target, name, value in changes:
        vars(target)[name] = value
    try:
        yield
    finally:
        for target, name, old in reversed(before):
            _assign(target, name, old)


def _assign(target: object, name: str, value: object) -> None:
    if value is _MISSING:
        vars(target).pop(name, None)
    else:
        vars(target)[name] = value
