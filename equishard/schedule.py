"""The FPDT chunk schedule: which tokens each rank holds, and which pairs of chunks attend to each other.

Chunk i is a contiguous range of the sequence, and sequence rank r holds its r-th piece. The all-to-all of chunk i
therefore gives a contiguous range, to which a plain causal mask applies. All pieces have the same length: positions
past the end of a chunk are padding, which the all-to-all drops.
"""

import bisect
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Kind = Literal["full", "causal", "cut"]
"""The mask that a block needs: none ("full"), the plain causal one ("causal"), or any other ("cut")."""


@dataclass(frozen=True)
class Schedule:
    """`tokens` in chunks of `chunk` over `ranks` sequence ranks. Piece lengths are multiples of `multiple`."""

    tokens: int
    chunk: int
    ranks: int = 1
    multiple: int = 1

    def __len__(self) -> int:
        return -(-self.tokens // self.chunk)

    def span(self, index: int) -> range:
        """The tokens of chunk `index`."""
        return range(index * self.chunk, min((index + 1) * self.chunk, self.tokens))

    def chunk_of(self, token: int) -> int:
        return token // self.chunk

    def width(self, index: int) -> int:
        """The length of each rank's piece of chunk `index`, padding included."""
        return -(-len(self.span(index)) // (self.ranks * self.multiple)) * self.multiple

    def piece(self, index: int, rank: int) -> range:
        """The tokens of chunk `index` on `rank`. The last ranks may have fewer than `width`, or none."""
        width = self.width(index)
        return self.span(index)[rank * width : (rank + 1) * width]


@dataclass(frozen=True)
class UnevenSchedule(Schedule):
    """Chunks that end at `stops`."""

    stops: tuple[int, ...] = ()

    @staticmethod
    def of(sizes: Sequence[int]) -> "UnevenSchedule":
        return UnevenSchedule(sum(sizes), max(sizes), stops=tuple(itertools.accumulate(sizes)))

    def __len__(self) -> int:
        return len(self.stops)

    def span(self, index: int) -> range:
        return range(self.stops[index - 1] if index else 0, self.stops[index])

    def chunk_of(self, token: int) -> int:
        return bisect.bisect_right(self.stops, token) if token >= 0 else -1


class Sequences(NamedTuple):
    """A mask under which each of some runs of tokens attends causally to itself, fewer than `window` positions back.

    `first` is [rows, tokens], and true where a run begins.
    """

    first: NDArray[np.bool_]
    window: int | None


@dataclass(frozen=True)
class Visibility:
    """An attention mask in linear space: query t of row b sees the keys start[b, t] <= s < stop[b, t] that are `valid`.

    Causality, windows, documents and padding at either end are all such intervals; `valid` is None unless padding
    has holes.
    """

    start: NDArray[np.int32]
    stop: NDArray[np.int32]
    valid: NDArray[np.bool_] | None

    def kind(self, queries: range, keys: range) -> Kind | None:
        """The kind of mask that the block `queries` × `keys` needs, or None if it is fully masked."""
        start = np.maximum(self.start[:, queries.start : queries.stop], keys.start)
        stop = np.minimum(self.stop[:, queries.start : queries.stop], keys.stop)
        valid = np.True_ if self.valid is None else self.valid[:, keys.start : keys.stop]
        if (start >= stop).all() or not valid.any():
            return None
        if valid.all() and (start == keys.start).all():
            if (stop == keys.stop).all():
                return "full"
            if queries == keys and (stop == np.arange(keys.start, keys.stop) + 1).all():
                return "causal"
        return "cut"

    def sequences(self, span: range) -> Sequences | None:
        """The block `span` × `span` in that form. None if it has another."""
        index = np.arange(len(span))
        start = np.maximum(self.start[:, span.start : span.stop] - span.start, 0)
        stop = self.stop[:, span.start : span.stop] - span.start
        has_holes = self.valid is not None and not self.valid[:, span.start : span.stop].all()
        if has_holes or (stop != index + 1).any() or (start > index).any():
            return None
        first = start == index
        run_start = np.maximum.accumulate(np.where(first, index, 0), axis=1)
        if (start == run_start).all():
            return Sequences(first, None)
        window = int((index - start).max()) + 1
        return Sequences(first, window) if (start == np.maximum(run_start, index - window + 1)).all() else None

    def has_blind_query(self) -> bool:
        """Whether some query sees no key."""
        if self.valid is None:
            return bool((self.start >= self.stop).any())
        before = np.pad(self.valid.cumsum(1), ((0, 0), (1, 0)))
        return bool((np.take_along_axis(before, self.stop, 1) <= np.take_along_axis(before, self.start, 1)).any())

    def joined(self, kept: NDArray[np.bool_]) -> "Visibility":
        """The mask of one row that has each row's `kept` tokens. Those are one run, with all the row's valid ones."""
        count = kept.sum(1, keepdims=True)
        first = kept.argmax(1)[:, None]
        offset = count.cumsum(0) - count
        start, stop = (np.clip(bound - first, 0, count) + offset for bound in (self.start, self.stop))
        valid = None if self.valid is None else self.valid[kept][None]
        return Visibility(start[kept][None].astype(np.int32), stop[kept][None].astype(np.int32), valid)

    def blocks(self, schedule: Schedule, index: int) -> list[tuple[int, Kind]]:
        """The key chunks that chunk `index` attends to, latest first."""
        queries = schedule.span(index)
        first = schedule.chunk_of(int(self.start[:, queries.start : queries.stop].min()))
        last = schedule.chunk_of(int(self.stop[:, queries.start : queries.stop].max()) - 1)
        kinds = ((key, self.kind(queries, schedule.span(key))) for key in range(last, first - 1, -1))
        return [(key, kind) for key, kind in kinds if kind]


def visibility(
    tokens: int,
    *,
    causal: bool = True,
    window: int | None = None,
    documents: NDArray[np.integer] | None = None,
    valid: NDArray[np.bool_] | None = None,
) -> Visibility:
    """The mask of a batch. A query sees the keys fewer than `window` positions away.

    `documents` and `valid` are [rows, tokens]; a document is a run of equal ids. Without either, the result has one
    row, which stands for all.
    """
    index = np.arange(tokens)[None]
    start, stop = np.zeros_like(index), index + 1 if causal else np.full_like(index, tokens)
    if window is not None:
        start, stop = np.maximum(start, index - window + 1), np.minimum(stop, index + window)
    if documents is not None:
        edge = np.pad(documents[:, 1:] != documents[:, :-1], ((0, 0), (1, 1)), constant_values=True)
        start = np.maximum(start, np.maximum.accumulate(np.where(edge[:, :-1], index, 0), axis=1))
        ends = np.where(edge[:, 1:], index + 1, tokens)
        stop = np.minimum(stop, np.minimum.accumulate(ends[:, ::-1], axis=1)[:, ::-1])
    if valid is not None:
        first, end = valid.argmax(1)[:, None], tokens - valid[:, ::-1].argmax(1)[:, None]
        start, stop = np.maximum(start, first), np.minimum(stop, end)
        if (valid.sum(1, keepdims=True) == end - first).all():
            valid = None
    start, stop = np.broadcast_arrays(start, stop)
    return Visibility(start.astype(np.int32), stop.astype(np.int32), valid)
