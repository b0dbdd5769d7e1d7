"""Rules for indexing by masks and tensors. Each rank picks from its own rows, if the indices allow it."""

from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.parts.cut import Cut
from equishard.backends.torch.parts.edges import Rows, any_parts_in
from equishard.backends.torch.parts.functions import rule_for
from equishard.backends.torch.parts.part import AnyPart
from equishard.backends.torch.parts.watch import Crossing


class _Picks:
    """An index whose first entry picks rows of `x`.

    Attributes:
        source: runs on the rows of `x`.
        picked: runs on the rows of `x[index]`.
        index: for this rank's piece.
    """

    def __init__(self, source: Rows, cut: Cut, index: tuple[Any, ...]) -> None:
        self.source = source
        self.picked = Rows(AnyPart(torch.empty(cut.size, device="meta"), 0, cut, source.watch), ())
        self.index = index


def _find_picks(x: Tensor, index: tuple[Any, ...]) -> _Picks | None:
    first, *rest = index
    if not isinstance(first, Tensor) or not first.ndim or any(map(_is_not_by_rows, any_parts_in((x, index)))):
        return None
    if first.dtype == torch.bool:
        return _by_mask(x, first, rest)
    if not isinstance(x, AnyPart) or any(isinstance(item, list) for item in rest):
        return None
    others = [item for item in rest if isinstance(item, Tensor)]
    if any(item.dtype == torch.bool or item.ndim > first.ndim for item in others):
        return None
    if any(item.ndim == first.ndim and len(item) > len(first) for item in others):
        return None
    x.note(Crossing.MOVES, "an index")
    cut = _cut_of_indices(x, first)
    if cut is None:
        return None
    picks = _Picks(Rows(x, index), cut, ())
    own = [_piece(picks.picked, item, first.ndim) if isinstance(item, Tensor) else item for item in index]
    picks.index = (own[0] - x.cut.start, *own[1:])
    return picks


def _is_not_by_rows(part: AnyPart) -> bool:
    return bool(part.axis) or part.cut.repeats > 1


def _by_mask(x: Tensor, mask: Tensor, rest: list[Any]) -> _Picks | None:
    if any(isinstance(item, Tensor | list) for item in rest) or len(mask) != len(x) or not any_parts_in((x, mask)):
        return None
    lead = any_parts_in((x, mask))[0]
    lead.note(Crossing.MOVES, "a mask")
    source = Rows(lead, (x, mask))
    own = source.take(mask, 0, fill=False)
    peers = lead.cut.peers
    return _Picks(source, Cut(peers.exchange(int(own.sum()), "a mask"), peers), (own, *rest))


def _cut_of_indices(x: AnyPart, indices: Tensor) -> Cut | None:
    """The cut under which each rank has the indices of its own rows. None if there is none."""
    cut, peers = x.cut, x.cut.peers
    if isinstance(indices, AnyPart):
        own = bool(((indices.piece >= cut.start) & (indices.piece < cut.start + cut.size)).all())
        return indices.cut if indices.cut.peers == peers and all(peers.exchange(own + 0, "an index")) else None
    if indices.numel() != len(indices) or (indices < 0).any() or (indices >= cut.total).any():
        return None
    owners = torch.bucketize(indices.flatten().cpu(), torch.tensor(cut.sizes, device="cpu").cumsum(0), right=True)
    if (owners.diff() < 0).any():
        return None
    return Cut(tuple(owners.bincount(minlength=peers.count).tolist()), peers)


def _piece(rows: Rows, value: Any, ndim: int) -> Any:
    """Of an operand that is broadcast to `ndim` dimensions, of which the first has the rows."""
    if not isinstance(value, Tensor):
        return value
    spans = value.ndim == ndim and len(value) == rows.cut.total
    return rows.take(value, 0, fill=False) if spans else rows.share(value)


def _skips_rows(x: Any, index: tuple[Any, ...]) -> bool:
    """Whether `index` has plain tensors, all next to each other, and leaves the first dimension where it is."""
    places = [at for at, item in enumerate(index) if isinstance(item, list) or getattr(item, "ndim", 0) > 0]
    if (
        not isinstance(x, AnyPart)
        or x.axis
        or not places
        or any_parts_in(index)
        or places[-1] - places[0] >= len(places)
    ):
        return False
    taken = [item.ndim if getattr(item, "dtype", None) == torch.bool else 1 for item in index[1:] if item is not None]
    return index[0] == slice(None) if isinstance(index[0], slice) else index[0] is ... and sum(taken) < x.ndim


@rule_for("__getitem__")
def _get(func: Any, x: Any, index: Any) -> Any:
    index = index if isinstance(index, tuple) else (index,)
    if not index:
        return NotImplemented
    if _skips_rows(x, index):
        return x.map_piece(lambda piece: piece[index])
    lookup = not isinstance(x, AnyPart) and isinstance(first := index[0], AnyPart) and first.dtype != torch.bool
    if lookup and not any(isinstance(item, Tensor | list) for item in index[1:]):
        rows = Rows(index[0], ())
        return rows.give(rows.share(x)[(index[0].bare(), *index[1:])], index[0].axis)
    if (picks := _find_picks(x, index)) is None:
        return NotImplemented
    return picks.picked.give(picks.source.take(x, 0, fill=False)[picks.index], 0)


@rule_for("__setitem__")
def _set(func: Any, x: Any, index: Any, value: Any) -> Any:
    index = index if isinstance(index, tuple) else (index,)
    if not isinstance(x, AnyPart) or not index:
        return NotImplemented
    first = index[0]
    is_number = not isinstance(value, Tensor) or not value.ndim
    if len(index) == 1 and is_number and isinstance(first, Tensor) and first.dtype == torch.bool and first.ndim:
        x.masked_fill_(first[(..., *[None] * (x.ndim - first.ndim))], value)
        return None
    if _skips_rows(x, index):
        source = picked = Rows(x, value)
    elif (picks := _find_picks(x, index)) is not None:
        source, picked, index = picks.source, picks.picked, picks.index
    else:
        return NotImplemented
    piece = x.bare().clone()
    piece[index] = _piece(picked, value, piece.detach()[index].ndim)
    x.copy_(source.give(piece, 0))
    return None


@rule_for("masked_select")
def _masked_select(func: Any, input: Tensor, mask: Tensor) -> Any:
    return _get(func, input, mask) if input.shape == mask.shape else NotImplemented


@rule_for("index_select")
def _index_select(func: Any, input: Tensor, dim: int, index: Tensor) -> Any:
    return _get(func, input, index) if dim == 0 and index.ndim == 1 else NotImplemented


@rule_for("index_add index_add_")
def _index_add(func: Any, input: Any, dim: int, index: Tensor, source: Tensor, **named: Any) -> Any:
    if not isinstance(input, AnyPart) or dim != 0 or "out" in named or (picks := _find_picks(input, (index,))) is None:
        return NotImplemented
    added = input.bare().index_add(0, picks.index[0], picks.picked.take(source, 0, fill=False), **named)
    result = picks.source.give(added, 0)
    return input.copy_(result) if func is Tensor.index_add_ else result


@rule_for("nonzero")
def _nonzero(func: Any, input: Any, *, as_tuple: bool = False, **named: Any) -> Any:
    if not isinstance(input, AnyPart) or _is_not_by_rows(input) or named:
        return NotImplemented
    input.note(Crossing.MOVES, "nonzero")
    found = input.piece.nonzero()
    found[:, 0] += input.cut.start
    peers = input.cut.peers
    result = AnyPart(found, 0, Cut(peers.exchange(len(found), "nonzero"), peers), input.watch)
    return result.unbind(1) if as_tuple else result


@rule_for("where")
def _where(func: Any, *args: Any, **kwargs: Any) -> Any:
    return _nonzero(func, args[0], as_tuple=True) if len(args) == 1 and not kwargs else NotImplemented
