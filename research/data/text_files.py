"""Reads text files: prose in pieces, and JSON one value at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equishard.research.data.files import JSON_SUFFIXES, suffix
from equishard.research.data.json_values import json_values
from equishard.research.data.records import MAX_RECORD, Item, Text, too_long
from equishard.text import read_lines

PIECE = 2**16
"""A text file is tokenised this many characters at a time."""

_CONTEXT = 64
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))
_JSON_START = re.compile(r'(\[\s*)*\{\s*"[^"\n]*"\s*:')


def text_pieces(path: Path) -> Iterator[Text]:
    """The file as one document, without the blank lines at its ends, cut where tokenizers cut anyway."""
    context, lines, size = "", [], 0
    for _, line in read_lines(path, PIECE):
        if context or size or line.strip():
            lines.append(line)
            size += len(line)
        while size > 2 * PIECE:
            buffer = "".join(lines)
            found = _CUTS[0].match(buffer, 0, PIECE) or _CUTS[1].match(buffer, 0, PIECE)
            cut = found.end() if found else PIECE
            yield Text(buffer[:cut], context, last=False)
            context, lines, size = buffer[:cut][-_CONTEXT:], [buffer[cut:]], size - cut
    if context or size:
        yield Text("".join(lines).rstrip(), context)


def opening(path: Path) -> str:
    """The first few lines of a file, without leading blanks."""
    text = ""
    for _, line in read_lines(path, 1024):
        if len(text := (text + line).lstrip()) >= 1024 or text.count("\n") > 3:
            break
    return text


def is_json(path: Path) -> bool:
    """Decide by the suffix, or else by the start, so that JSON is never trained on as prose by accident."""
    return suffix(path) in JSON_SUFFIXES or bool(_JSON_START.match(opening(path)))


def json_items(path: Path) -> Iterator[Item]:
    """The records of JSON Lines, of an array, or of indented objects that follow each other."""
    start = opening(path)
    if start.startswith("[") or start.partition("\n")[0].strip() == "{":
        return json_values(path)
    return ((f"line {number}", line) for number, line in whole_lines(path) if line.strip())


def whole_lines(path: Path) -> Iterator[tuple[int, str]]:
    """`read_lines`, but a line that is too long for a record is refused."""
    for number, line in read_lines(path, MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            raise too_long(path, number)
        yield number, line


def parse_line(line: str) -> Any:
    try:
        return json.loads(line.strip(), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Each line must be one whole object, unless the whole file is one array."
        ) from None
