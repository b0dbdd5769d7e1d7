"""Tensors that are read one box at a time, from our checkpoints, Hugging Face files or DeepSpeed's."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from equishard.errors import EquishardError
from equishard.layout import Box, Shape, flat_boxes

BLOCK = 4 << 20
"""The buffer size for streaming, in bytes."""


@dataclass(frozen=True)
class Lazy:
    """A tensor whose data is read only on request.

    Args:
        shape: the tensor's shape.
        dtype: the tensor's dtype.
        fill: `fill(box, out)` copies one box into the array `out`, converting to its dtype.
    """

    shape: Shape
    dtype: np.dtype
    fill: Callable[[Box, np.ndarray], None]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self, box: Box | None = None, out: np.ndarray | None = None) -> np.ndarray:
        """Read data. This takes the memory of the result and a few MiB.

        Args:
            box: the part to read. Defaults to the whole tensor.
            out: an array of the box's shape to fill, converting to its dtype. Defaults to a new array.
        """
        whole = Box.whole(self.shape)
        box = box or whole
        out = np.empty(box.shape, self.dtype) if out is None else out
        if out.shape != box.shape or (box.size and whole.intersect(box) != box):
            raise ValueError(f"Cannot read {box} of a tensor of shape {self.shape} into shape {out.shape}.")
        if box.size:
            self.fill(box, out)
        return out

    def blocks(self) -> Iterator[np.ndarray]:
        """Every element in row-major order, about `BLOCK` bytes at a time."""
        size, step = math.prod(self.shape), BLOCK // self.dtype.itemsize
        for start in range(0, size, step):
            yield from map(self.read, flat_boxes(self.shape, start, min(start + step, size)))

    def view(self, box: Box, drop: int = 0) -> "Lazy":
        """Return `box` as a tensor of its own, without its first `drop` dimensions, which have length 1."""

        def fill(inner: Box, out: np.ndarray) -> None:
            offset = tuple(a + b for a, b in zip(box.offset, (0,) * drop + inner.offset, strict=True))
            self.fill(Box(offset, (1,) * drop + inner.shape), out[(*(None,) * drop, ...)])

        return Lazy(box.shape[drop:], self.dtype, fill)

    def unsqueeze(self) -> "Lazy":
        """This tensor with a first dimension of length 1."""
        return Lazy(
            (1, *self.shape), self.dtype, lambda box, out: self.fill(Box(box.offset[1:], box.shape[1:]), out[0, ...])
        )


def _at(array: np.ndarray, box: Box, within: Box | None = None) -> np.ndarray:
    return array[box.slices(within) or ...]  # the ellipsis keeps a scalar an array


def as_bytes(array: np.ndarray) -> memoryview:
    """The memory of a contiguous array; a copy of any other."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def in_memory(array: np.ndarray) -> Lazy:
    return Lazy(array.shape, array.dtype, lambda box, out: np.copyto(out, _at(array, box), casting="unsafe"))


def unflatten(flat: Lazy, shape: Shape, strides: Shape | None = None) -> Lazy:
    """The tensor whose elements lie in `flat`, in row-major order or `strides` elements apart."""
    steps = strides or tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    size = flat.dtype.itemsize

    def fill(box: Box, out: np.ndarray) -> None:
        reach = [(n - 1) * step for n, step in zip(box.shape, steps, strict=True)]
        run = Box((sum(o * step for o, step in zip(box.offset, steps, strict=True)),), (sum(reach) + 1,))
        if strides is None and run.size == box.size and out.dtype == flat.dtype and out.flags.c_contiguous:
            flat.read(run, out.reshape(-1))
        elif run.size * size <= BLOCK:
            spread = np.ndarray(box.shape, flat.dtype, flat.read(run).view(np.uint8), 0, [s * size for s in steps])
            np.copyto(out, spread, casting="unsafe")
        else:
            dim = reach.index(max(reach))
            low, half = box.offset[dim], box.shape[dim] // 2
            for part in (box.along(dim, low, half), box.along(dim, low + half, box.shape[dim] - half)):
                fill(part, _at(out, part, box))

    return Lazy(shape, flat.dtype, fill)


def in_file(path: Path, start: int, count: int, dtype: np.dtype) -> Lazy:
    """A flat tensor of `count` elements at byte `start` of a file. It avoids mmap, whose pages stay resident."""

    def fill(box: Box, out: np.ndarray) -> None:
        buffer = out if out.dtype == dtype and out.flags.c_contiguous else np.empty(box.shape, dtype)
        try:
            with path.open("rb") as file:
                file.seek(start + box.offset[0] * dtype.itemsize)
                if file.readinto(as_bytes(buffer)) != buffer.nbytes:
                    raise EquishardError(f"{path} is truncated. Copy or download it again.")
        except OSError as error:
            raise EquishardError(f"Cannot read {path}: {error.strerror}.") from None
        if buffer is not out:
            np.copyto(out, buffer, casting="unsafe")

    return Lazy((count,), dtype, fill)


def assemble(shape: Shape, dtype: np.dtype, pieces: Sequence[tuple[Box, Lazy]]) -> Lazy:
    """The tensor made of `pieces`, which must tile it."""

    def fill(box: Box, out: np.ndarray) -> None:
        for place, piece in pieces:
            if common := place.intersect(box):
                offset = tuple(index.start for index in common.slices(place))
                piece.fill(Box(offset, common.shape), _at(out, common, box))

    return Lazy(shape, dtype, fill)


def concatenate(tensors: Sequence[Lazy], dim: int) -> Lazy:
    """Like `numpy.concatenate`."""
    dim %= len(tensors[0].shape)
    if len({(t.shape[:dim], t.shape[dim + 1 :], len(t.shape)) for t in tensors}) > 1:
        raise ValueError(f"shapes {sorted({t.shape for t in tensors})} do not fit together")
    edges = [0, *itertools.accumulate(t.shape[dim] for t in tensors)]
    pieces = [(Box.whole(t.shape).along(dim, edge, t.shape[dim]), t) for edge, t in zip(edges, tensors, strict=False)]
    return assemble(Box.whole(tensors[0].shape).along(dim, 0, edges[-1]).shape, tensors[0].dtype, pieces)


class Boxes:
    """Many boxes of one tensor, as the arrays `offsets` and `shapes` of [boxes, dimensions]."""

    def __init__(self, offsets: np.ndarray, shapes: np.ndarray) -> None:
        self.offsets = offsets
        self.shapes = shapes

    def __getitem__(self, index: int) -> Box:
        return Box(tuple(self.offsets[index].tolist()), tuple(self.shapes[index].tolist()))

    def meeting(self, box: Box) -> list[int]:
        """The indices of those that have elements of `box`."""
        start = np.array(box.offset, np.int64)
        meets = (self.offsets < start + np.array(box.shape, np.int64)) & (start < self.offsets + self.shapes)
        return np.flatnonzero(meets.all(1)).tolist()

    def tile(self, shape: Shape) -> bool:
        """Whether they hold every element of `shape` exactly once.

        Differencing the count of copies along every dimension leaves ±1 at the corners of each box. The count is 1
        everywhere exactly if all corners inside the tensor cancel but the origin.
        """
        if not len(self.offsets) or not math.prod(shape):
            return not len(self.offsets) and not math.prod(shape)
        if self.offsets.shape[1] != len(shape):
            return False
        ends, limits = self.offsets + self.shapes, np.array(shape, np.int64)
        if (self.offsets < 0).any() or (self.shapes < 1).any() or (ends > limits).any():
            return False
        strides = np.array([math.prod(shape[dim + 1 :]) for dim in range(len(shape))], np.int64)
        corners, signs, boxes = self.offsets @ strides, np.ones(len(ends), np.int64), np.arange(len(ends))
        for dim in range(len(shape)):  # each corner so far has a twin at the box's far side, if that is inside
            inside = ends[boxes, dim] < limits[dim]
            corners = np.concatenate([corners, (corners + self.shapes[boxes, dim] * strides[dim])[inside]])
            signs = np.concatenate([signs, -signs[inside]])
            boxes = np.concatenate([boxes, boxes[inside]])
        places, which = np.unique(corners, return_inverse=True)
        counts = np.bincount(which, signs)
        return bool(places[0] == 0 and counts[0] == 1 and not counts[1:].any())
