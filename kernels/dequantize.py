"""Decodes a quantised weight: each code's value in a table, times its block's scale."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from equishard.kernels.runtime import DTYPES, cdiv, jit, launch, power_of_two, tl, use_triton
from equishard.kernels.selfcheck import Random, passes

__all__ = ["dequantize"]

NAME = "Triton dequantize"
_TILE = 4096  # elements


def dequantize(
    codes: Tensor,
    scales: Tensor,
    table: Tensor,
    block: tuple[int, int],
    columns: int,
    dtype: torch.dtype,
    fused: bool = True,
) -> Tensor:
    """[..., rows, columns] in `dtype`. The products are made in fp32.

    Args:
        codes: [..., rows, a row's bytes], of uint8.
        scales: [..., blocks of rows, blocks of columns], of fp32.
        table: [256, codes in a byte], of fp32.
        block: the rows and columns that share a scale. The last block of either may be short.
    """
    if not (dtype in DTYPES and use_triton(fused, scales) and passes(NAME, _sample, codes.device, dtype)):
        return dequantize_reference(codes, scales, table, block, columns, dtype)
    out = scales.new_empty(*codes.shape[:-1], columns, dtype=dtype)
    all_rows = math.prod(codes.shape[:-1])
    width = min(power_of_two(columns), 512)
    launch(
        _decode, cdiv(all_rows, _TILE // width) * cdiv(columns, width), codes.contiguous(), scales.contiguous(), table,
        out, all_rows, codes.shape[-2], COLUMNS=columns, PER_BYTE=table.shape[1], BLOCK_ROWS=block[0],
        BLOCK_COLUMNS=block[1], WIDTH=width, HEIGHT=_TILE // width, num_warps=8,
    )  # fmt: skip
    return out


def dequantize_reference(
    codes: Tensor, scales: Tensor, table: Tensor, block: tuple[int, int], columns: int, dtype: torch.dtype
) -> Tensor:
    """`dequantize` in plain torch."""
    values = table.index_select(0, codes.flatten().int()).view(*codes.shape[:-1], -1)[..., :columns]
    by_row = scales.repeat_interleave(block[0], -2)[..., : codes.shape[-2], :]
    whole, rest = divmod(columns, block[1])
    values[..., : columns - rest].unflatten(-1, (whole, block[1])).mul_(by_row[..., :whole, None])
    if rest:
        values[..., -rest:].mul_(by_row[..., whole:])
    return values.to(dtype).contiguous()


def _sample(random: Random, size: int, fused: bool) -> list[Tensor]:
    results = []
    for per_byte, block in ((2, (1, 32)), (1, (4, 16))):
        noise = random(2, 7, cdiv(75, per_byte))
        codes = (noise.float().abs() * 100).clamp(max=255).to(torch.uint8)
        scales = random(2, cdiv(7, block[0]), cdiv(75, block[1])).float()
        results.append(dequantize(codes, scales, random(256, per_byte).float(), block, 75, noise.dtype, fused))
    return results


@jit("all_rows", "rows")
def _decode(
    codes: tl.tensor, scales: tl.tensor, table: tl.tensor, out: tl.tensor, all_rows: int, rows: int,
    COLUMNS: tl.constexpr, PER_BYTE: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr, HEIGHT: tl.constexpr,
) -> None:  # fmt: skip
    tiles = (COLUMNS + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) // tiles).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0) % tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
    inside = (row < all_rows) & (column < COLUMNS)
    byte = tl.load(codes + row * ((COLUMNS + PER_BYTE - 1) // PER_BYTE) + column // PER_BYTE, inside, other=0)
    value = tl.load(table + byte.to(tl.int32) * PER_BYTE + column % PER_BYTE, inside)
    # Each matrix of a stack starts a new block of rows.
    block_row = row // rows * ((rows + BLOCK_ROWS - 1) // BLOCK_ROWS) + row % rows // BLOCK_ROWS
    blocks = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    scale = tl.load(scales + block_row * blocks + column // BLOCK_COLUMNS, inside)
    tl.store(out + row * COLUMNS + column, value * scale, inside)
