"""Turns two habits of our docstrings into the Google style that the API reference reads."""

import re
import textwrap
from typing import Any

import griffe


class Docstrings(griffe.Extension):
    """Arguments may share a line, as in `q, k, v: ...`, and an example is bare code."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            text = re.sub(r"^    (\w+(?:, \w+)+): (.*(?:\n {8}.*)*)", _one_each, obj.docstring.value, flags=re.M)
            obj.docstring.value = re.sub(r"^Example:\n(.*)", _fenced, text, flags=re.M | re.S)


def _one_each(line: re.Match[str]) -> str:
    return "\n".join(f"    {name}: {line[2]}" for name in line[1].split(", "))


def _fenced(example: re.Match[str]) -> str:
    return f"**Example**\n\n```python\n{textwrap.dedent(example[1])}\n```"
