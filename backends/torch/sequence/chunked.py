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

from equishard.backends.torch.sequence.operators import (
    Operator,
    Varlen,
    block_backward,
    block_forward,
    choose,
    takes_sequences,
)
from equishard.backends.torch.sequence.store import Store, Tensors
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.labels import labelled
from equishard.kernels.attention import BlockMask
from equishard.kernels.merge import Result, add_up, merge
from equishard.kernels.runtime import use_triton, wide
from equishard.schedule import Kind, Schedule, Visibility

_AT_ONCE = 5
"""Results of blocks that one kernel joins. Each that waits takes memory, and spares the running sum a pass."""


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
        self._operators: dict[Hashable, Operator] = {}

    def operator(self, q: Tensor, k: Tensor, v: Tensor, index: int, key: int, kind: Kind) -> Operator:
        """For the queries of chunk `index` and the keys of chunk `key`."""
        if kind == "cut" and index != key:
            return None
        case = q.shape, k.shape, v.shape, q.dtype, kind, kind == "cut" and index
        if case not in self._operators:
            if v.shape[-1] > k.shape[-1]:  # the narrower is padded
                q, k = q[..., :1].expand(*q.shape[:-1], v.shape[-1]), v
            if kind == "cut":
                sequences = self.mask.sequences(self.schedule.span(index))
                serves = sequences and takes_sequences(q, k, sequences.window)
                self._operators[case] = Varlen(sequences, len(q), self.device) if sequences and serves else None
            else:
                recurring = q.shape[1] == len(self.schedule.span(0))
                self._operators[case] = choose(q, k, kind == "causal", recurring)
        return self._operators[case]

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
        with labelled("attention"):
            out, lse = self._forward(index, q.contiguous(), width, q.dtype if sinks is None else wide(q.dtype))
            if sinks is not None:
                merged = torch.logaddexp(lse, sinks.to(lse.dtype)[:, None])
                out = out * (lse - merged).exp().to(wide(q.dtype)).transpose(1, 2)[..., None]
                lse = merged
            out = out.to(q.dtype)
            lse = lse.to(wide(q.dtype))
        if save:
            self.store.put((self.name, "out", index), out, lse)
        return out, lse

    def backward(
        self, index: int, q: Tensor, grad: Tensor, saved: Tensors, last: bool
    ) -> tuple[Tensor, Tensors | None]:
        """dq of chunk `index`, from its `saved` output. Adds to the dK and dV of the chunks it saw.

        If this is the `last` chunk to see its own keys, it also returns their dK and dV: None if nothing saw them.
        """
        q = q.contiguous()
        grad = grad.contiguous()
        blocks = self._blocks(index, q)
        terms = list[Tensor]()
        own = None
        with labelled("attention"):
            for position, (key, kind) in enumerate(blocks):
                if len(terms) == self._at_once(q):
                    terms = [add_up(terms, wide(q.dtype), fused=self.options.fused)]
                self._prefetch(blocks[position + 1 :], "kv", "dkv")
                k, v = self.store.get((self.name, "kv", key))
                operator = self._operator(q, k, v, index, key, kind)
                dq, *dkv = block_backward(operator, (grad, q, k, v, *saved), *self._settings(index, key, kind))
                terms.append(dq)
                if last and key == index:
                    own = self._with_earlier(key, dkv, q.dtype)
                    self.store.drop((self.name, "dkv", key))
                else:
                    self.store.put((self.name, "dkv", key), *self._with_earlier(key, dkv, wide(q.dtype)))
                del dq, dkv
            if last:
                own = own or self.key_gradients(index)
                self._prefetch(self.block_plan.blocks[index - 1] if index else [], "kv", "dkv")
            return add_up(terms, q.dtype, fused=self.options.fused) if terms else torch.zeros_like(q), own

    def key_gradients(self, index: int) -> Tensors | None:
        return self.store.pop((self.name, "dkv", index)) if (self.name, "dkv", index) in self.store else None

    def _forward(self, index: int, q: Tensor, width: int, dtype: torch.dtype) -> Result:
        blocks = self._blocks(index, q)
        results = list[Result]()
        for position, (key, kind) in enumerate(blocks):
            if len(results) == self._at_once(q):
                results = [merge(results, wide(q.dtype), fused=self.options.fused)]
            self._prefetch(blocks[position + 1 :], "kv")
            k, v = self.store.get((self.name, "kv", key))
            operator = self._operator(q, k, v, index, key, kind)
            results.append(block_forward(operator, (q, k, v), *self._settings(index, key, kind)))
        if len(results) > 1:
            return merge(results, dtype, fused=self.options.fused)
        if results:
            return results[0][0].contiguous(), results[0][1].contiguous()
        batch, tokens, heads, _ = q.shape
        lse = q.new_full((batch, heads, tokens), -torch.inf, dtype=wide(q.dtype))
        return q.new_zeros(batch, tokens, heads, width), lse

    def _with_earlier(self, key: int, parts: list[Tensor], dtype: torch.dtype) -> Tensors:
        """A block's dK and dV, added to those so far of chunk `key`. A first term stays as it is."""
        if (self.name, "dkv", key) not in self.store:
            return tuple(parts)
        totals = self.store.get((self.name, "dkv", key), to_change=True)
        return tuple(add_up(pair, dtype, fused=self.options.fused) for pair in zip(totals, parts, strict=True))

    def _at_once(self, q: Tensor) -> int:
        return _AT_ONCE if use_triton(self.options.fused, q) else 2

    def _blocks(self, index: int, q: Tensor) -> list[tuple[int, Kind]]:
        return self.block_plan.blocks[index] if q.numel() else []  # there may be more ranks than heads

    def _operator(self, q: Tensor, k: Tensor, v: Tensor, index: int, key: int, kind: Kind) -> Operator:
        if self.options.softcap is not None or self.options.dropout > 0:
            return None
        return self.block_plan.operator(q, k, v, index, key, kind)

    def _prefetch(self, blocks: list[tuple[int, Kind]], *kinds: str) -> None:
        for key, _ in blocks[:1]:
            for kind in kinds:
                self.store.prefetch((self.name, kind, key))

    def _settings(self, index: int, key: int, kind: Kind) -> tuple[bool, Callable[[], BlockMask], float, bool]:
        return kind == "causal", functools.partial(self.mask, index, key), self.options.scale, self.options.fused

    def mask(self, index: int, key: int) -> BlockMask:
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
