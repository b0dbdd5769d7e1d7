"""Reads users' text files: UTF-8, UTF-16 or UTF-32, compressed or not. All their readers go through here."""

import contextlib
import importlib.util
import io
import json
import os
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError

MAX_BLANK = 2**20
"""Characters of blank lines in a row. Without a limit, a small gzip file of newlines would take hours to read."""

MAX_KEY_PARTS = 32
"""Parts of a dotted key in TOML. tomllib's time and memory grow with the square of their number."""

_KEY_DOT = re.compile(r"""\.[ \t]*[\w"'-]""")
# Signs of a wrong encoding: NUL, an undecodable byte, or a newline in the wrong byte order (U+0A00 is unassigned).
_NOT_TEXT = re.compile("[\x00\ud800-\udfff\u0a00]")


@contextlib.contextmanager
def _open(path: Path) -> Iterator[io.TextIOWrapper]:
    """`xopen` knows the compression, and `json` the encoding. Plain files also read where `xopen` is not installed."""
    # Opened by its number, the file has no name, and so is judged by its content: browsers unpack what keeps its .gz.
    with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
        binary: Any = file
        if importlib.util.find_spec("xopen"):
            from xopen import xopen

            binary = xopen(file, "rb", threads=0)
        encoding = json.detect_encoding(binary.peek(4))
        # Bad bytes become surrogates instead of raising, so that the error can name their line.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        with io.TextIOWrapper(binary, encoding, errors) as text:
            yield text


def _not_text(path: Path, line: int, found: str) -> EquishardError:
    nul = " The line has a NUL character: if the encoding is right, remove that." if found == "\0" else ""
    unpack = "" if importlib.util.find_spec("xopen") else " If it is compressed, run: pip install xopen"
    return EquishardError(
        f"{path}, line {line}: this is not UTF-8 text, nor UTF-16 or UTF-32 that starts with a byte-order mark or an "
        "ASCII character. Save the file as UTF-8 (for example, from Windows' encoding: iconv -f cp1252 -t utf-8)."
        f"{nul}{unpack}"
    )


def read_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """Stream a file's lines. The encoding is known from a byte-order mark or from an ASCII first character.

    Args:
        path: the file.
        limit: a line longer than this many characters is yielded in several parts, all with its number.

    Yields:
        The line number, from 1, and the line. Every kind of line ending becomes "\\n".
    """
    number = 1
    blank = 0
    try:
        with _open(path) as text:
            while line := text.readline(limit):
                if odd := _NOT_TEXT.search(line):
                    raise _not_text(path, number, odd[0])
                size = len(line)
                line = line.removeprefix("\ufeff")  # files joined by `cat` keep each one's mark
                blank = 0 if line.strip() else blank + size
                if blank > MAX_BLANK:
                    raise EquishardError(
                        f"{path}, line {number}: more than {MAX_BLANK:,} blank characters in a row. "
                        "Check that it is the right file, and remove them."
                    )
                yield number, line
                number += line.endswith("\n")
    except (EquishardError, MemoryError):
        raise
    except Exception as error:  # each decompressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise EquishardError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from None
        raise EquishardError(
            f"{path}, line {number} or later: the file is cut short or damaged ({error}). "
            "Copy it again, or save it as UTF-8."
        ) from None


def read_text(path: Path, limit_mib: int) -> str:
    """Read a whole file.

    Args:
        path: the file.
        limit_mib: a file is refused if its size on disk, or its length in characters, exceeds this many MiB.
    """
    limit, text = limit_mib << 20, io.StringIO()
    too_large = EquishardError(
        f"{path} is larger than {limit_mib} MiB, the limit for this kind of file. Check that it is the right file."
    )
    if os.path.isfile(path) and path.stat().st_size > limit:
        raise too_large
    for _, line in read_lines(path, limit + 1):
        text.write(line)
        if text.tell() > limit:
            raise too_large
    return text.getvalue()


def parse_toml(text: str) -> dict[str, Any]:
    """`tomllib.loads`, which here also raises `ValueError` for a key of very many parts."""
    for number, line in enumerate(text.split("\n"), 1):
        if not line.lstrip().startswith("#") and len(_KEY_DOT.findall(line)) >= MAX_KEY_PARTS:
            raise ValueError(f"line {number} nests too deeply: a key may have at most {MAX_KEY_PARTS} dotted parts")
    return tomllib.loads(text)


def nests_deeper(data: object, limit: int) -> bool:
    """Whether parsed data has more than `limit` levels of lists and dicts."""
    level = [data]
    for _ in range(limit + 1):
        if not (holders := [item for item in level if isinstance(item, list | dict)]):
            return False
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    return True
