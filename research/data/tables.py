"""Reads tables row by row: CSV, Parquet and Arrow."""

import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from equishard.errors import EquishardError
from equishard.research.data.cells import MESSAGES, as_json, parse_cell
from equishard.research.data.files import suffix
from equishard.research.data.forms import CONTENT, Columns, wanted
from equishard.research.data.records import MAX_RECORD, Item
from equishard.research.data.text_files import whole_lines
from equishard.research.extras import require

_DELIMITERS = ",;\t|"
_ROWS_AT_ONCE = 64
_MAX_EMPTY_ROWS = 2**20  # a whole sheet of Excel's
_CHARACTERS_TO_JUDGE_QUOTES = 2**24


def csv_header(line: str, columns: Columns, delimiters: str = _DELIMITERS) -> tuple[str, list[str]] | None:
    """The delimiter under which `line` names columns that hold content, and the names. Case and blanks are ignored."""
    content = {name.casefold(): name for name in (*CONTENT, *columns.values())}
    for delimiter in delimiters:
        cells = [
            cell.strip().casefold() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
        ]
        if not content.keys().isdisjoint(cells):
            return delimiter, [content.get(cell, cell) for cell in cells]
    return None


def csv_items(path: Path, columns: Columns) -> Iterator[Item]:
    """Python's reader, not pyarrow's, because it reports a stray quote instead of joining the rows after it."""
    lines = whole_lines(path)
    before_header = itertools.islice(lines, _MAX_EMPTY_ROWS)
    offset, first = next((pair for pair in before_header if not re.fullmatch(r"[\s,;|]*|sep=.\s*", pair[1])), (0, ""))
    if not first:
        return
    delimiters = "\t" + _DELIMITERS if suffix(path) == ".tsv" else _DELIMITERS  # one column shows no delimiter
    if not (header := csv_header(first[: 2**16], columns, delimiters)):
        raise EquishardError(
            f"{path}, line {offset}: the first row must name the columns, such as text, or prompt and completion, but "
            f"it is {json.dumps(first.strip()[:80], ensure_ascii=False)}. Remove any rows above the names, or map "
            "other names with --columns, as in --columns instruction=question,output=answer."
        )
    delimiter, names = header
    used = wanted(names, columns)
    if doubled := [name for name in used if name and names.count(name) > 1]:
        raise EquishardError(f"{path} has two columns named {doubled[0]!r}. Rename or remove one.")
    spaced = first.count(delimiter) == first.count(f"{delimiter} ") > 0  # otherwise a leading space is part of the text
    unquoted = delimiter == "\t" and _quotes_are_text(path, offset, len(names))
    reader = csv.reader(
        (line for _, line in lines),
        delimiter=delimiter,
        skipinitialspace=spaced,
        quoting=csv.QUOTE_NONE if unquoted else csv.QUOTE_MINIMAL,
        strict=True,
    )
    empty = 0
    while True:
        place = f"line {offset + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise EquishardError(
                f"{path}, {place}: not valid CSV ({error}). A cell that starts with a quote must end with one, and "
                f"quotes inside it are doubled. A cell may have at most {csv.field_size_limit():,} characters."
            ) from None
        if cells is None:
            return
        if not any(map(str.strip, cells)) or _repeats(cells, names):
            if (empty := empty + 1) > _MAX_EMPTY_ROWS:
                raise EquishardError(
                    f"{path}, {place}: more than {_MAX_EMPTY_ROWS:,} empty rows in a row. Remove them."
                )
            continue
        empty = 0
        try:
            row: Any = _csv_row(cells, names, used, columns)
        except (ValueError, RecursionError) as error:
            row = error
        yield place, row


def _quotes_are_text(path: Path, header_line: int, width: int) -> bool:
    """Whether a file with tabs is plain TSV, which has no quoting, and not the quoted kind that spreadsheets write.

    It is if each line at its start is a whole row, but not each is one when its quotes are read as quoting.
    """
    with_quotes = []
    size = 0
    for _, line in itertools.dropwhile(lambda pair: pair[0] <= header_line, whole_lines(path)):
        if line.strip() and line.count("\t") != width - 1:
            return False
        if '"' in line:
            with_quotes.append(line)
        if (size := size + len(line)) > _CHARACTERS_TO_JUDGE_QUOTES:
            with_quotes.append("\t" * (width - 1) + 'x"')  # a whole row, or the end of a cell that the limit has cut
            break
    try:
        widths = [len(row) for row in csv.reader(with_quotes, delimiter="\t", strict=True)]
    except csv.Error:
        return True
    return width > 1 and widths != [width] * len(with_quotes)  # in one column, any line is a whole row


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Whether a row is the header again, as in files that were joined."""
    return len(cells) == len(names) and all(
        cell.strip().casefold() == name.casefold() for cell, name in zip(cells, names, strict=True)
    )


def _csv_row(cells: list[str], names: list[str], used: list[str], columns: Columns) -> dict[str, Any]:
    unnamed = next((index for index in range(len(names), 0, -1) if names[index - 1]), 0)
    if any(cells[unnamed:]) or not set(used) - {""} <= set(names[: len(cells)]):
        raise ValueError(
            f"the row has {len(cells)} cells, and the header names {unnamed}. "
            "Put quotes around a cell that holds the delimiter or a line break."
        )
    fields = {column: field for field, column in columns.items()}
    row: dict[str, Any] = {}
    for name, cell in zip(names, cells, strict=False):
        field = fields.get(name, name)
        if name not in used or not (cell or field in ("prompt", "text")):  # CSV cannot tell empty from absent
            continue
        if field == "label":
            row[name] = cell.strip().lower() != "false"
        elif field in ("prompt", "completion") and MESSAGES.match(cell):
            row[name] = parse_cell(cell, name)
        else:
            row[name] = cell
    if not row.get("text", True) and any(value for name, value in row.items() if name in CONTENT):
        del row["text"]
    return row


def arrow_items(path: Path, columns: Columns) -> Iterator[Item]:
    """The rows of a Parquet file, or of an Arrow file or stream."""
    require(("pyarrow",), f"Reading {path}", "data")
    import pyarrow as pa

    number = 0
    try:
        with contextlib.closing(_batches(path, columns)) as batches:
            for batch in batches:
                for start in range(0, len(batch), _ROWS_AT_ONCE):
                    for row in _arrow_rows(batch.slice(start, _ROWS_AT_ONCE)):
                        number += 1
                        yield f"row {number}", row
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
        raise EquishardError(
            f"{path}, row {number + 1} or later: this is not a whole Parquet or Arrow file ({cause}). "
            "Copy or download it again. In a git clone, run `git lfs pull`."
        ) from None


def _batches(path: Path, columns: Columns) -> Any:
    """Reads without mapping the file, whose pages would stay resident."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with pa.OSFile(str(path)) as file:
        magic = file.read(6)
        file.seek(0)
        if magic.startswith(b"\x1f\x8b"):
            raise EquishardError(f"{path}: Parquet and Arrow files cannot be read through gzip. Unpack it.")
        if magic.startswith(b"PAR1"):
            table = pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20, page_checksum_verification=True)
            names = wanted(table.schema_arrow.names, columns)
            for group in range(table.num_row_groups):
                yield from table.iter_batches(_ROWS_AT_ONCE, [group], names, use_threads=False)
            return
        if magic == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(file)
        for batch in batches:
            yield batch.select(wanted(reader.schema.names, columns))


def _arrow_rows(batch: Any) -> Iterator[Any]:
    import pyarrow as pa

    if batch.nbytes <= MAX_RECORD:
        batch.validate(full=True)  # Arrow trusts a file's offsets
        kind = pa.struct(batch.schema)
        yield from (as_json(row, kind) for row in batch.to_pylist())
    elif len(batch) > 1:
        yield from itertools.chain.from_iterable(_arrow_rows(batch.slice(row, 1)) for row in range(len(batch)))
    else:
        yield ValueError(f"a row may have at most {MAX_RECORD:,} bytes.")
