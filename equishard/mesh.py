"""The grid of ranks."""

import dataclasses
import math
from collections.abc import Sequence

from equishard.errors import EquishardError
from equishard.records import Record, check_integer

AXES = ("replica", "data", "sequence", "tensor")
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
    """

    replica: int = 1
    data: int | None = None
    sequence: int = 1
    tensor: int = 1

    def __post_init__(self) -> None:
        for axis in AXES:
            if axis != "data" or self.data is not None:
                check_integer(f"Mesh.{axis}", getattr(self, axis), 1)

    def size(self, *axes: str) -> int:
        """The number of ranks along `axes`, or in the whole mesh. `data=None` counts as 1."""
        return math.prod(getattr(self, axis) or 1 for axis in axes or AXES)

    def resolve(self, ranks: int) -> "Mesh":
        """This mesh on `ranks` ranks, with `data` filled in."""
        if ranks % self.size() or (self.data is not None and ranks != self.size()):
            need = self.size() if self.data is not None else f"a multiple of {self.size()}"
            raise EquishardError(
                f"{self} needs {need} ranks, but this run has {ranks}. "
                f"Change the mesh, or start that many (torchrun --nproc-per-node {self.size()})."
            )
        return dataclasses.replace(self, data=ranks // self.size("replica", "sequence", "tensor"))

    def coordinate(self, rank: int, axis: str) -> int:
        """The index of `rank` along `axis`."""
        return rank // self._stride(axis) % self.size(axis)

    def group(self, rank: int, axes: Sequence[str]) -> list[int]:
        """The ranks that differ from `rank` only along `axes`, in order."""
        ranks = [rank]
        for axis in axes:
            own, stride = self.coordinate(rank, axis), self._stride(axis)
            ranks = [r + (step - own) * stride for r in ranks for step in range(self.size(axis))]
        return sorted(ranks)

    def groups(self, axes: Sequence[str]) -> list[list[int]]:
        """Every group along `axes`."""
        return [self.group(first, axes) for first in self.group(0, [axis for axis in AXES if axis not in axes])]

    def _stride(self, axis: str) -> int:
        return math.prod(self.size(faster) for faster in AXES[AXES.index(axis) + 1 :])
