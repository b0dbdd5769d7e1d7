"""Safetensors and JSON files. The safetensors library can neither write a stream nor read without mapping."""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from equishard.checkpoint.lazy import Lazy, as_bytes, in_file, unflatten
from equishard.errors import EquishardError

_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "C64": np.complex64,
    "BOOL": np.bool_,
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}
DTYPES = {code: np.dtype(kind) for code, kind in _TYPES.items()}
"""By their names in safetensors."""
MAX_JSON = 1 << 30


def dtype_code(dtype: np.dtype, name: str) -> str:
    for code, known in DTYPES.items():
        if dtype == known:
            return code
    raise EquishardError(f"{name} has dtype {dtype}, which safetensors cannot hold. Convert it first.")


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn the operating system's errors, such as a full disk, into the user's."""
    try:
        yield
    except OSError as error:
        raise EquishardError(f"Cannot {action}: {error.strerror or error}.") from error


def read_json(path: Path) -> dict[str, Any]:
    with reporting(f"read {path}"):
        if path.stat().st_size > MAX_JSON:
            raise EquishardError(f"{path} is larger than {MAX_JSON >> 20} MiB, the limit for a JSON file.")
        try:
            data = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise EquishardError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None
    if not isinstance(data, dict):
        raise EquishardError(f"{path} must hold a JSON object, not a {type(data).__name__}.")
    return data


def write_json(path: Path, data: object, indent: int | None = 2) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(data, indent=indent) + "\n")
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Make the folder's names durable, where the system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def inside(folder: Path, name: object, listing: str) -> Path:
    """The file that `listing` names, which must lie in `folder` itself."""
    if not isinstance(name, str) or name in ("", ".", "..") or any(mark in name for mark in "/\\:\0"):
        raise EquishardError(f"{folder / listing} points outside its folder, to {name!r}. It was not read.")
    if not (folder / name).is_file():
        raise EquishardError(f"{folder / name} is missing, though {listing} lists it. Copy the whole folder again.")
    return folder / name


def checksum(tensor: Lazy) -> int:
    crc = 0
    for block in tensor.blocks():
        crc = zlib.crc32(as_bytes(block), crc)
    return crc


def read_safetensors(path: Path) -> dict[str, Lazy]:
    with reporting(f"read {path}"), path.open("rb") as file:
        try:
            safetensors.safe_open(path, "numpy")  # checks the header against itself and the file's size
        except safetensors.SafetensorError as error:
            raise EquishardError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in DTYPES:
            raise EquishardError(f"{name} in {path} has dtype {entry['dtype']}. Use weights that are not quantized.")
        start = 8 + length + entry["data_offsets"][0]
        shape = tuple(entry["shape"])
        tensors[name] = unflatten(in_file(path, start, math.prod(shape), DTYPES[entry["dtype"]]), shape)
    return tensors


def write_safetensors(path: Path, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> dict[str, int]:
    """Stream `tensors` to disk, and return the CRC-32 of each."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": dtype_code(tensor.dtype, name), "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    checksums = dict.fromkeys(names, 0)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            for block in map(as_bytes, tensors[name].blocks()):
                checksums[name] = zlib.crc32(block, checksums[name])
                file.write(block)
        file.flush()
        os.fsync(file.fileno())
    return checksums
