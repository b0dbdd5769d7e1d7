"""The blocks from which a chunked or distributed attention is built. They run on the backend's own kernels.

Tensors are [rows, tokens, heads, dim]. Keys and values may have fewer, grouped heads. A log-sum-exp is
[rows, heads, tokens], and −inf for a query that sees no key.
"""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equishard.backends.torch.sequence import operators
from equishard.backends.torch.sequence.chunked import Options
from equishard.backends.torch.utils.devices import to_device
from equishard.kernels.attention import BlockMask
from equishard.kernels.runtime import wide
from equishard.schedule import Visibility, visibility

__all__ = ["Mask", "block", "block_backward", "causal_mask", "merge"]


@dataclass(frozen=True, eq=False)
class Mask:
    """Which keys each query of a whole sequence sees, with the layer's scale, soft cap and dropout.

    Positions past the sequence's end are padding: they see nothing, and nothing sees them.
    """

    visible: Visibility
    options: Options
    seed: int = 0

    def sees(self, queries: range, keys: range) -> bool:
        """Whether any of these queries sees any of these keys. If not, their block can be skipped.

        Keys that came by a differentiable collective must still reach the result, as in `out + 0 * k.sum()`.
        Otherwise this rank misses that collective's backward, and the others wait for it.
        """
        return self._kind(queries, keys) is not None

    def _kind(self, queries: range, keys: range) -> str | None:
        tokens = self.visible.start.shape[1]
        real = [range(run.start, min(run.stop, tokens)) for run in (queries, keys)]
        kind = self.visible.kind(*real) if all(real) else None
        return kind if kind is None or real == [queries, keys] else "cut"

    def arguments_for(self, q: Tensor, k: Tensor, v: Tensor, queries: range, keys: range) -> tuple[Any, ...]:
        """For `block`: the operator, and what follows the tensors in its call."""
        options, kind = self.options, self._kind(queries, keys)
        is_plain = kind in ("full", "causal") and options.softcap is None and not options.dropout
        operator = operators.choose(q, k, kind == "causal", True) if is_plain and v.shape[3] <= k.shape[3] else None
        return (
            operator,
            kind == "causal",
            functools.partial(self._of_block, queries, keys, q.device),
            options.scale,
            options.fused,
        )

    def _of_block(self, queries: range, keys: range, device: torch.device) -> BlockMask:
        def cut(array: Any, run: range) -> Tensor:
            own = array[:, run.start : run.stop]
            return to_device(torch.from_numpy(np.pad(own, ((0, 0), (0, len(run) - own.shape[1])))), device)

        visible, options = self.visible, self.options
        valid = None if visible.valid is None else cut(visible.valid, keys)
        runs = cut(visible.start, queries), cut(visible.stop, queries), valid, queries.start, keys.start
        return BlockMask(*runs, options.softcap, options.dropout, self.seed)


def causal_mask(tokens: int, scale: float, window: int | None = None) -> Mask:
    """A mask for use outside a sharded model.

    Args:
        tokens: of the whole sequence.
        scale: multiplies the scores. It is usually 1 / √dim.
        window: a query sees the keys fewer than this many positions away.

    Example:
        mask = attention.causal_mask(8192, q.shape[-1] ** -0.5)
    """
    return Mask(visibility(tokens, causal=True, window=window), Options(scale))


def block(q: Tensor, k: Tensor, v: Tensor, mask: Mask, queries: range, keys: range) -> tuple[Tensor, Tensor]:
    """The attention of some queries over some keys, and its log-sum-exp. Both are differentiable.

    Args:
        q, k, v: the block's tokens.
        mask: of the whole sequence.
        queries, keys: the positions of those tokens in it.

    Example:
        out, lse = attention.block(q[:, 512:], k[:, :512], v[:, :512], mask, range(512, 1024), range(512))
    """
    return _Block.apply(q.contiguous(), k.contiguous(), v.contiguous(), mask, queries, keys)


def block_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: Mask, queries: range, keys: range
) -> Sequence[Tensor]:
    """A block's terms of the gradients of q, k and v, for a backward of your own that keeps no block's results.

    Args:
        grad, out, lse: the queries' gradient, output and log-sum-exp, all merged over every block of keys.
        q, k, v, mask, queries, keys: as for `block`.

    Example:
        dq, dk, dv = attention.block_backward(grad, q, k, v, out, lse, mask, queries, keys)
    """
    grad, q, k, v, out = (tensor.to(q.dtype).contiguous() for tensor in (grad, q, k, v, out))
    operator, *settings = mask.arguments_for(q, k, v, queries, keys)
    return operators.block_backward(operator, (grad, q, k, v, out, lse.to(wide(q.dtype)).contiguous()), *settings)


def merge(first: tuple[Tensor, Tensor], second: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """The attention over two disjoint sets of keys together, in at least fp32. It is differentiable.

    Args:
        first, second: each an output and its log-sum-exp, for the same queries.

    Example:
        out, lse = attention.merge((out, lse), attention.block(q, k, v, mask, queries, keys))
    """
    outs, sums = (torch.stack([one.to(wide(one.dtype)) for one in pair]) for pair in zip(first, second, strict=True))
    is_blind = sums.isneginf().all(0)
    sums = sums.masked_fill(is_blind, 0)
    weights = sums.softmax(0).masked_fill(is_blind, 0).transpose(2, 3)[..., None]
    return (weights * outs).sum(0).to(outs.dtype), sums.logsumexp(0).masked_fill(is_blind, -torch.inf)


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *place: Any) -> tuple[Tensor, Tensor]:
        operator, *settings = place[0].arguments_for(q, k, v, *place[1:])
        out, lse = operators.block_forward(operator, (q, k, v), *settings)
        out, lse = out.to(q.dtype).contiguous(), lse.to(wide(q.dtype)).contiguous()
        ctx.place = place
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.set_materialize_grads(False)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        dq, dk, dv = block_backward(torch.zeros_like(out) if grad is None else grad, q, k, v, out, lse, *ctx.place)
        if grad_lse is not None:  # it reaches a score times that score's weight, as it would through values of 1
            mask, *runs = ctx.place
            undropped = Mask(mask.visible, dataclasses.replace(mask.options, dropout=0.0))
            first = torch.nn.functional.pad(grad_lse.transpose(1, 2)[..., None], (0, v.shape[3] - 1))
            more = block_backward(first, q, k, torch.ones_like(v), torch.zeros_like(out), lse, undropped, *runs)
            dq, dk = dq + more[0], dk + more[1]
        return dq, dk, dv, None, None, None
