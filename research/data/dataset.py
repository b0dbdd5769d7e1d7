"""A stream of packed batches. Each comes with the position from which a resumed run continues."""

import itertools
import os
import random
import warnings
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from equishard.errors import EquishardError, suggest
from equishard.research.data import version_1
from equishard.research.data.batches import Batch, Packer, Row
from equishard.research.data.files import SUFFIXES, Exclude, find_files, suffix
from equishard.research.data.forms import FIELDS
from equishard.research.data.hub import find_shards, is_hub_name
from equishard.research.data.position import ChangedData, Position, Tally, begins_with
from equishard.research.data.reading import File, possible_misreading, read_records
from equishard.research.data.records import IGNORED, BrokenRecord, Chat, Record, Text, has_prompt, is_file_piece
from equishard.research.data.shared_encoding import Sharing, encode_together
from equishard.research.data.tokens import Encoder, Tokens
from equishard.research.digests import digest_files

VERSION = 2
"""Of the reader. It rises when the same files would give other batches. Checkpoints of version 1 do not name theirs."""
CHECKED_CHARACTERS = 2**24
"""`Dataset.check` reads about this many characters."""
_CHECKED_RECORDS = 100  # are also tokenised
_MAX_BROKEN_AT_START = 1000
_SKIPS_SHOWN = 5
_BYTES_AHEAD = 4  # that a rank tokenises at a time, for each token of a row


class Dataset:
    """Records from files or from the hub, packed into rows of a fixed length.

    Text continues from one row to the next. A prompt stays in one row with its reply, unless together they exceed a
    row.

    Args:
        path: a file, a folder, or the name of a data set on the hub.
        encoder: turns records into tokens.
        length: tokens per row.
        seed: shuffles the data differently in each epoch. None keeps its order.
        columns: maps fields, such as "prompt", to the columns that hold them.
        split: which split of a data set or a folder to read. By default "train", where there are splits.
        held_out: the default split is "validation" or "test" instead.
        subset: which configuration of a data set on the hub.
        revision: which commit of a data set on the hub. By default the newest.
        skip_broken: pass over a record that cannot be used, with a warning, instead of raising.
        exclude: says which files and subfolders of a folder are not data.
        pack: False starts each document in a new row, for a model that cannot keep packed documents apart.
        files_version: 1 chooses a folder's files as version 1 of the reader did, for a run that it started.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        encoder: Encoder,
        length: int,
        seed: int | None = None,
        *,
        columns: Mapping[str, str] | None = None,
        split: str | None = None,
        held_out: bool = False,
        subset: str | None = None,
        revision: str | None = None,
        skip_broken: bool = False,
        exclude: Exclude | None = None,
        pack: bool = True,
        files_version: int = VERSION,
    ) -> None:
        self.path, self.encoder, self.length, self.seed = Path(path), encoder, length, seed
        self.columns, self.skip_broken, self.pack = dict(columns or {}), skip_broken, pack
        if unknown := [field for field in self.columns if field not in FIELDS]:
            raise EquishardError(
                f"--columns takes FIELD=COLUMN, and there is no field {unknown[0]!r}. {suggest(unknown[0], FIELDS)}"
            )
        self.files: Sequence[File]
        self.left_out: list[Path] = []
        self.revision: str | None = None
        if is_hub_name(os.fspath(path)):
            self.files, self.revision = find_shards(os.fspath(path), subset, split, held_out, revision)
        else:
            choose = version_1.choose_files if files_version == 1 else None
            self.files, self.left_out = find_files(self.path, split, held_out, exclude, choose)
        self._chosen_by_version_1 = files_version == 1 and self.path.is_dir()
        self._warned_of_cut = False
        self._skipped: list[str] = []

    def fingerprint(self) -> dict[str, Any]:
        """What identifies the data: the hub's commit, or the files' number, size and digest."""
        if self.revision:
            return {"revision": self.revision}
        return digest_files([file for file in self.files if isinstance(file, Path)])

    def notes(self) -> list[str]:
        """What the user should know about how the data is read."""
        notes = [note for file in self.files[:1] if (note := possible_misreading(file, self.columns))]
        if self._chosen_by_version_1 and len(self.files) + len(self.left_out) > 1:
            notes.append(
                f"An earlier release started this run, so it keeps that release's choice of {len(self.files)} files in "
                f"{self.path}, which may mix splits and hold licences. --allow-changed-data chooses as a new run does."
            )
        elif self.left_out:
            example = next((file for file in self.left_out if suffix(file) in SUFFIXES), self.left_out[0])
            notes.append(
                f"Left out {len(self.left_out)} other files in {self.path}, such as {example.name}: they are not data, "
                "or are of another split or a rarer format. --split all reads every split."
            )
        return notes

    def check(self, tokens: int) -> None:
        """Refuse data with fewer than `tokens` tokens, or with a broken record near its start."""
        found = size = broken = 0
        for index, record in enumerate(self._read(None)):
            if found < tokens or (index < _CHECKED_RECORDS and not isinstance(record, Text)):
                encoded = self._encode(record)
                found, broken = found + (len(encoded.ids) if encoded else 0), broken + (encoded is None)
            size += len(repr(record))
            if (size > CHECKED_CHARACTERS and found >= tokens) or (not found and broken >= _MAX_BROKEN_AT_START):
                break
        if not found and self._skipped:
            raise EquishardError(f"{self.path} starts with no record that can be used. {self._skipped[0]}")
        if not found:
            raise EquishardError(f"{self.path} is empty, or nothing in it is learnt. Name data that holds text.")
        if found < tokens:
            raise EquishardError(
                f"{self.path} is too short: it has {found} tokens, and one row needs {tokens}. "
                "Add data or lower --seq-len."
            )

    def check_earlier_epochs(self, start: Position) -> None:
        """Refuse data that no longer begins with the records of the last whole epoch. `batches` checks the current."""
        shuffled = self.seed is not None
        if start.pass_size and not begins_with(self._read(None), start.pass_size, start.pass_digest, shuffled):
            raise self._changed()

    def upgrade(self, start: Position) -> Position:
        """`start`, which version 1 of the reader saved, in the records and tokens of this version.

        The data is first checked against it as that version read it.
        """
        shuffled = self.seed is not None
        old_pass = Tally(shuffled)
        new_pass = Tally(shuffled)
        for old, new in self._in_both_versions(None) if start.pass_size else ():
            room = start.pass_size - old_pass.size
            old_pass.add(old, room)
            new_pass.add(new, room)
            if old_pass.size >= start.pass_size:
                break
        if (old_pass.size, old_pass.digest) != (start.pass_size, start.pass_digest):
            raise self._changed()
        epoch_start = Position(start.epoch, pass_size=new_pass.size, pass_digest=new_pass.digest)
        if not start.records:
            return epoch_start
        next(self._records(start, Tally(shuffled), version=1))  # verifies the records of this epoch
        tally = Tally(shuffled)
        for old, new in itertools.islice(self._in_both_versions(start.epoch), start.records):  # noqa: B007
            tally.add(new)
        is_used = start.token and self._encode(new) is not None
        return tally.position(epoch_start, version_1.moved_token(self.encoder, old, new, start.token) if is_used else 0)

    def _in_both_versions(self, epoch: int | None) -> Iterator[tuple[Record, Record]]:
        for old, new in itertools.zip_longest(self._read(epoch, version=1), self._read(epoch)):
            if old is None or new is None or old.where != new.where:  # a record with a broken "system" is now skipped
                raise self._changed()
            yield old, new

    def batches(
        self,
        rows: int,
        start: Position | None = None,
        repeat: bool = True,
        epochs: int | None = None,
        sharing: Sharing | None = None,
    ) -> Iterator[tuple[Batch, Position]]:
        """Yield batches, each with the position that follows it. The last one may be smaller.

        Args:
            rows: rows per batch.
            start: where to resume. Defaults to the beginning.
            repeat: True repeats the data. False stops at the end of the epoch.
            epochs: with `repeat`, stop when this many epochs are finished. By default never.
            sharing: the ranks that make this call together, and divide the tokenising.
        """
        start = start or Position()
        stream = self._passes(start, epochs if repeat else start.epoch + 1, sharing)
        while found := list(itertools.islice(stream, rows)):
            yield Batch(np.stack([row for row, _ in found])), found[-1][1]

    def count_rows(self, start: Position, sharing: Sharing | None = None) -> int:
        """The rows from `start` to the end of its epoch. This tokenises them."""
        return sum(1 for _ in self._pass(start, sharing))

    def _read(self, epoch: int | None, version: int = VERSION) -> Iterator[Record]:
        """The records in the order of `epoch`, or with None in the order of the files."""
        rng = None if self.seed is None or epoch is None else random.Random(f"{self.seed} {epoch}")
        return read_records(self.files, rng, self.columns, self._skip if self.skip_broken else None, version > 1)

    def _skip(self, error: BrokenRecord) -> None:
        if len(self._skipped) < _SKIPS_SHOWN and str(error) not in self._skipped:
            self._skipped.append(str(error))
            more = " Further skipped records are not shown." if len(self._skipped) == _SKIPS_SHOWN else ""
            warnings.warn(f"Skipped {error}{more}", stacklevel=1)

    def _encode(self, record: Record) -> Tokens | None:
        """None for a record that is skipped."""
        try:
            return self.encoder(record)
        except BrokenRecord as error:
            if not self.skip_broken:
                raise
            self._skip(error)
            return None

    def _changed(self, mid_epoch: bool = False) -> ChangedData:
        reordered = mid_epoch and self.seed is not None
        cause = " With --shuffle, adding or removing any record changes their order." if reordered else ""
        return ChangedData(f"{self.path} no longer begins with the records that this run has used.{cause}")

    def _passes(self, start: Position, epochs: int | None, sharing: Sharing | None) -> Iterator[tuple[Row, Position]]:
        while epochs is None or start.epoch < epochs:
            start = yield from self._pass(start, sharing)

    def _records(self, start: Position, tally: Tally, version: int = VERSION) -> Iterator[tuple[Record, Position]]:
        """Yield the records from `start` on. Earlier ones are read to verify the checksum, but not tokenised."""
        for record in self._read(start.epoch, version):
            before = tally.size
            tally.add(record)
            if tally.records > start.records:
                yield record, tally.position(start)
            elif tally.records == start.records:
                if tally.checksum != start.checksum or (start.size and tally.digest != start.digest):
                    may_have_grown = is_file_piece(record) and before < start.size
                    shuffled = self.seed is not None
                    if not (
                        may_have_grown
                        and begins_with(self._read(start.epoch, version), start.size, start.digest, shuffled)
                    ):
                        raise self._changed(mid_epoch=True)
                yield record, tally.position(start, start.token)
        if tally.records < start.records:
            raise self._changed(mid_epoch=True)

    def _pass(self, start: Position, sharing: Sharing | None) -> Generator[tuple[Row, Position], None, Position]:
        """The rest of one epoch. Returns the start of the next."""
        tally, empty = Tally(self.seed is not None), not start.records
        for found in self._pack(start, tally, sharing):
            empty = False
            yield found
        if empty:
            raise EquishardError(f"{self.path} has no token to learn. Add data, or raise --seq-len.")
        return tally.next_epoch(start)

    def _encoded(
        self, start: Position, tally: Tally, sharing: Sharing | None
    ) -> Iterator[tuple[Record, Position, Tokens | None]]:
        records = self._records(start, tally)
        if sharing is None or sharing.ranks == 1:
            yield from ((record, position, self._encode(record)) for record, position in records)
            return
        for record, position, outcome in encode_together(records, self.encoder, sharing, _BYTES_AHEAD * self.length):
            if isinstance(record, Chat) and record.learnt:  # as tokenising it here would
                self.encoder.use_plain_template()
            if isinstance(outcome, BrokenRecord) and self.skip_broken:
                self._skip(outcome)
            elif isinstance(outcome, EquishardError):
                raise outcome
            else:
                yield record, position, outcome

    def _pack(self, start: Position, tally: Tally, sharing: Sharing | None) -> Iterator[tuple[Row, Position]]:
        packer, done, used = Packer(self.length, self.pack), start, 0
        for record, position, tokens in self._encoded(start, tally, sharing):
            if tokens is None:
                continue
            ids, first = tokens.ids, position.token + used
            if not self.pack and packer.document:  # a document has ended in this row
                yield from ((row, done) for row in packer.finish())
            if has_prompt(record) and len(ids) - first > packer.free:
                yield from ((row, done) for row in packer.finish())
                self._warn_if_cut(record.where, len(ids))
            done = replace(position, token=first)
            while done.token < len(ids):
                piece = slice(done.token, min(done.token + packer.free, len(ids)))
                packer.add(ids[piece], np.where(tokens.learnt[piece], ids[piece], IGNORED))
                done = replace(done, token=piece.stop)
                if not packer.free:
                    yield from ((row, done) for row in packer.finish())
            if not isinstance(record, Text) or record.last:
                packer.end_document()
                used = 0
            else:  # the last piece of a file that has grown may now be cut before the position
                used = max(first - len(ids), 0)
        yield from ((row, tally.next_epoch(start)) for row in packer.finish())

    def _warn_if_cut(self, where: str, tokens: int) -> None:
        if tokens > self.length and not self._warned_of_cut:
            self._warned_of_cut = True
            warnings.warn(
                f"{where} has {tokens} tokens, more than a row's {self.length}. Such records are cut into rows, so a "
                "reply may be trained on without all of its prompt. Raise --seq-len to keep them whole.",
                stacklevel=1,
            )
