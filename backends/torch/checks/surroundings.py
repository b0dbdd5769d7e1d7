"""What a block can read or change beside its tensors, so that it can run again as if for the first time.

That is its modules, the containers and objects that those hold or that it was given, and the outer variables that its
methods name. Everything is put back in place, so what is shared stays shared.
"""

import argparse
import collections
import contextlib
import copy
import inspect
import operator
import sys
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import own_code
from equishard.backends.torch.checks.settings import outer_names
from equishard.backends.torch.utils import torch_compat

SMALL = 4096
"""The most items of a container, and the most elements of a tensor outside the block, that are copied."""

_DEPTH = 3  # of containers and objects in each other
_CONTAINERS = (dict, list, set, collections.deque)
_MISSING: Any = object()


class Surroundings:
    """As they are now. With `edits_unseen`, tensors may be changed through `.data`.

    Attributes:
        tensors: all that were found.
    """

    def __init__(self, block: nn.Module, inputs: Any, edits_unseen: bool = False) -> None:
        self.tensors: list[Tensor] = []
        self._edits_unseen = edits_unseen
        self._containers: list[Any] = []
        self._variables: list[tuple[Any, str | None]] = []
        self._generators: list[torch.Generator] = []
        self._copied: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._versions: list[Any] = []
        self._parameters = list(block.parameters())
        modules = self._modules = list(block.modules())
        self._seen = set(map(id, modules))
        for module in modules:
            self._containers += [vars(module), *torch_compat.hook_tables(module), torch_compat.own_buffers(module)]
            own = [value for name, value in vars(module).items() if name not in torch_compat.MODULE_TABLES]
            for value in (*own, *torch_compat.own_buffers(module).values()):
                self._visit(value, _DEPTH, any_size=True)
        for kind in dict.fromkeys(map(type, modules)):
            for table, key in outer_names(kind):
                self._variables += [] if isinstance(table, types.MappingProxyType) else [(table, key)]
                self._visit(_read(table, key), _DEPTH)
        for value in (*inputs[0], *inputs[1].values()):
            self._visit(value, _DEPTH)
        self._note()

    def put_back(self) -> None:
        for module, attributes in zip(self._modules, self._attributes, strict=True):  # `ModuleState` swaps these
            object.__setattr__(module, "__dict__", attributes)
        for container, items in zip(self._containers, self._items, strict=True):
            if not _has(container, items):
                container.clear()
                (container.extend if isinstance(container, list | collections.deque) else container.update)(items)
        for (table, key), value in zip(self._variables, self._values, strict=True):
            if value is not _MISSING and _read(table, key) is not value:
                _write(table, key, value)
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)
        for tensor, values, version in zip(self._copied, self._copies, self._versions, strict=True):
            if self._may_have_changed(tensor, version):
                tensor.data.copy_(values)
        for parameter, trains in zip(self._parameters, self._trains, strict=True):
            if parameter.requires_grad != trains:
                parameter.requires_grad_(trains)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, they are as they were found. Afterwards, as they were on entering."""
        present = copy.copy(self)
        present.note_anew()
        self.put_back()
        try:
            yield
        finally:
            present.put_back()

    def note_anew(self) -> None:
        """Take the present for what `put_back` returns to. A tensor that was edited since then is always put back."""
        before = self._versions
        self._note()
        self._versions = [now if now == then else None for now, then in zip(self._versions, before, strict=True)]

    def forget_unchanged(self) -> None:
        """Let go of the copies of large tensors that have not been edited, such as rotary tables."""
        entries = zip(self._copied, self._copies, self._versions, strict=True)
        is_stock = all(own_code.is_library_module(module) for module in self._modules)
        kept = []
        for tensor, values, version in entries:
            if self._may_have_changed(tensor, version):
                kept.append((tensor, values, version))
            elif not is_stock and not torch.equal(tensor, values):
                kept.append((tensor, values, version))
                self._edits_unseen = True
        self._copied = [tensor for tensor, _, _ in kept]
        self._copies = [values for _, values, _ in kept]
        self._versions = [version for _, _, version in kept]
        self.tensors = []

    def _may_have_changed(self, tensor: Tensor, version: int | None) -> bool:
        """No version counts an edit through `.data`, so a small tensor is always put back."""
        return self._edits_unseen or tensor.numel() <= SMALL or torch_compat.version(tensor) != version

    def _note(self) -> None:
        self._attributes = list(map(vars, self._modules))
        self._items = [dict(one) if isinstance(one, dict) else list(one) for one in self._containers]
        self._values = [_read(table, key) for table, key in self._variables]
        self._states = [generator.get_state() for generator in self._generators]
        self._copies = [tensor.clone() for tensor in self._copied]
        self._versions = torch_compat.versions(self._copied)
        self._trains = [parameter.requires_grad for parameter in self._parameters]

    def _visit(self, value: Any, depth: int, any_size: bool = False) -> None:
        if isinstance(value, int | float | str | None) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors.append(value)
            if is_copyable(value) and (any_size or value.numel() <= SMALL):
                self._copied.append(value)
        elif isinstance(value, torch.Generator):
            self._generators.append(value)
        elif depth:
            for inner in self._open(value):
                self._visit(inner, depth - 1)

    def _open(self, value: Any) -> list[Any]:
        """Notes a container or an object, and returns what it holds."""
        if isinstance(value, weakref.ref):
            return [value()]
        if isinstance(value, (tuple, *_CONTAINERS)):
            if len(value) > SMALL:
                return []
            is_plain = type(value).__module__ in ("builtins", "collections") and not isinstance(value, tuple)
            self._containers += [value] if is_plain else []
            return list(dict.values(value) if isinstance(value, dict) else value)
        if not _is_users_object(value):
            return []
        self._containers.append(vars(value))
        return [inner for name, inner in vars(value).items() if name not in torch_compat.MODULE_TABLES]


def is_copyable(value: Any) -> bool:
    """A plain tensor without a gradient, whose values can be written back."""
    if type(value) is not Tensor or value.requires_grad or value.is_inference() or value.is_sparse:
        return False
    return 0 not in value.stride()


def _is_users_object(value: Any) -> bool:
    """A library's own objects, such as loggers and queues, may be in use by other threads."""
    if isinstance(value, types.SimpleNamespace | argparse.Namespace):
        return True
    home = type(value).__module__
    is_library = own_code.is_library_name(home) or home.partition(".")[0] in sys.stdlib_module_names
    return not is_library and not inspect.isclass(value) and type(getattr(value, "__dict__", None)) is dict


def _has(container: Any, items: Any) -> bool:
    if isinstance(container, dict):
        return container.keys() == items.keys() and all(map(operator.is_, container.values(), items.values()))
    return len(container) == len(items) and all(map(operator.is_, container, items))


def _read(table: Any, key: str | None) -> Any:
    """A closure's cell has no key."""
    return table.cell_contents if key is None else table.get(key, _MISSING)


def _write(table: Any, key: str | None, value: Any) -> None:
    if key is None:
        table.cell_contents = value
    else:
        table[key] = value
