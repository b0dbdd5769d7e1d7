"""Attention of one block of queries on one block of keys under a `BlockMask`: the entry points and their references."""

from collections.abc import Iterator

import torch
from einops import rearrange
from torch import Tensor

from equishard.errors import EquishardError
from equishard.kernels import attention_launch
from equishard.kernels.mask import BlockMask
from equishard.kernels.runtime import use_triton, wide
from equishard.kernels.selfcheck import Random, passes

__all__ = ["BlockMask", "attention_backward", "attention_forward"]

NAME = "Triton attention"
QUERY_TILE, KEY_TILE = 128, 256


@torch.no_grad()
def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float, *, fused: bool = True
) -> tuple[Tensor, Tensor]:
    """The output [batch, queries, heads, dim] and the natural log-sum-exp [batch, heads, queries].

    `k` and `v` are [batch, keys, kv_heads, dim], and the output has `v`'s dim. A query that sees nothing gives 0 and
    -inf.
    """
    if _use_kernels(fused, q, k, v):
        return attention_launch.forward(q, k, v, mask, scale)
    with torch.autocast(q.device.type, enabled=False):
        return forward_reference(q, k, v, mask, scale)


@torch.no_grad()
def attention_backward(
    grad_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    mask: BlockMask,
    scale: float,
    *,
    fused: bool = True,
) -> tuple[Tensor, Tensor, Tensor]:
    """This block's share of the gradients of q, k and v, given `out` and `lse` merged over all blocks."""
    if _use_kernels(fused, q, k, v):
        return attention_launch.backward(grad_out, q, k, v, out, lse, mask, scale)
    with torch.autocast(q.device.type, enabled=False):
        return backward_reference(grad_out, q, k, v, out, lse, mask, scale)


def _use_kernels(fused: bool, q: Tensor, k: Tensor, v: Tensor) -> bool:
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (q.shape[0], q.shape[3]) or q.shape[2] % k.shape[2]:
        raise EquishardError(
            f"Attention got q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}. Pass [batch, tokens, heads, "
            "dim] with one batch, one dim for q and k, and a number of query heads that the key and value heads divide."
        )
    return q.dtype == k.dtype == v.dtype and runs_as_kernel(q, fused, v.shape[-1]) and bool(k.numel())


def runs_as_kernel(q: Tensor, fused: bool, value_size: int = 0) -> bool:
    """Whether the Triton kernel takes queries of this device, dtype and head size, with values of this size."""
    size = max(q.shape[-1], value_size)
    widest = 256 if q.dtype == torch.float32 or torch.version.hip else 512  # as shared memory allows
    return use_triton(fused, q) and size <= widest and passes(NAME, _sample, q.device, q.dtype, size)


def sample_inputs(random: Random, tokens: int, size: int) -> tuple[Tensor, ...]:
    """(grad, q, k, v) of two rows, for the safety net. In the second row every score is near −128.

    The queries are large along one dimension and the keys small, so that the gradients still round well.
    """
    grad, q, k, v = (random(2, tokens, heads, size) for heads in (2, 2, 1, 1))
    q[1, ..., 0], k[1, ..., 0] = -512 * size**0.5, 0.25
    return grad, q, k, v


def sample_mask(tokens: int, device: torch.device, causal: bool) -> BlockMask:
    stop = torch.arange(1, tokens + 1, dtype=torch.int32, device=device)[None]
    return BlockMask(torch.zeros_like(stop), stop if causal else torch.full_like(stop, tokens))


def _sample(random: Random, size: int, fused: bool) -> list[Tensor]:
    grad, q, k, v = sample_inputs(random, 136, size)  # more than a tile, so that there are whole and cut ones
    mask, scale = sample_mask(136, q.device, causal=True), size**-0.5
    out, lse = attention_forward(q, k, v, mask, scale, fused=fused)
    grads = attention_backward(grad, q, k, v, out, lse, mask, scale, fused=fused)
    return [row for result in (out, lse, *grads) for row in result]


def forward_reference(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float) -> tuple[Tensor, Tensor]:
    """`attention_forward` in plain torch, with an online softmax over tiles."""
    (batch, tokens, heads, _), kv_heads = q.shape, k.shape[2]
    k, v = _grouped(k, kv_heads), _grouped(v, kv_heads)
    out, lse = q.new_empty(*q.shape[:-1], v.shape[-1]), k.new_empty(batch, heads, tokens)
    for queries, key_tiles in tiles(mask, tokens, k.shape[2]):
        rows = _grouped(q[:, queries], kv_heads) * scale
        acc = rows.new_zeros(*rows.shape[:-1], v.shape[-1])
        top = rows.new_full((*rows.shape[:-1], 1), torch.finfo(rows.dtype).min)
        total = torch.zeros_like(top)
        for keys, hidden in key_tiles:
            scores = _hide_(_scores(rows, k[:, :, keys], mask), hidden)
            previous, top = top, torch.maximum(top, scores.amax(-1, keepdim=True))
            decay, weights = (previous - top).exp_(), scores.sub_(top).exp_()
            total.mul_(decay).add_(weights.sum(-1, keepdim=True))
            if mask.dropout:
                weights.mul_(mask.kept(batch, heads, queries, keys).view_as(weights)).mul_(mask.boost)
            acc.mul_(decay).add_(weights @ v[:, :, keys])
        lse[:, :, queries] = (top + total.log()).view(batch, heads, -1)
        out[:, queries] = _ungrouped(acc.div_(total.masked_fill_(total == 0, 1)), heads)
    return out, lse


def backward_reference(
    grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: BlockMask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`attention_backward` in plain torch."""
    (batch, tokens, heads, _), kv_heads = q.shape, k.shape[2]
    k, v = _grouped(k, kv_heads), _grouped(v, kv_heads)
    dq, dk, dv = q.new_empty(q.shape), torch.zeros_like(k), torch.zeros_like(v)
    lse = lse.masked_fill(lse == -torch.inf, torch.inf)
    for queries, key_tiles in tiles(mask, tokens, k.shape[2]):
        rows, grads = _grouped(q[:, queries], kv_heads) * scale, _grouped(grad_out[:, queries], kv_heads)
        delta = (grads * _grouped(out[:, queries], kv_heads)).sum(-1, keepdim=True)
        norm, acc = lse[:, :, queries].reshape(delta.shape), torch.zeros_like(rows)
        for keys, hidden in key_tiles:
            scores = _scores(rows, k[:, :, keys], mask)
            weights = _hide_(scores - norm, hidden).exp_()
            dropped, dscores = weights, grads @ v[:, :, keys].mT
            if mask.dropout:
                factor = mask.kept(batch, heads, queries, keys).view_as(weights).to(weights.dtype).mul_(mask.boost)
                dropped, dscores = weights * factor, dscores.mul_(factor)
            dscores.sub_(delta).mul_(weights)
            if mask.softcap:
                dscores.mul_(1 - scores.div_(mask.softcap).square_())
            acc += dscores @ k[:, :, keys]
            dk[:, :, keys] += dscores.mT @ rows
            dv[:, :, keys] += dropped.mT @ grads
        dq[:, queries] = _ungrouped(acc.mul_(scale), heads)
    return dq, dk.transpose(1, 2).contiguous().to(q.dtype), dv.transpose(1, 2).contiguous().to(q.dtype)


def tiles(mask: BlockMask, queries: int, keys: int) -> Iterator[tuple[slice, Iterator[tuple[slice, Tensor | None]]]]:
    """Each tile of queries, with the tiles of keys that it sees and what is hidden in them (None: nothing)."""
    start, stop = mask.intervals(keys)
    host_start, host_stop = start.cpu().numpy(), stop.cpu().numpy()

    def key_tiles(rows: slice) -> Iterator[tuple[slice, Tensor | None]]:
        starts, stops = host_start[:, rows], host_stop[:, rows]
        end = int(stops.max(initial=0))
        for low in range(int(starts.min(initial=keys)), end, KEY_TILE):
            high = min(low + KEY_TILE, end)
            if mask.valid is None and starts.max() <= low and stops.min() >= high:
                yield slice(low, high), None
            elif ((starts < high) & (stops > low)).any():
                index = torch.arange(low, high, device=start.device)
                hidden = (index < start[:, rows, None]) | (index >= stop[:, rows, None])
                yield slice(low, high), hidden if mask.valid is None else hidden | ~mask.valid[:, None, low:high]

    for first in range(0, queries, QUERY_TILE):
        rows = slice(first, min(first + QUERY_TILE, queries))
        yield rows, key_tiles(rows)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    return rearrange(x, "b t (kv group) d -> b kv (group t) d", kv=kv_heads).contiguous().to(wide(x.dtype))


def _ungrouped(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "b kv (group t) d -> b t (kv group) d", group=heads // x.shape[1])


def _scores(rows: Tensor, k: Tensor, mask: BlockMask) -> Tensor:
    scores = rows @ k.mT
    return scores.div_(mask.softcap).tanh_().mul_(mask.softcap) if mask.softcap else scores


def _hide_(scores: Tensor, hidden: Tensor | None) -> Tensor:
    if hidden is not None:
        scores.view(len(scores), -1, *hidden.shape[1:]).masked_fill_(hidden[:, None], -torch.inf)
    return scores
