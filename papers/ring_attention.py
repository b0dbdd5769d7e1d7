"""Ring Attention (arXiv 2310.01889) in USP's zigzag order (arXiv 2405.07719), on the backend's public names alone.

    model = backend.shard(model, Plan(mesh=Mesh(sequence=4)), backend.Extensions(attention=ring_attention))

Each rank keeps its queries. Keys and values go round the ring, and the blocks' results merge by their log-sum-exps.
Under a causal mask, late tokens have the most work. So each rank's run is halved, and the halves are dealt such that
each rank has an early one and a late one.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch import attention, collectives


def ring_attention(q: Tensor, k: Tensor, v: Tensor, mask: attention.Mask, group: Any) -> Tensor:
    """All tensors are [rows, this rank's tokens, heads, dim]."""
    width, deals = q.shape[1], _deals(group.size)

    def dealt(x: Tensor, targets: list[list[int]]) -> Tensor:
        halves = x.split([width // 2, width - width // 2], 1)
        return torch.cat([collectives.permute(half, to, group) for half, to in zip(halves, targets, strict=True)], 1)

    out = _Ring.apply(dealt(q, deals), dealt(torch.cat([k, v], -1), deals), mask, group)
    return dealt(out, [[to.index(rank) for rank in range(group.size)] for to in deals])


def _deals(ranks: int) -> list[list[int]]:
    """To which rank each rank's first half goes, and its second."""
    return [[min(half, 2 * ranks - 1 - half) for half in range(side, 2 * ranks, 2)] for side in (0, 1)]


def runs_of(rank: int, ranks: int, width: int) -> list[tuple[slice, range]]:
    """The two halves that a rank has been dealt: their places in its tensors, and their positions in the sequence."""
    places = slice(0, width // 2), slice(width // 2, width)
    starts = [to.index(rank) * width for to in _deals(ranks)]
    return [(place, range(start, start + width)[place]) for place, start in zip(places, starts, strict=True)]


def _blocks(mask: attention.Mask, group: Any, width: int, turn: int) -> Iterator[tuple[slice, slice, range, range]]:
    """Of this rank's queries, with the keys that it has after `turn` shifts."""
    for here, queries in runs_of(group.rank, group.size, width):
        for there, keys in runs_of((group.rank - turn) % group.size, group.size, width):
            if mask.sees(queries, keys):
                yield here, there, queries, keys


def _round(kv: Tensor, group: Any) -> Iterator[tuple[int, Tensor]]:
    """Each rank's keys and values in turn. The next travel while these are used."""
    for turn in range(group.size - 1):
        arriving = collectives.start_shift(kv, group)
        yield turn, kv
        kv = arriving()
    yield group.size - 1, kv


class _Ring(torch.autograd.Function):
    """It keeps only this rank's own tokens for backward, which sends the keys round once more."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, kv: Tensor, mask: attention.Mask, group: Any) -> Tensor:
        rows, width, heads, dim = q.shape
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros(rows, width, heads, kv.shape[-1] - dim, dtype=wide)
        lse = q.new_full((rows, heads, width), -torch.inf, dtype=wide)
        for turn, held in _round(kv, group):
            for here, there, queries, keys in _blocks(mask, group, width, turn):
                result = attention.block(
                    q[:, here], held[:, there, :, :dim], held[:, there, :, dim:], mask, queries, keys
                )
                out[:, here], lse[..., here] = attention.merge((out[:, here], lse[..., here]), result)
        ctx.mask, ctx.group = mask, group
        ctx.save_for_backward(q, kv, out := out.to(q.dtype), lse)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, kv, out, lse), mask, group = ctx.saved_tensors, ctx.mask, ctx.group
        dim, dq, dkv = q.shape[-1], torch.zeros_like(q, dtype=lse.dtype), torch.zeros_like(kv, dtype=lse.dtype)
        for turn, held in _round(kv, group):
            for here, there, queries, keys in _blocks(mask, group, q.shape[1], turn):
                inputs = q[:, here], held[:, there, :, :dim], held[:, there, :, dim:]
                terms = attention.block_backward(
                    grad[:, here], *inputs, out[:, here], lse[..., here], mask, queries, keys
                )
                dq[:, here] += terms[0]
                dkv[:, there] += torch.cat(list(terms[1:]), -1)
            dkv = collectives.shift(dkv, group)  # it follows its keys, and is home after the last turn
        return dq.to(q.dtype), dkv.to(kv.dtype), None, None
