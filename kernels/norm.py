"""RMSNorm (Zhang and Sennrich, 2019), forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from equishard.kernels.runtime import as_rows, cdiv, jit, launch, power_of_two, tl, use_triton, wide
from equishard.kernels.selfcheck import Random, passes, with_gradients

__all__ = ["rms_norm"]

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
    fits = use_triton(fused, x, weight) and weight.shape == x.shape[-1:] and len(weight) <= WIDEST
    if not (fits and passes(NAME, _sample, x.device, x.dtype, len(weight))):
        return rms_norm_reference(x, weight, eps, offset, round_first)
    # Rows are taken in their order in memory, so heads that were transposed with tokens need no copy.
    order = [*sorted(range(x.ndim - 1), key=x.stride().__getitem__, reverse=True), x.ndim - 1]
    out = _Norm.apply(x.permute(order), weight, float(eps), float(offset), round_first)
    return out.permute([order.index(axis) for axis in range(x.ndim)])


def rms_norm_reference(x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool) -> Tensor:
    """`rms_norm` in plain torch."""
    unit = x.to(wide(x.dtype))
    unit = unit * torch.rsqrt(unit.pow(2).mean(-1, keepdim=True) + eps)
    unit = unit.to(x.dtype) if round_first else unit
    return (unit * (weight.to(wide(weight.dtype)) + offset)).to(_result_dtype(x, weight, round_first))


def _sample(random: Random, size: int, fused: bool) -> list[Tensor]:
    return with_gradients(
        random, lambda x, weight: rms_norm(x, weight, 1e-6, fused=fused), random(5, size), random(size)
    )


def _result_dtype(x: Tensor, weight: Tensor, round_first: bool) -> torch.dtype:
    return torch.promote_types(x.dtype, weight.dtype) if round_first else x.dtype


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: float, round_first: bool) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.settings = (eps, offset, round_first)
        out = x.new_empty(x.shape, dtype=_result_dtype(x, weight, round_first))
        rows, tile = as_rows(x), _tile(len(weight))
        launch(
            _forward, cdiv(len(rows), tile["ROWS"]), rows, weight.contiguous(), out,
            rows.stride(0), len(rows), *ctx.settings, **tile,
        )  # fmt: skip
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, grad, tile = as_rows(x), as_rows(grad), _tile(len(weight))
        programs = min(cdiv(len(rows), tile["ROWS"]), PROGRAMS)
        dx = x.new_empty(x.shape)
        partial = x.new_empty(programs, len(weight), dtype=torch.float32) if ctx.needs_input_grad[1] else None
        launch(
            _backward, programs, rows, weight.contiguous(), grad, dx, partial,
            rows.stride(0), grad.stride(0), len(rows), *ctx.settings, **tile,
        )  # fmt: skip
        return dx, None if partial is None else partial.sum(0).to(weight.dtype), None, None, None


def _tile(size: int) -> dict[str, int]:
    width = power_of_two(size)
    return {"SIZE": size, "WIDTH": width, "ROWS": max(2048 // width, 1), "num_warps": min(max(width // 512, 4), 16)}


@jit("rows")
def _forward(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, stride: tl.int64, rows: int, eps: float, offset: float,
    ROUND_FIRST: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < SIZE)
    gain = tl.load(weight + column, column < SIZE, 0.0).to(tl.float32) + offset
    unit, _factor = _normalised(x + row * stride + column, inside, row < rows, eps, SIZE)
    if ROUND_FIRST:
        unit = unit.to(x.dtype.element_ty).to(tl.float32)
    tl.store(out + row * SIZE + column, unit * gain, inside)


@jit("rows")
def _backward(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, dx: tl.tensor, partial: tl.tensor | None,
    stride: tl.int64, grad_stride: tl.int64, rows: int, eps: float, offset: float,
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
        unit, factor = _normalised(x + row * stride + column, inside, row < rows, eps, SIZE)
        dunit = dout * gain
        along = tl.sum(dunit * unit, 1, keep_dims=True) / SIZE
        tl.store(dx + row * SIZE + column, (dunit - unit * along) * factor, inside)
        if ROUND_FIRST:
            unit = unit.to(x.dtype.element_ty).to(tl.float32)
        acc += dout * unit
    if partial is not None:
        tl.store(partial + tl.program_id(0) * SIZE + column, tl.sum(acc, 0, keep_dims=True), column < SIZE)


@jit()
def _normalised(pointers: tl.tensor, inside: tl.tensor, real: tl.tensor, eps: float, SIZE: tl.constexpr) -> tl.tuple:
    """Rows over their root mean square, and its reciprocal. Rows that are not `real` give 0, even if `eps` is 0."""
    x = tl.load(pointers, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.where(real, tl.sum(x * x, 1, keep_dims=True) / SIZE + eps, 1.0))
    return x * factor, factor
