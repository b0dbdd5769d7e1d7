"""Where the boxes of a checkpoint's tensors are, in the manifest's words. Tensors that are cut alike share a layout."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from equishard.checkpoint.lazy import Boxes

Row = Sequence[int]
"""One box: the number of its file, then its offset, then its shape."""


class Layout:
    """The boxes of one tensor, or of many."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows

    @functools.cached_property
    def _table(self) -> np.ndarray:
        return np.array(self._rows or np.zeros((0, 1)), np.int64)

    @property
    def files(self) -> np.ndarray:
        return self._table[:, 0]

    @functools.cached_property
    def boxes(self) -> Boxes:
        return Boxes(*np.split(self._table[:, 1:], 2, axis=1))


def from_version_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """The `files`, `tensors` and `layouts` of version 2, from a manifest that lists every box of every tensor.

    In the place of its header's checksum, each file has those of its boxes, by key and offset.
    """
    numbers = {name: number for number, name in enumerate(manifest["files"])}
    files: list[list[Any]] = [[name, size, {}] for name, size in manifest["files"].items()]
    tensors, layouts = {}, list[Any]()
    for key, entry in manifest["tensors"].items():
        tensors[key] = {"shape": entry["shape"], "dtype": entry["dtype"], "layout": len(layouts)}
        layouts.append([[numbers[box["file"]], *box["offset"], *box["shape"]] for box in entry["boxes"]])
        for box in entry["boxes"]:
            files[numbers[box["file"]]][2][key, tuple(box["offset"])] = box["crc32"]
    return {"files": files, "tensors": tensors, "layouts": layouts}
