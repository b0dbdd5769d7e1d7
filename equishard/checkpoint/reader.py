"""The one reader of checkpoints, for resharding, both backends and export."""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar, cast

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
from equishard.checkpoint.files import read_json
from equishard.checkpoint.index import from_version_1
from equishard.checkpoint.lazy import Lazy
from equishard.checkpoint.stored import REMEDY, Stored
from equishard.checkpoint.values import decode
from equishard.errors import EquishardError

Key = TypeVar("Key")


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
    skipped = None if optimizers else "optimizer/"
    return _read(Path(path), optimizers, to_tensor, lambda stored: stored.verify(skipped, rank, ranks))


def peek_checkpoint(path: str | os.PathLike[str]) -> Contents[Lazy]:
    """`read_checkpoint` without optimizer state, and without opening the ranks' files to verify them."""
    return _read(Path(path), False, np.asarray, lambda _: None)


def _read(
    folder: Path, optimizers: bool, to_tensor: Callable[[np.ndarray], Any], verify: Callable[[Stored], None]
) -> Contents[Lazy]:
    if not is_checkpoint(folder):
        raise EquishardError(_why_not_a_checkpoint(folder))
    manifest = read_json(folder / MANIFEST)
    if manifest.get("format") != FORMAT:
        raise EquishardError(f"{folder / MANIFEST} is not the manifest of an equishard checkpoint.")
    if manifest.get("version") not in range(1, VERSION + 1):
        raise EquishardError(
            f"{folder} has checkpoint format version {manifest.get('version')!r}, and this equishard reads versions "
            f"up to {VERSION}. Upgrade equishard."
        )
    try:
        stored = Stored(folder, from_version_1(manifest) if manifest["version"] == 1 else manifest)
        verify(stored)
        contents = _contents(manifest, stored, optimizers, to_tensor)
        altered = "crc32" in manifest and manifest["crc32"] != manifest_checksum(manifest)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, OverflowError) as error:
        raise EquishardError(f"{folder / MANIFEST} is damaged ({type(error).__name__}: {error}). {REMEDY}") from error
    if altered:
        raise EquishardError(f"{folder / MANIFEST} was altered: it fails its checksum. {REMEDY}")
    return contents


def _why_not_a_checkpoint(folder: Path) -> str:
    if not folder.is_dir():
        return f"{folder} is not a folder. Give the folder that was passed to save."
    if inner := sorted(found.parent.name for found in folder.glob(f"*/{MANIFEST}")):
        return f"{folder} is not a checkpoint, but holds some. Name one of: {', '.join(inner[-5:])}."
    if any(folder.glob("rank-*.safetensors")):
        return f"{folder} has no {MANIFEST}: the save did not finish. Use an earlier checkpoint."
    return f"{folder} is not a checkpoint: it has no {MANIFEST}."


class _WhenRead(Mapping[Key, Any]):
    """Each entry is made when it is first read, so that a rank opens no file for those of the others."""

    def __init__(self, sources: Mapping[Key, Any], make: Callable[[Key], Any]) -> None:
        self._sources = sources
        self._make = functools.cache(make)

    def __getitem__(self, key: Key) -> Any:
        if key not in self._sources:
            raise KeyError(key)
        return self._make(key)

    def __contains__(self, key: object) -> bool:
        return key in self._sources

    def __iter__(self) -> Iterator[Key]:
        return iter(self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def _contents(
    manifest: dict[str, Any], stored: Stored, optimizers: bool, to_tensor: Callable[[np.ndarray], Any]
) -> Contents[Lazy]:
    def value(data: Any) -> Any:
        return decode(data, lambda key: stored.tensor(key).read(), to_tensor)

    def lazy(keys: dict[str, str]) -> dict[str, Lazy]:
        return {name: stored.tensor(key) for name, key in keys.items()}

    def by_parameter(states: dict[str, Any]) -> dict[str, Any]:
        for state in states.values():  # so that a damaged entry shows now
            decode(list(state.values()), lambda key: np.zeros((), stored.tensor(key).dtype), np.asarray)
        found = _WhenRead(states, lambda name: {key: value(item) for key, item in states[name].items()})
        return cast(dict[str, Any], found)

    owners = {int(owner): entry for owner, entry in manifest["rng"].items()}

    def generators(owner: int) -> Any:
        if manifest["version"] == 1:
            return value(owners[owner])
        state, pieces = stored.generators(owners[owner])[str(owner)], stored.pieces(owners[owner])
        return decode(state, lambda key: pieces[piece_name(key, ())].read(), to_tensor)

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
                by_parameter(entry["whole"]),
            )
            for entry in (manifest["optimizers"] if optimizers else [])
        ],
        loss_scale=value(manifest["loss_scale"]),
        rng=_WhenRead(owners, generators),
        extra=value(manifest["extra"]),
        model=ModelInfo(**value(manifest["model"])),
    )
