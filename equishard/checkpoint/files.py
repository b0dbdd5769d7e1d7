"""Reads and writes safetensors and JSON files.

The safetensors library parses and validates headers. We move the tensor data ourselves to keep memory bounded: the
library writes only tensors that are all in memory, and reads a slice either by mapping the file, whose pages stay
resident, or by loading the whole tensor.
"""

import contextlib
import json
import math
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors

from equishard.checkpoint.lazy import Lazy, as_bytes, in_file, unflatten
from equishard.errors import EquishardError
from equishard.text import read_text

_TYPES: dict[str, Any] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "C64": np.complex64,
    "BOOL": np.bool_,
    **{f"{code}{bits}": f"{kind}{bits}" for code, kind in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
}
DTYPES = {code: np.dtype(kind) for code, kind in _TYPES.items()}
"""By their names in safetensors."""
MAX_JSON_MIB = 1024

Block = bytes | memoryview


def dtype_code(dtype: np.dtype, name: str) -> str:
    for code, known in DTYPES.items():
        if dtype == known:
            return code
    raise EquishardError(f"{name} has dtype {dtype}, which safetensors cannot hold. Convert it first.")


@contextlib.contextmanager
def reporting(action: str) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into an `EquishardError` that names `action`."""
    try:
        yield
    except OSError as error:
        raise EquishardError(f"Cannot {action}: {error.strerror or error}.") from error


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object."""
    try:
        data = json.loads(read_text(path, MAX_JSON_MIB))
    except (ValueError, RecursionError) as error:
        raise EquishardError(f"{path} is not valid JSON ({error}). Restore it from a copy.") from None
    if not isinstance(data, dict):
        raise EquishardError(f"{path} must hold a JSON object, not a {type(data).__name__}.")
    return data


def write_json(path: Path, data: object, indent: int | None = 2) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.write(json.dumps(data, indent=indent, separators=None if indent else (",", ":")) + "\n")
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Flush the folder's entries to disk, if the file system supports it."""
    with contextlib.suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def inside(folder: Path, name: object, listing: str) -> Path:
    """Return the path of a file that the index `listing` names. It must exist, directly in `folder`."""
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


def read_header(path: Path) -> bytes:
    """All before the data of a file that `read_safetensors` has accepted."""
    with reporting(f"read {path}"), path.open("rb") as file:
        length = file.read(8)
        return length + file.read(int.from_bytes(length, "little"))


def read_safetensors(path: Path) -> dict[str, Lazy]:
    """Open a file's tensors without reading their data."""
    with reporting(f"read {path}"), path.open("rb") as file:
        end = file.seek(0, os.SEEK_END)
        try:
            with safetensors.safe_open(path, "numpy") as opened:
                slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
                entries = [(name, entry.get_dtype(), tuple(entry.get_shape())) for name, entry in slices.items()]
        except safetensors.SafetensorError as error:
            raise EquishardError(f"{path} is truncated or damaged ({error}). Copy or download it again.") from None
    for name, code, _ in entries:
        if code not in DTYPES:
            raise EquishardError(f"{name} in {path} has dtype {code}. Use weights that are not quantized.")
    # The library has checked that the tensors follow each other without gaps, up to the end of the file.
    start = end - sum(math.prod(shape) * DTYPES[code].itemsize for _, code, shape in entries)
    tensors = {}
    for name, code, shape in entries:
        tensors[name] = unflatten(in_file(path, start, math.prod(shape), DTYPES[code]), shape)
        start += tensors[name].nbytes
    return tensors


def write_blocks(path: Path, blocks: Iterable[Block]) -> None:
    with path.open("wb") as file:
        for block in blocks:
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def safetensors_blocks(
    tensors: Mapping[str, Lazy], metadata: Mapping[str, str], checksums: dict[str, int]
) -> Iterator[Block]:
    """The bytes of a file with `tensors`. On the way, the CRC-32 of each is put into `checksums`."""
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # so that every tensor is aligned
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": dtype_code(tensor.dtype, name), "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in names:
        checksums[name] = 0
        for block in map(as_bytes, tensors[name].blocks()):
            checksums[name] = zlib.crc32(block, checksums[name])
            yield block


def write_safetensors(path: Path, tensors: Mapping[str, Lazy], metadata: Mapping[str, str]) -> dict[str, int]:
    """Stream `tensors` to disk, and return the CRC-32 of each."""
    checksums: dict[str, int] = {}
    write_blocks(path, safetensors_blocks(tensors, metadata, checksums))
    return checksums
