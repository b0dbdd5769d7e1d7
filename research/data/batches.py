"""Packs tokens into batches. Each batch comes with the position from which a resumed run continues."""

import itertools
import os
import random
import warnings
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from equishard.errors import EquishardError
from equishard.layout import split
from equishard.research.data.files import find_files
from equishard.research.data.records import Record, Text, read_records
from equishard.research.data.tokens import Encoder

IGNORED = -100
"""The label of a token that does not count in the loss."""
CHECKED_CHARACTERS = 2**24
"""`Dataset.check` reads about this many characters."""

Row = NDArray[np.int64]
"""[3, tokens]: ids, labels and positions."""


@dataclass(frozen=True)
class Position:
    """A place in the data, from which reading can resume.

    Args:
        epoch: the number of finished passes over the data.
        records: how many records this epoch has started.
        token: how many tokens of the last of those records are used.
        checksum: the CRC-32 of those records, to detect changed data.
    """

    epoch: int = 0
    records: int = 0
    token: int = 0
    checksum: int = 0


@dataclass(frozen=True)
class Batch:
    """A batch of packed documents.

    Args:
        rows: [rows, 3, tokens]: the token ids, labels and positions of each row.
    """

    rows: NDArray[np.int64]

    @property
    def labelled(self) -> int:
        return int((self.rows[:, 1] != IGNORED).sum())

    def inputs(self) -> dict[str, NDArray[np.int64]]:
        """A causal LM's arguments. `position_ids` restart at each document, and are left out if no row has two."""
        ids, labels, positions = (np.ascontiguousarray(self.rows[:, index]) for index in range(3))
        packed = (positions[:, 1:] == 0).any()
        return {"input_ids": ids, "labels": labels} | ({"position_ids": positions} if packed else {})

    def split(self, parts: int, ranks: int) -> list["Batch"]:
        """Split into at most `parts` micro-batches whose row counts divide by `ranks`. Unlabelled rows pad the last."""
        filler = [_padding(self.rows.shape[2])] * (-len(self.rows) % ranks)
        rows = np.stack([*self.rows, *filler])
        return [Batch(rows[run.start * ranks : run.stop * ranks]) for run in split(len(rows) // ranks, parts) if run]


def _padding(tokens: int) -> Row:
    return np.stack([np.zeros(tokens, np.int64), np.full(tokens, IGNORED, np.int64), np.arange(tokens)])


class _Packer:
    """The row being filled."""

    def __init__(self, length: int) -> None:
        self.row, self.used, self.document = _padding(length), 0, 0

    @property
    def free(self) -> int:
        return self.row.shape[1] - self.used

    def add(self, ids: NDArray[np.int64], labels: NDArray[np.int64]) -> None:
        start, self.used = self.used, self.used + len(ids)
        self.row[:, start : self.used] = ids, labels, np.arange(start, self.used) - self.document
        self.row[1, self.document] = IGNORED  # a document's first token has no context to be predicted from

    def end_document(self) -> None:
        self.document = self.used

    def finish(self) -> Iterator[Row]:
        """Yield the row if it has any label, and start a new one. Padding is a separate document."""
        row = self.row
        row[:, self.used :] = _padding(self.free)
        self.row, self.used, self.document = _padding(row.shape[1]), 0, 0
        if (row[1] != IGNORED).any():
            yield row


class Dataset:
    """Text or JSON Lines, packed into rows of a fixed length.

    Text continues from one row to the next. A prompt stays in one row with its reply, unless together they exceed a
    row.

    Args:
        path: a file, or a folder of files.
        encoder: turns records into tokens.
        length: tokens per row.
        seed: shuffles the data differently in each epoch. None keeps its order.
    """

    def __init__(self, path: str | os.PathLike[str], encoder: Encoder, length: int, seed: int | None = None) -> None:
        self.path, self.encoder, self.length, self.seed = Path(path), encoder, length, seed
        self.files, self.left_out = find_files(self.path)
        self._warned = False

    def check(self, tokens: int) -> None:
        """Refuse data with fewer than `tokens` tokens, or with a broken record near its start."""
        found, size = 0, 0
        for index, record in enumerate(read_records(self.files)):
            if found < tokens or (index < 100 and not isinstance(record, Text)):
                found += len(self.encoder(record).ids)
            size += len(repr(record))
            if size > CHECKED_CHARACTERS and found >= tokens:
                return
        if not found:
            raise EquishardError(f"{self.path} is empty. Name a file or folder that holds text.")
        if found < tokens:
            raise EquishardError(
                f"{self.path} is too short: it has {found} tokens, and one row needs {tokens}. "
                "Add data or lower --seq-len."
            )

    def batches(
        self, rows: int, start: Position | None = None, repeat: bool = True
    ) -> Iterator[tuple[Batch, Position]]:
        """Yield batches, each with the position that follows it.

        Args:
            rows: rows per batch.
            start: where to resume. Defaults to the beginning.
            repeat: True repeats the data forever. False stops after one epoch, whose last batch may be smaller.
        """
        stream = self._passes(start or Position()) if repeat else self._pass(start or Position())
        while found := list(itertools.islice(stream, rows)):
            yield Batch(np.stack([row for row, _ in found])), found[-1][1]

    def _passes(self, start: Position) -> Iterator[tuple[Row, Position]]:
        while True:
            yield from self._pass(start)
            start = Position(start.epoch + 1)

    def _records(self, start: Position) -> Iterable[tuple[Record, Position]]:
        """Yield the records from `start` on. Earlier ones are read to verify the checksum, but not tokenised."""
        rng = None if self.seed is None else random.Random(f"{self.seed} {start.epoch}")
        count = checksum = 0
        for count, record in enumerate(read_records(self.files, rng), 1):
            checksum = zlib.crc32(ascii(record).encode(), checksum)
            if count > start.records:
                yield record, Position(start.epoch, count, 0, checksum)
            elif count == start.records:
                if checksum != start.checksum:
                    break
                yield record, start
        else:
            if count >= start.records:
                return
        raise EquishardError(
            f"{self.path} no longer begins with the records that this run has used. Restore it, or start a new run."
        )

    def _pass(self, start: Position) -> Iterator[tuple[Row, Position]]:
        empty = not start.records
        for found in self._pack(start):
            empty = False
            yield found
        if empty:
            raise EquishardError(f"{self.path} has no token to learn. Add data, or raise --seq-len.")

    def _pack(self, start: Position) -> Iterator[tuple[Row, Position]]:
        packer, done = _Packer(self.length), start
        for record, position in self._records(start):
            tokens = self.encoder(record)
            ids, labels = tokens.ids, np.where(tokens.learnt, tokens.ids, IGNORED)
            if not isinstance(record, Text) and len(ids) - position.token > packer.free:
                yield from ((row, done) for row in packer.finish())
                self._warn_if_cut(record.where, len(ids))
            done = position
            while done.token < len(ids):
                piece = slice(done.token, min(done.token + packer.free, len(ids)))
                packer.add(ids[piece], labels[piece])
                done = replace(done, token=piece.stop)
                if not packer.free:
                    yield from ((row, done) for row in packer.finish())
            if not isinstance(record, Text) or record.last:
                packer.end_document()
        yield from ((row, Position(start.epoch + 1)) for row in packer.finish())

    def _warn_if_cut(self, where: str, tokens: int) -> None:
        if tokens > self.length and not self._warned:
            self._warned = True
            warnings.warn(
                f"{where} has {tokens} tokens, more than a row's {self.length}. Such records are cut into rows, so a "
                "reply may be trained on without all of its prompt. Raise --seq-len to keep them whole.",
                stacklevel=1,
            )
