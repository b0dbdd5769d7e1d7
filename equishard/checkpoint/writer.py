"""Saving in two steps: every rank writes a `Shard`, then one rank commits them all.

Shard files get fresh names and the manifest is replaced in one rename, so at every moment a folder holds the old
checkpoint or the new one. One process saves with `commit(path, [Shard(0, contents).write(path)])`.
"""

import base64
import contextlib
import json
import os
import re
import secrets
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from equishard.checkpoint.contents import (
    CHECKSUMS,
    FORMAT,
    MANIFEST,
    VERSION,
    Contents,
    Share,
    manifest_checksum,
    piece_name,
)
from equishard.checkpoint.files import (
    Block,
    dtype_code,
    read_json,
    reporting,
    safetensors_blocks,
    sync_folder,
    write_blocks,
    write_json,
)
from equishard.checkpoint.index import Layout, Row
from equishard.checkpoint.lazy import Lazy, in_memory
from equishard.checkpoint.values import encode
from equishard.errors import EquishardError

_OWN_FILE = re.compile(r"rank-\d{5,}-[0-9a-f]{8}\.safetensors|manifest-[0-9a-f]{8}\.tmp")


class Shard:
    """One rank's file of a checkpoint.

    Args:
        rank: the rank that writes it.
        contents: this rank's part of the checkpoint.
        to_array: converts the backend's tensors in `extra`, `rng` and optimizer state to numpy arrays.
    """

    def __init__(
        self, rank: int, contents: Contents[Share], to_array: Callable[[Any], np.ndarray] = np.asarray
    ) -> None:
        self.file = f"rank-{rank:05}-{secrets.token_hex(4)}.safetensors"
        self._rank, self._to_array = rank, to_array
        self._pieces: dict[str, Lazy] = {}
        self._tensors: dict[str, Any] = {}
        self._layouts: dict[tuple[tuple[int, ...], ...], int] = {}  # each list of boxes, with its number
        self._size = self._checksum = 0
        self._generators = {str(owner): encode(one, "rng", self._add_private) for owner, one in contents.rng.items()}
        self._record: dict[str, Any] = {
            "weights": {name: self._add(f"model/{name}", share) for name, share in contents.weights.items()},
            "buffers": {name: self._add(f"model/{name}", share) for name, share in contents.buffers.items()},
            "optimizers": [],
        }
        for index, optimizer in enumerate(contents.optimizers):
            sharded = {
                name: {key: self._add(f"optimizer/{index}/{name}/{key}", share) for key, share in state.items()}
                for name, state in optimizer.sharded.items()
            }
            whole = {
                name: {key: self._encode(value, f"The state {key!r} of {name}") for key, value in state.items()}
                for name, state in optimizer.whole.items()
            }
            groups = self._encode(optimizer.groups, "param_groups") if rank == 0 else None
            self._record["optimizers"].append(
                {"kind": optimizer.kind, "groups": groups, "sharded": sharded, "whole": whole}
            )
        if rank == 0:
            for name in ("aliases", "omitted", "module_state", "loss_scale", "extra"):
                self._record[name] = self._encode(getattr(contents, name), name)
            info = {key: value for key, value in vars(contents.model).items() if value or key != "quantized"}
            self._record["model"] = self._encode(info, "model")

    def snapshot(self) -> None:
        """Copy every tensor to host memory, so that training can go on while `write` runs."""
        self._pieces = {name: in_memory(piece.read()) for name, piece in self._pieces.items()}

    def write(self, path: str | os.PathLike[str]) -> dict[str, Any]:
        """Write the file into the folder `path`, and return `record()`."""
        folder = Path(path)
        try:
            with reporting(f"write {folder / self.file}"):
                folder.mkdir(parents=True, exist_ok=True)
                write_blocks(folder / self.file, self.blocks())
                sync_folder(folder)
        except BaseException:
            self.discard(folder)
            raise
        return self.record()

    def blocks(self) -> Iterator[Block]:
        """The file's bytes, in place of `write`, for another process to write."""
        checksums: dict[str, int] = {}
        names = sorted(self._pieces)

        def table() -> np.ndarray:
            return np.array([checksums[name] for name in names], "<u4").view(np.uint8)

        last = Lazy((4 * len(names),), np.dtype(np.uint8), lambda box, out: in_memory(table()).fill(box, out))
        metadata = {"format": FORMAT, "rng": json.dumps(self._generators)}
        self._size = 0
        for block in safetensors_blocks(self._pieces | {CHECKSUMS: last}, metadata, checksums):
            if not self._size:
                self._checksum = zlib.crc32(block)  # of the header
            self._size += len(block)
            yield block
        self._checksum = zlib.crc32(table().data, self._checksum)
        self._pieces = {}

    def record(self) -> dict[str, Any]:
        """JSON data for `commit`, once the file is written. Most ranks have the same `names`, which is read once."""
        names = zlib.compress(json.dumps(self._record | {"tensors": self._tensors}).encode())
        return {
            "file": [self.file, self._size, self._checksum],
            "rng": list(self._generators),
            "names": base64.b64encode(names).decode(),
            "layouts": list(self._layouts),
        }

    def discard(self, path: str | os.PathLike[str]) -> None:
        """Remove the file from the folder `path`, after a save that was not committed."""
        with contextlib.suppress(OSError):
            (Path(path) / self.file).unlink()

    def _add(self, key: str, share: Share) -> str:
        boxes = []
        for box, data in share.boxes:
            if tuple(data.shape) != box.shape:
                raise ValueError(f"{key}: the data for {box} has shape {data.shape}.")
            if box.size:
                fill = (data if isinstance(data, Lazy) else in_memory(np.asarray(data))).fill
                self._pieces[piece_name(key, box.offset)] = Lazy(box.shape, np.dtype(share.dtype), fill)
                boxes.append((*box.offset, *box.shape))
        layout = self._layouts.setdefault(tuple(boxes), len(self._layouts))
        self._tensors[key] = {"shape": list(share.shape), "dtype": dtype_code(share.dtype, key), "layout": layout}
        return key

    def _add_private(self, item: Any, place: str) -> str:
        """For an array that only this file's header names."""
        key = f"rng/{len(self._pieces)}"
        self._pieces[piece_name(key, ())] = in_memory(self._as_array(item, place))
        return key

    def _as_array(self, item: Any, place: str) -> np.ndarray:
        array = item if isinstance(item, np.ndarray) else self._to_array(item)
        dtype_code(array.dtype, place)
        return array

    def _encode(self, value: Any, where: str) -> Any:
        def store(item: Any, place: str) -> str:
            return self._add(f"value/{self._rank}/{len(self._tensors)}", Share.whole(self._as_array(item, place)))

        return encode(value, where, store)


def make_manifest(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    files_of: dict[str, list[int]] = defaultdict(list)
    for file, record in enumerate(records):
        files_of[record["names"]].append(file)
    kinds = [json.loads(zlib.decompress(base64.b64decode(names))) for names in files_of]
    manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION} | kinds[0]
    for section in ("weights", "buffers"):
        manifest[section] = {key: value for kind in kinds for key, value in kind[section].items()}
    manifest["optimizers"] = _merge_optimizers([kind["optimizers"] for kind in kinds])
    manifest["files"] = [record["file"] for record in records]
    manifest["rng"] = {owner: file for file, record in enumerate(records) for owner in record["rng"]}

    tensors: dict[str, Any] = {}
    sources = defaultdict(list)  # for each key: a kind of rank, and the number that its boxes have there
    for number, kind in enumerate(kinds):
        for key, tensor in kind["tensors"].items():
            known = tensors.setdefault(key, dict(tensor))
            if (known["shape"], known["dtype"]) != (tensor["shape"], tensor["dtype"]):
                raise EquishardError(f"The ranks disagree on the shape or dtype of {key}. Nothing was saved.")
            sources[key].append((number, tensor["layout"]))
    files, numbers, layouts = list(files_of.values()), dict[Any, int](), list[list[Row]]()
    for key, tensor in tensors.items():
        if (alike := (tuple(tensor["shape"]), *sources[key])) not in numbers:
            numbers[alike] = len(layouts)
            lists = [(file, records[file]["layouts"][own]) for kind, own in sources[key] for file in files[kind]]
            layouts.append([[file, *box] for file, boxes in lists for box in boxes])
            if not Layout(layouts[-1]).boxes.tile(alike[0]):
                raise EquishardError(f"The ranks' boxes do not hold each element of {key} once. Nothing was saved.")
        tensor["layout"] = numbers[alike]
    return manifest | {"tensors": tensors, "layouts": layouts}


def _merge_optimizers(by_rank: list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    if len({tuple(optimizer["kind"] for optimizer in own) for own in by_rank}) > 1:
        raise EquishardError("The ranks were given different optimizers to save. Pass the same ones on every rank.")
    optimizers: list[dict[str, Any]] = [first | {"sharded": {}, "whole": {}} for first in by_rank[0]]
    for given in by_rank:
        for merged, own in zip(optimizers, given, strict=True):
            for section in ("sharded", "whole"):
                for name, state in own[section].items():
                    merged[section][name] = state | merged[section].get(name, {})
    return optimizers


def commit(path: str | os.PathLike[str], records: Sequence[dict[str, Any]]) -> None:
    """Atomically make the written shards the folder's checkpoint, and remove older shards.

    Args:
        path: the folder that the shards were written to.
        records: what each rank's `Shard.write` returned, in rank order.
    """
    folder, manifest = Path(path), make_manifest(records)
    files = [name for name, _, _ in manifest["files"]]
    with reporting(f"commit the checkpoint in {folder}"):
        present = set(os.listdir(folder))
        if absent := [name for name in files if name not in present and not (folder / name).exists()]:
            raise EquishardError(f"Rank 0 cannot see {folder / absent[0]}. Save to a folder that all ranks share.")
        if MANIFEST in present and _is_foreign(folder / MANIFEST):
            raise EquishardError(f"{folder / MANIFEST} belongs to another program. Save to another folder.")
        draft = folder / f"manifest-{secrets.token_hex(4)}.tmp"
        write_json(draft, manifest | {"crc32": manifest_checksum(manifest)}, indent=None)
        draft.replace(folder / MANIFEST)
    sync_folder(folder)
    sync_folder(folder.parent)
    for name in present.difference(files):
        if _OWN_FILE.fullmatch(name):
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def is_shard_file(name: str) -> bool:
    """Such a name is used once, so it stands for the file's contents."""
    return _OWN_FILE.fullmatch(name) is not None


def is_unfinished(folder: Path) -> bool:
    """Whether the folder holds nothing but the files of a save that was never committed."""
    return folder.is_dir() and all(map(_OWN_FILE.fullmatch, os.listdir(folder)))


def _is_foreign(path: Path) -> bool:
    try:
        return read_json(path).get("format") != FORMAT
    except EquishardError:
        return False  # a damaged checkpoint may be saved over
