"""From a path to lines of text, however the files were compressed and encoded."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from equishard.errors import EquishardError

TEXT_SUFFIXES = (".txt", ".text", ".md")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OTHER_FORMATS = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".docx", ".pdf", ".zip", ".tar", ".zst", ".bz2", ".xz")

_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}
_NOT_TEXT = re.compile("[\x00\ud800-\udfff]")


def suffix(path: Path) -> str:
    """The suffix that names the format, in lower case and without `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def find_files(path: Path) -> tuple[list[Path], list[Path]]:
    """The data files at `path` in name order, and the other files of a folder. Hidden files are in neither."""
    if path.is_file():
        if suffix(path) in _OTHER_FORMATS:
            raise EquishardError(f"{path}: {suffix(path)} files cannot be read. Convert it to text or JSON Lines.")
        return [path], []
    if not path.is_dir():
        problem = "is a pipe or device, but data is read more than once" if path.exists() else "does not exist"
        raise EquishardError(f"{path} {problem}. Name a text file, a JSON Lines file or a folder of them.")
    data: list[Path] = []
    others: list[Path] = []
    for file in sorted(path.rglob("*")):
        if not file.is_dir() and not any(part.startswith(".") for part in file.relative_to(path).parts):
            wanted = suffix(file) in TEXT_SUFFIXES + JSON_SUFFIXES and not file.name.lower().startswith("readme.")
            (data if wanted else others).append(file)
    if not data:
        endings = ", ".join(TEXT_SUFFIXES + JSON_SUFFIXES)
        raise EquishardError(f"{path} holds no data. Give it files that end in {endings}, with or without .gz.")
    return data, others


def _encoding(head: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > 4 * min(even, odd) + len(head) // 32:  # the high bytes of spaces and ASCII letters
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


@contextlib.contextmanager
def _open(path: Path) -> Iterator[IO[str]]:
    with path.open("rb") as file:
        raw: Any = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        encoding = _encoding(raw.read(1024))
        raw.seek(0)
        # Bad bytes become surrogates, so that the line that holds them can be named.
        with io.TextIOWrapper(raw, encoding, "surrogateescape" if encoding == "utf-8" else "surrogatepass") as text:
            yield text


def read_lines(path: Path, limit: int) -> Iterator[tuple[int, str]]:
    """(number from 1, line), with every line ending as "\\n". A line over `limit` characters comes in parts."""
    number = 1
    try:
        with _open(path) as file:
            while line := file.readline(limit):
                if _NOT_TEXT.search(line):
                    raise EquishardError(
                        f"{path}, line {number}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8 "
                        "(from Windows' encoding: iconv -f cp1252 -t utf-8)."
                    )
                yield number, line.removeprefix("\ufeff")  # joined files have a mark at each seam
                number += line.endswith("\n")
    except (EOFError, UnicodeDecodeError, gzip.BadGzipFile, zlib.error) as error:
        raise EquishardError(
            f"{path}, line {number} or later: the file is cut short or damaged ({error}). Copy it again."
        ) from None
    except OSError as error:
        raise EquishardError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None
