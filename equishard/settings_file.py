"""Small files of settings, in TOML or in JSON with comments, as people save them."""

import codecs
import json
import os
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError

MAX_BYTES = 1 << 20


def _text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise EquishardError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise EquishardError(f"{path} is larger than {MAX_BYTES >> 20} MiB, the limit for a file of settings.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = data.removeprefix(codecs.BOM_UTF8).decode("cp1252", "replace")  # as older Windows editors save
    if "\0" in text:
        raise EquishardError(f"{path} is not a text file. Give a file of settings in TOML or JSON.")
    return text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a").lstrip("\ufeff")


def _table(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if doubled := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"it gives {doubled[0]!r} twice")
    return dict(pairs)


def _json(text: str) -> Any:
    import hjson

    try:
        return json.loads(text, object_pairs_hook=_table)
    except json.JSONDecodeError:
        try:  # DeepSpeed reads Hjson, so its configs have comments and trailing commas
            return hjson.loads(text + "\n", object_pairs_hook=_table)
        except (IndexError, OverflowError):
            pass
        raise


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's top-level table. It is JSON if it opens with a brace or is named so, and otherwise TOML."""
    path = Path(path)
    text = _text(path)
    first = next((line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"), None)
    if first is None:
        raise EquishardError(f"{path} is empty. Write the settings into it, or leave it out.")
    is_json = first.startswith(("{", "//", "/*")) or path.suffix.lower() in (".json", ".hjson")
    try:
        data = _json(text) if is_json else tomllib.loads(text)
    except RecursionError:
        raise EquishardError(f"{path} nests too deeply: settings have at most a few levels.") from None
    except ValueError as error:
        raise EquishardError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if not isinstance(data, dict):
        raise EquishardError(f"{path} must hold a table of settings, not a {type(data).__name__}.")
    return data
