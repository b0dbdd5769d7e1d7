"""Sends each token to its experts' ranks, and brings the results back. No token is dropped.

A token has a row for each of its experts. Rows travel sorted by expert, so each rank's are together. Both directions
only gather rows and add up fixed runs of them, so the result is the same in every run. The tokens may go in several
slices, so that one travels while another is computed.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.in_flight import Finish, InFlight
from equishard.backends.torch.utils.streams import LateValues
from equishard.errors import EquishardError
from equishard.layout import split


class Arrived(NamedTuple):
    """The rows of one slice that this rank's experts get, sorted by expert.

    Attributes:
        experts: for each row, its expert's number among this rank's.
        ends: for each of those experts, where its rows end.
    """

    rows: Tensor
    experts: Tensor
    ends: Tensor


class _Order(NamedTuple):
    """A permutation of rows, and its inverse."""

    picks: Tensor
    inverse: Tensor

    @staticmethod
    def sorting(keys: Tensor) -> "_Order":
        picks = keys.argsort(stable=True)
        return _Order(picks, torch.empty_like(picks).scatter_(0, picks, torch.arange(len(picks), device=picks.device)))

    def within(self, start: int, stop: int) -> "_Order":
        """For a run of rows that it keeps together."""
        return _Order(*(index[start:stop] - start if start else index[:stop] for index in self))

    def apply(self, rows: Tensor, copies: int = 1) -> Tensor:
        """To `copies` of each row."""
        picks = self.picks if copies == 1 else self.picks // copies
        count = len(rows)

        def adjoint(grad: Tensor) -> Tensor:
            grad = grad.index_select(0, self.inverse)
            return grad if copies == 1 else grad.unflatten(0, (count, copies)).sum(1)

        return linear_map(rows, lambda x: x.index_select(0, picks), adjoint)

    def undo(self, rows: Tensor) -> Tensor:
        return _Order(self.inverse, self.picks).apply(rows)


class Exchange:
    """One layer's routing. Making it is collective, and `through` has the layer's only wait for the device.

    Args:
        index: [tokens, k], each token's experts.
        runs: the experts of each rank of `group`.
        slices: into how many the tokens are cut. It is the same on all ranks.
    """

    def __init__(self, index: Tensor, runs: list[range], group: Group, slices: int = 1) -> None:
        self.group = group
        self.runs = runs
        self.k = index.shape[1]
        self.slices = split(len(index), slices)
        count = runs[-1].stop
        keys = index.long().where((index >= 0) & (index < count), count)  # one more, for any unknown expert
        for later in self.slices[1:]:
            keys[later.start :] += count + 1
        keys = keys.flatten()
        own = keys.new_zeros(slices * (count + 1)).scatter_add_(0, keys, torch.ones_like(keys))
        self._table = own.view(slices, count + 1).repeat(group.size, 1, 1)  # by rank, slice and expert
        counting = group.uncounted().all_gather(self._table)
        self._order = _Order.sorting(keys)
        self._counts = LateValues(counting.give(self._table))

    def through(
        self, tokens: Tensor, experts: Callable[[Arrived], Tensor], before_backward: Callable[[], object]
    ) -> Iterator[Tensor]:
        """For each slice of `tokens`, [tokens, k, width]: what each of a token's experts gives for it."""
        orders = [self._order.within(run.start * self.k, run.stop * self.k) for run in self.slices]
        by_slice = tokens.split(list(map(len, self.slices))) if len(self.slices) > 1 else [tokens]
        rows = [order.apply(own, self.k) for order, own in zip(orders, by_slice, strict=True)]
        sends, receives = self._sizes()
        out = [functools.partial(self._start, *sizes) for sizes in zip(sends, receives, strict=True)]
        back = [functools.partial(self._start, *sizes) for sizes in zip(receives, sends, strict=True)]
        arriving = [InFlight(there, home, rows.pop(0)) for there, home in zip(out, back, strict=True)]
        returning = []
        for flight, there, home, (order, *grouped) in zip(arriving, out, back, self._by_expert(receives), strict=True):
            results = experts(Arrived(order.apply(flight.wait()[0]), *grouped))
            returning.append(InFlight(home, functools.partial(_after, before_backward, there), order.undo(results)))
        for flight, order, run in zip(returning, orders, self.slices, strict=True):
            yield order.undo(flight.wait()[0]).unflatten(0, (len(run), self.k))

    def _sizes(self) -> tuple[list[list[int]], list[list[int]]]:
        """For each slice, the rows that this rank sends to each rank, and that it gets from each."""
        counts = self._counts.read()
        if counts[..., -1].any():
            raise EquishardError(
                f"A router chose an expert that is not among its layer's {self.runs[-1].stop}, so no rank holds it. "
                "Use expert=1."
            )
        own = self.runs[self.group.rank]
        sends = [[sum(row[run.start : run.stop]) for run in self.runs] for row in counts[self.group.rank].tolist()]
        return sends, counts[..., own.start : own.stop].sum(2).T.tolist()

    def _by_expert(self, receives: list[list[int]]) -> Iterator[tuple[_Order, Tensor, Tensor]]:
        """Rows arrive sorted by rank. For each slice: their order by expert, and the rest of `Arrived`."""
        own = self.runs[self.group.rank]
        arriving = self._table[..., own.start : own.stop].transpose(0, 1)  # by slice, rank and expert
        edges = list(itertools.accumulate(map(sum, receives), initial=0))
        keys = torch.arange(len(receives) * len(own), device=arriving.device).view(-1, 1, len(own)).expand_as(arriving)
        keys = keys.flatten().repeat_interleave(arriving.flatten(), output_size=edges[-1])
        order = _Order.sorting(keys)
        experts = keys[order.picks] % len(own)
        ends = arriving.sum(1).cumsum(1, dtype=torch.int32)
        for number, (start, stop) in enumerate(itertools.pairwise(edges)):
            yield order.within(start, stop), experts[start:stop], ends[number]

    def _start(self, sends: list[int], receives: list[int], rows: Tensor) -> Finish:
        inbox = rows.new_empty(sum(receives), *rows.shape[1:])
        pending = self.group.start_all_to_all(rows.contiguous(), sends, inbox, receives)
        return lambda: pending.give([inbox])


def _after(first: Callable[[], object], start: Callable[[Tensor], Finish], rows: Tensor) -> Finish:
    first()
    return start(rows)
