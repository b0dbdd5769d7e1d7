"""Reads text files: prose in pieces, and JSON one value at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError
from equishard.research.data.files import JSON_SUFFIXES, suffix
from equishard.research.data.records import MAX_RECORD, Text
from equishard.text import MAX_BLANK, read_lines

PIECE = 2**16
"""A text file is tokenised this many characters at a time."""

Item = tuple[str, Any]
"""A place in a file, and what is there: a line of JSON, parsed data, or the `ValueError` that says why it is broken."""

_CONTEXT = 64
_CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S\n(?=\w)", re.DOTALL))
_JSON_START = re.compile(r'(\[\s*)*\{\s*"[^"\n]*"\s*:')
_BETWEEN = re.compile(r"[\s,]*")
_LONGEST_TOKEN = 16  # of JSON's that are not strings; an error this near the end of a buffer may be a cut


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
        return _JsonValues(path).items()
    return ((f"line {number}", line) for number, line in whole_lines(path) if line.strip())


def whole_lines(path: Path) -> Iterator[tuple[int, str]]:
    """`read_lines`, but a line that is too long for a record is refused."""
    for number, line in read_lines(path, MAX_RECORD + 1):
        if len(line) > MAX_RECORD:
            raise _too_long(path, number)
        yield number, line


def _too_long(path: Path, line: int) -> EquishardError:
    return EquishardError(f"{path}, line {line}: a record may have at most {MAX_RECORD:,} characters. Split it.")


def parse_line(line: str) -> Any:
    try:
        return json.loads(line.strip(), strict=False)
    except json.JSONDecodeError as error:
        raise ValueError(
            f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno}). "
            "Each line must be one whole object, unless the whole file is one array."
        ) from None


class _JsonValues:
    """Gives `json`'s decoder one value at a time. pyarrow reads no JSON array, and `datasets` loads one whole."""

    def __init__(self, path: Path) -> None:
        self.path, self.lines = path, read_lines(path, PIECE)
        self.buffer, self.at, self.line = "", 0, 1
        self.gap = 0  # characters since the last record

    def items(self) -> Iterator[Item]:
        count, in_array = 0, False
        while character := self._next_character():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._advance(self.at + 1)
                continue
            count += 1
            place, value = f"record {count} (line {self.line})", self._value()
            yield place, {"text": value} if isinstance(value, str) else value
        if in_array:
            raise EquishardError(f'{self.path} is cut short: its array has no closing "]". Copy it again.')

    def _advance(self, to: int) -> None:
        self.gap += to - self.at
        self.line, self.at = self.line + self.buffer.count("\n", self.at, to), to

    def _read_more(self) -> bool:
        """Double what is unread, so that a long record is decoded only a few times. False at the end of the file."""
        parts, size = [self.buffer[self.at :]], 0
        if len(parts[0]) > MAX_RECORD:
            raise _too_long(self.path, self.line)
        for _, line in self.lines:
            parts.append(line)
            if (size := size + len(line)) >= max(min(len(parts[0]), MAX_RECORD - len(parts[0])), PIECE):
                break
        self.buffer, self.at = "".join(parts), 0
        return len(parts) > 1

    def _next_character(self) -> str:
        while True:
            between = _BETWEEN.match(self.buffer, self.at)
            self._advance(between.end() if between else self.at)
            if self.gap > MAX_BLANK:
                raise EquishardError(
                    f"{self.path}, line {self.line}: more than {MAX_BLANK:,} characters without a record. Remove them."
                )
            if self.at < len(self.buffer) or not self._read_more():
                return self.buffer[self.at : self.at + 1]

    def _value(self) -> Any:
        decoder = json.JSONDecoder(strict=False)
        while True:
            try:
                value, end = decoder.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as error:
                line = self.line + self.buffer.count("\n", self.at, error.pos)
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - _LONGEST_TOKEN
                if cut and self._read_more():
                    continue
                near = json.dumps(error.doc[max(error.pos - 20, 0) : error.pos + 20], ensure_ascii=False)
                problem = f"line {line}: not valid JSON ({error.msg.removesuffix(' at')}, near {near})"
            except RecursionError:
                problem = f"line {self.line}: the record is nested too deeply"
            except ValueError as error:  # a number with thousands of digits
                problem = f"line {self.line}: {error}"
            else:
                self._advance(end)
                self.gap = 0
                return value
            raise EquishardError(f"{self.path}, {problem}. Fix or remove the record.")
