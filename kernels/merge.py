"""The log-sum-exp merge of attention over two disjoint sets of keys."""

from __future__ import annotations

import torch
from torch import Tensor

from equishard.kernels.runtime import cdiv, dense_rows, jit, launch, power_of_two, tl, use_triton
from equishard.kernels.selfcheck import Random, passes

__all__ = ["merge_"]

NAME = "Triton merge"


@torch.no_grad()
def merge_(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor, *, fused: bool = True) -> None:
    """Fold one block's attention into the running result, in place.

    `out` [batch, tokens, heads, dim] and `lse` [batch, heads, tokens] are at least fp32. A side whose log-sum-exp is
    -inf adds nothing, whatever its output holds; if both are, the result is 0 and -inf.

    Over many blocks, keep `lse` in float64: in fp32 each merge rounds it again, and backward's weights inherit that.
    """
    fits = use_triton(fused, out, block_out, block_lse) and out.is_contiguous() and lse.is_contiguous()
    if not (fits and passes(NAME, _sample, out.device, block_out.dtype, out.shape[-1])):
        return merge_reference_(out, lse, block_out, block_lse)
    batch, tokens, heads, dim = out.shape
    block_out, width = dense_rows(block_out), power_of_two(dim)
    rows = max(1024 // width, 1)
    launch(
        _merge, batch * cdiv(tokens, rows) * heads, out, lse, block_out, block_lse,
        *block_out.stride()[:3], *block_lse.stride(), tokens, heads, dim, width, rows, num_warps=8,
    )  # fmt: skip


def merge_reference_(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    """`merge_` in plain torch."""
    top = torch.maximum(lse, block_lse)
    top.masked_fill_(top == -torch.inf, 0)
    old, new = (lse - top).exp_(), (block_lse - top).exp_()
    total = old + new
    lse.copy_(top + total.log())
    total.masked_fill_(total == 0, 1)
    old, new = (share.div_(total).to(out.dtype).transpose(1, 2).unsqueeze(-1) for share in (old, new))
    out.masked_fill_(old == 0, 0).mul_(old).addcmul_(block_out.masked_fill(new == 0, 0), new)


def _sample(random: Random, size: int, fused: bool) -> list[Tensor]:
    out, lse, block_lse = random(2, 5, 2, size).float(), random(2, 2, 5).double(), random(2, 2, 5).float()
    lse[1] -= 128
    block_lse[1] -= 128
    merge_(out, lse, random(2, 5, 2, size), block_lse, fused=fused)
    return [out, *lse]


@jit("lse", "block_lse", "lse_row", "lse_head", "lse_token", "tokens", "heads")
def _merge(
    out: tl.tensor, lse: tl.tensor, block_out: tl.tensor, block_lse: tl.tensor,
    out_row: tl.int64, out_token: tl.int64, out_head: tl.int64,
    lse_row: tl.int64, lse_head: tl.int64, lse_token: tl.int64, tokens: int, heads: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    tiles, tile = tl.cdiv(tokens, ROWS), tl.program_id(0) // heads
    row, head = (tile // tiles).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    token = (tile % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    lse += (row * heads + head) * tokens + token
    block_lse += row * lse_row + head * lse_head + token * lse_token
    out += ((row * tokens + token) * heads + head) * DIM + column
    block_out += row * out_row + token * out_token + head * out_head + column

    inside = (token < tokens) & (column < DIM)
    ours, theirs = tl.load(out, inside), tl.load(block_out, inside).to(tl.float32)
    old, new = tl.load(lse, token < tokens, 0.0), tl.load(block_lse, token < tokens, 0.0)
    top = tl.maximum(old, new)
    shift = tl.where(top == -float("inf"), 0.0, top)
    old, new = tl.exp((old - shift).to(tl.float32)), tl.exp((new - shift).to(tl.float32))
    total = tl.where(old + new == 0, 1.0, old + new)
    merged = tl.where(old == 0, 0.0, ours) * (old / total) + tl.where(new == 0, 0.0, theirs) * (new / total)
    tl.store(out, merged, inside)
    tl.debug_barrier()  # Several warps read each log-sum-exp; all must have done so before one overwrites it.
    tl.store(lse, top + tl.log(total), token < tokens)
