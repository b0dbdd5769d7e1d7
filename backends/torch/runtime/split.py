"""The one split of a global batch: into micro-batches, and each of those over the data ranks."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from equishard.backends.torch.hf.causal_lm import splits_tokens
from equishard.backends.torch.hf.dealing import reordered
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.parts import Cut, Peers, whole
from equishard.backends.torch.runtime.dealing import order_by_cost
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError
from equishard.layout import split
from equishard.pipeline import MICROBATCHES_PER_RANK

_TOKENS = 16384  # in a micro-batch on each data rank, by default
_ON_HOST = ("attention_mask", "position_ids")  # where tokens are split, the host plans the attention from them


def count_microbatches(state: Sharded, rows: int, ids: Any) -> int:
    """For a data rank's `rows`. `ids` are the batch's token ids, if it has any."""
    count = state.plan.microbatches
    if count is None:
        count = -(-rows // max(_TOKENS // ids.shape[-1], 1)) if isinstance(ids, Tensor) and ids.shape[-1] else 1
        if state.pipeline is not None:
            count = max(count, MICROBATCHES_PER_RANK * state.world.pipeline.size)
    return min(count, rows)


@dataclass(frozen=True)
class Split:
    """A global batch, which every rank has."""

    state: Sharded
    rows: BatchRows

    @staticmethod
    def of(state: Sharded, batch: Any) -> "Split":
        rows = BatchRows(state.model, whole(dict(batch) if isinstance(batch, Mapping) else batch))
        if not rows.count and any(tensor.ndim for tensor in tensors_in(batch)):
            raise EquishardError("The batch has no rows.")
        return Split(state, rows)

    @property
    def microbatches(self) -> int:
        return count_microbatches(self.state, -(-self.rows.count // self.state.world.data_ranks.size), self.rows.ids)

    def at_once(self) -> Any:
        """The batch as parts over the data ranks. On a lone one, as plain tensors."""
        peers = self.state.calls.peers
        return self.among(peers) if self.rows.count and peers.count > 1 else self._as_parts(None)

    def among(self, peers: Peers) -> Any:
        return self._as_parts(peers.even(self.rows.count))

    def in_turn(self, turn: Peers) -> Any:
        """The batch as parts, of which the data ranks now hold one micro-batch. Each rank keeps to its own rows."""
        ranks = turn.group.size
        runs = [split(len(own), turn.count // ranks) for own in split(self.rows.count, ranks)]
        return self._as_parts(Cut(tuple(len(run) for own in runs for run in own), turn))

    def alone(self, number: int) -> "Split":
        """One micro-batch as a batch of its own. All but the last divide evenly over the data ranks."""
        return Split(self.state, BatchRows(self.state.model, self.rows.take(self._runs[number])))

    def by_cost(self) -> "Split":
        """For a caller that wants only the model's own loss: the order that loads the data ranks most evenly."""
        state = self.state
        rounds = [state.calls.peers.even(len(run)).sizes for run in self._runs]
        order = order_by_cost(state, self.rows.batch, rounds)
        return self if order is None else Split(state, BatchRows(state.model, reordered(self.rows.batch, order)))

    @property
    def _runs(self) -> list[range]:
        """The rows of each micro-batch that runs `alone`."""
        ranks = self.state.world.data_ranks.size
        runs = split(-(-self.rows.count // ranks), self.microbatches)
        return list(
            itertools.starmap(range, itertools.pairwise([*(run.start * ranks for run in runs), self.rows.count]))
        )

    def _as_parts(self, cut: Cut | None) -> Any:
        """A stock decoder runs on bare pieces, and so must know the rows of every tensor."""
        return self.rows.as_parts(cut, self._place, strict=self.state.lm is not None)

    def _place(self, name: str, tensor: Tensor) -> Tensor:
        state = self.state
        stays = name in _ON_HOST and state.lm is not None and splits_tokens(state.plan)
        return tensor if stays else to_device(tensor, state.world.device)
