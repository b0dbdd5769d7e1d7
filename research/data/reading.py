"""From files of any format to one stream of records, shuffled if asked."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from equishard.errors import EquishardError, suggest
from equishard.research.data.files import ARROW_SUFFIXES, CSV_SUFFIXES, JSON_SUFFIXES, suffix
from equishard.research.data.forms import MAX_DEPTH, Columns, passed_over, to_record
from equishard.research.data.hub import HubShard
from equishard.research.data.records import BrokenRecord, Item, Record, Text
from equishard.research.data.tables import arrow_items, csv_header, csv_items
from equishard.research.data.text_files import is_json, json_items, opening, parse_line, text_pieces

SHUFFLE_WINDOW = 2**26
"""Records are shuffled within runs of this many characters."""
MAX_UNUSED = 100_000
"""Records in a row that are empty, skipped or not learnt."""
_RECORDS_TO_FIND_COLUMNS = 1000

File = Path | HubShard


def read_records(
    files: Sequence[File],
    rng: random.Random | None = None,
    columns: Columns | None = None,
    on_broken: Callable[[BrokenRecord], None] | None = None,
    every_system: bool = True,
) -> Iterator[Record]:
    """The records of `files`.

    Args:
        files: in order.
        rng: shuffles the files, and the records of each.
        columns: maps fields to the columns that hold them.
        on_broken: gets each broken record's error, which is otherwise raised.
        every_system: as for `to_record`.
    """
    for file in rng.sample(files, len(files)) if rng else files:
        items, unused = _items(file, columns or {}), 0
        if items is None:
            assert isinstance(file, Path)
            yield from text_pieces(file)
            continue
        for place, raw in _shuffled(items, rng) if rng else items:
            if (unused := unused + 1) > MAX_UNUSED:
                raise EquishardError(
                    f"{file}, {place}: {MAX_UNUSED:,} records in a row have nothing to learn. Remove them."
                )
            try:
                record = _parse(raw, columns or {}, file, place, every_system)
            except BrokenRecord as error:
                if not on_broken:
                    raise
                on_broken(error)
                continue
            if not isinstance(record, Text) or record.text.strip():
                unused = 0 if record.learnt else unused
                yield record


def possible_misreading(file: File, columns: Columns) -> str | None:
    """A warning if the file's start suggests that the user meant it to be read in another way."""
    if (items := _items(file, columns)) is None:
        assert isinstance(file, Path)
        header = csv_header(opening(file).partition("\n")[0], columns)
        if header and len(header[1]) > 1 and all(name.isidentifier() for name in header[1]):
            return f"{file} starts like a table, but is learnt as prose. If it is a table, rename it to end in .csv."
        return None
    keys: set[str] = set()
    for _, raw in itertools.islice(items, _RECORDS_TO_FIND_COLUMNS):
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(data := parse_line(raw) if isinstance(raw, str) else raw, dict):
                if key := passed_over(data, columns):
                    return (
                        f'The records of {file} have both "text" and "{key}", and all of "text" is learnt. '
                        f"To learn only the replies, start the run with --columns {key}={key}."
                    )
                keys |= data.keys()
        if keys >= set(columns.values()):
            return None
    if absent := [column for column in columns.values() if column not in keys]:
        return f"--columns names {absent[0]!r}, but no record at the start of {file} has it. {suggest(absent[0], keys)}"
    return None


def _items(file: File, columns: Columns) -> Iterator[Item] | None:
    """None for prose."""
    if isinstance(file, HubShard):
        return file.items(columns)
    if suffix(file) in ARROW_SUFFIXES:
        return arrow_items(file, columns)
    if suffix(file) in CSV_SUFFIXES:
        return csv_items(file, columns)
    return json_items(file) if is_json(file) else None


def _parse(raw: object, columns: Columns, file: File, place: str, every_system: bool) -> Record:
    try:
        if isinstance(raw, Exception):
            raise raw
        data = parse_line(raw) if isinstance(raw, str) else raw
        return to_record(data, columns, f"{file}, {place}", every_system)
    except RecursionError:
        problem = f"the record is nested too deeply; {MAX_DEPTH} levels are allowed."
    except ValueError as error:
        problem = str(error)
    if isinstance(file, Path) and suffix(file) not in JSON_SUFFIXES + CSV_SUFFIXES + ARROW_SUFFIXES:
        problem += (
            " The file is read as JSON, because it starts like JSON. "
            "To learn it as prose, make it one record: jq -Rsc '{text: .}' FILE > text.jsonl."
        )
    raise BrokenRecord(f"{file}, {place}: {problem}")


def _shuffled(items: Iterable[Item], rng: random.Random) -> Iterator[Item]:
    window, size = [], 0
    for item in items:
        window.append(item)
        size += len(item[1] if isinstance(item[1], str) else repr(item[1]))
        if size >= SHUFFLE_WINDOW:
            yield from rng.sample(window, len(window))
            window, size = [], 0
    yield from rng.sample(window, len(window))
