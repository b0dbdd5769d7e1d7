"""Loaders for a script that has a training loop of its own. Their batches are parts of the global batch."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.parts import Cut, Peers, as_part, parts_in
from equishard.backends.torch.runtime.same_batch import checksum
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError
from equishard.integrations.own_rows import OwnRows
from equishard.integrations.ranks import generators_digest, share_generators
from equishard.integrations.row_readers import Collate, RowReader, Rows
from equishard.plan import Plan


class PartLoaders:
    """For one script.

    Attributes:
        state: of the model whose rows the batches are, once there is one.
    """

    def __init__(self, everyone: World, plan: Plan) -> None:
        self.everyone = everyone
        self.own_rows = OwnRows(everyone, plan)
        self.data_ranks = self.own_rows.world.data_ranks.size
        self.state: Sharded | None = None

    def split(self, loader: DataLoader[Any], per_rank: bool = True) -> tuple[DataLoader[Any], Callable[[Rows], Any]]:
        """A loader of `Rows`, and the function that every rank calls on each to get the batch.

        Args:
            loader: the script's. The batches of a batch sampler of its own are global ones.
            per_rank: its `batch_size` counts the rows of one data rank.
        """
        if isinstance(loader.sampler, DistributedSampler) and loader.sampler.num_replicas > 1:
            raise EquishardError("This loader has a DistributedSampler, but the plan divides the batches. Remove it.")
        whole = copy.copy(loader)
        if type(batches := loader.batch_sampler) is BatchSampler:
            rows = batches.batch_size * (self.data_ranks if per_rank else 1)
            sampler = _Batches(batches.sampler, rows, batches.drop_last, self.keep_generators_in_step)
            vars(whole).update(batch_sampler=sampler, batch_size=loader.batch_size and rows)
        shared = self.own_rows.shared(whole)
        if shared is whole:
            vars(shared).update(collate_fn=functools.partial(_whole_rows, loader.collate_fn))
        return shared, functools.partial(self._batch, shared.dataset)

    def keep_generators_in_step(self, place: str = "the start of an epoch", note: str = "") -> None:
        """The script is one process, so all ranks must draw the same noise. Rank 0's generators count."""
        if self.everyone.all.size > 1:
            said = self.everyone.control.meet(place, f"{generators_digest(self.everyone)} {note}")
            if len({one.partition(" ")[2] for one in said}) > 1:
                raise EquishardError(
                    "The ranks have loaded different batches. Give all of them the same data set and sampler, and let "
                    "their randomness come from torch's, NumPy's or Python's generator."
                )
            if len(set(said)) > 1:
                share_generators(self.everyone)

    def _batch(self, reader: Any, rows: Rows) -> Any:
        world = self.own_rows.world if self.state is None else self.state.world
        peers, batch = Peers(world), rows.batch
        if isinstance(reader, RowReader):
            self.everyone.control.meet("a batch of the loader")
            batch = self.own_rows.joined(reader, rows, lambda own, sizes: as_part(own, 0, Cut(tuple(sizes), peers)))
        self.keep_generators_in_step(
            "a batch of the loader", digest(rows.indices) if parts_in(batch) else checksum(tensors_in(batch))
        )
        if parts_in(batch):
            return batch

        def place(name: str, tensor: Tensor) -> Tensor:
            return to_device(tensor, world.device)

        found = BatchRows(nn.Module() if self.state is None else self.state.model, batch)
        divided = found.as_parts(peers.even(found.count) if found.count and peers.count > 1 else None, place)
        kind: Any = type(batch)
        return kind(divided) if isinstance(batch, Mapping) and hasattr(batch, "to") else divided


class _Batches(BatchSampler):
    """Calls `before` when an epoch starts, which is before anything is drawn for it."""

    def __init__(self, sampler: Any, batch_size: int, drop_last: bool, before: Callable[[], None]) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self._before = before

    def __iter__(self) -> Iterator[list[int]]:
        self._before()
        return super().__iter__()


def _whole_rows(collate: Collate, examples: Any) -> Rows:
    return Rows([], collate(examples), whole_since=1)
