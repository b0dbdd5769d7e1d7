"""The grid of ranks."""

import dataclasses
import math
from collections.abc import Sequence

from equishard.errors import EquishardError
from equishard.records import Record, check_integer

AXES = ("replica", "pipeline", "data", "sequence", "tensor")
"""Outermost first: consecutive ranks differ along the last axis."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mesh(Record):
    """The device mesh: the number of ranks along each axis of parallelism.

    The batch is split over replica × data, and ZeRO shards over data × sequence.

    Args:
        replica: copies of the sharded model state. More than 1 is MiCS, also known as hybrid sharding.
        data: data-parallel ranks in each replica. None uses all remaining ranks.
        sequence: sequence-parallel (Ulysses) ranks.
        tensor: tensor-parallel ranks.
        expert: ranks over which each layer's experts are divided. It adds no ranks: it divides data × sequence.
        pipeline: ranks over which the blocks are divided into stages. Each stage has its own data × sequence × tensor
            ranks.
    """

    replica: int = 1
    data: int | None = None
    sequence: int = 1
    tensor: int = 1
    expert: int = 1
    pipeline: int = 1

    def __post_init__(self) -> None:
        for axis in (*AXES, "expert"):
            if axis != "data" or self.data is not None:
                check_integer(f"Mesh.{axis}", getattr(self, axis), 1)
        if self.data is not None and (shards := self.data * self.sequence) % self.expert:
            raise EquishardError(
                f"Mesh.expert = {self.expert} must divide data × sequence, which is {shards}: it adds no ranks. "
                f"Use {self.with_experts_up_to(self.expert)}."
            )

    def size(self, *axes: str) -> int:
        """The number of ranks along `axes`, or in the whole mesh. `data=None` counts as its least value."""
        least = self.expert // math.gcd(self.expert, self.sequence)
        return math.prod(getattr(self, axis) or least for axis in axes or AXES)

    def with_experts_up_to(self, most: int) -> "Mesh":
        """This mesh with the largest expert degree that fits it and is at most `most`."""
        shards = self.size("data", "sequence")
        return dataclasses.replace(self, expert=max(n for n in range(1, min(most, shards) + 1) if shards % n == 0))

    def resolve(self, ranks: int) -> "Mesh":
        """This mesh on `ranks` ranks, with `data` filled in."""
        data, left_over = divmod(ranks, self.size("replica", "pipeline", "sequence", "tensor"))
        if self.data is None and data and not left_over:
            return dataclasses.replace(self, data=data)
        if ranks % self.size() or (self.data is not None and ranks != self.size()):
            need = self.size() if self.data is not None else f"a multiple of {self.size()}"
            raise EquishardError(
                f"{self} needs {need} ranks, but this run has {ranks}. "
                f"Change the mesh, or start that many (torchrun --nproc-per-node {self.size()})."
            )
        return self

    def coordinate(self, rank: int, axis: str) -> int:
        """The index of `rank` along `axis`."""
        return rank // self._stride(axis) % self.size(axis)

    def group(self, rank: int, axes: Sequence[str]) -> list[int]:
        """The ranks that differ from `rank` only along `axes`, in order."""
        ranks = [rank]
        for axis in axes:
            own, stride, size = self.coordinate(rank, axis), self._stride(axis), self.size(axis)
            ranks = [r + (step - own) * stride for r in ranks for step in range(size)] if size > 1 else ranks
        return sorted(ranks)

    def groups(self, axes: Sequence[str]) -> list[list[int]]:
        """Every group along `axes`."""
        return [self.group(first, axes) for first in self.group(0, [axis for axis in AXES if axis not in axes])]

    def expert_group(self, rank: int) -> list[int]:
        """The ranks that, with `rank`, hold each expert once between them, and exchange tokens. They are neighbours."""
        shard = self.group(rank, ("data", "sequence"))
        first = shard.index(rank) // self.expert * self.expert
        return shard[first : first + self.expert]

    def expert_shard_group(self, rank: int) -> list[int]:
        """The ranks of a replica that hold the same experts as `rank`. ZeRO shards those experts over them."""
        shard = self.group(rank, ("data", "sequence"))
        return shard[shard.index(rank) % self.expert :: self.expert]

    def _stride(self, axis: str) -> int:
        return math.prod(self.size(faster) for faster in AXES[AXES.index(axis) + 1 :])
