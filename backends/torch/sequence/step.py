"""One call of one block, and all that the block may ask of the stack during it."""

import dataclasses
from collections.abc import Hashable
from typing import Any, Protocol

import torch
from torch import Tensor

from equishard.backends.torch.sequence.batch import Batch
from equishard.backends.torch.sequence.chunked import ChunkedAttention, Options, sink_gradient
from equishard.backends.torch.sequence.row_mask import Reach
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.sequence.ulysses import Exchange
from equishard.backends.torch.sequence.values import TOTAL, Key, Slot, Values
from equishard.backends.torch.utils.randomness import draw_seed


class Stack(Protocol):
    """What the calls of one forward share. See `stack.py`."""

    batch: Batch
    store: Store
    values: Values
    attention: dict[tuple[int, int], ChunkedAttention]
    fused: bool
    rerunning: bool
    lowest: int

    def is_differentiable(self, slot: Slot) -> bool: ...


class Step:
    """`index` is the chunk's, or None for a block that runs on all tokens. With `save`, a backward will follow.

    Attributes:
        outputs: what the call has made for later calls.
        attention_shapes: the heads, KV heads, key width and value width of each attention so far.
    """

    def __init__(self, stack: Stack, layer: int, index: int | None, save: bool) -> None:
        self.stack, self.batch, self.layer, self.index, self.save = stack, stack.batch, layer, index, save
        self.outputs: dict[Key, Tensor] = {}
        self.attention_shapes: list[list[int]] = []

    @torch.compiler.disable
    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, reach: Reach, options: Options, sinks: Tensor | None = None
    ) -> Tensor:
        """Causal attention over this and the earlier chunks. All are [batch, this rank's tokens, heads, dim]."""
        stack, index = self.stack, self.index
        assert index is not None
        name = self.layer, len(self.attention_shapes)
        self.attention_shapes.append([q.shape[2], *k.shape[2:], v.shape[3]])
        if name not in stack.attention:
            options = dataclasses.replace(options, fused=stack.fused)
            stack.attention[name] = ChunkedAttention(self.batch.block_plan(reach), options, stack.store, name)
        exchange = Exchange(self.batch.group, q, k, len(self.batch.schedule.span(index)))
        seed, first = draw_seed() if options.dropout else 0, not stack.rerunning
        spread = *exchange.inputs(q, k, v, send_keys=first), exchange.sinks(sinks)
        return exchange.output(_Attention.apply(stack.attention[name], index, seed, self.save, first, *spread))

    @torch.compiler.disable
    def read(self, slot: Slot) -> Tensor:
        return self.stack.values.read(slot.key(self.index), self.stack.is_differentiable(slot))

    def write(self, name: Hashable, tensor: Tensor) -> Slot:
        """Leave `tensor` for later blocks to `read`, with the same chunk."""
        slot = Slot(self.layer, name)
        self.outputs[slot.key(self.index)] = tensor
        return slot

    def add_to_total(self, term: Tensor) -> None:
        """Add to the sum that `Stack.run` returns, once however often this call is run again."""
        self.outputs[TOTAL] = term

    @torch.compiler.disable
    def state(self, name: Hashable) -> Tensor | None:
        """What this block carried out of the chunk before. None in the first."""
        key = self.layer, ("state", name), self.index
        return self.stack.values.read(key, self.layer >= self.stack.lowest) if key in self.stack.store else None

    def carry(self, name: Hashable, tensor: Tensor) -> None:
        """Leave `tensor` for this block's call on the next chunk."""
        assert self.index is not None
        if self.index + 1 < len(self.batch.schedule):
            self.outputs[self.layer, ("state", name), self.index + 1] = tensor


class _Attention(torch.autograd.Function):
    """One chunk's attention: computed the `first` time, and read from the store when its block runs again."""

    @staticmethod
    def forward(
        ctx: Any, attention: ChunkedAttention, index: int, seed: int, save: bool, first: bool, *tensors: Any
    ) -> Tensor:
        q, k, v, sinks = tensors
        if first:
            attention.keep(index, k, v)
            out, lse = attention.attend(index, q, v.shape[-1], seed, save, sinks)
        else:
            out, lse = attention.store.pop((attention.name, "out", index))
        ctx.attention, ctx.index, ctx.shapes = attention, index, (k.shape, v.shape)
        ctx.save_for_backward(q, out, lse, sinks)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, out, lse, sinks = ctx.saved_tensors
        dq, own = ctx.attention.backward(ctx.index, q, grad, (out, lse), last=True)
        dk, dv = (part.to(q.dtype) for part in own) if own else map(q.new_zeros, ctx.shapes)
        return None, None, None, None, None, dq, dk, dv, sink_gradient(sinks, grad, out, lse)
