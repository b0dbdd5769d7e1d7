"""A model's output with fields that are computed when they are first read."""

import collections
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Later:
    """Stands for a field's value until then."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.get = functools.cache(make)


def with_later_fields(like: dict[str, Any], fields: Mapping[str, Any]) -> Any:
    """An output of the class of `like`, such as a transformers `ModelOutput`. Some of its `fields` are `Later`."""
    kind = _lazy_class(getattr(like, "plain_class", type(like)))
    output = kind.__new__(kind)
    vars(output).update(getattr(like, "__dict__", {}))
    for name, value in fields.items():
        _store(output, name, value)
    return output


def stored_fields(output: dict[str, Any]) -> dict[str, Any]:
    """The fields of any output, without computing any."""
    return {name: dict.__getitem__(output, name) for name in output}


def _store(output: Any, name: str, value: Any) -> None:
    (collections.OrderedDict if isinstance(output, collections.OrderedDict) else dict).__setitem__(output, name, value)
    if name in vars(output):
        vars(output)[name] = value


def _value(stored: Any) -> Any:
    return stored.get() if isinstance(stored, Later) else stored


class _Lazy:
    plain_class: type

    def __getitem__(self: Any, key: Any) -> Any:
        if isinstance(key, int | slice) and hasattr(self, "to_tuple"):
            names = list(self)[key]
            return tuple(self[name] for name in names) if isinstance(key, slice) else self[names]
        return _value(dict.__getitem__(self, key))

    def __getattribute__(self, name: str) -> Any:
        return _value(super().__getattribute__(name))

    def __iter__(self) -> Iterator[str]:  # so that dict(output) and ** go through __getitem__
        return super().__iter__()  # type: ignore[misc]

    def __repr__(self: Any) -> str:
        fields = {name: "made when read" if isinstance(v, Later) else v for name, v in stored_fields(self).items()}
        return f"{type(self).__name__}({fields})"

    def __copy__(self: Any) -> Any:
        return with_later_fields(self, stored_fields(self))

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        return _rebuild, (self.plain_class, dict(self.items()))

    copy = __copy__

    def get(self: Any, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, *args: Any) -> Any:
        return _value(super().pop(*args))  # type: ignore[misc]

    def values(self: Any) -> Any:
        return [self[name] for name in self]

    def items(self: Any) -> Any:
        return [(name, self[name]) for name in self]


def _rebuild(kind: type, fields: dict[str, Any]) -> Any:
    return kind(**fields)


@functools.cache
def _lazy_class(kind: type) -> Any:
    return type(kind.__name__, (_Lazy, kind), {"plain_class": kind, "__module__": kind.__module__})
