"""Text between the ranks of a gloo group. It is bookkeeping, so its cost must not grow with the number of ranks."""

import itertools
import json
from collections.abc import Iterable
from datetime import timedelta
from typing import Any

import torch

from equishard.backends.torch.utils import torch_compat

Runs = list[tuple[str, int]]
"""The texts of consecutive ranks: each text, and how many ranks in a row have said it."""

_FRAME = 512  # bytes that a receiver expects. A longer text follows in a second message.
_LENGTH = 8  # bytes at the start of a frame


class Wire:
    """Messages under one `tag` of the gloo group `pg`. Its methods raise gloo's `RuntimeError`."""

    def __init__(self, pg: Any, tag: int, timeout: float | None = None) -> None:
        self.pg = pg
        self.tag = tag
        self.rank: int = pg.rank()
        self.size: int = pg.size()
        self._limit = () if timeout is None else (timedelta(seconds=timeout),)

    def share(self, text: str) -> Runs:
        """Every rank's `text`, in log₂ N hops (Bruck's all-gather). Equal texts of neighbours travel as one."""
        known: Runs = [(text, 1)]  # from this rank upwards, and around
        with torch_compat.outside_modes():  # a selective checkpoint would expect the same messages in its rerun
            for hop in (1 << k for k in range((self.size - 1).bit_length())):
                needed = _split(known, self.size - hop)[0]
                sending = self._send(json.dumps(needed), (self.rank - hop) % self.size)
                known = _joined([*known, *json.loads(self._receive((self.rank + hop) % self.size))])
                self._wait(sending)
        upper, lower = _split(known, self.size - self.rank)
        return _joined([*lower, *upper])

    def collect(self, text: str) -> list[str]:
        """Every rank's `text` on the first rank, and nothing on the others."""
        if self.rank:
            self._wait(self._send(text, 0))
            return []
        return [text, *map(self._receive, range(1, self.size))]

    def _send(self, text: str, peer: int) -> list[Any]:
        data = text.encode()
        data = (len(data).to_bytes(_LENGTH, "little") + data).ljust(_FRAME)
        return [
            self.pg.send([_as_tensor(bytearray(part))], peer, self.tag)
            for part in (data[:_FRAME], data[_FRAME:])
            if part
        ]

    def _receive(self, peer: int) -> str:
        data = self._receive_bytes(_FRAME, peer)
        end = _LENGTH + int.from_bytes(data[:_LENGTH], "little")
        if end > _FRAME:
            data = data + self._receive_bytes(end - _FRAME, peer)
        return data[_LENGTH:end].decode()

    def _receive_bytes(self, count: int, peer: int) -> bytearray:
        data = bytearray(count)
        self._wait([self.pg.recv([_as_tensor(data)], peer, self.tag)])
        return data

    def _wait(self, works: list[Any]) -> None:
        for work in works:
            work.wait(*self._limit)


def by_rank(runs: Iterable[tuple[Any, int]]) -> list[Any]:
    return list(itertools.chain.from_iterable(itertools.starmap(itertools.repeat, runs)))


def _as_tensor(data: bytearray) -> torch.Tensor:
    return torch.frombuffer(data, dtype=torch.uint8)


def _split(runs: Runs, ranks: int) -> tuple[Runs, Runs]:
    """Those of the first `ranks` ranks, and the rest."""
    first: Runs = []
    rest: Runs = []
    for text, count in runs:
        taken = min(count, ranks)
        ranks -= taken
        first += [(text, taken)] if taken else []
        rest += [(text, count - taken)] if count > taken else []
    return first, rest


def _joined(runs: Runs) -> Runs:
    return [(text, sum(count for _, count in same)) for text, same in itertools.groupby(runs, lambda run: run[0])]
