"""Streams the records of a JSON array, or of indented objects that follow each other, through `json_stream`."""

import io
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError
from equishard.research.data.records import MAX_RECORD, Item, too_long
from equishard.text import MAX_BLANK, read_lines

MAX_NESTING = 500
"""Levels of lists and objects anywhere in a record."""
_CHUNK = 2**11  # characters; as UTF-8 they fit in the tokenizer's buffer
_OPERATOR = 0  # json_stream's kind of token for brackets, commas and colons
_NESTING = {(_OPERATOR, "["): 1, (_OPERATOR, "{"): 1, (_OPERATOR, "]"): -1, (_OPERATOR, "}"): -1}

Token = tuple[int, Any]


class _Lines(io.TextIOBase):
    """A file that gives the tokenizer at most one line at a time, so that `number` is the line of its last token.

    Attributes:
        size: the characters read since it was last set to 0.
        error: why the file ended early. The tokenizer would turn it into an error of its own.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = read_lines(path, _CHUNK)
        self.number = 1
        self.size = 0
        self.error: EquishardError | None = None

    def read(self, size: int | None = -1) -> str:
        if size == 0:
            return ""
        try:
            self.number, line = next((pair for pair in self._lines if pair[1]), (self.number, ""))
            self.size += len(line)
            if self.size > MAX_RECORD + _CHUNK:
                raise too_long(self._path, self.number)
        except EquishardError as error:
            self.error = error
            raise
        return line


def json_values(path: Path) -> Iterator[Item]:
    """A string in place of a record is a document."""
    from json_stream.select_tokenizer import default_tokenizer

    lines = _Lines(path)
    tokens = default_tokenizer(lines, buffering=4 * _CHUNK)
    count = 0
    in_array = False
    try:
        for token in tokens:
            if token == (_OPERATOR, "]" if in_array else "["):
                in_array = not in_array
            elif token != (_OPERATOR, ","):
                count += 1
                place = f"record {count} (line {lines.number})"
                value = _value(itertools.chain([token], tokens))
                lines.size = 0
                yield place, {"text": value} if isinstance(value, str) else value
            if lines.size > MAX_BLANK:
                raise EquishardError(
                    f"{path}, line {lines.number}: more than {MAX_BLANK:,} characters without a record. Remove them."
                )
    except (ValueError, OSError) as error:
        cause = str(error).partition(" at index")[0]
        raise lines.error or EquishardError(
            f"{path}, line {lines.number}: not valid JSON ({cause}). Fix or remove the record."
        ) from None
    if in_array:
        raise EquishardError(f'{path} is cut short: its array has no closing "]". Copy it again.')


def _value(tokens: Iterator[Token]) -> Any:
    """The value that `tokens` start with."""
    import json_stream

    return json_stream.to_standard_types(json_stream.load(io.StringIO(), tokenizer=lambda _: _not_too_deep(tokens)))


def _not_too_deep(tokens: Iterator[Token]) -> Iterator[Token]:
    depth = 0
    for token in tokens:
        depth += _NESTING.get(token, 0)
        if depth > MAX_NESTING:
            raise ValueError(f"the record is nested too deeply; {MAX_NESTING} levels are allowed")
        yield token
