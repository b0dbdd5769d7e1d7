"""Micro-batches as a cut: the other pieces run earlier or later.

An operation across them cannot wait for its other terms. So the batch first runs without gradients, and each such
operation records its term. Every later pass gets the totals, and so computes the whole batch's values. That is exact
as long as no total with a gradient flows back into the rows, which a `Total` notices.
"""

import collections
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.comm.collectives import scale_gradient
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts.cut import Peers
from equishard.backends.torch.parts.part import Part, Wrapper
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError


class Coupled(BaseException):
    """The micro-batches need each other at the same time. It is no `Exception`, so that users' handlers let it pass."""


class Waiting(BaseException):
    """A micro-batch needs a value that the others have yet to give. The next pass will have it."""


@dataclass
class _Record:
    """One operation across the micro-batches."""

    operation: str
    terms: dict[int, Any] = field(default_factory=dict)
    total: Any = None


class Turns:
    """The micro-batches of one batch.

    Attributes:
        counting: True in the passes that record. False in the last one, which may have gradients.
        over: True once the batch is done.
    """

    def __init__(self, world: World, count: int) -> None:
        self.world = world
        self.count = count
        self.counting = True
        self.over = False
        self.records: dict[Hashable, _Record] = {}

    def turn(self, number: int, stage: int) -> "Turn":
        """For one pass of one micro-batch through one stage."""
        return Turn(self, number, stage)


class InTurns(Peers):
    """Ranks that each have `each` pieces, and hold those of `number`. The pieces are ordered by rank first."""

    in_turns = True

    def __init__(self, world: World, each: int, number: int) -> None:
        super().__init__(world)
        self.each = each
        self.number = number
        self.count = each * self.group.size
        self.index = self.group.rank * each + number

    def pieces_in_memory(self, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
        return sizes[self.number :: self.each]

    def join_held(self, piece: Tensor, dim: int, sizes: tuple[int, ...], operation: str) -> tuple[Tensor, ...]:
        """The pieces that the ranks hold now."""
        held = self.pieces_in_memory(sizes)
        return Peers.join(self, piece, dim, held, operation).split(held, dim)

    def join_gradient(self, piece: Tensor, dim: int, sizes: tuple[int, ...], operation: str) -> Tensor:
        """With zeros for the other turns, which add their entries themselves."""
        held = self.join_held(piece, dim, sizes, operation)
        whole = held[0].new_zeros(*piece.shape[:dim], sum(sizes), *piece.shape[dim + 1 :])
        for place, values in zip(self.pieces_in_memory(whole.split(sizes, dim)), held, strict=True):
            place.copy_(values)
        return whole


class Turn(InTurns):
    """The data ranks, while they hold one micro-batch."""

    def __init__(self, turns: Turns, number: int, stage: int) -> None:
        super().__init__(turns.world, turns.count, number)
        self.turns = turns
        self.stage = stage
        self._operations = collections.Counter[Hashable]()  # by place, since a module may run bare in a later pass
        self._replayed: list[tuple[Tensor, Tensor]] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and (other.turns, other.number) == (self.turns, self.number)

    def __hash__(self) -> int:
        return self.number

    def add_up(self, term: Tensor, operation: str) -> Tensor:
        own = super().add_up(term, operation)
        if torch_compat.backward_pass() is not None:
            return self._in_backward(own)
        if torch_compat.in_autograd_function():
            self.require_ranks(f"{operation} in an autograd function")
        total, final = self._record(operation, own, lambda terms: torch.stack(terms).sum(0, dtype=own.dtype))
        if self.turns.counting:
            return Total(total.clone(), final) if not final or total.is_floating_point() else total.clone()
        self._replayed.append((own, total))
        return total.clone()

    def join(self, piece: Tensor, dim: int, sizes: tuple[int, ...], operation: str) -> Tensor:
        if torch_compat.backward_pass() is not None:
            return self.join_gradient(piece, dim, sizes, operation)
        if piece.is_floating_point() or piece.is_complex():
            self.require_ranks(operation)
        own = self.join_held(piece, dim, sizes, operation)
        return self._final(operation, own, lambda terms: torch.cat(_by_rank(terms), dim)).clone()

    def exchange(self, number: int, operation: str) -> tuple[int, ...]:
        return self._final(operation, super().exchange(number, operation), _by_rank)

    def after_crossing(self, result: Any) -> Any:
        """Each micro-batch starts backward with its share of the loss, so that a term without rows counts once."""
        if self.turns.counting or not torch.is_grad_enabled():
            return result

        def unshared(tensor: Tensor) -> Tensor:
            if type(tensor) is Part or not tensor.requires_grad:
                return tensor
            return scale_gradient(tensor, self.turns.count)

        return map_tensors(unshared, result)

    def require_ranks(self, operation: str) -> None:
        if self.turns.counting and not self.turns.over:
            raise Coupled(operation)
        self._refuse(operation)

    def _record(self, operation: str, term: Any, combine: Callable[[list[Any]], Any]) -> tuple[Any, bool]:
        """The total, and whether it has all terms. Until then, `term` stands for it."""
        turns = self.turns
        self._operations[self.place] += 1
        key = self.stage, self.place, self._operations[self.place]
        record = turns.records.setdefault(key, _Record(operation))
        if turns.over or record.operation != operation or (record.total is None and not turns.counting):
            self._refuse(operation)
        if record.total is not None:
            return record.total, True
        record.terms[self.number] = term
        if len(record.terms) == turns.count:  # for the next pass: in this one, all micro-batches take the same path
            record.total = combine([record.terms[number] for number in range(turns.count)])
        return term, False

    def _final(self, operation: str, term: Any, combine: Callable[[list[Any]], Any]) -> Any:
        total, final = self._record(operation, term, combine)
        if not final:
            raise Waiting
        return total

    def _in_backward(self, own: Tensor) -> Tensor:
        """A gradient adds up over the turns by itself. A forward that a checkpoint runs again needs its total."""
        if not torch.is_grad_enabled():
            return own
        same = (total for term, total in self._replayed if term.shape == own.shape and torch.equal(term, own))
        return next(same, own).clone()

    def _refuse(self, operation: str) -> None:
        why = "is over" if self.turns.over else "ran without gradients, which had no such operation"
        raise EquishardError(
            f"{operation} needs all rows of a tensor that holds one micro-batch, and the pass that {why}. Use "
            "backend.local(x) for the rows at hand, or Plan(microbatches=1)."
        )


class Rehearsal(Peers):
    """The data ranks, with one micro-batch as if it were the batch. It ends where a module computes with all rows.

    That module would otherwise get statistics of the wrong rows, and might write them into its weights.
    """

    def __eq__(self, other: object) -> bool:
        return other is self

    def __hash__(self) -> int:
        return id(self)

    def add_up(self, term: Tensor, operation: str) -> Tensor:
        if term.is_floating_point():
            raise Coupled(operation)
        return super().add_up(term, operation)

    def require_ranks(self, operation: str) -> None:
        raise Coupled(operation)


class Sealed(Peers):
    """Stands for `peers` in a trial, which ends at the first operation across the cut."""

    def __init__(self, peers: Peers) -> None:
        super().__init__(peers.world)
        self.peers = peers
        self.count = peers.count
        self.index = peers.index

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and other.peers == self.peers

    def __hash__(self) -> int:
        return self.count

    def exchange(self, number: int, operation: str) -> tuple[int, ...]:
        self._meet(operation, (), torch.int64)
        return ()

    def require_ranks(self, operation: str) -> None:
        raise Coupled(operation)

    def pieces_in_memory(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return self.peers.pieces_in_memory(sizes)

    def _meet(self, operation: str, shape: object, dtype: torch.dtype) -> None:
        raise Coupled(operation)


class Total(Wrapper):
    """What was computed from a sum over the micro-batches, while they count. Until it is `final`, it lacks terms."""

    plain: Tensor
    final: bool

    def __new__(cls, values: Tensor, final: bool) -> "Total":
        total = torch_compat.make_wrapper(cls, values, values.shape, values.stride())
        total.plain = values
        total.final = final
        return total

    def values_of_whole(self) -> Tensor:
        if not self.final:
            raise Waiting
        return self.plain

    def beside_parts(self) -> Tensor:
        if self.is_floating_point():
            raise Coupled("a sum over the batch that goes back into its rows")
        return self.values_of_whole()

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with torch_compat.unguarded():
            if Part in types:
                given, named = map_tensors(Total.beside_parts, (args, kwargs), Total)
                return op(*given, **named)
            final = all(total.final for total in tensors_in((args, kwargs)) if isinstance(total, Total))
            written = torch_compat.written_by(op, args, kwargs)
            if any(
                isinstance(tensor, torch.nn.Parameter) or (tensor.ndim and type(tensor) is Tensor) for tensor in written
            ):
                raise Coupled("a sum over the batch that is written into another tensor")
            leaves = any(not isinstance(tensor, Total) for tensor in written) or torch_compat.reads_values(op)
            if leaves and not final:
                raise Waiting
            given, named = map_tensors(lambda total: total.plain, (args, kwargs), Total)
            result = op(*given, **named)
            for tensor in written:
                if isinstance(tensor, Total):
                    tensor.final = final
            if written:
                return written[0] if isinstance(result, Tensor) else result
            return map_tensors(lambda values: _followed(values, final), result)


def _by_rank(terms: list[tuple[Any, ...]]) -> tuple[Any, ...]:
    """From each micro-batch's entry for each rank, to the order of the pieces."""
    return tuple(entry for own in zip(*terms, strict=True) for entry in own)


def _followed(values: Tensor, final: bool) -> Tensor:
    """A final count has no gradient, and so needs no more watching."""
    return values if final and not values.is_floating_point() else Total(values, final)
