"""One attention layer, a chunk at a time (FPDT, arXiv 2408.16978).

Forward, chunk i's queries attend to each key chunk j in turn, and the results merge by their log-sum-exps. Backward
reuses the merged output, and adds to the dK and dV of each j. While one block is computed, the next is fetched.
"""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equishard.backends.torch.sequence.operators import block_backward, block_forward, choose
from equishard.backends.torch.sequence.store import Store, Tensors
from equishard.backends.torch.utils.devices import to_device
from equishard.kernels.attention import BlockMask
from equishard.kernels.merge import merge_
from equishard.schedule import Kind, Schedule, Visibility


class BlockPlan:
    """The blocks that a mask leaves, worked out once on the host for all the layers that share it."""

    def __init__(
        self, schedule: Schedule, mask: Visibility, device: torch.device, pattern: NDArray[np.bool_] | None = None
    ) -> None:
        self.schedule, self.mask, self.device = schedule, mask, device
        self.blocks = [
            [(j, kind) for j, kind in mask.blocks(schedule, i) if pattern is None or pattern[i, j]]
            for i in range(len(schedule))
        ]
        self._operators: dict[Hashable, str | None] = {}

    def operator(self, q: Tensor, k: Tensor, v: Tensor, kind: Kind) -> str | None:
        """The name of torch's operator for a block; None for the masked kernel."""
        key = q.shape, k.shape, v.shape, q.dtype, kind
        if key not in self._operators:
            recurring = q.shape[1] == len(self.schedule.span(0))
            if v.shape[-1] > k.shape[-1]:  # the narrower is padded
                q, k = q[..., :1].expand(*q.shape[:-1], v.shape[-1]), v
            self._operators[key] = None if kind == "cut" else choose(q, k, kind == "causal", recurring)
        return self._operators[key]

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        arrays = (self.mask.start, self.mask.stop, self.mask.valid)
        return [to_device(torch.from_numpy(np.ascontiguousarray(a)), self.device) for a in arrays if a is not None]


@dataclass(frozen=True)
class Options:
    scale: float
    softcap: float | None = None
    dropout: float = 0.0
    fused: bool = True


class ChunkedAttention:
    """Its entries in `store` start with `name`. Tensors are [batch, a chunk's tokens, heads, dim]."""

    def __init__(self, block_plan: BlockPlan, options: Options, store: Store, name: Hashable = None) -> None:
        self.block_plan, self.options, self.store, self.name = block_plan, options, store, name
        self.seeds: dict[int, int] = {}

    def keep(self, index: int, k: Tensor, v: Tensor) -> None:
        self.store.put((self.name, "kv", index), k, v)

    def attend(
        self, index: int, q: Tensor, width: int, seed: int = 0, save: bool = True, sinks: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output and log-sum-exp of chunk `index`, whose key chunks are all stored. `save` stores them too.

        `width` is the values'. `sinks` are one more score for each head, of a key whose value is 0.
        """
        self.seeds[index] = seed % 2**31
        q, blocks = q.contiguous(), self._blocks(index, q)
        batch, tokens, heads, _ = q.shape
        precise = torch.promote_types(q.dtype, torch.float32)
        out, lse = None, None
        for position, (key, kind) in enumerate(blocks):
            self._prefetch(blocks[position + 1 :], "kv")
            k, v = self.store.get((self.name, "kv", key))
            operator = self.block_plan.operator(q, k, v, kind)
            block_out, block_lse = block_forward(operator, (q, k, v), *self._settings(index, key, kind))
            if out is None or lse is None:
                out, lse = block_out.contiguous(), block_lse.contiguous()
            else:
                out, lse = out.to(precise), lse.double()
                merge_(out, lse, block_out, block_lse, fused=self.options.fused)
        if out is None or lse is None:
            out, lse = (
                q.new_zeros(batch, tokens, heads, width),
                q.new_full((batch, heads, tokens), -torch.inf, dtype=precise),
            )
        if sinks is not None:
            merged = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
            out, lse = out * (lse - merged).exp().to(precise).transpose(1, 2)[..., None], merged
        out, lse = out.to(q.dtype), lse.to(precise)
        if save:
            self.store.put((self.name, "out", index), out, lse)
        return out, lse

    def backward(
        self, index: int, q: Tensor, grad: Tensor, saved: Tensors, last: bool
    ) -> tuple[Tensor, Tensors | None]:
        """dq of chunk `index`, from its `saved` output. Adds to the dK and dV of the chunks it saw.

        If this is the `last` chunk to see its own keys, it also returns their dK and dV: None if nothing saw them.
        """
        q, grad, blocks = q.contiguous(), grad.contiguous(), self._blocks(index, q)
        precise = torch.promote_types(q.dtype, torch.float32)
        dq, own = None, None
        for position, (key, kind) in enumerate(blocks):
            self._prefetch(blocks[position + 1 :], "kv", "dkv")
            k, v = self.store.get((self.name, "kv", key))
            operator = self.block_plan.operator(q, k, v, kind)
            part, *dkv = block_backward(operator, (grad, q, k, v, *saved), *self._settings(index, key, kind))
            dq = part if dq is None else dq.to(precise).add_(part)
            if (self.name, "dkv", key) in self.store:
                dkv = accumulate(self.store.get((self.name, "dkv", key), to_change=True), dkv)
            if last and key == index:
                own = tuple(dkv)
                self.store.drop((self.name, "dkv", key))
            else:
                self.store.put((self.name, "dkv", key), *(part.to(precise) for part in dkv))
        if last:
            own = own or self.key_gradients(index)
            self._prefetch(self.block_plan.blocks[index - 1] if index else [], "kv", "dkv")
        return torch.zeros_like(q) if dq is None else dq.to(q.dtype), own

    def key_gradients(self, index: int) -> Tensors | None:
        return self.store.pop((self.name, "dkv", index)) if (self.name, "dkv", index) in self.store else None

    def _blocks(self, index: int, q: Tensor) -> list[tuple[int, Kind]]:
        if not q.numel():  # more ranks than heads
            return []
        special = self.options.softcap is not None or self.options.dropout > 0
        return [(key, "cut" if special else kind) for key, kind in self.block_plan.blocks[index]]

    def _prefetch(self, blocks: list[tuple[int, Kind]], *kinds: str) -> None:
        for key, _ in blocks[:1]:
            for kind in kinds:
                self.store.prefetch((self.name, kind, key))

    def _settings(self, index: int, key: int, kind: Kind) -> tuple[bool, Callable[[], BlockMask], float, bool]:
        return kind == "causal", functools.partial(self._mask, index, key), self.options.scale, self.options.fused

    def _mask(self, index: int, key: int) -> BlockMask:
        queries, keys = self.block_plan.schedule.span(index), self.block_plan.schedule.span(key)
        start, stop, *valid = self.block_plan.tensors
        return BlockMask(
            start[:, queries.start : queries.stop],
            stop[:, queries.start : queries.stop],
            valid[0][:, keys.start : keys.stop] if valid else None,
            query_offset=queries.start,
            key_offset=keys.start,
            softcap=self.options.softcap,
            dropout=self.options.dropout,
            seed=self.seeds[index],
        )


def sink_gradient(sinks: Tensor | None, grad: Tensor, out: Tensor, lse: Tensor) -> Tensor | None:
    """A sink takes the weight exp(sink − lse) from the other keys, and so shrinks the output by that share."""
    if sinks is None:
        return None
    along = (grad.to(lse.dtype) * out).sum(-1).transpose(1, 2)
    return -((sinks.to(lse.dtype)[:, None] - lse).exp() * along).sum((0, 2)).to(sinks.dtype)


def accumulate(totals: Tensors, parts: list[Tensor]) -> list[Tensor]:
    return [total.add_(part) for total, part in zip(totals, parts, strict=True)]
