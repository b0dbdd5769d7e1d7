"""Runs a module on the bare pieces of its inputs, at full speed, and makes parts of its results."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Part, as_part, shared
from equishard.backends.torch.parts.watch import Watch
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import SideStream, draw_seed
from equishard.backends.torch.utils.trees import map_tensors


class Bare:
    """One call, on the rows that `lead` has. Making it is collective if a rank has none.

    Such a rank runs another rank's rows as a filler, so that it takes part in every collective of the module. The
    filler belongs to no part, and so counts in nothing.

    Attributes:
        start, size: of the piece that this rank runs.
    """

    def __init__(self, lead: Part, world: World, watch: Watch | None) -> None:
        self.world = world
        self.watch = watch
        self.cut = lead.cut
        self.axis = lead.axis
        sizes = self.cut.peers.pieces_in_memory(self.cut.sizes)
        self.lender = next(rank for rank, size in enumerate(sizes) if size) if 0 in sizes else None
        self.is_filler = not self.cut.size
        self.size = self.cut.size or sizes[self.lender or 0]
        lent = self.cut.peers.pieces_in_memory(tuple(itertools.accumulate(self.cut.sizes, initial=0))[:-1])
        self.start = lent[self.lender or 0] if self.is_filler else self.cut.start
        self._given: dict[int, Tensor] = {}
        self._taken: dict[int, Tensor] = {}
        if self.lender is not None:
            self.cut.peers.world.control.meet("a filler for a rank without rows")

    @staticmethod
    def can_run(parts: list[Part]) -> bool:
        """Whether all of `parts` cut the same rows, and some rank has any."""
        cut = parts[0].cut
        return any(cut.peers.pieces_in_memory(cut.sizes)) and all(part.cut.is_multiple_of(cut) for part in parts)

    def forget_tensors(self) -> None:
        self._given = {}
        self._taken = {}

    def take(self, tree: Any) -> Any:
        return map_tensors(self._take, tree)

    def give(self, tensor: Tensor, axis: int | None) -> Tensor:
        """A result as a part along `axis`, or with None as it is."""
        if id(tensor) in self._given:
            return self._given[id(tensor)]
        cut = None if axis is None or tensor.ndim <= axis else self.cut.scaled(tensor.shape[axis], self.size)
        if axis is None or cut is None:
            return tensor
        part = as_part(tensor.narrow(axis, 0, 0) if self.is_filler else tensor, axis, cut, self.watch)
        self._taken[id(part)] = tensor  # keeps its id its own
        self._given[id(tensor)] = part
        return part

    def give_by_shape(self, tree: Any, axis: int | None = None) -> Any:
        """Each tensor whose length along `axis` is a multiple of the piece's is taken to have the rows there."""
        axis = self.axis if axis is None else axis

        def give(tensor: Tensor) -> Tensor:
            has_rows = tensor.ndim > axis and type(tensor) is not Part and not tensor.shape[axis] % self.size
            return self.give(tensor, axis if has_rows else None)

        return map_tensors(give, tree)

    @contextlib.contextmanager
    def running(self, draws: bool | None = None) -> Iterator[None]:
        """Inside, plain tensors hold this rank's rows. `draws` says if the module has dropout; None is unknown."""
        world, watch = self.world, self.watch
        stream = None if draws is False else SideStream(world.device, self.cut.peers.index)
        changes: list[Any] = [(world, "on_pieces", True), (world, "filler", self.is_filler)]
        changes += [] if watch is None else [(watch, "frames", [])]
        with world.splitting_rows(True), temporarily(changes):
            if stream is not None:
                stream.switch(True)
            try:
                yield
            finally:
                if stream is not None and draws:  # every rank's generator moves on, whichever paths its rows took
                    stream.switch(False)
                    draw_seed()
                elif stream is not None:
                    stream.close()

    def _take(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._taken:
            with torch_compat.unguarded():
                taken = self._piece(tensor) if type(tensor) is Part else shared(tensor, self.cut.peers, True)
            self._taken[id(tensor)] = taken
            self._given[id(taken)] = tensor
        return self._taken[id(tensor)]

    def _piece(self, part: Part) -> Tensor:
        piece = part.bare()
        if self.lender is None:
            return piece
        peers = self.cut.peers
        shape = list(piece.shape)
        shape[part.axis] = peers.pieces_in_memory(part.cut.sizes)[self.lender]
        lent = piece.detach().contiguous() if peers.group.rank == self.lender else piece.new_empty(shape)
        if lent.numel():
            peers.group.uncounted().broadcast(lent, self.lender).wait()
        return torch.cat([piece, lent], part.axis) if self.is_filler else piece
