"""Files written by `torch.save`, opened with `weights_only=True` and without reading their tensors."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from equishard.backends.torch.checkpoint.arrays import lazy, numpy_dtype
from equishard.checkpoint import Lazy
from equishard.checkpoint.lazy import in_file, unflatten
from equishard.errors import EquishardError

_BOOKKEEPING = ("deepspeed.", "argparse.Namespace", "numpy.")


class StandIn:
    """Takes the place of a pickled class, keeps its arguments and runs none of its code."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        pass


def _load(path: Path) -> Any:
    if not zipfile.is_zipfile(path):  # before torch 1.6, a file had no directory and can only be read whole
        return torch.load(path, "cpu", weights_only=True)
    with zipfile.ZipFile(path) as archive:
        raw = all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist())
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    if refused := sorted(name for name in foreign if not name.startswith(_BOOKKEEPING)):
        raise EquishardError(f"{path} pickles {refused[0]}, which could run code, so it was not loaded.")
    with torch.serialization.safe_globals([(StandIn, name) for name in foreign]):
        if raw:
            data = _lazily(torch.load(path, "meta", weights_only=True), path)
            if data is not None:
                return data
        return torch.load(path, "cpu", weights_only=True, mmap=raw)


def _lazily(data: Any, path: Path) -> Any:
    """`data` with its tensors as `Lazy`; None if this torch does not say where in the file they lie."""
    placed = True

    def walk(item: Any) -> Any:
        nonlocal placed
        if isinstance(item, Mapping):
            return {key: walk(value) for key, value in item.items()}
        if isinstance(item, list):
            return [walk(value) for value in item]
        if not isinstance(item, torch.Tensor):
            return item
        if not item.is_meta:
            return lazy(item)
        if (offset := getattr(item.untyped_storage(), "_checkpoint_offset", None)) is None:
            placed = False
            return item
        skipped, size = int(item.storage_offset()), item.element_size()
        count = item.untyped_storage().nbytes() // size - skipped
        flat = in_file(path, offset + skipped * size, count, numpy_dtype(item.dtype))
        return unflatten(flat, tuple(item.shape), None if item.is_contiguous() else item.stride())

    data = walk(data)
    return data if placed else None


def read_pickle(path: Path) -> dict[str, Any]:
    """The dict in the file, with a `Lazy` for each tensor."""
    try:
        data = _lazily(_load(path), path)
    except EquishardError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        cause = str(error).partition("WeightsUnpickler error:")[2] or str(error)
        raise EquishardError(
            f"{path} is truncated, damaged or not safe to load ({cause.strip().partition('. ')[0][:200]}). "
            "Copy or download it again."
        ) from error
    if not isinstance(data, dict):
        raise EquishardError(f"{path} does not hold a dict of tensors.")
    return data


def read_weights(path: Path) -> dict[str, Lazy]:
    return {name: tensor for name, tensor in read_pickle(path).items() if isinstance(tensor, Lazy)}
