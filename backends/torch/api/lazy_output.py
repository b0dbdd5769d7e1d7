"""A model's output whose fields are computed when they are first read."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class LazyOutput(dict[str, Any]):
    """Reads like a transformers `ModelOutput`: by attribute, by name, by position, or as a dict.

    `like` is the real output, whose class says which other attributes are None.
    """

    def __init__(self, fields: Mapping[str, Callable[[], Any]], like: Any) -> None:
        super().__init__(dict.fromkeys(fields))
        vars(self).update(_fields_by_name={name: functools.cache(read) for name, read in fields.items()})
        vars(self).update(_absent=set(getattr(like, "__dataclass_fields__", ())))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._fields_by_name[key]()
        names = list(self)[key]
        return self[names] if isinstance(names, str) else tuple(self[name] for name in names)

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, None)
        self._fields_by_name[name] = lambda: value

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        if name in vars(self).get("_absent", ()):
            return None
        raise AttributeError(f"The model's output has no {name!r}, only {', '.join(self)}.")

    __setattr__ = __setitem__

    def __iter__(self) -> Iterator[str]:  # so that dict(output) and ** go through __getitem__
        return super().__iter__()

    def __repr__(self) -> str:
        return f"LazyOutput({', '.join(self)})"

    def __reduce__(self) -> Any:
        return dict, (self.items(),)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def pop(self, name: str, *default: Any) -> Any:
        value = self.get(name, *default)
        super().pop(name, *default)
        return value

    def copy(self) -> dict[str, Any]:
        return dict(self.items())

    def values(self) -> Any:
        return [self[name] for name in self]

    def items(self) -> Any:
        return [(name, self[name]) for name in self]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(self.values())
