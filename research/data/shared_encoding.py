"""The ranks take turns to tokenise the records, and pass the tokens round.

Where a row starts depends on the length of every record before it, so each rank still scans all records and packs all
rows. That keeps the batches and the saved positions the same on any mesh. Tokenising is nearly all of the cost.
"""

import base64
import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from equishard.errors import EquishardError
from equishard.research.data.position import ChangedData, Position
from equishard.research.data.records import BrokenRecord, Record
from equishard.research.data.tokens import Tokens

Item = tuple[Record, Position]
Outcome = Tokens | EquishardError

_ERRORS = {kind.__name__: kind for kind in (EquishardError, BrokenRecord, ChangedData)}


@dataclass(frozen=True)
class Sharing:
    """This is rank `rank` of `ranks`. `exchange` gives every rank's JSON value; one thread at a time may use it."""

    rank: int
    ranks: int
    exchange: Callable[[Any], list[Any]]


def encode_together(
    items: Iterator[Item], encode: Callable[[Record], Tokens], sharing: Sharing, share: int
) -> Iterator[tuple[Record, Position, Outcome]]:
    """Each item, with its tokens or the error that tokenising it gave. Collective.

    The ranks read ahead until each has about `share` bytes to tokenise. A failure to read is raised in its place.
    """
    loads = [(0, rank) for rank in range(sharing.ranks)]
    sized = _with_sizes(items)
    while True:
        window, owners, failure = _read_ahead(sized, loads, sharing.ranks * share)
        own = [
            _outcome(encode, record) for (record, _), rank in zip(window, owners, strict=True) if rank == sharing.rank
        ]
        said = sharing.exchange({"count": len(window), "failure": failure and _pack(failure), "tokens": own})
        shortest = min(said, key=lambda one: (one["count"], not one["failure"]))
        by_rank = [iter(one["tokens"]) for one in said]
        for (record, position), rank in zip(window[: shortest["count"]], owners, strict=False):
            yield record, position, _unpack(next(by_rank[rank]))
        if shortest["failure"]:
            raise _unpack(shortest["failure"])  # type: ignore[misc]
        if any(one["count"] != shortest["count"] for one in said):
            raise EquishardError("The ranks have read different data. Give every machine the same files.")
        if not window:
            return


def _with_sizes(items: Iterator[Item]) -> Iterator[tuple[Item, int]]:
    """With each record's bytes. Those of the first are not known after a resume, and count as none."""
    before = None
    for record, position in items:
        yield (record, position), 0 if before is None else position.size - before
        before = position.size


def _read_ahead(
    sized: Iterator[tuple[Item, int]], loads: list[tuple[int, int]], wanted: int
) -> tuple[list[Item], list[int], EquishardError | None]:
    """Each record goes to the rank that has had the fewest bytes, which the heap `loads` counts."""
    window: list[Item] = []
    owners: list[int] = []
    try:
        for item, size in sized:
            load, rank = loads[0]
            heapq.heapreplace(loads, (load + size + 1, rank))
            window.append(item)
            owners.append(rank)
            wanted -= size
            if wanted <= 0 and len(window) >= len(loads):
                break
    except EquishardError as error:
        return window, owners, error
    return window, owners, None


def _outcome(encode: Callable[[Record], Tokens], record: Record) -> Any:
    try:
        return _pack(encode(record))
    except EquishardError as error:
        return _pack(error)


def _pack(outcome: Outcome) -> Any:
    if isinstance(outcome, EquishardError):
        return [type(outcome).__name__, str(outcome)]
    return base64.b64encode(np.where(outcome.learnt, outcome.ids, ~outcome.ids).astype("<i4").tobytes()).decode()


def _unpack(packed: Any) -> Outcome:
    if isinstance(packed, list):
        return _ERRORS.get(packed[0], EquishardError)(packed[1])
    marked = np.frombuffer(base64.b64decode(packed), "<i4").astype(np.int64)
    return Tokens(np.where(marked < 0, ~marked, marked), marked >= 0)
