"""Saving in two steps: every rank writes a `Shard`, then one rank commits them all.

Shard files get fresh names and the manifest is replaced in one rename, so at every moment a folder holds the old
checkpoint or the new one. One process saves with `commit(path, [Shard(0, contents).write(path)])`.
"""

import contextlib
import os
import re
import secrets
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from equishard.checkpoint.contents import FORMAT, MANIFEST, VERSION, Contents, Share, manifest_checksum, piece_name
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
from equishard.checkpoint.lazy import Lazy, in_memory, tiles
from equishard.checkpoint.values import encode
from equishard.errors import EquishardError
from equishard.layout import Box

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
        self._size = 0
        self._record: dict[str, Any] = {
            "weights": {name: self._add(f"model/{name}", share) for name, share in contents.weights.items()},
            "buffers": {name: self._add(f"model/{name}", share) for name, share in contents.buffers.items()},
            "optimizers": [],
            "rng": {str(owner): self._encode(state, "rng") for owner, state in contents.rng.items()},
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
        self._size = 0
        for block in safetensors_blocks(self._pieces, {"format": FORMAT}, checksums):
            self._size += len(block)
            yield block
        self._pieces = {}
        for key, tensor in self._tensors.items():
            for box in tensor["boxes"]:
                box["crc32"] = checksums[piece_name(key, box["offset"])]

    def record(self) -> dict[str, Any]:
        """JSON data for `commit`, once the file is written."""
        return self._record | {"files": {self.file: self._size}, "tensors": self._tensors}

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
                boxes.append({"file": self.file, "offset": list(box.offset), "shape": list(box.shape)})
        self._tensors[key] = {"shape": list(share.shape), "dtype": dtype_code(share.dtype, key), "boxes": boxes}
        return key

    def _encode(self, value: Any, where: str) -> Any:
        def store(item: Any, place: str) -> str:
            array = item if isinstance(item, np.ndarray) else self._to_array(item)
            dtype_code(array.dtype, place)
            return self._add(f"value/{self._rank}/{len(self._tensors)}", Share.whole(array))

        return encode(value, where, store)


def _merge(records: Sequence[dict[str, Any]]) -> dict[str, Any]:
    manifest: dict[str, Any] = {"format": FORMAT, "version": VERSION} | records[0]
    for section in ("weights", "buffers", "rng", "files"):
        manifest[section] = {key: value for record in records for key, value in record[section].items()}
    if len({tuple(optimizer["kind"] for optimizer in record["optimizers"]) for record in records}) > 1:
        raise EquishardError("The ranks were given different optimizers to save. Pass the same ones on every rank.")
    manifest["optimizers"] = [first | {"sharded": {}, "whole": {}} for first in records[0]["optimizers"]]
    tensors: dict[str, Any] = {}
    for record in records:
        for merged, own in zip(manifest["optimizers"], record["optimizers"], strict=True):
            for section in ("sharded", "whole"):
                for name, state in own[section].items():
                    merged[section][name] = state | merged[section].get(name, {})
        for key, tensor in record["tensors"].items():
            known = tensors.setdefault(key, tensor | {"boxes": []})
            if (known["shape"], known["dtype"]) != (tensor["shape"], tensor["dtype"]):
                raise EquishardError(f"The ranks disagree on the shape or dtype of {key}. Nothing was saved.")
            known["boxes"] += tensor["boxes"]
    for key, tensor in tensors.items():
        if not tiles(tuple(tensor["shape"]), (Box(tuple(b["offset"]), tuple(b["shape"])) for b in tensor["boxes"])):
            raise EquishardError(f"The ranks' boxes do not hold each element of {key} once. Nothing was saved.")
    return manifest | {"tensors": tensors}


def commit(path: str | os.PathLike[str], records: Sequence[dict[str, Any]]) -> None:
    """Atomically make the written shards the folder's checkpoint, and remove older shards.

    Args:
        path: the folder that the shards were written to.
        records: what each rank's `Shard.write` returned, in rank order.
    """
    folder, manifest = Path(path), _merge(records)
    with reporting(f"commit the checkpoint in {folder}"):
        present = set(os.listdir(folder))
        if absent := [name for name in manifest["files"] if name not in present and not (folder / name).exists()]:
            raise EquishardError(f"Rank 0 cannot see {folder / absent[0]}. Save to a folder that all ranks share.")
        if MANIFEST in present and _is_foreign(folder / MANIFEST):
            raise EquishardError(f"{folder / MANIFEST} belongs to another program. Save to another folder.")
        draft = folder / f"manifest-{secrets.token_hex(4)}.tmp"
        write_json(draft, manifest | {"crc32": manifest_checksum(manifest)}, indent=None)
        draft.replace(folder / MANIFEST)
    sync_folder(folder)
    sync_folder(folder.parent)
    for name in present - manifest["files"].keys():
        if _OWN_FILE.fullmatch(name):
            with contextlib.suppress(OSError):
                (folder / name).unlink()


def is_unfinished(folder: Path) -> bool:
    """Whether the folder holds nothing but the files of a save that was never committed."""
    return folder.is_dir() and all(map(_OWN_FILE.fullmatch, os.listdir(folder)))


def _is_foreign(path: Path) -> bool:
    try:
        return read_json(path).get("format") != FORMAT
    except EquishardError:
        return False  # a damaged checkpoint may be saved over
