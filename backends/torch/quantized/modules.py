"""Modules whose weights are quantised.

Such a module has two frozen parameters of bytes in the place of each such weight, and shows a `QuantizedWeight` under
the weight's name. Its class is a subclass of the one that it had, so its own code runs on.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.quantized.weight import QuantizedWeight, Slice, Source
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.layout import Placement
from equishard.quantization import CODES, SCALES, Packing

Ranges = tuple[tuple[range, ...], ...]


class Packed(nn.Module):
    """The first base of such a module's class.

    Attributes:
        packings: by the weight's name.
        slices: what a tensor rank uses of each weight that is split.
        decoded_dtype: of the weights that it shows.
        compute_dtype: of a linear layer's product. None is its input's.
        fused: whether the Triton kernel may decode.
    """

    packings: dict[str, Packing]
    slices: dict[str, Slice]
    decoded_dtype: torch.dtype
    compute_dtype: torch.dtype | None = None
    fused = True

    def __getattr__(self, name: str) -> Any:
        packing = vars(self).get("packings", {}).get(name)
        if packing is None:
            return super().__getattr__(name)
        codes, scales = getattr(self, name + CODES), getattr(self, name + SCALES)
        cut = self.slices.get(name) if type(codes) is nn.Parameter else None  # else it stands for the whole
        stack = tuple(codes.shape[:-2])
        return QuantizedWeight.of(Source(codes, scales, packing, cut, self.decoded_dtype, self.fused, stack))

    def unpack(self, weights: dict[str, nn.Parameter]) -> None:
        """Become a plain module again, with these in the place of the quantised weights."""
        table = torch_compat.own_parameters(self)
        for name, weight in weights.items():
            del table[name + SCALES]
            _replace(table, name + CODES, {name: weight})
        self.__class__ = type(self).__bases__[1]
        for name in ("packings", "slices", "decoded_dtype", "compute_dtype", "fused"):
            vars(self).pop(name, None)

    def extra_repr(self) -> str:
        formats = (f"{name}={packing.format}" for name, packing in self.packings.items())
        return ", ".join(filter(None, [super().extra_repr(), *formats]))


class PackedLinear(Packed):
    """For `nn.Linear`, and for transformers' `Conv1D`, whose weight is the transpose."""

    def forward(self, input: Tensor) -> Tensor:
        return self.product(input, self.bias)

    @torch.compiler.disable
    def product(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        dtype = self.compute_dtype or x.dtype
        weight = self.weight if isinstance(self, nn.Linear) else self.weight.t()
        # Of an input that is not contiguous, torch would make a batched product, which saves the decoded weight.
        y = F.linear(x.to(dtype).contiguous(), weight.to(dtype), None if bias is None else bias.to(dtype))
        return y.to(x.dtype) if self.compute_dtype else y


@functools.cache
def _packed_class(plain: Any) -> type:
    """It has the name and the home of `plain`, by which models and rules know their modules."""
    is_linear = plain is nn.Linear or (plain.__name__, plain.__module__) == ("Conv1D", "transformers.pytorch_utils")
    return type(plain.__name__, (PackedLinear if is_linear else Packed, plain), {"__module__": plain.__module__})


def pack(module: Any, name: str, packing: Packing, codes: Tensor | None = None, scales: Tensor | None = None) -> None:
    """Replace the parameter `name`. Without `codes` and `scales`, those are on the meta device."""
    table = torch_compat.own_parameters(module)
    if not isinstance(module, Packed):
        module.__class__ = _packed_class(module.__class__)
        vars(module).update(packings={}, slices={}, decoded_dtype=table[name].dtype)
    module.packings = module.packings | {name: packing}
    new = {}
    for ending, shape, values in ((CODES, packing.codes_shape, codes), (SCALES, packing.scales_shape, scales)):
        values = torch.empty(shape, dtype=torch.uint8, device="meta") if values is None else values
        new[name + ending] = values if isinstance(values, nn.Parameter) else nn.Parameter(values, False)
    _replace(table, name, new)


def _replace(table: dict[str, Any], name: str, new: dict[str, Any]) -> None:
    """In its place among the others."""
    entries = [entry for key, value in table.items() for entry in (new.items() if key == name else [(key, value)])]
    table.clear()
    table.update(entries)


def packed_modules(model: nn.Module) -> Iterator[tuple[str, Packed]]:
    return ((name, module) for name, module in model.named_modules() if isinstance(module, Packed))


def packings_of(model: nn.Module) -> dict[str, Packing]:
    """By the names of the weights in the plain model."""
    return {
        f"{prefix}.{name}".lstrip("."): packing
        for prefix, module in packed_modules(model)
        for name, packing in module.packings.items()
    }


def own_weights(module: nn.Module) -> dict[str, Tensor]:
    """Its own parameters by name, with a quantised weight in the place of its two."""
    weights: dict[str, Tensor] = dict(module.named_parameters(recurse=False))
    for name in module.packings if isinstance(module, Packed) else ():
        del weights[name + CODES], weights[name + SCALES]
        weights[name] = getattr(module, name)
    return weights


def stored_in(weight: Tensor) -> list[Tensor]:
    """The parameters that hold a module's weight."""
    if isinstance(weight, QuantizedWeight):
        return [weight.source.codes, weight.source.scales]
    return [weight]


def set_precision(model: nn.Module, dtype: torch.dtype | None, fused: bool) -> None:
    """Decode to a plan's `dtype`, which also overrules a layer's `compute_dtype`, or else to the model's."""
    own = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    for _, module in packed_modules(model):
        module.decoded_dtype = dtype or own or module.decoded_dtype
        module.compute_dtype = None if dtype else module.compute_dtype
        module.fused = fused


def place(weight: QuantizedWeight, dim: int, ranges: Ranges) -> tuple[Placement, Placement, list[Slice]]:
    """For tensor ranks that use these `ranges` of a dimension: where the codes and scales go, and each rank's slice."""
    packing = weight.source.packing
    from_end = dim - weight.ndim
    if packing.transposed:
        from_end = {-1: -2, -2: -1}[from_end]
    covers = [packing.cover(from_end, runs) for runs in ranges]

    def in_units_of(size: int) -> Placement:
        held = (tuple(range(run.start // size, math.ceil(run.stop / size)) for run in cover) for cover in covers)
        return Placement(weight.ndim + from_end, tuple(held))

    codes = in_units_of(packing.codes_per_byte if from_end == -1 else 1)
    slices = [_slice(from_end, cover, runs) for cover, runs in zip(covers, ranges, strict=True)]
    return codes, in_units_of(packing.block[from_end]), slices


def _slice(dim: int, cover: Sequence[range], runs: Sequence[range]) -> Slice:
    starts = [0, *itertools.accumulate(map(len, cover))]
    used: list[range] = []
    for run in runs:
        shift = next(start - held.start for start, held in zip(starts, cover, strict=False) if run.start in held)
        if used and used[-1].stop == run.start + shift:
            used[-1] = range(used[-1].start, run.stop + shift)
        else:
            used.append(range(run.start + shift, run.stop + shift))
    return Slice(dim, starts[-1], tuple(used))


def show_slices(model: nn.Module, slices: dict[int, list[Slice]], rank: int, patches: Patches) -> None:
    """Call it once the parameters are cut. `slices` has each rank's, by the id of a weight's codes."""
    for _, module in packed_modules(model):
        keys = {name: id(getattr(module, name + CODES)) for name in module.packings}
        patches.set(module, "slices", {name: slices[key][rank] for name, key in keys.items() if key in slices})
