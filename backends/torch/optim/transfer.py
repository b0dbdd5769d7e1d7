"""Moves parameters between the ranks' pieces and their owners' whole tensors, in one all-to-all each way."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equishard.backends.torch.comm.group import Pending
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.layout import Box


class _Held(NamedTuple):
    """A box of a parameter on one rank. Of the ranks that hold a copy, one `gives` it to the owner."""

    rank: int
    box: Box
    gives: bool


class Move(NamedTuple):
    """`piece` is this rank's part of a tensor that is laid out like `param`. Only the owner has the `whole`."""

    param: ShardedParam
    piece: Tensor
    whole: Tensor | None


class Transfer:
    """For parameters with these `owners`, whose masters have one dtype. Making one is collective."""

    def __init__(self, owners: Mapping[ShardedParam, int], world: World) -> None:
        self.owners, self.world = owners, world
        self._dtype = next(iter(owners)).bucket.master.dtype
        self._held: dict[ShardedParam, list[_Held]] = {}
        own = {
            param: [_Held(world.rank, part.box, part.first and param.bucket.first_copy) for part in param.parts]
            for param in owners
        }
        outgoing: list[list[Any]] = [[] for _ in range(world.all.size)]
        for index, (param, owner) in enumerate(owners.items()):
            outgoing[owner] += [(index, held.box.offset, held.box.shape, held.gives) for held in own[param]]
        told: list[list[_Held]] = [[] for _ in owners]
        for rank, boxes in enumerate(world.all.exchange_pairwise(outgoing)):
            for index, offset, shape, gives in boxes:
                told[index].append(_Held(rank, Box(tuple(offset), tuple(shape)), gives))
        # An owner that has all of a parameter need not ask any other rank.
        complete = [
            index
            for index, (param, owner) in enumerate(owners.items())
            if owner == world.rank and sum(held.box.size for held in own[param]) == Box.whole(param.shape).size
        ]
        at_owner = set().union(*world.all.exchange(complete))
        for index, (param, owner) in enumerate(owners.items()):
            held = told[index] if owner == world.rank else own[param]
            self._held[param] = [one._replace(gives=one.rank == owner) for one in held] if index in at_owner else held

    def to_owners(self, moves: Sequence[Move]) -> Pending:
        """Start filling each `whole` from the pieces."""
        pieces, wholes = self._views(moves, every_copy=False)
        return self._exchange(pieces, wholes)

    def from_owners(self, moves: Sequence[Move]) -> Pending:
        """Start filling each `piece` from the whole."""
        pieces, wholes = self._views(moves, every_copy=True)
        return self._exchange(wholes, pieces)

    def _views(self, moves: Sequence[Move], every_copy: bool) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
        """For each other rank: this one's boxes of what that rank owns, and that rank's boxes of what this one owns."""
        pieces: list[list[Tensor]] = [[] for _ in range(self.world.all.size)]
        wholes: list[list[Tensor]] = [[] for _ in range(self.world.all.size)]
        for param, piece, whole in moves:
            own = dict(param.boxes(piece))
            for rank, box, gives in self._held[param]:
                if rank == self.world.rank and (gives or every_copy):
                    pieces[self.owners[param]].append(own[box])
                if whole is not None and (gives or every_copy):
                    wholes[rank].append(whole[box.slices()])
        return pieces, wholes

    def _exchange(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> Pending:
        """Send each rank its `outgoing` views, and fill the `incoming` ones with what it sends."""
        world = self.world
        for source, target in zip(outgoing[world.rank], incoming[world.rank], strict=True):
            target.copy_(source)
        outgoing[world.rank], incoming[world.rank] = [], []
        if world.all.size == 1:
            return Pending()
        sends = [sum(map(Tensor.numel, views)) for views in outgoing]
        receives = [sum(map(Tensor.numel, views)) for views in incoming]
        outbox = torch.empty(sum(sends), dtype=self._dtype, device=world.device)
        inbox = torch.empty(sum(receives), dtype=self._dtype, device=world.device)
        for place, view in _places(outbox, outgoing):
            place.copy_(view)
        pending = world.all.start_all_to_all(outbox, sends, inbox, receives)

        def unpack() -> None:
            for place, view in _places(inbox, incoming):
                view.copy_(place)

        pending.then = unpack
        return pending


def _places(buffer: Tensor, by_rank: list[list[Tensor]]) -> list[tuple[Tensor, Tensor]]:
    """Each view, after its place in a flat buffer that holds them all in order."""
    views = [view for own in by_rank for view in own]
    runs = buffer.split([view.numel() for view in views]) if views else ()
    return [(run.view(view.shape), view) for run, view in zip(runs, views, strict=True)]
