"""How much each data rank's loss counts.

The engine averages gradients over the data ranks, which gives the mean over rows only if all have equally many. Where
a batch does not divide, a rank's gradients are weighted by its rows. A rank that is left with none runs a filler row of
weight 0, so that it takes part in every collective.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from equishard.backends.torch.comm.control import Control
from equishard.backends.torch.comm.group import Group
from equishard.layout import split

_ATTRIBUTE = "_equishard_share"


class Share(NamedTuple):
    """One rank's `rows` of a batch of `total` rows that is split over `ranks`."""

    rows: int = 1
    total: int = 1
    ranks: int = 1

    @property
    def weight(self) -> float:
        return self.rows * self.ranks / self.total

    @property
    def has_fillers(self) -> bool:
        """On any rank."""
        return self.total < self.ranks


class Rows:
    """This rank's share of the batches.

    Attributes:
        latest: its share of the batch that the model is running, or ran last. The engine weights gradients by it.
        pinned: the share that losses and batch norms use instead, for a caller that weights the gradients itself.
    """

    def __init__(self, group: Group, control: Control, uneven: list[Share]) -> None:
        self.group, self.control, self.uneven = group, control, uneven
        self.latest = Share()
        self.pinned: Share | None = None

    @property
    def current(self) -> Share:
        return self.pinned or self.latest

    def deal(self, total: int) -> tuple[range, Share]:
        """The rows of a global batch that this rank runs."""
        own = split(total, self.group.size)[self.group.rank]
        share = Share(len(own), total, self.group.size)
        if total % self.group.size:
            self.uneven[:] = [*(other for other in self.uneven if other != share), share]
        return own or range(1), share

    @staticmethod
    def mark(tensor: Tensor, share: Share) -> Tensor:
        vars(tensor)[_ATTRIBUTE] = tuple(share)
        return tensor

    def find(self, inputs: Sequence[Tensor], may_ask: bool) -> Share:
        """The share of a call with these `inputs`. If they were changed after `local_batch`, the ranks compare rows."""
        for tensor in inputs:
            if (marked := vars(tensor).get(_ATTRIBUTE)) is not None:
                return Share(*marked) if marked[2] == self.group.size else Share()
        dealt = [share for share in self.uneven if share.ranks == self.group.size]
        if not dealt or not may_ask:
            return Share()
        own = next((len(tensor) for tensor in inputs if tensor.ndim), 0)
        counts = list(map(int, self.control.meet("a forward after a batch that did not divide", str(own))))
        if set(counts) == {0} or (set(counts) == {1} and dealt[-1].has_fillers):
            return dealt[-1]
        return Share(own, sum(counts) * self.group.size // len(counts), self.group.size)
