"""Joins the results of attention's blocks: outputs by their log-sum-exps, and gradients by adding them up.

Each kernel takes several blocks at once, so that the running result passes through memory once for all of them.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from equishard.kernels.runtime import cdiv, jit, launch, power_of_two, tl, use_triton, wide
from equishard.kernels.selfcheck import Random, passes

__all__ = ["add_up", "merge", "merge_"]

NAME = "Triton merge"
SUM_NAME = "Triton sum"

Result = tuple[Tensor, Tensor]
"""An output [batch, tokens, heads, dim] and its log-sum-exp [batch, heads, tokens]."""


@torch.no_grad()
def merge(results: Sequence[Result], dtype: torch.dtype, *, fused: bool = True) -> Result:
    """Attention over all the disjoint sets of keys of `results`. It may overwrite the first of them.

    The output has `dtype`. If that is at least fp32, the log-sum-exp is float64, so that it can be merged again: in
    fp32 each merge would round it, and backward's weights would inherit that.
    """
    first, first_lse = results[0]
    lse_dtype = torch.float64 if dtype == wide(dtype) else torch.float32
    if _runs_as_kernel(results, fused):
        out = _reused(first, dtype)
        lse = _reused(first_lse, lse_dtype)
        _launch_merge(out, lse, results)
        return out, lse
    out = first.to(wide(dtype)).contiguous()
    lse = first_lse.double().contiguous()
    for block in results[1:]:
        merge_reference_(out, lse, *block)
    return out.to(dtype), lse.to(lse_dtype)


@torch.no_grad()
def merge_(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor, *, fused: bool = True) -> None:
    """Fold one block's attention into the running result, in place.

    `out` [batch, tokens, heads, dim] and `lse` [batch, heads, tokens] are at least fp32. A side whose log-sum-exp is
    -inf adds nothing, whatever its output holds; if both are, the result is 0 and -inf.

    Over many blocks, keep `lse` in float64: in fp32 each merge rounds it again, and backward's weights inherit that.
    """
    results = (out, lse), (block_out, block_lse)
    if out.is_contiguous() and lse.is_contiguous() and _runs_as_kernel(results, fused):
        _launch_merge(out, lse, results)
    else:
        merge_reference_(out, lse, block_out, block_lse)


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


@torch.no_grad()
def add_up(terms: Sequence[Tensor], dtype: torch.dtype, *, fused: bool = True) -> Tensor:
    """The sum of tensors of one shape, computed in at least fp32 and rounded to `dtype`. It may overwrite the first."""
    first = terms[0]
    if len(terms) == 1:
        return first.to(dtype)
    if use_triton(fused, *terms) and passes(SUM_NAME, _sample_sum, first.device, terms[-1].dtype):
        total = _reused(first, dtype)
        dense = tuple(term.contiguous() for term in terms)
        size = total.numel()
        launch(_add_up, cdiv(size, 2048), total, dense, size, COUNT=len(terms), BLOCK=2048, num_warps=8)
        return total
    total = first.to(wide(dtype))
    for term in terms[1:]:
        total.add_(term)
    return total.to(dtype)


def _reused(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Where a kernel writes a result like `tensor`: into that, if it can."""
    fits = tensor.dtype == dtype and tensor.is_contiguous()
    return tensor if fits else tensor.new_empty(tensor.shape, dtype=dtype)


def _runs_as_kernel(results: Sequence[Result], fused: bool) -> bool:
    last, last_lse = results[-1]
    fits = use_triton(fused, *(out for out, _ in results), last_lse)
    return fits and passes(NAME, _sample, last.device, last.dtype, last.shape[-1])


def _launch_merge(out: Tensor, lse: Tensor, results: Sequence[Result]) -> None:
    batch, tokens, heads, dim = out.shape
    outs, lses = (tuple(tensor.contiguous() for tensor in tensors) for tensors in zip(*results, strict=True))
    width = power_of_two(dim)
    rows = max(1024 // width, 1)
    launch(
        _merge, batch * cdiv(tokens, rows) * heads, out, lse, outs, lses, tokens, heads,
        COUNT=len(results), DIM=dim, WIDTH=width, ROWS=rows, num_warps=4,
    )  # fmt: skip


def _sample(random: Random, size: int, fused: bool) -> list[Tensor]:
    results = [(random(2, 5, 2, size), random(2, 2, 5).float()) for _ in range(3)]
    for _, lse in results:
        lse[1] -= 128
    out, lse = merge(results, torch.float32, fused=fused)
    return [out, *lse]


def _sample_sum(random: Random, _: int, fused: bool) -> list[Tensor]:
    terms = [random(3000).float(), random(3000), random(3000)]
    return [add_up(terms, terms[-1].dtype, fused=fused)]


@jit("tokens", "heads")
def _merge(
    out: tl.tensor, lse: tl.tensor, outs: tl.tuple, lses: tl.tuple, tokens: int, heads: int,
    COUNT: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    tiles, tile = tl.cdiv(tokens, ROWS), tl.program_id(0) // heads
    row, head = (tile // tiles).to(tl.int64), (tl.program_id(0) % heads).to(tl.int64)
    token = (tile % tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    query = (row * heads + head) * tokens + token
    element = ((row * tokens + token) * heads + head) * DIM + column
    inside = (token < tokens) & (column < DIM)

    top = tl.load(lses[0] + query, token < tokens, 0.0).to(tl.float64)
    for index in tl.static_range(1, COUNT):
        top = tl.maximum(top, tl.load(lses[index] + query, token < tokens, 0.0).to(tl.float64))
    shift = tl.where(top == -float("inf"), 0.0, top)
    total = tl.zeros((ROWS, 1), tl.float32)
    merged = tl.zeros((ROWS, WIDTH), tl.float32)
    for index in tl.static_range(COUNT):
        weight = tl.exp((tl.load(lses[index] + query, token < tokens, 0.0).to(tl.float64) - shift).to(tl.float32))
        total += weight
        merged += tl.where(weight == 0, 0.0, tl.load(outs[index] + element, inside).to(tl.float32)) * weight
    total = tl.where(total == 0, 1.0, total)
    tl.store(out + element, merged / total, inside)
    tl.debug_barrier()  # Several warps read each log-sum-exp; all must have done so before one overwrites it.
    tl.store(lse + query, top + tl.log(total), token < tokens)


@jit("size")
def _add_up(total: tl.tensor, terms: tl.tuple, size: tl.int64, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    index = first + tl.arange(0, BLOCK)
    if first + BLOCK <= size:  # Without a mask the accesses are vectorised, whatever the size.
        _add_block(total, terms, index, None, COUNT)
    else:
        _add_block(total, terms, index, index < size, COUNT)


@jit()
def _add_block(
    total: tl.tensor, terms: tl.tuple, index: tl.tensor, inside: tl.tensor | None, COUNT: tl.constexpr
) -> None:
    value = tl.load(terms[0] + index, inside).to(tl.float32)
    for term in tl.static_range(1, COUNT):
        value += tl.load(terms[term] + index, inside).to(tl.float32)
    tl.store(total + index, value, inside)
