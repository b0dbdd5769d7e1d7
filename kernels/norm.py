"""RMSNorm (Zhang and Sennrich, 2019), forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from equishard.kernels.first_order import first_order
from equishard.kernels.runtime import as_rows, cdiv, jit, launch, power_of_two, tl, use_triton, wide
from equishard.kernels.selfcheck import Random, passes, with_gradients

__all__ = ["add_and_rms_norm", "rms_norm"]

NAME = "Triton RMSNorm"

WIDEST = 16384
"""A program keeps whole rows in registers, so wider ones go to the reference."""

PROGRAMS = 512
"""Backward runs at most this many, about four for each multiprocessor of an H100."""


def rms_norm(
    x: Tensor, weight: Tensor, eps: float, *, offset: float = 0.0, round_first: bool = True, fused: bool = True
) -> Tensor:
    """(offset + weight) * x / sqrt(mean(x²) + eps) over the last dimension.

    With `round_first` the normalised x is rounded to x's dtype before the product, as in Llama; without, the product
    is, as in Gemma, whose `offset` is 1.
    """
    if not _runs_as_kernel(x, weight, fused):
        return rms_norm_reference(x, weight, eps, offset, round_first)
    # Rows are taken in their order in memory, so heads that were transposed with tokens need no copy.
    order = [*sorted(range(x.ndim - 1), key=x.stride().__getitem__, reverse=True), x.ndim - 1]
    out = _Norm.apply(x.permute(order), weight, float(eps), float(offset), round_first)
    return out.permute([order.index(axis) for axis in range(x.ndim)])


def add_and_rms_norm(
    x: Tensor,
    addend: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    offset: float = 0.0,
    round_first: bool = True,
    fused: bool = True,
) -> tuple[Tensor, Tensor]:
    """The residual stream x + addend, and its `rms_norm`. Backward adds the stream's gradient in the norm's kernel."""
    if addend is not None and (addend.shape, addend.dtype) != (x.shape, x.dtype):
        return add_and_rms_norm(x + addend, None, weight, eps, offset=offset, round_first=round_first, fused=fused)
    if _runs_as_kernel(x, weight, fused):
        return _AddAndNorm.apply(x, addend, weight, float(eps), float(offset), round_first)
    total = x if addend is None else x + addend
    return total, rms_norm_reference(total, weight, eps, offset, round_first)


def _runs_as_kernel(x: Tensor, weight: Tensor, fused: bool) -> bool:
    fits = use_triton(fused, x, weight) and weight.shape == x.shape[-1:] and len(weight) <= WIDEST
    return fits and passes(NAME, _sample, x.device, x.dtype, len(weight))


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool) -> Tensor:
    """`rms_norm` in plain torch."""
    unit = x.to(wide(x.dtype))
    unit = unit * torch.rsqrt(unit.pow(2).mean(-1, keepdim=True) + eps)
    unit = unit.to(x.dtype) if round_first else unit
    return (unit * (weight.to(wide(weight.dtype)) + offset)).to(_result_dtype(x, weight, round_first))


def _sample(random: Random, size: int, fused: bool) -> list[Tensor]:
    def both_forms(x: Tensor, addend: Tensor, weight: Tensor) -> Tensor:
        alone = rms_norm(x, weight, 1e-6, fused=fused)
        return torch.stack([alone, *add_and_rms_norm(x, addend, weight, 1e-6, fused=fused)])

    return with_gradients(random, both_forms, random(5, size), random(5, size), random(size))


def _result_dtype(x: Tensor, weight: Tensor, round_first: bool) -> torch.dtype:
    return torch.promote_types(x.dtype, weight.dtype) if round_first else x.dtype


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = settings
        return _run_forward(x, None, weight, settings)[1]

    @staticmethod
    @first_order("The fused RMSNorm")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_run_backward(ctx, grad, None, ctx.needs_input_grad[1]), None, None, None


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor | None, weight: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
        total, out = _run_forward(x, addend, weight, settings)
        ctx.save_for_backward(total, weight)
        ctx.settings = settings
        return total, out

    @staticmethod
    @first_order("The fused RMSNorm")
    def backward(ctx: Any, total_grad: Tensor, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dweight = _run_backward(ctx, grad, total_grad, ctx.needs_input_grad[2])
        return dx, dx if ctx.needs_input_grad[1] else None, dweight, None, None, None


def _run_forward(x: Tensor, addend: Tensor | None, weight: Tensor, settings: tuple[Any, ...]) -> tuple[Tensor, Tensor]:
    """`settings` are eps, offset and round_first."""
    out = x.new_empty(x.shape, dtype=_result_dtype(x, weight, settings[2]))
    total = None if addend is None else x.new_empty(x.shape)
    rows = as_rows(x)
    tile = _tile(len(weight))
    launch(
        _forward, cdiv(len(rows), tile["ROWS"]), rows, _dense(addend), weight.contiguous(), total, out,
        rows.stride(0), len(rows), *settings, **tile,
    )  # fmt: skip
    return x if total is None else total, out


def _run_backward(ctx: Any, grad: Tensor, total_grad: Tensor | None, trained: bool) -> tuple[Tensor, Tensor | None]:
    x, weight = ctx.saved_tensors
    rows = as_rows(x)
    grad = as_rows(grad)
    tile = _tile(len(weight))
    programs = min(cdiv(len(rows), tile["ROWS"]), PROGRAMS)
    dx = x.new_empty(x.shape)
    partial = x.new_empty(programs, len(weight), dtype=torch.float32) if trained else None
    launch(
        _backward, programs, rows, weight.contiguous(), grad, _dense(total_grad), dx, partial,
        rows.stride(0), grad.stride(0), len(rows), *ctx.settings, **tile,
    )  # fmt: skip
    return dx, None if partial is None else partial.sum(0).to(weight.dtype)


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _tile(size: int) -> dict[str, int]:
    width = power_of_two(size)
    return {"SIZE": size, "WIDTH": width, "ROWS": max(2048 // width, 1), "num_warps": min(max(width // 512, 4), 16)}


@jit("rows")
def _forward(
    x: tl.tensor, addend: tl.tensor | None, weight: tl.tensor, total: tl.tensor | None, out: tl.tensor,
    stride: tl.int64, rows: int, eps: float, offset: float,
    ROUND_FIRST: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < SIZE)
    gain = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + offset
    value = tl.load(x + row * stride + column, inside, 0.0)
    if addend is not None:
        value = value.to(tl.float32) + tl.load(addend + row * SIZE + column, inside, 0.0).to(tl.float32)
        value = value.to(x.dtype.element_ty)
        tl.store(total + row * SIZE + column, value, inside)
    unit, _factor = _normalised(value, row < rows, eps, SIZE)
    if ROUND_FIRST:
        unit = unit.to(x.dtype.element_ty).to(tl.float32)
    tl.store(out + row * SIZE + column, unit * gain, inside)


@jit("rows")
def _backward(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, total_grad: tl.tensor | None, dx: tl.tensor,
    partial: tl.tensor | None, stride: tl.int64, grad_stride: tl.int64, rows: int, eps: float, offset: float,
    ROUND_FIRST: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes every n-th tile of rows, and writes its own term of the weight's gradient to `partial`."""
    column = tl.arange(0, WIDTH)[None, :]
    gain = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + offset
    acc = tl.zeros((ROWS, WIDTH), tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = tl.cast(tile, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        inside = (row < rows) & (column < SIZE)
        dout = tl.load(grad + row * grad_stride + column, inside, 0.0).to(tl.float32)
        unit, factor = _normalised(tl.load(x + row * stride + column, inside, 0.0), row < rows, eps, SIZE)
        dunit = dout * gain
        along = tl.sum(dunit * unit, 1, keep_dims=True) / SIZE
        dvalue = (dunit - unit * along) * factor
        if total_grad is not None:
            dvalue += tl.load(total_grad + row * SIZE + column, inside, 0.0).to(tl.float32)
        tl.store(dx + row * SIZE + column, dvalue, inside)
        if ROUND_FIRST:
            unit = unit.to(x.dtype.element_ty).to(tl.float32)
        acc += dout * unit
    if partial is not None:
        tl.store(partial + tl.program_id(0) * SIZE + column, tl.sum(acc, 0, keep_dims=True), column < SIZE)


@jit()
def _normalised(values: tl.tensor, real: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tuple:
    """Rows over their root mean square, and its reciprocal. Rows that are not `real` give 0, even if `eps` is 0."""
    x = values.to(tl.float32)
    factor = tl.rsqrt(tl.where(real, tl.sum(x * x, 1, keep_dims=True) / SIZE + eps, 1.0))
    return x * factor, factor
