"""The formats of quantised weights.

A quantised matrix is two tensors of bytes. Its *codes* stand for values of a fixed table, and each block of the matrix
has one of its *scales*. An element is its value times its block's scale, in fp32. Both tensors are sharded, gathered
and saved like any frozen parameter.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from equishard.errors import EquishardError
from equishard.layout import Shape

CODES, SCALES = "_codes", "_scales"
"""A quantised weight's two parameters have its name and these endings."""

FROM_BITSANDBYTES = ("nf4", "fp4")
FORMATS = (*FROM_BITSANDBYTES, "mxfp4", "fp8")

BITSANDBYTES_BLOCK = 64
MXFP4_BLOCK = 32

DECODED_AT_ONCE = 1 << 27
"""A stack of experts is decoded in runs of at most this many elements, or one expert at a time."""


@dataclass(frozen=True)
class Packing:
    """How one weight is quantised.

    Attributes:
        format: one of `FORMATS`.
        shape: [..., rows, columns], as it is packed. Stacked experts come first.
        block: the rows and columns that share a scale. The last block of either may be short.
        transposed: True if the model's weight has the rows and columns swapped.
        double: True if bitsandbytes quantised the scales too. They are kept as those decode.
    """

    format: str
    shape: Shape
    block: tuple[int, int]
    transposed: bool = False
    double: bool = False

    @staticmethod
    def from_dict(fields: Mapping[str, Any]) -> "Packing":
        return Packing(**{**fields, "shape": tuple(fields["shape"]), "block": tuple(fields["block"])})

    @property
    def codes_per_byte(self) -> int:
        return 1 if self.format == "fp8" else 2

    @property
    def codes_shape(self) -> Shape:
        return *self.shape[:-1], math.ceil(self.shape[-1] / self.codes_per_byte)

    @property
    def scales_shape(self) -> Shape:
        """The last dimension has a scale's bytes: an exponent of two for MXFP4, and else a little-endian fp32."""
        blocks = (math.ceil(size / block) for size, block in zip(self.shape[-2:], self.block, strict=True))
        return *self.shape[:-2], *blocks, 1 if self.format == "mxfp4" else 4

    @property
    def weight_shape(self) -> Shape:
        return swapped(self.shape) if self.transposed else self.shape

    def transpose(self) -> "Packing":
        return dataclasses.replace(self, transposed=not self.transposed)

    def cover(self, dim: int, runs: Sequence[range]) -> list[range]:
        """`runs` of the rows (`dim` −2) or the columns (−1), widened to whole blocks and bytes. They ascend."""
        grain = math.lcm(self.block[dim], self.codes_per_byte if dim == -1 else 1)
        merged: list[range] = []
        for run in sorted(runs, key=lambda run: run.start):
            start = run.start // grain * grain
            stop = min(math.ceil(run.stop / grain) * grain, self.shape[dim])
            if merged and start <= merged[-1].stop:
                merged[-1] = range(merged[-1].start, max(stop, merged[-1].stop))
            else:
                merged.append(range(start, stop))
        return merged


def swapped(shape: Sequence[int]) -> Shape:
    return *shape[:-2], shape[-1], shape[-2]


def bitsandbytes_packing(format: str, shape: Shape, double: bool, block: int = BITSANDBYTES_BLOCK) -> Packing:
    """bitsandbytes' blocks run on from one row into the next. There they are cut into shorter ones, of one scale."""
    return Packing(format, shape, (1, math.gcd(block, shape[-1])), double=double)


def bitsandbytes_settings(format: str) -> dict[str, Any]:
    """The `quantization_config` of `--quantize`."""
    return {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": format}


def format_of(settings: Mapping[str, Any]) -> str:
    """The format that a config's `quantization_config` names. Any that is not in `FORMATS` is refused."""
    method = settings.get("quant_method") if isinstance(settings, Mapping) else None
    name = str(getattr(method, "value", method))
    if isinstance(settings, Mapping) and (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        name = settings.get("bnb_4bit_quant_type", "fp4") if settings.get("load_in_4bit") else "bitsandbytes' LLM.int8"
    elif name == "fp8" and not _is_block(settings.get("weight_block_size", [128, 128])):
        name = "fp8 without a weight_block_size"
    if name not in FORMATS:
        raise unknown_format(name if name != "None" else "a quantization_config without a quant_method")
    return name


def unknown_format(name: str) -> EquishardError:
    return EquishardError(
        f"This model is quantised with {name}, which is not supported. Use its unquantised weights, or a version in "
        "bitsandbytes' NF4 or FP4, in MXFP4, or in fp8 with blocks."
    )


def _is_block(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 2 and all(type(n) is int and n > 0 for n in value)
