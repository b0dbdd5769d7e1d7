"""Parses small settings files, in TOML or in JSON with comments."""

import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError
from equishard.text import nests_deeper, parse_toml, read_text

MAX_MIB = 1
MAX_DEPTH = 100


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
    """Return the file's top-level table. The file is JSON if its first character or suffix says so, else TOML."""
    path = Path(path)
    text = read_text(path.expanduser(), MAX_MIB).rstrip("\x1a")  # DOS tools end a file with Ctrl-Z
    first = next((line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"), None)
    if first is None:
        raise EquishardError(f"{path} is empty. Write the settings into it, or leave it out.")
    is_json = first.startswith(("{", "//", "/*")) or path.suffix.lower() in (".json", ".hjson")
    too_deep = EquishardError(f"{path} nests too deeply: settings have at most {MAX_DEPTH} levels.")
    try:
        data = _json(text) if is_json else parse_toml(text)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise EquishardError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {error}.") from None
    if nests_deeper(data, MAX_DEPTH):
        raise too_deep
    if not isinstance(data, dict):
        raise EquishardError(f"{path} must hold a table of settings, not a {type(data).__name__}.")
    return data
