"""Undoes what tables do to records: lists written as text, text typed as bytes, and nulls for absent keys."""

import ast
import json
import re
from typing import Any

_MESSAGE = r"""\{\s*["'](role|content|from|value)["']"""
MESSAGES = re.compile(rf"\[\s*{_MESSAGE}")
"""Matches the start of a list of messages that is written as text."""
MESSAGE = re.compile(_MESSAGE)

# A string or the end of another value, and the blanks after it if a further value follows without a comma.
_VALUE_END = re.compile(r"""('(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+"|[\]})\w.])(\s++(?=[\[{'"\w-]))?""")
MAX_PRINTED = 2**22
"""Characters in a list as Python prints it. Its syntax tree takes hundreds of bytes for each."""


class _Arrays(ast.NodeTransformer):
    """Turns NumPy's `array([...], dtype=...)` into its list."""

    found = False

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "array" and node.args:
            self.found = True
            return self.visit(node.args[0])
        return node


def parse_cell(cell: str, key: str) -> Any:
    """A list or an object, written as JSON, or as Python or NumPy print it, which pandas' `to_csv` does."""
    try:
        return json.loads(cell, strict=False)
    except json.JSONDecodeError as error:
        problem = f'"{key}" must be a list, or one written as JSON or as Python prints it, not {json.dumps(cell[:40])}'
        if len(cell) > MAX_PRINTED:
            raise ValueError(f"{problem}. Above {MAX_PRINTED:,} characters, only JSON is read ({error}).") from None
    with_commas = _VALUE_END.sub(lambda found: found[1] + ("," if found[2] else ""), cell.strip())
    arrays = _Arrays()
    try:
        printed = ast.literal_eval(arrays.visit(ast.parse(with_commas, mode="eval")))
        value = json.loads(json.dumps(printed))  # refuses the "..." of an array that was printed in part
    except (SyntaxError, ValueError, TypeError, MemoryError):
        raise ValueError(f"{problem}. Write it with json.dumps.") from None
    # pandas holds arrays where it has read Parquet or Arrow.
    return as_json(value, None) if arrays.found else value


def as_json(value: Any, kind: Any, decoded: bool = False) -> Any:
    """A table's value as JSON Lines would hold it. A table gives each object the keys of all others, with null values.

    Args:
        value: a row or a part of it, as Python data.
        kind: its Arrow type, or None if that is unknown. Values of Arrow's JSON type are decoded and keep their nulls.
        decoded: the values of the JSON type are decoded already.
    """
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value) if isinstance(value, str) and not decoded else value
    if isinstance(value, bytes):  # bytes that are not UTF-8 are refused with the name of their field
        return value.decode(errors="surrogateescape")
    if isinstance(value, dict):
        kinds = {field.name: field.type for field in getattr(kind, "fields", ())}
        return {key: as_json(item, kinds.get(key), decoded) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [as_json(item, getattr(kind, "value_type", None), decoded) for item in value]
    return value
