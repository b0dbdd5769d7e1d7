"""FPDT through a whole decoder, as one autograd node.

Forward runs layer by layer and chunk by chunk. Each call is checkpointed, and reads its input from the store, so its
graph holds no tensors. Backward goes through those graphs, last first. Each runs its block again as far as the last
tensor that backward needs, and attention then returns its stored output. Chunk i's dK and dV are final by then, because
only chunks i and later saw its keys. The store holds, for layer l and chunk i:

    (l, "in", i)     the block's input          (l, "kv", i)    keys and values
    (l, "grad", i)   the input's gradient       (l, "dkv", i)   their gradients so far, in fp32
                                                (l, "out", i)   attention's output and log-sum-exp
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import checkpoint

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.sequence.batch import Batch
from equishard.backends.torch.sequence.chunked import ChunkedAttention, Options
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.sequence.ulysses import Exchange
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.randomness import draw_seed, mix, seeded
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError

Attend = Callable[[Tensor, Tensor, Tensor, int | None, Options], Tensor]
"""(q, k, v, window, options) → the output, all [batch, tokens, heads, dim]. A block calls it for its attention."""

Graphs = dict[tuple[int, int], GradientEdge]
"""Where the backward of each (layer, chunk) starts. The graphs refer to the stack, so the stack must not hold them."""


class Decoder(Protocol):
    """A model that is an embedding, a chain of blocks, and a tail."""

    @property
    def model(self) -> nn.Module: ...

    @property
    def blocks(self) -> Iterable[nn.Module]: ...

    def before(self, inputs: dict[str, Any], last_position: int) -> tuple[Tensor, list[Any]]:
        """The first block's input, and whatever else each block needs."""

    def run_block(self, block: nn.Module, hidden: Tensor, arguments: Any, attend: Attend) -> Tensor: ...


class Tail(NamedTuple):
    """What follows the last block. Both parts take a piece and its chunk's index.

    Attributes:
        body: runs again in backward, like a block.
        head: runs once on the body's result, and gives the piece's result. What it saves waits in the store.
    """

    body: Callable[[Tensor, int], Tensor]
    head: Callable[[Tensor, int], Tensor] = lambda result, _: result


class Stack:
    """One forward and its backward.

    Args:
        holding: keeps a module's parameters whole while all chunks pass through it.
        recompute: store only the blocks' inputs, and run each layer's forward once more in backward.
        fused: use the Triton kernels.
        name: what errors call this technique.
    """

    def __init__(
        self,
        decoder: Decoder,
        batch: Batch,
        tail: Tail,
        store: Store,
        holding: Callable[[nn.Module], AbstractContextManager[None]] = lambda _: contextlib.nullcontext(),
        recompute: bool = False,
        fused: bool = True,
        name: str = "FPDT",
    ) -> None:
        self.decoder, self.batch, self.tail, self.store, self.holding = decoder, batch, tail, store, holding
        self.recompute, self.fused, self.name = recompute, fused, name
        self.blocks, self.chunks = list(decoder.blocks), range(len(batch.schedule))
        self.top = len(self.blocks)  # the tail's layer
        self.arguments: list[list[Any]] = []  # by chunk and layer
        self.attention: dict[int, ChunkedAttention] = {}
        self.seed = mix(draw_seed(), batch.group.rank) if decoder.model.training else 0
        self.lowest = self.top + 1  # the first layer that needs a backward; −1 is the embedding
        self.rerunning = False  # True while backward runs a block again
        device = batch.world.device.type
        self.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def run(self) -> list[Tensor]:
        """The tail's result for each of this rank's pieces."""
        embeds = self.batch.per_token.get("inputs_embeds")
        trainable = [p for p in self.decoder.model.parameters() if p.requires_grad]
        if not torch.is_grad_enabled() or not (trainable or (embeds is not None and embeds.requires_grad)):
            with torch.no_grad():
                return self.forward(None)
        # The parameters are inputs only so that a backward for some of them reaches the node, which refuses it.
        return list(_Node.apply(self, embeds, *trainable))

    def forward(self, graphs: Graphs | None) -> list[Tensor]:
        """Fills `graphs`, unless no backward will follow."""
        if graphs is not None:
            trains = [any(p.requires_grad for p in block.parameters()) for block in self.blocks]
            self.lowest = [*trains, True].index(True)
        for index in self.chunks:
            with torch.set_grad_enabled(graphs is not None):
                hidden, arguments = self._embed(index)
            if any(tensor.requires_grad for tensor in tensors_in(arguments)):
                raise EquishardError("its blocks get trainable inputs besides the hidden states")
            self.lowest = -1 if hidden.requires_grad else self.lowest
            self.arguments.append(arguments)
            self.store.put((0, "in", index), hidden)
        for layer, block in enumerate(self.blocks):
            with self.holding(block):
                self._layer_forward(layer, graphs if layer >= self.lowest and not self.recompute else None)
        results = [self._tail_forward(index, graphs) for index in self.chunks]
        self.store.flush()
        return results

    def backward(self, graphs: Graphs, grads: tuple[Tensor, ...]) -> Tensor | None:
        """Adds to the parameters' gradients, and returns that of `inputs_embeds`."""
        embeds = self.batch.per_token.get("inputs_embeds")
        if embeds is not None:
            embeds = self.batch.per_token["inputs_embeds"] = embeds.detach().requires_grad_(embeds.requires_grad)
        with self.holding(self.decoder.model):
            for index in reversed(self.chunks):
                self.store.prefetch((self.top, "in", index))
                self.store.prefetch(("head", index - 1, 0))
                self._chunk_backward(self.top, index, graphs, grads[index])
            for layer in reversed(range(max(self.lowest, 0), self.top)):
                with self.holding(self.blocks[layer]):
                    self._layer_backward(layer, graphs)
            for index in reversed(self.chunks) if self.lowest < 0 else ():
                self.store.prefetch((0, "grad", index - 1))
                if (grad := self._gradient(0, index)) is not None:
                    with torch.enable_grad():
                        self._embed(index)[0].backward(grad)
        self.store.flush()
        return None if embeds is None else embeds.grad

    def _embed(self, index: int) -> tuple[Tensor, list[Any]]:
        with self._replayable("embed", index):
            return self.decoder.before(self.batch.inputs(index), self.batch.last_position)

    def _layer_forward(self, layer: int, graphs: Graphs | None, pass_on: bool = True) -> None:
        for index in self.chunks:
            following = (layer, "in", index + 1) if index < self.chunks[-1] else (layer + 1, "in", 0)
            out = self._call(functools.partial(self._block, layer, graphs is not None), layer, index, following, graphs)
            if graphs is not None and out.requires_grad:
                graphs[layer, index] = get_gradient_edge(out)
            if pass_on:
                self.store.put((layer + 1, "in", index), out)
            del out
        for index in self.chunks if graphs is None else ():
            self.store.drop((layer, "kv", index))

    def _tail_forward(self, index: int, graphs: Graphs | None) -> Tensor:
        hidden = self._call(self.tail.body, self.top, index, (self.top, "in", index + 1), graphs)
        with torch.set_grad_enabled(graphs is not None), self.store.saving(("head", index), hidden.numel()):
            result = self.tail.head(hidden, index)
        if graphs is not None and result.requires_grad:
            graphs[self.top, index] = get_gradient_edge(result)
        return result.detach()

    def _call(
        self, function: Callable[[Tensor, int], Tensor], layer: int, index: int, following: Any, graphs: Graphs | None
    ) -> Tensor:
        """`function` on its stored input, while the `following` entry is fetched. With `graphs`, it is checkpointed."""

        def fetch() -> Tensor:
            keep = layer >= self.lowest and not self.rerunning
            (hidden,) = (self.store.get if keep else self.store.pop)((layer, "in", index))
            if not self.rerunning:
                self.store.prefetch(following)
            return hidden.detach()

        def run() -> Tensor:
            anchor = torch.empty(0, device="cpu", requires_grad=layer > self.lowest)
            hidden = _Input.apply(anchor, fetch, functools.partial(self.store.put, (layer, "grad", index)))
            with self._replayable(layer, index):
                return function(hidden, index)

        if graphs is None:
            return run()
        with torch.enable_grad():
            return checkpoint(run, use_reentrant=False, preserve_rng_state=False)

    def _layer_backward(self, layer: int, graphs: Graphs) -> None:
        if self.recompute:
            self._layer_forward(layer, graphs, pass_on=False)
        for index in reversed(self.chunks):
            below, following = (layer, index - 1) if index else (layer - 1, self.chunks[-1])
            now = [(layer, "in", index), (layer, "out", index), (layer + 1, "grad", index), (layer, "kv", index)]
            for key in (*now, (below, "in", following), (below, "out", following), (below + 1, "grad", following)):
                self.store.prefetch(key)
            self._chunk_backward(layer, index, graphs, self._gradient(layer + 1, index))

    def _gradient(self, layer: int, index: int) -> Tensor | None:
        """Of the layer's input; None if nothing depends on that."""
        return self.store.pop((layer, "grad", index))[0] if (layer, "grad", index) in self.store else None

    def _chunk_backward(self, layer: int, index: int, graphs: Graphs, grad: Tensor | None) -> None:
        edge, self.rerunning = graphs.pop((layer, index), None), True
        if edge is not None and grad is not None:
            torch.autograd.backward([edge], [grad])
        self.rerunning = False
        for kind in ("in", "out", "kv"):
            self.store.drop((layer, kind, index))

    def _block(self, layer: int, save: bool, hidden: Tensor, index: int) -> Tensor:
        calls = []

        @torch.compiler.disable
        def attend(q: Tensor, k: Tensor, v: Tensor, window: int | None, options: Options) -> Tensor:
            calls.append(layer)
            if len(calls) > 1:
                raise EquishardError("one of its blocks attends twice")
            if layer not in self.attention:
                block_plan, options = self.batch.block_plan(window), dataclasses.replace(options, fused=self.fused)
                self.attention[layer] = ChunkedAttention(block_plan, options, self.store, layer)
            exchange = Exchange(self.batch.group, q, k, len(self.batch.schedule.span(index)))
            seed, first = draw_seed() if options.dropout else 0, not self.rerunning
            spread = exchange.keys(k, send=first), exchange.keys(v, send=first), exchange.queries(q)
            return exchange.output(_Attention.apply(self.attention[layer], index, seed, save, first, *spread))

        return self.decoder.run_block(self.blocks[layer], hidden, self.arguments[index][layer], attend)

    def _replayable(self, *place: object) -> AbstractContextManager[Any]:
        """The same dropout masks and autocast in backward as in forward."""
        context = contextlib.ExitStack()
        context.enter_context(seeded(mix(self.seed, *place), self.batch.world.device))
        context.enter_context(torch.autocast(*self.autocast, cache_enabled=False))
        return context


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, embeds: Tensor | None, *parameters: nn.Parameter) -> tuple[Tensor, ...]:
        ctx.stack, ctx.graphs, ctx.state, ctx.parameters = stack, {}, ModuleState(stack.decoder.model), parameters
        ctx.name = stack.name
        ctx.versions = list(map(torch_compat.version, stack.decoder.model.parameters()))
        return tuple(stack.forward(ctx.graphs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if not torch_compat.backward_reaches_all():
            raise EquishardError(
                f"{ctx.name} always adds to the parameters' gradients, so torch.autograd.grad and "
                "backward(inputs=...) are not supported. Call backward(), read an input's .grad or "
                "backend.full_gradients(model), then zero_grad()."
            )
        stack, graphs, ctx.stack, ctx.graphs = ctx.stack, ctx.graphs, None, None
        if stack is None or torch.is_grad_enabled():
            raise EquishardError(
                f"{ctx.name} frees its activations during backward, so retain_graph and create_graph are not "
                "supported. Add your losses up and call backward() once."
            )
        if ctx.versions != list(map(torch_compat.version, stack.decoder.model.parameters())):
            raise EquishardError("The weights changed between forward and backward. Call backward() before step().")
        with ctx.state.restored():
            grad = stack.backward(graphs, grads)
        for parameter in ctx.parameters:
            hooks.hide_none(parameter)
        return None, grad, *(None for _ in ctx.parameters)


class _Input(torch.autograd.Function):
    """The start of a graph that does not hold its input. The empty `anchor` says whether that needs a gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, fetch: Callable[[], Tensor], deliver: Callable[[Tensor], None]) -> Tensor:
        ctx.deliver = deliver
        return fetch()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.deliver(grad)
        return None, None, None


class _Attention(torch.autograd.Function):
    """One chunk's attention: computed the `first` time, and read from the store when its block runs again."""

    @staticmethod
    def forward(
        ctx: Any, attention: ChunkedAttention, index: int, seed: int, save: bool, first: bool, *kvq: Tensor
    ) -> Tensor:
        k, v, q = kvq
        if first:
            attention.keep(index, k, v)
            out, lse = attention.attend(index, q, seed, save)
        else:
            out, lse = attention.store.pop((attention.name, "out", index))
        ctx.attention, ctx.index, ctx.shape = attention, index, k.shape
        ctx.save_for_backward(q, out, lse)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, *saved = ctx.saved_tensors
        dq, own = ctx.attention.backward(ctx.index, q, grad, tuple(saved), last=True)
        dk, dv = (part.to(q.dtype) for part in own) if own else (q.new_zeros(ctx.shape), q.new_zeros(ctx.shape))
        return None, None, None, None, None, dk, dv, dq
