"""FPDT through a whole decoder, as one autograd node.

Forward runs layer by layer and chunk by chunk, without a graph. Backward runs each block again on each chunk, last
first, with a graph; attention then returns its stored output. Chunk i's dK and dV are final by then, because only
chunks i and later saw its keys. The store holds, for layer l and chunk i:

    (l, "in", i)     the block's input          (l, "kv", i)    keys and values
    (l, "grad", i)   the input's gradient       (l, "dkv", i)   their gradients so far, in fp32
                                                (l, "out", i)   attention's output and log-sum-exp
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.hf.attention import VISIT
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.sequence.batch import Batch
from equishard.backends.torch.sequence.chunked import ChunkedAttention, Options
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.sequence.ulysses import Exchange
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.randomness import draw_seed, mix, seeded
from equishard.backends.torch.utils.trees import first_tensor, tensors_in
from equishard.errors import EquishardError

Tail = Callable[[Tensor, int], Tensor]
"""From the last block's output on a piece, and the chunk's index, to a result for each token."""


class Stack:
    """One forward and its backward. With `recompute` only block inputs are stored, and backward reruns each layer."""

    def __init__(
        self,
        decoder: Decoder,
        batch: Batch,
        tail: Tail,
        store: Store,
        holding: Callable[[nn.Module], AbstractContextManager[None]],
        recompute: bool,
        fused: bool,
    ) -> None:
        self.decoder, self.batch, self.tail, self.store, self.holding = decoder, batch, tail, store, holding
        self.recompute, self.fused = recompute, fused
        self.blocks, self.chunks = list(decoder.blocks), range(len(batch.schedule))
        self.calls: list[list[tuple[Any, Any]]] = []  # each block's arguments, by chunk
        self.attention: dict[int, ChunkedAttention] = {}
        self.seed = mix(draw_seed(), batch.group.rank) if decoder.model.training else 0
        self.lowest = len(self.blocks) + 1  # the first layer that needs a backward; −1 is the embedding
        device = batch.world.device.type
        self.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def run(self) -> list[Tensor]:
        """The tail's result for each of this rank's pieces."""
        embeds = self.batch.per_token.get("inputs_embeds")
        trainable = [p for p in self.decoder.model.parameters() if p.requires_grad]
        if not torch.is_grad_enabled() or not (trainable or (embeds is not None and embeds.requires_grad)):
            with torch.no_grad():
                return self.forward(train=False)
        # The parameters are inputs only so that a backward for some of them reaches the node, which refuses it.
        return list(_Node.apply(self, embeds, *trainable))

    def forward(self, train: bool) -> list[Tensor]:
        if train:
            trains = [any(p.requires_grad for p in block.parameters()) for block in self.blocks]
            self.lowest = [*trains, True].index(True)
        for index in self.chunks:
            with torch.set_grad_enabled(train):
                hidden, calls = self._embed(index)
            if any(tensor.requires_grad for tensor in tensors_in(calls)):
                raise EquishardError("its blocks get trainable inputs besides the hidden states")
            self.lowest = -1 if hidden.requires_grad else self.lowest
            self.calls.append(calls)
            self.store.put((0, "in", index), hidden)
        for layer, block in enumerate(self.blocks):
            with self.holding(block):
                self._layer_forward(layer, save=layer >= self.lowest and not self.recompute, again=False)
        results = []
        for index in self.chunks:
            hidden = self._input(len(self.blocks), index, step=1, keep=train)
            with self._replayable("tail", index):
                results.append(self.tail(hidden, index))
        self.store.flush()
        return results

    def backward(self, grads: tuple[Tensor, ...]) -> Tensor | None:
        top = len(self.blocks)
        embeds = self.batch.per_token.get("inputs_embeds")
        if embeds is not None:
            embeds = self.batch.per_token["inputs_embeds"] = embeds.detach().requires_grad_(embeds.requires_grad)
        with self.holding(self.decoder.model), torch.enable_grad():
            for index in reversed(self.chunks):
                hidden = self._input(top, index, step=-1, keep=False).requires_grad_()
                with self._replayable("tail", index):
                    result = self.tail(hidden, index)
                result.backward(grads[index])
                self._pass_down(top, index, hidden)
            for layer in reversed(range(max(self.lowest, 0), top)):
                with self.holding(self.blocks[layer]):
                    self._layer_backward(layer)
            for index in reversed(self.chunks) if self.lowest < 0 else ():
                self.store.prefetch((0, "grad", index - 1))
                self._embed(index)[0].backward(self.store.pop((0, "grad", index))[0])
        self.store.flush()
        return None if embeds is None else embeds.grad

    def _embed(self, index: int) -> tuple[Tensor, list[tuple[Any, Any]]]:
        with self._replayable("embed", index):
            return self.decoder.before(self.batch.inputs(index), self.batch.last_position)

    def _layer_forward(self, layer: int, save: bool, again: bool) -> None:
        for index in self.chunks:
            hidden = self._input(layer, index, step=1, keep=layer >= self.lowest)
            if index == self.chunks[-1] and index and not again:
                self.store.prefetch((layer + 1, "in", 0))
            out = self._block(layer, index, hidden, functools.partial(self._attend, save))
            if not again:
                self.store.put((layer + 1, "in", index), out)
        for index in () if save else self.chunks:
            self.store.drop((layer, "kv", index))

    def _layer_backward(self, layer: int) -> None:
        if self.recompute:
            with torch.no_grad():
                self._layer_forward(layer, save=True, again=True)
        for index in reversed(self.chunks):
            self.store.prefetch((layer, "out", index))
            hidden = self._input(layer, index, step=-1, keep=False).requires_grad_(layer > self.lowest)
            (grad,) = self.store.pop((layer + 1, "grad", index))
            below, following = (layer, index - 1) if index else (layer - 1, self.chunks[-1])
            for key in ((below, "in", following), (below, "out", following), (below + 1, "grad", following)):
                self.store.prefetch(key)
            self.store.prefetch((layer, "kv", index))
            out = self._block(layer, index, hidden, self._replay)
            if out.requires_grad:
                out.backward(grad)
            self._pass_down(layer, index, hidden)
            self.store.drop((layer, "kv", index))

    def _pass_down(self, layer: int, index: int, hidden: Tensor) -> None:
        if layer > self.lowest:
            self.store.put((layer, "grad", index), torch.zeros_like(hidden) if hidden.grad is None else hidden.grad)

    def _input(self, layer: int, index: int, step: int, keep: bool) -> Tensor:
        (hidden,) = (self.store.get if keep else self.store.pop)((layer, "in", index))
        self.store.prefetch((layer, "in", index + step))
        return hidden.detach()

    def _block(self, layer: int, index: int, hidden: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        visits = []

        def visit(q: Tensor, k: Tensor, v: Tensor, window: int | None, options: Options) -> Tensor:
            visits.append(layer)
            if len(visits) > 1:
                raise EquishardError("one of its blocks attends twice")
            if layer not in self.attention:
                block_plan, options = self.batch.block_plan(window), dataclasses.replace(options, fused=self.fused)
                self.attention[layer] = ChunkedAttention(block_plan, options, self.store, layer)
            attention = self.attention[layer]
            exchange = Exchange(self.batch.group, q, k, len(self.batch.schedule.span(index)))
            seed = draw_seed() if attention.options.dropout else 0
            return exchange.output(attend(attention, index, exchange, q, k, v, seed))

        args, kwargs = first_tensor(lambda _: hidden, *self.calls[index][layer])
        with self._replayable(layer, index), self.decoder.not_checkpointing(self.blocks[layer]):
            return self.blocks[layer](*args, **kwargs, **{VISIT: torch.compiler.disable(visit)})

    @staticmethod
    def _attend(
        save: bool,
        attention: ChunkedAttention,
        index: int,
        exchange: Exchange,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        seed: int,
    ) -> Tensor:
        attention.keep(index, exchange.keys(k), exchange.keys(v))
        return attention.attend(index, exchange.queries(q), seed, save)

    @staticmethod
    def _replay(
        attention: ChunkedAttention, index: int, exchange: Exchange, q: Tensor, k: Tensor, v: Tensor, seed: int
    ) -> Tensor:
        return _Stored.apply(attention, index, exchange.queries(q), exchange.keys(k, False), exchange.keys(v, False))

    def _replayable(self, *place: object) -> AbstractContextManager[Any]:
        """The same dropout masks and autocast in backward as in forward."""
        context = contextlib.ExitStack()
        context.enter_context(seeded(mix(self.seed, *place), self.batch.world.device))
        context.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
        return context


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, embeds: Tensor | None, *parameters: nn.Parameter) -> tuple[Tensor, ...]:
        ctx.stack, ctx.state, ctx.parameters = stack, stack.decoder.state(), parameters
        return tuple(stack.forward(train=True))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not torch_compat.backward_reaches_all():
            raise EquishardError(
                "FPDT's backward always adds to the parameters' gradients, so torch.autograd.grad and "
                "backward(inputs=...) are not supported. Call backward(), read an input's .grad or "
                "backend.full_gradients(model), then zero_grad()."
            )
        stack, ctx.stack = ctx.stack, None
        if stack is None or torch.is_grad_enabled():
            raise EquishardError(
                "FPDT frees its chunks during backward, so retain_graph and create_graph are not supported. "
                "Add your losses up and call backward() once."
            )
        with stack.decoder.restored(ctx.state):
            grad = stack.backward(grads)
        for parameter in ctx.parameters:
            hooks.hide_none(parameter)
        return None, grad, *(None for _ in ctx.parameters)


class _Stored(torch.autograd.Function):
    """Attention in backward's rerun of a block: the stored output, and the gradients from all the stored chunks."""

    @staticmethod
    def forward(ctx: Any, attention: ChunkedAttention, index: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out, lse = attention.store.pop((attention.name, "out", index))
        ctx.attention, ctx.index, ctx.shape = attention, index, k.shape
        ctx.save_for_backward(q, out, lse)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, *saved = ctx.saved_tensors
        dq, own = ctx.attention.backward(ctx.index, q, grad, tuple(saved), last=True)
        dk, dv = (part.to(q.dtype) for part in own) if own else (q.new_zeros(ctx.shape), q.new_zeros(ctx.shape))
        return None, None, dq, dk, dv
