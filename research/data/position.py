"""A place in the data, and the checksums that show whether the records before it have changed."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from equishard.errors import EquishardError
from equishard.research.data.records import Record, Text, is_file_piece

_MODULUS = 2**61 - 1


class ChangedData(EquishardError):
    """The data no longer leads up to a saved position."""


@dataclass(frozen=True)
class Position:
    """A place in the data, from which reading can resume.

    Args:
        epoch: the number of finished passes over the data.
        records: how many records this epoch has started.
        token: how many tokens of the last of those records are used.
        checksum: the CRC-32 of those records, to detect changed data.
        size: the bytes of those records. 0 if unknown.
        digest: their checksum, which unlike `checksum` does not depend on where a text file is cut into pieces.
        pass_size: `size` at the end of the previous epoch. 0 if unknown.
        pass_digest: `digest` at the end of the previous epoch.
    """

    epoch: int = 0
    records: int = 0
    token: int = 0
    checksum: int = 0
    size: int = 0
    digest: int = 0
    pass_size: int = 0
    pass_digest: int = 0


class Tally:
    """Sums up the records of one pass. If they are `shuffled`, the digest does not depend on their order."""

    def __init__(self, shuffled: bool) -> None:
        self.records = self.checksum = self.size = self.digest = 0
        self._factor, self._finished, self._document = 1 if shuffled else 1_000_003, 0, 0

    def add(self, record: Record, most: int | None = None) -> None:
        """Count a record, or at `most` that many bytes of a piece of a text file."""
        written = ascii(record).encode()
        content = record.text.encode() if isinstance(record, Text) else written
        content = content[:most] if is_file_piece(record) else content
        self.records, self.checksum = self.records + 1, zlib.crc32(written, self.checksum)
        self.size, self._document = self.size + len(content), zlib.crc32(content, self._document)
        self.digest = (self._finished * self._factor + self._document + (not record.learnt)) % _MODULUS
        if not isinstance(record, Text) or record.last:
            self._finished, self._document = self.digest, 0

    def position(self, start: Position, token: int = 0) -> Position:
        """The place in the last record that was counted, in the same epoch as `start`."""
        counts = self.records, token, self.checksum, self.size, self.digest
        return Position(start.epoch, *counts, start.pass_size, start.pass_digest)

    def next_epoch(self, start: Position) -> Position:
        return Position(start.epoch + 1, pass_size=self.size, pass_digest=self.digest)


def begins_with(records: Iterable[Record], size: int, digest: int, shuffled: bool) -> bool:
    """Whether the first `size` bytes of `records` have this digest."""
    tally = Tally(shuffled)
    for record in records:
        tally.add(record, size - tally.size)
        if tally.size >= size:
            break
    return (tally.size, tally.digest) == (size, digest)
