"""The tensors in a checkpoint's files. A file is opened only when some of it is read or verified."""

import functools
import json
import zlib
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from equishard.checkpoint.contents import CHECKSUMS, MANIFEST, piece_name
from equishard.checkpoint.files import DTYPES, checksum, inside, read_header, read_safetensors, reporting
from equishard.checkpoint.index import Layout
from equishard.checkpoint.lazy import Lazy, assemble
from equishard.errors import EquishardError
from equishard.layout import Box

REMEDY = "Copy the checkpoint again, or use an earlier one."


class Stored:
    """`index` has the manifest's `files`, `tensors` and `layouts`."""

    def __init__(self, folder: Path, index: dict[str, Any]) -> None:
        self.folder = folder
        self.files = index["files"]
        self.entries = index["tensors"]
        self.layouts = list(map(Layout, index["layouts"]))
        self.pieces = functools.cache(lambda file: read_safetensors(self.path(file)))

    def path(self, file: int) -> Path:
        if not 0 <= file < len(self.files):
            raise EquishardError(f"{self.folder / MANIFEST} points outside its list of files. {REMEDY}")
        name, size, _ = self.files[file]
        path = inside(self.folder, name, MANIFEST)
        with reporting(f"read {path}"):
            found = path.stat().st_size
        if found != size:
            raise EquishardError(f"{path} is truncated or altered: it has {found} bytes, not {size}. {REMEDY}")
        return path

    def tensor(self, key: str) -> Lazy:
        entry = self.entries[key]
        shape, dtype, layout = tuple(entry["shape"]), DTYPES[entry["dtype"]], self.layouts[entry["layout"]]

        def fill(box: Box, out: np.ndarray) -> None:
            places = [(layout.boxes[row], int(layout.files[row])) for row in layout.boxes.meeting(box)]
            assemble(shape, dtype, [(place, self._piece(key, place, file)) for place, file in places]).fill(box, out)

        return Lazy(shape, dtype, fill)

    def generators(self, file: int) -> dict[str, Any]:
        """The random-number states in a file's header, by rank and still encoded."""
        self._checksums(file)
        return json.loads(json.loads(read_header(self.path(file))[8:])["__metadata__"]["rng"])

    def verify(self, skipped: str | None, rank: int, ranks: int) -> None:
        """This rank's share of the checks. Together, the ranks check all but the keys that start with `skipped`."""
        kinds = {(entry["layout"], tuple(entry["shape"])): key for key, entry in reversed(self.entries.items())}
        for (layout, shape), key in list(kinds.items())[rank::ranks]:
            if not self.layouts[layout].boxes.tile(shape):
                raise EquishardError(
                    f"The boxes in {self.folder / MANIFEST} do not hold each element of {key} once. {REMEDY}"
                )
            if ((files := self.layouts[layout].files) >= len(self.files)).any() or (files < 0).any():
                self.path(-1)
        # The files' bytes, one after another, are divided evenly. So a rank opens one or two of them.
        edges = np.cumsum([0, *(size for _, size, _ in self.files)])
        start, stop = (int(edges[-1]) * edge // ranks for edge in (rank, rank + 1))
        for file in np.flatnonzero((edges[:-1] < stop) & (start < edges[1:])).tolist():
            self._verify_file(file, range(start - edges[file], stop - edges[file]), skipped)

    def _verify_file(self, file: int, span: range, skipped: str | None) -> None:
        """That it has the boxes that the manifest lists, and the checksums of those that start in `span`."""
        keys = defaultdict(list)
        for key, entry in self.entries.items():
            keys[entry["layout"]].append(key)
        expected = self._checksums(file)
        for number, layout in enumerate(self.layouts):
            for row in np.flatnonzero(layout.files == file).tolist():
                for key in keys[number]:
                    self._piece(key, layout.boxes[row], file)
        position = 0
        for name, piece in self.pieces(file).items():
            is_wanted = position in span and name != CHECKSUMS and not (skipped and name.startswith(skipped))
            if is_wanted and checksum(piece) != expected.get(name):
                key = name.rpartition("@")[0]
                raise EquishardError(f"{self.path(file)} was altered: {key} fails its checksum. {REMEDY}")
            position += piece.nbytes

    def _checksums(self, file: int) -> dict[str, int]:
        """By the name of each piece."""
        pieces, listed = self.pieces(file), self.files[file][2]
        if isinstance(listed, dict):  # of version 1
            return {piece_name(*place): crc for place, crc in listed.items()}
        table = pieces[CHECKSUMS].read().tobytes() if CHECKSUMS in pieces else b""
        if zlib.crc32(table, zlib.crc32(read_header(self.path(file)))) != listed:
            raise EquishardError(f"{self.path(file)} was altered: its index fails its checksum. {REMEDY}")
        names = sorted(pieces.keys() - {CHECKSUMS})
        return dict(zip(names, np.frombuffer(table, "<u4").tolist(), strict=True))

    def _piece(self, key: str, box: Box, file: int) -> Lazy:
        piece = self.pieces(file).get(piece_name(key, box.offset))
        if piece is None or (piece.shape, piece.dtype) != (box.shape, DTYPES[self.entries[key]["dtype"]]):
            raise EquishardError(f"{self.path(file)} does not hold {key} as {MANIFEST} lists it. {REMEDY}")
        return piece
