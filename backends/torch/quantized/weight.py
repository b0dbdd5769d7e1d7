"""What a module shows in the place of a quantised weight.

It has the weight's shape and no memory. An operation decodes it, and autograd saves it rather than its values, so
backward decodes it again. Transposes, casts and choices of experts wait until then too.
"""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors
from equishard.checkpoint.quantized import code_values, exponent_values
from equishard.errors import EquishardError
from equishard.kernels.dequantize import dequantize
from equishard.quantization import DECODED_AT_ONCE, Packing, swapped

aten = torch.ops.aten


@dataclass(frozen=True)
class Slice:
    """A tensor rank holds whole blocks, and uses some of their rows or columns.

    Attributes:
        dim: −2 for the packed rows, or −1 for the columns.
        held: how many of those it holds.
        used: its runs of them, as indices into what it holds.
    """

    dim: int
    held: int
    used: tuple[range, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """`codes` and `scales` are the parameters themselves, since ZeRO-3 frees their values between uses.

    Attributes:
        stack: the leading dimension's length here, if it has one.
        experts: the index or run along it that is wanted.
    """

    codes: Tensor
    scales: Tensor
    packing: Packing
    slice: Slice | None
    dtype: torch.dtype
    fused: bool
    stack: tuple[int, ...]
    experts: int | range | None = None

    @property
    def packed_shape(self) -> tuple[int, ...]:
        stack = self.stack
        if self.experts is not None:
            stack = (len(self.experts),) if isinstance(self.experts, range) else ()
        shape = [*stack, *self.packing.shape[-2:]]
        if self.slice is not None:
            shape[self.slice.dim] = sum(map(len, self.slice.used))
        return tuple(shape)

    def decode(self) -> Tensor:
        packing, cut = self.packing, self.slice
        with torch_compat.guarded():  # outside its block, a sharded parameter gives a whole copy
            codes, scales = self.codes.detach(), self.scales.detach()
        with torch_compat.unguarded():
            codes, scales = (tensor.as_subclass(Tensor) for tensor in (codes, scales))
        if self.experts is not None:
            index = slice(self.experts.start, self.experts.stop) if isinstance(self.experts, range) else self.experts
            codes, scales = codes[index], scales[index]
        if packing.format == "mxfp4":
            scales = _table(None, codes.device).index_select(0, scales.flatten().int()).view(scales.shape)
        else:
            scales = scales.view(torch.float32)
        columns = cut.held if cut and cut.dim == -1 else packing.shape[-1]
        table = _table(packing.format, codes.device)
        weight = dequantize(codes, scales.squeeze(-1), table, packing.block, columns, self.dtype, self.fused)
        if cut and cut.used != (range(cut.held),):
            weight = torch.cat([weight.narrow(cut.dim, run.start, len(run)) for run in cut.used], cut.dim)
        return weight.mT if packing.transposed else weight


@functools.cache
def _table(format: str | None, device: torch.device) -> Tensor:
    """The values of a format's codes, or for None those of MXFP4's scales."""
    with torch.inference_mode(False):
        return torch.from_numpy(code_values(format) if format else exponent_values()).to(device)


class QuantizedWeight(Tensor):
    source: Source
    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    @staticmethod
    def of(source: Source) -> "QuantizedWeight":
        shape = source.packed_shape
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        if source.packing.transposed:
            shape, strides = swapped(shape), swapped(strides)
        weight = torch_compat.empty_wrapper(QuantizedWeight, shape, strides, source.dtype, source.codes.device)
        weight.source = source
        return weight

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if any(isinstance(tensor, cls) for tensor in torch_compat.written_by(op, args, kwargs)):
            _refuse_edit()
        if isinstance(args[0], cls) and (source := _without_decoding(op, args[0], args[1:], kwargs)):
            return QuantizedWeight.of(source)
        if op is aten._grouped_mm.default and isinstance(args[1], cls) and type(args[0]) is Tensor:
            given = torch_compat.arguments_of(op, args, kwargs)
            if (args[0].ndim, args[1].ndim, given["bias"], given["out_dtype"]) == (2, 3, None, None):
                return _grouped_product(args[0], args[1], given["offs"])
        args, kwargs = map_tensors(lambda weight: weight.source.decode(), (args, kwargs), cls)
        return op(*args, **kwargs)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, value: Tensor) -> None:
        _refuse_edit()

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if mode:
            raise untrainable(f"This {self.source.packing.format} weight")
        return self

    def tolist(self) -> list[Any]:
        return self.source.decode().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"A weight of shape {tuple(self.shape)} in {self.source.packing.format}"


def untrainable(name: str) -> EquishardError:
    return EquishardError(f"{name} is quantised, and cannot be trained. Train a LoRA adapter on it instead.")


def _refuse_edit() -> NoReturn:
    raise EquishardError(
        "A quantised weight cannot be changed. To merge an adapter, use backend.export(path, model, merge=True), or "
        "merge inside `with backend.gathered(model):`."
    )


def _without_decoding(op: Any, weight: QuantizedWeight, args: Any, kwargs: Any) -> Source | None:
    """The source of `op`'s result, if that can wait."""
    source, last = weight.source, weight.ndim - 1
    if op in (aten.detach.default, aten.alias.default):
        return source
    if op is aten.t.default or (op is aten.transpose.int and {dim % weight.ndim for dim in args} == {last - 1, last}):
        return dataclasses.replace(source, packing=source.packing.transpose())
    if op is aten._to_copy.default and kwargs.get("device") in (None, weight.device):
        return dataclasses.replace(source, dtype=kwargs.get("dtype") or source.dtype)
    if op is aten.select.int and weight.ndim == 3 and args[0] == 0:
        return dataclasses.replace(source, experts=_experts(source)[args[1]])
    return None


def _experts(source: Source) -> range:
    return source.experts if isinstance(source.experts, range) else range(source.stack[0])


def _grouped_product(rows: Tensor, weight: QuantizedWeight, ends: Tensor) -> Tensor:
    """Each expert's run of `rows`, which ends at its entry of `ends`, times its matrix."""
    source, experts = weight.source, _experts(weight.source)
    step = max(DECODED_AT_ONCE // math.prod(weight.shape[1:]), 1)
    if step >= len(experts):
        return aten._grouped_mm(rows, source.decode(), ends)
    edges = [0, *ends.tolist()]
    out = rows.new_zeros(len(rows), weight.shape[-1])
    for first in range(0, len(experts), step):
        some = experts[first : first + step]
        start, stop = edges[first], edges[first + len(some)]
        if stop > start:
            matrices = dataclasses.replace(source, experts=some).decode()
            out[start:stop] = aten._grouped_mm(rows[start:stop], matrices, ends[first : first + len(some)] - start)
    return out
