"""What may change the path of a module's forward, apart from its inputs."""

import builtins
import dis
import functools
import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from torch import Tensor, nn

from equishard.backends.torch.checks import own_code
from equishard.backends.torch.utils import torch_compat

_TORCHS_OWN = frozenset(vars(nn.Module())) - {"training", torch_compat.CHILDREN, torch_compat.BUFFERS}
_SCALARS = frozenset((bool, int, float, str, type(None)))
_ITEMS = 64  # of a dict, a list or a set


class Settings:
    """The attributes and buffers of some modules, and the outer variables that their methods name.

    Of a number it has the value, of a tensor how often it was edited, and of an object such as a config the numbers
    among its attributes. `seen` keeps those by the object's id, since many modules may share one.

    Attributes:
        containers, holders, tensors: those that it has looked into.
    """

    def __init__(self, modules: Iterable[nn.Module], seen: dict[int, Hashable]) -> None:
        self.objects: list[Any] = []
        self.values: list[Any] = []
        self.containers: list[Any] = []
        self.holders: list[Any] = []
        self.tensors: list[weakref.ref[Tensor]] = []
        self._seen = seen
        for module in modules:
            for name, value in sorted(vars(module).items(), key=operator.itemgetter(0)):
                if name not in _TORCHS_OWN:
                    self._add(value)
            for value in _read(outer_names(type(module))):  # type: ignore[arg-type]
                self._add(value)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Settings)
            and self.values == other.values
            and len(self.objects) == len(other.objects)
            and all(map(operator.is_, self.objects, other.objects))
        )

    def _add(self, value: Any) -> None:
        if type(value) in _SCALARS:
            self.values.append(value)
        elif isinstance(value, dict | list | set):
            self.values.append(len(value))
            self.containers.append(value)
            for item in itertools.islice(value.values() if isinstance(value, dict) else value, _ITEMS):
                if isinstance(item, dict | list | set):
                    self.values.append(len(item))
                    self.containers.append(item)
                else:
                    self._add(item)
        elif isinstance(value, np.generic):
            self.values.append(value.item())
        elif isinstance(value, Tensor):  # by its id, so that no old batch is kept alive
            self.values.append((id(value), None if value.is_inference() else torch_compat.version(value)))
            self.tensors += [] if value.is_inference() else [weakref.ref(value)]
        else:
            self.objects.append(value)
            if not callable(value) and not inspect.ismodule(value):
                self.values.append(self._numbers_in(value))

    def _numbers_in(self, holder: Any) -> Hashable:
        if id(holder) not in self._seen:
            self._seen[id(holder)] = numbers_in(holder)
            self.holders += [holder] if _attributes(holder) else []
        return self._seen[id(holder)]


class Glance:
    """Tells quickly that no `Settings` of `modules` can have changed, because each object is still in its place."""

    def __init__(self, modules: list[nn.Module], settings: Collection[Settings]) -> None:
        containers = [container for one in settings for container in one.containers]
        self._holders = [*modules, *(holder for one in settings for holder in one.holders)]
        self._tables = list(map(vars, self._holders))
        places = [(table, name) for table in self._tables for name in table if name not in _TORCHS_OWN]
        self._place_tables = [table for table, _ in places]
        self._place_names = [name for _, name in places]
        self._containers = [*self._tables, *containers]
        self._views = [one.values() if isinstance(one, dict) else one for one in containers if one]
        self._outer = [name for kind in dict.fromkeys(map(type, modules)) for name in outer_names(kind)]
        self._tensors = [tensor for one in settings for tensor in one.tensors]
        self._lengths = list(map(len, self._containers))
        self._versions = self._read_versions()
        self._ids = list(map(id, self._read_objects()))
        # These keep their ids their own. A tensor is not kept alive: if it is gone, its version is missing.
        self._objects = [one for one in self._read_objects() if not isinstance(one, Tensor)]

    def holds(self) -> bool:
        return (
            all(map(operator.is_, map(vars, self._holders), self._tables))
            and self._lengths == list(map(len, self._containers))
            and self._ids == list(map(id, self._read_objects()))
            and self._versions == self._read_versions()
        )

    def _read_objects(self) -> Iterator[Any]:
        attributes = map(dict.get, self._place_tables, self._place_names)
        items = map(itertools.islice, self._views, itertools.repeat(_ITEMS))
        return itertools.chain(attributes, _read(self._outer), *items)

    def _read_versions(self) -> list[int]:
        alive = (tensor() for tensor in self._tensors)
        return torch_compat.versions(tensor for tensor in alive if tensor is not None)


def numbers_in(holder: Any) -> Hashable:
    """The numbers, flags and strings among its attributes."""
    return tuple(value for value in _attributes(holder).values() if type(value) in _SCALARS)


def _attributes(holder: Any) -> Mapping[str, Any]:
    is_ours = type(holder).__module__.startswith("equishard.backends.")
    return {} if is_ours else getattr(holder, "__dict__", {})


def _read(names: list[tuple[Any, str | None]]) -> list[Any]:
    return [table.cell_contents if key is None else table.get(key) for table, key in names]


@functools.lru_cache(maxsize=1024)
def outer_names(kind: type) -> list[tuple[Any, str | None]]:
    """For the user's own classes: each closure cell with None, and each table of globals or attributes with a name."""
    found: list[tuple[Any, str | None]] = []
    for base in (base for base in kind.__mro__[:-1] if not own_code.is_library_name(base.__module__)):
        for name, member in vars(base).items():
            if type(member) in _SCALARS and not name.startswith("__"):
                found.append((vars(base), name))
            elif inspect.isfunction(member) and name != "__init__" and inspect.isfunction(inspect.unwrap(member)):
                method = inspect.unwrap(member)
                names = {step.argval for step in dis.get_instructions(method) if step.opname == "LOAD_GLOBAL"}
                found += [(method.__globals__, key) for key in sorted(names - vars(builtins).keys())]
                found += [(cell, None) for cell in method.__closure__ or () if cell != types.CellType()]
    return found
