"""The one reader of checkpoints, for resharding, both backends and export."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from equishard.checkpoint.contents import (
    FORMAT,
    MANIFEST,
    VERSION,
    Contents,
    ModelInfo,
    OptimizerState,
    manifest_checksum,
    piece_name,
)
from equishard.checkpoint.files import DTYPES, checksum, inside, read_json, read_safetensors
from equishard.checkpoint.lazy import Lazy, assemble, tiles
from equishard.checkpoint.values import decode
from equishard.errors import EquishardError
from equishard.layout import Box

_REMEDY = "Copy the checkpoint again, or use an earlier one."


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Return True if the folder holds a completed save.

    Args:
        path: the folder, which need not exist.
    """
    return (Path(path) / MANIFEST).is_file()


def read_checkpoint(
    path: str | os.PathLike[str],
    *,
    optimizers: bool = True,
    rank: int = 0,
    ranks: int = 1,
    to_tensor: Callable[[np.ndarray], Any] = np.asarray,
) -> Contents[Lazy]:
    """Open a checkpoint and check its files, its coverage and its checksums.

    Args:
        path: the folder.
        optimizers: False neither checks nor returns optimizer state.
        rank: this caller's rank. Each rank verifies part of the checksums, so all must then agree that none failed.
        ranks: how many ranks make this call.
        to_tensor: turns arrays that were saved as a backend's tensors into this backend's.
    """
    folder = Path(path)
    if not is_checkpoint(folder):
        raise EquishardError(_why_not_a_checkpoint(folder))
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != FORMAT:
        raise EquishardError(f"{folder / MANIFEST} is not the manifest of an equishard checkpoint.")
    if manifest.get("version") != VERSION:
        raise EquishardError(
            f"{folder} has checkpoint format version {manifest.get('version')!r}, and this equishard reads version "
            f"{VERSION}. Upgrade equishard."
        )
    try:
        contents = _contents(manifest, _tensors(folder, manifest, optimizers, rank, ranks), optimizers, to_tensor)
        altered = "crc32" in manifest and manifest["crc32"] != manifest_checksum(manifest)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise EquishardError(f"{folder / MANIFEST} is damaged ({type(error).__name__}: {error}). {_REMEDY}") from error
    if altered:
        raise EquishardError(f"{folder / MANIFEST} was altered: it fails its checksum. {_REMEDY}")
    return contents


def peek_checkpoint(path: str | os.PathLike[str]) -> Contents[Lazy]:
    """`read_checkpoint` without optimizer state, and without reading the tensors to verify their checksums."""
    return read_checkpoint(path, optimizers=False, rank=-1)  # no tensor is that rank's to verify


def _why_not_a_checkpoint(folder: Path) -> str:
    if not folder.is_dir():
        return f"{folder} is not a folder. Give the folder that was passed to save."
    if inner := sorted(found.parent.name for found in folder.glob(f"*/{MANIFEST}")):
        return f"{folder} is not a checkpoint, but holds some. Name one of: {', '.join(inner[-5:])}."
    if any(folder.glob("rank-*.safetensors")):
        return f"{folder} has no {MANIFEST}: the save did not finish. Use an earlier checkpoint."
    return f"{folder} is not a checkpoint: it has no {MANIFEST}."


def _tensors(folder: Path, manifest: dict[str, Any], optimizers: bool, rank: int, ranks: int) -> dict[str, Lazy]:
    files = {}
    for name, size in manifest["files"].items():
        file = inside(folder, name, MANIFEST)
        if (found := file.stat().st_size) != size:
            raise EquishardError(f"{file} is truncated or altered: it has {found} bytes, not {size}. {_REMEDY}")
        files[name] = read_safetensors(file)
    tensors, checked = {}, [0] * ranks
    for key, entry in manifest["tensors"].items():
        if key.startswith("optimizer/") and not optimizers:
            continue
        shape, dtype, pieces = tuple(entry["shape"]), DTYPES[entry["dtype"]], []
        for listed in entry["boxes"]:
            box, name = Box(tuple(listed["offset"]), tuple(listed["shape"])), listed["file"]
            if name not in files:
                raise EquishardError(f"{folder / MANIFEST} points outside its list of files, to {name!r}. {_REMEDY}")
            piece = files[name].get(piece_name(key, box.offset))
            if piece is None or (piece.shape, piece.dtype) != (box.shape, dtype):
                raise EquishardError(f"{folder / name} does not hold {key} as {MANIFEST} lists it. {_REMEDY}")
            checker = checked.index(min(checked))
            checked[checker] += piece.nbytes
            if checker == rank and checksum(piece) != listed["crc32"]:
                raise EquishardError(f"{folder / name} was altered: {key} fails its checksum. {_REMEDY}")
            pieces.append((box, piece))
        if not tiles(shape, (box for box, _ in pieces)):
            raise EquishardError(f"The boxes in {folder / MANIFEST} do not hold each element of {key} once. {_REMEDY}")
        tensors[key] = assemble(shape, dtype, pieces)
    return tensors


def _contents(
    manifest: dict[str, Any], tensors: dict[str, Lazy], optimizers: bool, to_tensor: Callable[[np.ndarray], Any]
) -> Contents[Lazy]:
    def value(data: Any) -> Any:
        return decode(data, lambda key: tensors[key].read(), to_tensor)

    def lazy(keys: dict[str, str]) -> dict[str, Lazy]:
        return {name: tensors[key] for name, key in keys.items()}

    return Contents(
        weights=lazy(manifest["weights"]),
        buffers=lazy(manifest["buffers"]),
        aliases=dict(value(manifest["aliases"])),
        omitted=list(manifest["omitted"]),
        module_state=dict(value(manifest["module_state"])),
        optimizers=[
            OptimizerState(
                entry["kind"],
                [dict(group) for group in value(entry["groups"])],
                {name: lazy(keys) for name, keys in entry["sharded"].items()},
                {name: {key: value(item) for key, item in state.items()} for name, state in entry["whole"].items()},
            )
            for entry in (manifest["optimizers"] if optimizers else [])
        ],
        loss_scale=value(manifest["loss_scale"]),
        rng={int(owner): value(state) for owner, state in manifest["rng"].items()},
        extra=value(manifest["extra"]),
        model=ModelInfo(**value(manifest["model"])),
    )
