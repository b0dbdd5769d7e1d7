"""Hands out ranges of a long stretch of bytes, such as a slab of pinned memory or a file."""

import bisect

_ALIGNMENT = 512


def aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class Ranges:
    """The first free range that is large enough is taken. Neighbours that are free join up."""

    def __init__(self, size: int) -> None:
        self._free = [(0, size)]

    def take(self, size: int) -> int | None:
        """The start of `size` bytes, or None if there are none."""
        for index, (start, stop) in enumerate(self._free):
            if stop - start >= size:
                self._free[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        return None

    def give_back(self, start: int, size: int) -> None:
        stop, first = start + size, bisect.bisect(self._free, (start,))
        last = first
        if first and self._free[first - 1][1] == start:
            first -= 1
            start = self._free[first][0]
        if last < len(self._free) and self._free[last][0] == stop:
            stop = self._free[last][1]
            last += 1
        self._free[first:last] = [(start, stop)]
