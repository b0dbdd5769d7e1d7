"""Loaders whose work is divided over the data ranks. Every rank still gets the very batch that one process would."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.runtime.same_batch import checksum
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import map_tensors
from equishard.errors import EquishardError
from equishard.integrations.ranks import share_generators
from equishard.integrations.row_readers import Collate, RowReader, Rows, reads_rows_alone
from equishard.layout import split
from equishard.plan import Plan


class OwnRows:
    """For one trainer, whose ranks are `everyone`."""

    def __init__(self, everyone: World, plan: Plan) -> None:
        self.everyone = everyone
        self.world = World(everyone.process_groups, plan.mesh)
        self._together = False

    def prepare(self, loader: DataLoader[Any], by_accelerate: Callable[[DataLoader[Any]], Any]) -> Any:
        """`by_accelerate(loader)`, which gives a loader that sends each batch `to` its device."""
        shared = self.shared(loader)
        prepared = by_accelerate(shared)
        if isinstance(shared.dataset, RowReader):
            place = functools.partial(to_device, device=prepared.device)
            prepared.device = lambda rows: map_tensors(place, self._batch(shared.dataset, rows))  # see `Rows.to`
        return prepared

    def shared(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """A loader of `Rows`, or `loader` itself if every rank must read all of a batch."""
        ranks, dataset = self.world.data_ranks, loader.dataset
        by_index = not isinstance(dataset, IterableDataset) and loader.batch_sampler is not None
        if ranks.size == 1 or not by_index or not reads_rows_alone(dataset, loader.collate_fn):
            return loader
        shared, reader = copy.copy(loader), RowReader(dataset, loader.collate_fn, ranks.rank, ranks.size)
        vars(shared).update(dataset=reader, collate_fn=functools.partial(_pass_on, loader.collate_fn))
        return shared

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Inside, the ranks are expected to go through their loaders together."""
        with temporarily([(self, "_together", True)]):
            yield

    def _batch(self, reader: RowReader, rows: Rows) -> Any:
        """The global batch. A rank that reads a loader by itself reads all rows."""
        note = digest(rows.indices)
        if not self._together or set(self.everyone.control.settle("The reading of a batch", note)) != {note}:
            return rows.batch if rows.whole_since else reader.collate(reader.read(rows.indices))
        return self.joined(reader, rows, self._gathered)

    def _gathered(self, tensor: Tensor, sizes: list[int]) -> Tensor:
        return collectives.join(tensor, 0, self.world.data_ranks.uncounted(), sizes)

    def joined(self, reader: RowReader, rows: Rows, join: Callable[[Tensor, list[int]], Tensor]) -> Any:
        """The global batch, once all ranks are here. `join` gets this rank's rows, and every rank's number of them."""
        said = self.everyone.all.exchange(rows.whole_since or _describe(rows, reader))
        if counts := {one for one in said if isinstance(one, int)}:
            return self._from_earliest(rows, said, min(counts))
        by_data_rank = [said[rank] for rank in self.world.mesh.group(self.world.rank, ("replica", "data"))]
        _refuse_other_readings(by_data_rank)
        own = self._padded_alike(reader, rows, by_data_rank)
        shapes = own and {name: [list(tensor.shape[1:]), str(tensor.dtype)] for name, tensor in own.items()}
        if own is None or len(set(self.everyone.control.meet("the padding of a batch", digest(shapes)))) > 1:
            return reader.collate(reader.read(rows.indices))
        sizes = list(map(len, split(len(rows.indices), reader.ranks)))
        return type(own)({name: join(to_device(tensor, self.world.device), sizes) for name, tensor in own.items()})

    def _padded_alike(self, reader: RowReader, rows: Rows, said: list[Any]) -> Any:
        """The rank's rows, collated beside the batch's longest if they are shorter. None if that changes them."""
        longest: dict[tuple[str, int], list[int]] = {}
        for one in said:
            for name, dim, length, row in one["longest"]:
                longest[name, dim] = max(longest.get((name, dim), [0, 0]), [length, row])
        has = {(name, dim): length for name, x in rows.batch.items() for dim, length in enumerate(x.shape) if dim}
        needed = sorted({row for place, (length, row) in longest.items() if has.get(place, 0) < length})
        if not needed:
            return rows.batch
        return reader.beside(reader.read([rows.indices[row] for row in needed]), rows.examples, rows.alone)

    def _from_earliest(self, rows: Rows, said: list[Any], earliest: int) -> Any:
        """The rank that first read whole batches has drawn all the random numbers that one process would have."""
        if said.count(earliest) == len(said):
            return rows.batch
        source = said.index(earliest)
        is_source = self.everyone.rank == source
        batch = self.everyone.all.from_first(dict(rows.batch) if is_source else None, source)
        share_generators(self.everyone, source)
        return type(rows.batch)(batch)


def _pass_on(collate: Collate, read: Any) -> Any:
    return read if isinstance(read, Rows) else collate(read)


def _describe(rows: Rows, reader: RowReader) -> dict[str, Any]:
    """The longest row along each dimension of each entry, and checksums of the two examples that others read too."""
    first = split(len(rows.indices), reader.ranks)[reader.rank].start
    longest: dict[tuple[str, int], list[int]] = {}
    for row, one in enumerate(rows.alone, first):
        for place, length in (((name, dim), x.shape[dim]) for name, x in one.items() for dim in range(1, x.ndim)):
            longest[place] = max(longest.get(place, [0, 0]), [length, row])
    sums = [checksum(list(one.values())) for one in (rows.alone[0], rows.neighbour)]
    return {"longest": [[*place, *found] for place, found in longest.items()], "first": sums[0], "next": sums[1]}


def _refuse_other_readings(said: list[Any]) -> None:
    if any(one["next"] != following["first"] for one, following in zip(said, [*said[1:], said[0]], strict=True)):
        raise EquishardError(
            "Two ranks read the same example of the data set, and got different tensors. If the data set or the "
            "collator keeps a count or draws from a generator of its own, set `piecewise = False` on it: then every "
            "rank reads whole batches. Otherwise give every rank the same data."
        )
