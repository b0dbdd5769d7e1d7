"""Checks by its values whether a module that moves rows, as routing does, keeps them apart."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Part, parts_in
from equishard.backends.torch.parts.part import piece_of
from equishard.backends.torch.runtime.bare import Bare
from equishard.backends.torch.runtime.verdicts import Verdict
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.randomness import fingerprint, seeded
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.utils.trials import Failure, attempt


class _Place(NamedTuple):
    """Of a piece of `size` rows in the crowd. It starts at a prime, so no pattern such as `row % 2` is in step."""

    start: int
    size: int

    @staticmethod
    def of(size: int) -> "_Place":
        starts = itertools.count(max(2 * size + 1, 5))
        return _Place(next(n for n in starts if all(n % d for d in range(2, math.isqrt(n) + 1))), size)

    @property
    def total(self) -> int:
        return self.start + 2 * self.size


@torch.no_grad()
def try_rows(module: nn.Module, run: Callable[..., Any], inputs: Any, world: World, real: Any = None) -> Verdict | str:
    """The verdict, or why the module cannot run bare. Collective. `real` is its result on parts, if it has one.

    The module runs on the bare piece, and on the piece in a crowd of other rows. The first of those all repeat one
    token, and so fill any capacity that the piece's own tokens would need.
    """
    lead = parts_in(inputs)[0]
    bare = Bare(lead, world, lead.watch)
    pieces = bare.take(inputs)
    place = _Place.of(math.gcd(*(bare.take(part).shape[part.axis] for part in parts_in(inputs))))
    crowd = map_tensors(lambda tensor: _crowd(bare.take(tensor), tensor.axis, place), inputs, Part)

    def results(given: Any, training: bool) -> tuple[list[Tensor], bool]:
        args, kwargs = map_tensors(Tensor.clone, given)
        with ModuleState(module).restored(), bare.running(draws=False), seeded(0, world.device):
            before = fingerprint(world.device)
            for inner in () if training else module.modules():
                inner.training = False
            return tensors_in(run(*args, **kwargs)), fingerprint(world.device) != before

    first = attempt("a run on this rank's rows", results, pieces, True)
    draws = "True" in world.control.meet("a trial of a module", str(not isinstance(first, Failure) and first[1]))
    alone = attempt("a run without dropout", results, pieces, False) if draws else first
    crowded = attempt("a run among other rows", results, crowd, not draws)
    compares = real is not None and not draws and lead.cut.peers.group.size > 1
    axes = _find_axes(alone, crowded, tensors_in(real) if compares else None, place)
    if why := _agree(world, axes if isinstance(axes, str) else None, axes):
        return why
    assert not isinstance(axes, str) and not isinstance(alone, Failure)
    if compares and (why := _agree(world, _compare_with_real(alone[0], tensors_in(real), axes, bare))):
        return why
    sizes = lead.cut.sizes if "True" in world.control.meet("a trial", str(isinstance(crowded, Failure))) else None
    return Verdict("bare", axes=axes, draws=draws, sizes=sizes, by_values=True)


def _crowd(piece: Tensor, axis: int, place: _Place) -> Tensor:
    rows = piece.movedim(axis, 0)
    if rows.is_floating_point():
        skewed = rows[(0,) * max(rows.ndim - 1, 1)].expand_as(rows)
        varied = 0.5 * rows + 0.25
    else:
        skewed = rows[0].expand_as(rows)
        varied = rows.flip(-1)
    before = torch.cat([skewed, *[varied] * (place.start // place.size)])[: place.start * len(rows) // place.size]
    return torch.cat([before, rows, varied]).movedim(0, axis)


def _find_axes(alone: Any, crowded: Any, real: list[Tensor] | None, place: _Place) -> tuple[int | None, ...] | str:
    if isinstance(alone, Failure):
        return alone.why
    if isinstance(crowded, Failure) and real is None:
        return crowded.why
    others = real if isinstance(crowded, Failure) else crowded[0]
    if others is None or not alone[0] or len(others) != len(alone[0]):
        return "its results are no tensors, or differ in number"
    axes = []
    for own, other in zip(alone[0], others, strict=True):
        longer = [dim for dim in range(own.ndim) if own.ndim != other.ndim or own.shape[dim] != other.shape[dim]]
        if len(longer) > 1:
            return "a result has the rows in more than one dimension"
        axis = longer[0] if longer else None
        axes.append(axis)
        if isinstance(crowded, Failure) or alone[1]:  # only the shapes can be compared
            continue
        if axis is not None and other.shape[axis] * place.size != own.shape[axis] * place.total:
            return "a result does not grow with the rows"
        if axis is not None:
            other = other.narrow(axis, own.shape[axis] * place.start // place.size, own.shape[axis])
        if _differs(own, other):
            return "other rows change its results"
    return tuple(axes)


def _compare_with_real(alone: list[Tensor], real: list[Tensor], axes: Any, bare: Bare) -> str | None:
    why = None
    for own, whole, axis in zip(alone, real, axes, strict=True):
        if axis is not None:
            cut = bare.cut.scaled(whole.shape[axis], bare.cut.total)
            if cut is None:
                return "a result does not grow with the rows"
            with torch_compat.unguarded():
                whole = piece_of(cut, axis)(whole)
        if not bare.is_filler and (type(whole) is Part or _differs(own, whole)):
            why = "other rows change its results"
    return why


def _differs(a: Tensor, b: Tensor) -> bool:
    if a.shape != b.shape or not a.is_floating_point():
        return a.shape != b.shape or not torch.equal(a, b)
    tolerance = {8: 1e-6, 4: 1e-3}.get(a.itemsize, 2**-5)  # a product's rounding depends on its number of rows
    a, b = (tensor.double().nan_to_num(0, 0, 0) for tensor in (a, b))
    return bool(a.numel()) and bool((a - b).abs().max() > tolerance * a.abs().max())


def _agree(world: World, why: str | None, found: Any = None) -> str | None:
    notes = world.control.meet("a trial of a module", "no" if why else digest(found))
    if "no" in notes:
        return next(filter(None, world.all.exchange(why)))
    return "its results have other shapes on other ranks" if len(set(notes)) > 1 else None
