"""Describes which elements of a tensor a rank holds.

A tensor is sharded twice. Tensor parallelism keeps some index ranges of one dimension (a `Placement`), which gives the
*local* tensor. ZeRO then keeps a contiguous range of the flattened local tensor. The result is a few rectangular boxes
of the full tensor (`parts`), and norms, checkpoints and resharding need only those.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Shape = tuple[int, ...]


def split(count: int, parts: int) -> list[range]:
    """Split `range(count)` into `parts` ranges whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(count, parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(edges)]


@dataclass(frozen=True)
class Box:
    """A rectangular part of a tensor.

    Args:
        offset: the first index in each dimension.
        shape: the length in each dimension.
    """

    offset: Shape
    shape: Shape

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Box":
        """The box that covers a whole tensor of `shape`."""
        return cls((0,) * len(shape), tuple(shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def slices(self, within: "Box | None" = None) -> tuple[slice, ...]:
        """The index of this box in the whole tensor, or in a tensor that holds only `within`."""
        origin = within.offset if within else (0,) * len(self.shape)
        return tuple(slice(o - z, o - z + n) for o, n, z in zip(self.offset, self.shape, origin, strict=True))

    def intersect(self, other: "Box") -> "Box | None":
        """The elements in common with `other`, or None if there are none."""
        pairs = list(zip(self.slices(), other.slices(), strict=True))
        offset = tuple(max(a.start, b.start) for a, b in pairs)
        shape = tuple(min(a.stop, b.stop) - start for (a, b), start in zip(pairs, offset, strict=True))
        return Box(offset, shape) if all(n > 0 for n in shape) else None

    def along(self, dim: int, start: int, length: int) -> "Box":
        """A copy of this box with a new `start` and `length` in dimension `dim`."""
        return Box(
            (*self.offset[:dim], start, *self.offset[dim + 1 :]), (*self.shape[:dim], length, *self.shape[dim + 1 :])
        )


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Elements `start` to `stop` in row-major order, as at most 2 × dimensions − 1 boxes, in that order."""
    if start >= stop:
        return
    if not shape:
        yield Box((), ())
        return
    row = math.prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        rows = 0 if inside else (stop - start) // row
        if rows:
            yield Box.whole(shape).along(0, index, rows)
            start += rows * row
        else:
            end = min(stop - index * row, row)
            for box in flat_boxes(shape[1:], inside, end):
                yield Box((index, *box.offset), (1, *box.shape))
            start = index * row + end


@dataclass(frozen=True)
class Placement:
    """Tensor rank r holds the indices `ranges[r]` of dimension `dim`, joined in that order. Ranks may overlap."""

    dim: int
    ranges: tuple[tuple[range, ...], ...]

    def local_shape(self, shape: Shape, rank: int) -> Shape:
        return Box.whole(shape).along(self.dim, 0, sum(map(len, self.ranges[rank]))).shape

    def segments(self, rank: int) -> Iterator[tuple[int, range, list[int]]]:
        """Cut `rank`'s indices where the ranks holding them change. Yields (local start, full indices, holders)."""
        edges = sorted({edge for held in self.ranges for run in held for edge in (run.start, run.stop)})
        local = 0
        for run in self.ranges[rank]:
            for start, stop in itertools.pairwise(edge for edge in edges if run.start <= edge <= run.stop):
                holders = [r for r, held in enumerate(self.ranges) if any(start in other for other in held)]
                yield local, range(start, stop), holders
                local += stop - start


@dataclass(frozen=True)
class Part:
    """One box of a rank's shard: `local` is its place in the local tensor, and `box` its place in the full one.

    If several tensor ranks hold a copy, exactly one has `first` set. That rank counts the box in norms and saves it.
    """

    local: Box
    box: Box
    first: bool

    def shifted(self, rows: int) -> "Part":
        """This part, where the full tensor has `rows` more entries before it in its first dimension."""
        return Part(self.local, self.box.along(0, self.box.offset[0] + rows, self.box.shape[0]), self.first)


def parts(shape: Shape, placement: Placement | None, rank: int, run: range | None = None) -> list[Part]:
    """The boxes in the flat range `run` (default: all) of `rank`'s local tensor. No placement means replicated."""
    local_shape = placement.local_shape(shape, rank) if placement else shape
    run = range(math.prod(local_shape)) if run is None else run
    boxes = list(flat_boxes(local_shape, run.start, run.stop))
    if placement is None:
        return [Part(box, box, rank == 0) for box in boxes]
    found, dim = [], placement.dim
    for start, indices, holders in placement.segments(rank):
        slab = Box.whole(local_shape).along(dim, start, len(indices))
        for local in filter(None, map(slab.intersect, boxes)):
            box = local.along(dim, indices.start + local.offset[dim] - start, local.shape[dim])
            found.append(Part(local, box, holders[0] == rank))
    return found


ALIGNMENT = 8
"""Packed tensors and shards start at multiples of this many elements: matmul kernels want 16 bytes."""


def pack(sizes: Sequence[int], shards: int) -> tuple[list[int], int]:
    """Concatenate tensors of `sizes`. Returns their offsets, and the total size padded to divide into `shards`."""
    offsets = [0, *itertools.accumulate(-(-size // ALIGNMENT) * ALIGNMENT for size in sizes)]
    multiple = ALIGNMENT * shards
    return offsets[:-1], max(-(-offsets[-1] // multiple), 1) * multiple


@dataclass(frozen=True)
class Heads:
    """The attention heads of one rank.

    `expand` lists the rank's KV heads (numbered from its first one), repeated so that each entry serves the same number
    of query heads. There are repeats only if the rank holds part of a KV head's query group.
    """

    query: range
    key_value: range
    expand: tuple[int, ...]


def split_heads(query: int, key_value: int, ranks: int) -> list[Heads]:
    """Split the query heads as evenly as possible. Each rank also gets the KV heads that its queries read."""
    group, found = query // key_value, []
    for heads in split(query, ranks):
        read = [head // group for head in heads]
        held = range(read[0], read[-1] + 1) if read else range(0)
        even = math.gcd(*(read.count(head) for head in held)) or 1
        found.append(Heads(heads, held, tuple(head - held.start for head in read[::even])))
    return found


def halves_of_heads(query: int, key_value: int, ranks: int) -> Literal["keys too", "queries"] | None:
    """How the heads can be halved so that each half splits evenly over `ranks`.

    "keys too" takes half of the KV heads with their queries. "queries" takes half of each KV head's queries.
    """
    if ranks == 1 or query % (2 * ranks):
        return None
    if key_value % (2 * ranks) == 0:
        return "keys too"
    return "queries" if query // key_value % 2 == 0 else None
