"""How a dimension is cut, and how a piece reaches the others."""

import itertools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World
from equishard.errors import EquishardError
from equishard.layout import split

_ACROSS = "an operation on the whole batch (for this rank's rows alone, use backend.local)"


class Peers:
    """The data ranks, of which each holds one piece. Every method that names an `operation` is collective.

    Attributes:
        by_tokens: True for the sequence ranks and their chunks, which `sequence/peers.py` has.
        rules: for torch functions. They are tried before the general ones.
        count: the number of pieces.
        index: the number of this rank's piece.
        own_shapes: True if the ranks' pieces may differ in their other dimensions too.
        by_documents: True if they cut one packed row, between its documents.
        crossings: how many operations have needed the other pieces.
        place: names the innermost module that is running on parts.
    """

    in_turns = False
    by_tokens = False
    rules: Mapping[Any, Callable[..., Any]] = MappingProxyType({})

    def __init__(self, world: World, own_shapes: bool = False, by_documents: bool = False) -> None:
        self.world = world
        self.group = world.sequence if self.by_tokens else world.data_ranks
        self.count = self.group.size
        self.index = self.group.rank
        self.own_shapes = own_shapes
        self.by_documents = by_documents
        self.crossings = 0
        self.place: Hashable = None

    def __eq__(self, other: object) -> bool:
        """Models on the same mesh share their process groups, and so their peers."""
        return type(other) is Peers and type(self) is Peers and other.group.host is self.group.host

    def __hash__(self) -> int:
        return self.count

    def even(self, total: int) -> "Cut":
        return Cut(tuple(map(len, split(total, self.count))), self)

    def add_up(self, term: Tensor, operation: str) -> Tensor:
        """The sum of each piece's `term`."""
        self._meet(operation, term.shape, term.dtype)
        total = _with_memory(term).clone(memory_format=torch.contiguous_format)
        self.group.all_reduce(total).wait()
        return total

    def join(self, piece: Tensor, dim: int, sizes: tuple[int, ...], operation: str) -> Tensor:
        """All pieces, in their order."""
        self._meet(operation, (piece.shape[:dim], piece.shape[dim + 1 :], sizes), piece.dtype)
        piece = _with_memory(piece)
        if self.group.size == 1:
            return piece.clone()
        if not max(sizes) * math.prod(piece.shape[:dim] + piece.shape[dim + 1 :]):
            return piece.new_empty(*piece.shape[:dim], sum(sizes), *piece.shape[dim + 1 :])
        return collectives.join(piece, dim, self.group, sizes)

    def exchange(self, number: int, operation: str) -> tuple[int, ...]:
        """Each piece's `number`."""
        self.crossings += 1
        return tuple(map(int, self.world.notes_of_data_ranks(_ACROSS, str(number))))

    def mean_over_ranks(self, tensor: Tensor) -> Tensor:
        """Of a gradient, over the ranks of this moment."""
        return Peers.add_up(self, tensor, "a gradient") / self.group.size

    def after_crossing(self, result: Any) -> Any:
        """The result of a torch function that needed the other pieces."""
        return result

    def for_product(self, part: Any) -> Tensor | None:
        """All of a `part` by which each piece is multiplied, differentiably. None leaves it to a gather."""
        return None

    def note_made(self, part: Tensor) -> None:
        """Each new part of this cut passes here."""

    def require_ranks(self, operation: str) -> None:
        """For an operation that needs all pieces at the same time."""

    def pieces_in_memory(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        """Of `sizes`, those of the pieces that the ranks hold at this moment."""
        return sizes

    def _meet(self, operation: str, shape: object, dtype: torch.dtype) -> None:
        self.crossings += 1
        if self.group.size == 1:
            return
        notes = self.world.notes_of_data_ranks(_ACROSS, digest((operation, shape, dtype)))
        if len(set(notes)) > 1:
            raise EquishardError(
                f"The data ranks reached different operations on the whole batch, or had different shapes in one; "
                f"this rank reached {operation}. Every rank must run the same code on rows of one shape. For this "
                "rank's rows alone, use backend.local."
            )


def _with_memory(piece: Any) -> Tensor:
    """A piece of the rows may itself be cut by tokens."""
    return piece.values_of_whole() if hasattr(piece, "values_of_whole") else piece


@dataclass(frozen=True)
class Cut:
    """The length of each piece of a dimension, and where the pieces are.

    Attributes:
        repeats: the dimension is this many runs that are each cut so, as when [rows, cut tokens] is flattened.
        parent: the cut of the dimension of which this is a slice.
    """

    sizes: tuple[int, ...]
    peers: Peers
    repeats: int = 1
    parent: "Cut | None" = field(default=None, compare=False)

    @property
    def size(self) -> int:
        return self.sizes[self.peers.index] * self.repeats

    @property
    def start(self) -> int:
        """In a run."""
        return sum(self.sizes[: self.peers.index])

    @property
    def total(self) -> int:
        return sum(self.sizes) * self.repeats

    def own(self, whole: Tensor, dim: int) -> Tensor:
        if self.repeats == 1:
            return whole.narrow(dim, self.start, self.size)
        runs = whole.unflatten(dim, (self.repeats, sum(self.sizes)))
        return runs.narrow(dim + 1, self.start, self.size // self.repeats).flatten(dim, dim + 1)

    def join(self, piece: Tensor, dim: int, operation: str) -> Tensor:
        """The inverse of `own`."""
        if self.repeats == 1:
            return self.peers.join(piece, dim, self.sizes, operation)
        runs = piece.unflatten(dim, (self.repeats, self.size // self.repeats))
        return self.peers.join(runs, dim + 1, self.sizes, operation).flatten(dim, dim + 1)

    def resized(self, size_of: Callable[[int], int]) -> "Cut":
        sizes = tuple(map(size_of, self.sizes))
        return self if sizes == self.sizes else Cut(sizes, self.peers, self.repeats)

    def sliced(self, start: int, stop: int) -> "Cut":
        edges = [min(max(edge, start), stop) for edge in itertools.accumulate(self.sizes, initial=0)]
        return Cut(tuple(end - begin for begin, end in itertools.pairwise(edges)), self.peers, parent=self)

    def scaled(self, numerator: int, denominator: int) -> "Cut | None":
        """The cut of a dimension that is so many times as long. None if a piece would end inside an entry."""
        if not denominator or any(size * numerator % denominator for size in self.sizes):
            return None
        return self.resized(lambda size: size * numerator // denominator)

    def is_multiple_of(self, other: "Cut") -> bool:
        """Whether both cut the same rows, such as [rows × tokens] and [rows]. The factor may be a fraction."""
        return bool(self.total) and other.scaled(self.total, other.total) == self
