"""Validation and serialisation to JSON and TOML, shared by the plan's dataclasses."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from typing import Any, Self

from equishard.errors import EquishardError, suggest
from equishard.text import parse_toml


def check_integer(name: str, value: object, least: int) -> None:
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise EquishardError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise EquishardError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


@dataclasses.dataclass(frozen=True)
class Record:
    """A dataclass that round-trips through dicts, JSON and TOML. None is the default wherever it is allowed."""

    @classmethod
    def field_names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def to_dict(self) -> dict[str, Any]:
        """Convert to plain data. Fields that are None are left out, because TOML cannot represent them."""
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {k: v.to_dict() if isinstance(v, Record) else v for k, v in values.items() if v is not None}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        if not isinstance(data, Mapping):
            raise EquishardError(f"{cls.__name__} must be a table of settings, not {data!r}.")
        fields = {field.name: field for field in dataclasses.fields(cls)}
        values = {}
        for key, value in data.items():
            if key not in fields:
                raise EquishardError(f"{cls.__name__} has no setting {key!r}. {suggest(key, fields)}")
            inner = fields[key].metadata.get("record")
            values[key] = inner.from_dict(value) if inner and value is not None else value
        return cls(**values)

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_json(cls, text: str) -> Self:
        try:
            return cls.from_dict(json.loads(text))
        except (ValueError, RecursionError) as error:
            raise EquishardError(f"This {cls.__name__} is not valid JSON: {error}.") from None

    def to_toml(self) -> str:
        import tomli_w

        return tomli_w.dumps(self.to_dict())

    @classmethod
    def from_toml(cls, text: str) -> Self:
        try:
            return cls.from_dict(parse_toml(text))
        except (ValueError, RecursionError) as error:
            raise EquishardError(f"This {cls.__name__} is not valid TOML: {error}.") from None
