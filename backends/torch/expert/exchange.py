"""Sends each token to its experts' ranks, and brings the results back. No token is dropped."""

from collections.abc import Callable

import torch
from torch import Tensor

from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.comm.group import Group
from equishard.errors import EquishardError


class Exchange:
    """One layer's routing. Making it is collective, and is the layer's only wait for the device.

    A token has a row for each of its experts. Rows travel sorted by expert, so each rank's are together. Both
    directions only gather rows and add up fixed runs of them, so the result is the same in every run.

    Args:
        index: [tokens, k], each token's experts.
        runs: the experts of each rank of `group`.

    Attributes:
        local_index: for each row that arrives here, its expert's number among this rank's.
    """

    def __init__(self, index: Tensor, runs: list[range], group: Group) -> None:
        self.group, (self.tokens, self.k) = group, index.shape
        count, own, pairs = runs[-1].stop, runs[group.rank], index.flatten().long()
        pairs = pairs.where((pairs >= 0) & (pairs < count), count)
        table = pairs.new_zeros(count + 1).scatter_add_(0, pairs, torch.ones_like(pairs)).repeat(group.size, 1)
        group.uncounted().all_gather(table).wait()
        counts = table.cpu()
        if counts[:, count].any():
            raise EquishardError(
                f"A router chose an expert that is not among its layer's {count}, so no rank holds it. Use expert=1."
            )
        self.sends = [int(counts[group.rank, run.start : run.stop].sum()) for run in runs]
        self.receives = counts[:, own.start : own.stop].sum(1).tolist()
        self.order = pairs.argsort(stable=True)
        self.inverse = torch.empty_like(pairs).scatter_(0, self.order, torch.arange(len(pairs), device=pairs.device))
        experts = torch.arange(len(own), device=pairs.device).repeat(group.size)
        arriving = table[:, own.start : own.stop].flatten()
        self.local_index = experts.repeat_interleave(arriving, output_size=sum(self.receives))

    def dispatch(self, hidden: Tensor) -> Tensor:
        """[tokens, width] → the rows that this rank's experts get."""
        return linear_map(hidden, lambda x: self._send(x, self.order // self.k), lambda rows: self._back(rows).sum(1))

    def combine(self, rows: Tensor, before_backward: Callable[[], object]) -> Tensor:
        """The experts' results → [tokens, k, width], at the tokens' ranks."""

        def adjoint(grad: Tensor) -> Tensor:
            before_backward()
            return self._send(grad.flatten(0, 1), self.order)

        return linear_map(rows, self._back, adjoint)

    def _send(self, x: Tensor, picks: Tensor) -> Tensor:
        return self.group.all_to_all_rows(x.index_select(0, picks), self.sends, self.receives)

    def _back(self, rows: Tensor) -> Tensor:
        returned = self.group.all_to_all_rows(rows.contiguous(), self.receives, self.sends)
        return returned.index_select(0, self.inverse).unflatten(0, (self.tokens, self.k))
