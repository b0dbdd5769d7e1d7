"""Slices and concatenations along cut tokens, as in joint attention over text and image. No token changes its rank."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.parts.cut import Cut
from equishard.backends.torch.parts.part import AnyPart

aten = torch.ops.aten


def _narrow(x: AnyPart, start: int, stop: int) -> AnyPart:
    cut = x.cut.sliced(start, stop)
    return AnyPart(x.piece.narrow(x.axis, _offset(x.cut, start), cut.size), x.axis, cut)


def _offset(cut: Cut, start: int) -> int:
    """Where this rank's piece of a slice from `start` begins, in its piece of the whole."""
    return min(max(start - cut.start, 0), cut.size)


def _slice(x: AnyPart, named: dict[str, Any]) -> Any:
    start, stop, step = slice(named["start"], named["end"], named["step"]).indices(x.cut.total)
    return _narrow(x, start, stop) if step == 1 and stop - start > 1 else NotImplemented


def slice_backward(grad: AnyPart, length: int, start: int, end: int, step: int) -> Any:
    start, stop, step = slice(start, end, step).indices(length)
    cut = grad.cut.parent
    if cut is None or step != 1 or cut.total != length or cut.sliced(start, stop) != grad.cut:
        return NotImplemented
    before = _offset(cut, start)
    pads = (*(0, 0) * (grad.ndim - 1 - grad.axis), before, cut.size - before - grad.cut.size)
    return AnyPart(F.pad(grad.piece, pads), grad.axis, cut)


def _split(x: AnyPart, named: dict[str, Any]) -> Any:
    sizes = named.get("split_sizes") or [min(named["split_size"], x.cut.total - at) for at in _starts(x, named)]
    if sum(sizes) != x.cut.total or min(sizes) < 2:
        return NotImplemented
    return [_narrow(x, start, stop) for start, stop in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _starts(x: AnyPart, named: dict[str, Any]) -> range:
    return range(0, x.cut.total, named["split_size"])


def _cat(lead: AnyPart, named: dict[str, Any]) -> Any:
    """A plain tensor goes to the piece that has the tokens before it."""
    axis, peers = lead.axis, lead.cut.peers
    tensors: Sequence[Tensor] = [tensor for tensor in named["tensors"] if tensor.shape != (0,)]
    sizes = [0] * peers.count
    pieces = []
    last = 0  # the latest piece that has tokens
    for tensor in tensors:
        if isinstance(tensor, AnyPart):
            cut = tensor.cut
            if (tensor.axis, cut.peers, cut.repeats) != (axis, peers, 1) or any(cut.sizes[:last]):
                return NotImplemented
            pieces.append(tensor.piece)
        else:
            cut = Cut(tuple(tensor.shape[axis] * (index == last) for index in range(peers.count)), peers)
            pieces.append(cut.own(tensor, axis))
        sizes = [size + more for size, more in zip(sizes, cut.sizes, strict=True)]
        last = max((index for index, size in enumerate(sizes) if size), default=0)
    return AnyPart(torch.cat(pieces, axis), axis, Cut(tuple(sizes), peers))


RULES: dict[Any, Callable[[AnyPart, dict[str, Any]], Any]] = {
    aten.slice: _slice,
    aten.split: _split,
    aten.split_with_sizes: _split,
    aten.cat: _cat,
}
"""Each takes the first part, and the operator's arguments by name."""
