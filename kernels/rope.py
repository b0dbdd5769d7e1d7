"""Rotary position embedding (Su et al., 2021) in transformers' layout, which pairs dimension i with i + half."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from equishard.kernels.first_order import first_order
from equishard.kernels.runtime import cdiv, dense_rows, jit, launch, power_of_two, tl, use_triton, wide
from equishard.kernels.selfcheck import Random, passes, with_gradients

__all__ = ["rope"]

NAME = "Triton RoPE"


def rope(x: Tensor, cos: Tensor, sin: Tensor, *, fused: bool = True) -> Tensor:
    """Rotate the first `rotary` dimensions of x [batch, heads, tokens, dim], and keep the others.

    `cos` and `sin` are [batch or 1, tokens, rotary]. If they need a gradient, the reference runs.
    """
    if use_triton(fused, x, cos, sin) and fits(x, cos, sin) and passes(NAME, _sample, x.device, x.dtype, x.shape[-1]):
        return _Rope.apply(x, cos, sin)
    return rope_reference(x, cos, sin)


def fits(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether these are the shapes that `rope` describes, with constant tables of one dtype."""
    return (
        (x.ndim, cos.ndim, cos.shape, cos.dtype) == (4, 3, sin.shape, sin.dtype)
        and cos.shape[:2] in ((1, x.shape[2]), (x.shape[0], x.shape[2]))
        and cos.shape[2] in range(2, x.shape[3] + 1, 2)
        and not (cos.requires_grad or sin.requires_grad)
    )


def rope_reference(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`rope` in plain torch."""
    dtype, half = torch.promote_types(x.dtype, cos.dtype), cos.shape[-1] // 2
    left, right, rest = x.to(wide(dtype)).split([half, half, x.shape[-1] - 2 * half], -1)
    (cos_left, cos_right), (sin_left, sin_right) = cos[:, None].chunk(2, -1), sin[:, None].chunk(2, -1)
    return torch.cat([left * cos_left - right * sin_left, right * cos_right + left * sin_right, rest], -1).to(dtype)


def _sample(random: Random, size: int, fused: bool) -> list[Tensor]:
    cos, sin = random(2, 1, 5, size - size % 2)
    return with_gradients(random, lambda x: rope(x, cos, sin, fused=fused), random(2, 8, 5, size))


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.dtype = x.dtype
        return _rotate(x, cos, sin, torch.promote_types(x.dtype, cos.dtype), transpose=False)

    @staticmethod
    @first_order("The fused rotary embedding")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, ctx.dtype, transpose=True), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, dtype: torch.dtype, transpose: bool) -> Tensor:
    """The result lies in memory as [batch, tokens, heads, dim], which attention and the projections both want."""
    batch, heads, tokens, dim = x.shape
    x, half = dense_rows(x), cos.shape[-1] // 2
    out = torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=dtype, device=x.device)
    rows = max(1024 // power_of_two(half), 1)
    together = min(heads & -heads, rows)  # The heads of one program share their token's tables through the cache.
    launch(
        _rope, batch * cdiv(tokens, rows // together) * (heads // together), x, cos.contiguous(), sin.contiguous(), out,
        *x.stride()[:3], tokens if len(cos) > 1 else 0, tokens, heads, DIM=dim, HALF=half, WIDTH=power_of_two(half),
        REST=power_of_two(dim - 2 * half), ROWS=rows, HEADS=together, TRANSPOSE=transpose,
    )  # fmt: skip
    return out


@jit("table_rows", "tokens", "heads")
def _rope(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, out: tl.tensor,
    x_row: tl.int64, x_head: tl.int64, x_token: tl.int64, table_rows: int, tokens: int, heads: int,
    DIM: tl.constexpr, HALF: tl.constexpr, WIDTH: tl.constexpr, REST: tl.constexpr,
    ROWS: tl.constexpr, HEADS: tl.constexpr, TRANSPOSE: tl.constexpr,
) -> None:  # fmt: skip
    groups, tiles = heads // HEADS, tl.cdiv(tokens, ROWS // HEADS)
    tile, lane = tl.program_id(0) // groups, tl.arange(0, ROWS)[:, None]
    row = (tile // tiles).to(tl.int64)
    token = (tile % tiles * (ROWS // HEADS) + lane // HEADS).to(tl.int64)
    head = (tl.program_id(0) % groups * HEADS + lane % HEADS).to(tl.int64)
    x += row * x_row + head * x_head + token * x_token
    out += ((row * tokens + token) * heads + head) * DIM

    column = tl.arange(0, WIDTH)[None, :]
    inside = (token < tokens) & (column < HALF)
    entry = (row * table_rows + token) * (2 * HALF) + column
    left, right = _halves(x + column, inside, HALF)
    cos_left, cos_right = _halves(cos + entry, inside, HALF)
    sin_left, sin_right = _halves(sin + entry, inside, HALF)
    if TRANSPOSE:
        sin_left, sin_right = -sin_right, -sin_left
    tl.store(out + column, left * cos_left - right * sin_left, inside)
    tl.store(out + HALF + column, right * cos_right + left * sin_right, inside)
    if 2 * HALF < DIM:
        rest = 2 * HALF + tl.arange(0, REST)[None, :]
        kept = (token < tokens) & (rest < DIM)
        tl.store(out + rest, tl.load(x + rest, kept).to(tl.float32), kept)


@jit()
def _halves(pointers: tl.tensor, inside: tl.tensor, HALF: tl.constexpr) -> tl.tuple:
    return tl.load(pointers, inside).to(tl.float32), tl.load(pointers + HALF, inside).to(tl.float32)
