"""Quantised weights as lazy tensors: from the files of released models, and decoded for an export."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from equishard.checkpoint import lazy
from equishard.checkpoint.contents import Contents
from equishard.checkpoint.lazy import Lazy, in_memory
from equishard.errors import EquishardError
from equishard.layout import Box, Shape
from equishard.quantization import (
    CODES,
    FROM_BITSANDBYTES,
    MXFP4_BLOCK,
    SCALES,
    Packing,
    bitsandbytes_packing,
    format_of,
    swapped,
)

BYTE, FP32 = np.dtype(np.uint8), np.dtype(np.float32)

# The quantiles of the QLoRA paper (arXiv 2305.14314, appendix E).
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
# The upper bit of these codes is the sign.
_MAGNITUDES = {
    "fp4": np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], FP32) / FP32.type(12),
    "mxfp4": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], FP32),
}
_STATE = ".quant_state.bitsandbytes__"
_STATE_TENSORS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")


def code_values(format: str) -> np.ndarray:
    """[256, codes in a byte]: what each byte stands for."""
    byte = np.arange(256, dtype=BYTE)
    if format == "fp8":
        return byte.view(ml_dtypes.float8_e4m3fn).astype(FP32)[:, None]
    values = np.array(_NF4, FP32) if format == "nf4" else np.concatenate([_MAGNITUDES[format], -_MAGNITUDES[format]])
    high, low = values[byte >> 4], values[byte & 15]
    return np.stack([low, high] if format == "mxfp4" else [high, low], 1)


def exponent_values() -> np.ndarray:
    """[256]: MXFP4's scale for each byte."""
    return np.arange(256, dtype=BYTE).view(ml_dtypes.float8_e8m0fnu).astype(FP32)


@dataclass(frozen=True)
class Quantized(Lazy):
    """It reads as the decoded weight."""

    packing: Packing
    codes: Lazy
    scales: Lazy

    @staticmethod
    def of(packing: Packing, codes: Lazy, scales: Lazy) -> "Quantized":
        if (codes.shape, scales.shape) != (packing.codes_shape, packing.scales_shape):
            raise ValueError(f"codes of shape {codes.shape} and scales of shape {scales.shape[:-1]} do not fit")
        fill = functools.partial(_decode, packing, codes, scales)
        return Quantized(packing.weight_shape, FP32, fill, packing, codes, scales)

    def transpose(self) -> "Quantized":
        return Quantized.of(self.packing.transpose(), self.codes, self.scales)

    def unsqueeze(self) -> "Quantized":
        packing = dataclasses.replace(self.packing, shape=(1, *self.packing.shape))
        return Quantized.of(packing, self.codes.unsqueeze(), self.scales.unsqueeze())


def _decode(packing: Packing, codes: Lazy, scales: Lazy, box: Box, out: np.ndarray) -> None:
    if packing.transposed:
        box = Box(swapped(box.offset), swapped(box.shape))
        out = out.swapaxes(-1, -2)
    rows, columns = (np.arange(box.offset[dim], box.offset[dim] + box.shape[dim]) for dim in (-2, -1))

    def read(tensor: Lazy, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The smallest box that has these indices."""
        dim = len(box.shape) - 2
        offset = (*box.offset[:dim], int(rows[0]), int(columns[0]), *(0 for _ in tensor.shape[dim + 2 :]))
        sizes = int(rows[-1] - rows[0]) + 1, int(columns[-1] - columns[0]) + 1
        return tensor.read(Box(offset, (*box.shape[:dim], *sizes, *tensor.shape[dim + 2 :])))

    values = code_values(packing.format)[read(codes, rows, columns // packing.codes_per_byte)]
    first = columns[0] % packing.codes_per_byte
    values = values.reshape(*box.shape[:-1], -1)[..., first : first + len(columns)]
    block_rows, block_columns = rows // packing.block[0], columns // packing.block[1]
    stored = read(scales, block_rows, block_columns)
    factors = (exponent_values()[stored] if packing.format == "mxfp4" else stored.view(FP32))[..., 0]
    factors = factors.take(block_rows - block_rows[0], -2).take(block_columns - block_columns[0], -1)
    np.copyto(out, values * factors, casting="unsafe")


def concatenate(tensors: Sequence[Lazy], dim: int) -> Lazy:
    """Like `numpy.concatenate`. The result is quantised if they all are, in one way, and no block is cut short."""
    packed = [tensor for tensor in tensors if isinstance(tensor, Quantized)]
    whole = lazy.concatenate(tensors, dim)
    kinds = {dataclasses.replace(tensor.packing, shape=()) for tensor in packed}
    if len(packed) < len(tensors) or len(kinds) > 1 or packed[0].packing.transposed:
        return whole
    dim %= len(whole.shape)
    packing, from_end = packed[0].packing, dim - len(whole.shape)
    grain = {-2: packing.block[0], -1: math.lcm(packing.block[1], packing.codes_per_byte)}.get(from_end, 1)
    if any(tensor.shape[dim] % grain for tensor in packed[:-1]):
        return whole
    return Quantized.of(
        dataclasses.replace(packing, shape=whole.shape),
        lazy.concatenate([tensor.codes for tensor in packed], dim),
        lazy.concatenate([tensor.scales for tensor in packed], dim),
    )


def computed(shape: Shape, make: Callable[[], np.ndarray]) -> Lazy:
    """A tensor of bytes that is made whole for each read."""
    return Lazy(shape, BYTE, lambda box, out: in_memory(make()).fill(box, out))


def find_quantized(stored: Mapping[str, Lazy], settings: Mapping[str, Any] | None) -> dict[str, Lazy]:
    """The tensors of a model's files, with each quantised weight as one. `settings` is its `quantization_config`."""
    tensors = dict(stored)
    format = format_of(settings) if settings else None
    for key in stored if settings else ():
        try:
            if format in FROM_BITSANDBYTES and _STATE in key:
                name = key.partition(_STATE)[0]
                state = {part: tensors.pop(f"{name}.{part}") for part in _STATE_TENSORS if f"{name}.{part}" in stored}
                tensors[name] = from_bitsandbytes(stored[name], tensors.pop(key), state)
            elif format == "mxfp4" and key.endswith("_blocks"):
                name = key.removesuffix("_blocks")
                tensors[name] = _from_mxfp4(tensors.pop(key), tensors.pop(f"{name}_scales"))
            elif format == "fp8" and key.endswith("_scale_inv"):
                name = key.removesuffix("_scale_inv")
                block = (settings or {}).get("weight_block_size", (128, 128))
                tensors[name] = _from_fp8(stored[name], tensors.pop(key), (block[0], block[1]))
        except (ValueError, LookupError, TypeError) as error:
            raise EquishardError(
                f"{key} is not part of a whole {format} weight ({error!r}). Copy or download the model again."
            ) from error
    if stray := [name for name in tensors if _is_a_part(name, tensors)]:
        cause = "the rest of its weight is missing" if settings else "config.json has no quantization_config"
        raise EquishardError(
            f"{stray[0]} belongs to a quantised weight, but {cause}. Copy or download the model again."
        )
    if bare := [name for name, tensor in tensors.items() if tensor.dtype.name.startswith("float8")]:
        raise EquishardError(f"{bare[0]} is {tensors[bare[0]].dtype} without block scales. Use unquantised weights.")
    return tensors


def _is_a_part(name: str, tensors: Mapping[str, Lazy]) -> bool:
    has_scales = name.endswith("_blocks") and name.removesuffix("_blocks") + "_scales" in tensors
    return has_scales or name.endswith((".weight.absmax", ".weight_scale_inv"))


def from_bitsandbytes(data: Lazy, description: Lazy, state: Mapping[str, Lazy]) -> Quantized:
    """From a weight's entries in the state dict of a `Linear4bit`. `description` is the one that holds JSON."""
    fields = json.loads(description.read().tobytes())
    rows, columns = shape = tuple(fields["shape"])
    packing = bitsandbytes_packing(fields["quant_type"], shape, "nested_absmax" in state, fields["blocksize"])
    blocks = math.ceil(rows * columns / fields["blocksize"])
    fits = data.nbytes == math.ceil(rows * columns / 2) and state["absmax"].shape == (blocks,)
    if packing.double or state["absmax"].dtype == BYTE:
        outer = state["nested_absmax"].shape, state["nested_quant_map"].shape
        fits &= outer == ((math.ceil(blocks / fields["nested_blocksize"]),), (256,)) and "nested_offset" in fields
    if not fits or packing.format not in FROM_BITSANDBYTES:
        raise ValueError(f"its tensors do not make {packing.format} of shape {shape}")

    def codes() -> np.ndarray:
        flat = data.read().reshape(-1).view(BYTE)
        if columns % 2 == 0:
            return flat.reshape(rows, -1)
        halves = np.stack([flat >> 4, flat & 15], 1).reshape(-1)[: rows * columns].reshape(shape)
        halves = np.pad(halves, ((0, 0), (0, 1)))  # each row starts a byte
        return halves[:, 0::2] << 4 | halves[:, 1::2]

    def scales() -> np.ndarray:
        absmax = state["absmax"].read()
        if packing.double:
            outer = state["nested_absmax"].read().repeat(fields["nested_blocksize"])[:blocks]
            absmax = state["nested_quant_map"].read()[absmax] * outer + FP32.type(fields["nested_offset"])
        copies = absmax.astype(FP32).repeat(fields["blocksize"] // packing.block[1])
        return copies.view(BYTE)[: math.prod(packing.scales_shape)].reshape(packing.scales_shape)

    return Quantized.of(packing, computed(packing.codes_shape, codes), computed(packing.scales_shape, scales))


def _from_mxfp4(blocks: Lazy, scales: Lazy) -> Quantized:
    """The files have [experts, outputs, blocks, a block's bytes], and the model [experts, inputs, outputs]."""
    *stack, count, width = blocks.shape
    if (2 * width, blocks.dtype, scales.dtype.itemsize) != (MXFP4_BLOCK, BYTE, 1):
        raise ValueError(f"its blocks have {width} of {blocks.dtype}, and its scales are {scales.dtype}")
    packing = Packing("mxfp4", (*stack, count * MXFP4_BLOCK), (1, MXFP4_BLOCK), transposed=True)

    def codes(box: Box, out: np.ndarray) -> None:
        rows = blocks.read(Box((*box.offset[:-1], 0, 0), (*box.shape[:-1], count, width)))
        out[...] = rows.reshape(*box.shape[:-1], -1)[..., box.slices()[-1]]

    return Quantized.of(packing, Lazy(packing.codes_shape, BYTE, codes), _bytes_of(scales, scales.dtype))


def _from_fp8(weight: Lazy, scales: Lazy, block: tuple[int, int]) -> Quantized:
    if weight.dtype != ml_dtypes.float8_e4m3fn or scales.dtype == BYTE:
        raise ValueError(f"it has {weight.dtype} with scales of {scales.dtype}, not float8_e4m3fn with floating ones")
    codes = Lazy(weight.shape, BYTE, lambda box, out: np.copyto(out, weight.read(box).view(BYTE)))
    return Quantized.of(Packing("fp8", weight.shape, block), codes, _bytes_of(scales, FP32))


def _bytes_of(tensor: Lazy, dtype: np.dtype) -> Lazy:
    """With a new last dimension, for the bytes of each element in `dtype`."""

    def fill(box: Box, out: np.ndarray) -> None:
        values = tensor.read(Box(box.offset[:-1], box.shape[:-1])).astype(dtype)
        out[...] = values[..., None].view(BYTE)[..., box.slices()[-1]]

    return Lazy((*tensor.shape, dtype.itemsize), BYTE, fill)


def decoded(contents: Contents[Lazy]) -> Contents[Lazy]:
    """The plain model that computes what the quantised one does."""
    info = contents.model
    weights: dict[str, Lazy] = {}
    for key, tensor in contents.weights.items():
        if (name := key.removesuffix(CODES)) in info.quantized:
            packing = Packing.from_dict(info.quantized[name])
            weights[name] = Quantized.of(packing, tensor, contents.weights[name + SCALES])
        elif key.removesuffix(SCALES) not in info.quantized:
            weights[key] = tensor
    config = info.config and {key: value for key, value in info.config.items() if key != "quantization_config"}
    return dataclasses.replace(contents, weights=weights, model=dataclasses.replace(info, config=config, quantized={}))
