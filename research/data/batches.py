"""Packs tokens into rows, and rows into batches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from equishard.research.data.records import IGNORED

Row = NDArray[np.int64]
"""[3, tokens]: ids, labels and positions."""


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


def _padding(tokens: int) -> Row:
    return np.stack([np.zeros(tokens, np.int64), np.full(tokens, IGNORED, np.int64), np.arange(tokens)])


class Packer:
    """The row being filled. Without `pack`, its padding continues its one document, so that no position restarts."""

    def __init__(self, length: int, pack: bool = True) -> None:
        self.pack = pack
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
        """Yield the row if it has any label, and start a new one. Packed, padding is a separate document."""
        row = self.row
        if self.pack:
            row[:, self.used :] = _padding(self.free)
        self.row, self.used, self.document = _padding(row.shape[1]), 0, 0
        if (row[1] != IGNORED).any():
            yield row
