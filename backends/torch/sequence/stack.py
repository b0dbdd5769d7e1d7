"""FPDT through a whole decoder, as one autograd node.

Forward runs layer by layer and chunk by chunk. Unless its block keeps everything, each call is checkpointed,
and reads its inputs from the store, so its
graph holds no tensors. Backward goes through those graphs, last first. Each runs its block again as far as the last
tensor that backward needs, and attention then returns its stored output. The gradients of all that chunk i passed on
(its hidden states, keys, values and recurrent state) are final by then, because only later calls used them.

For layer l, chunk i and a block's a-th attention, the store holds:

    (l, "in", i)              the block's input               ((l, a), "kv", i)     keys and values
    (l, ("state", name), i)   the state that enters chunk i   ((l, a), "dkv", i)    their gradients so far, in fp32
    (l, name, i)              what later blocks read          ((l, a), "out", i)    the output and its log-sum-exp
    ("grad", key)             the gradient of any of these

In a pipeline, each chunk may go through all of a stage's blocks at once, so that the next stage can begin with it
(Seq1F1B, arXiv 2406.03488). A block that cannot be chunked runs once, on all chunks joined. Its i is None.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.checkpoint import checkpoint

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.sequence.batch import Batch
from equishard.backends.torch.sequence.chunked import ChunkedAttention
from equishard.backends.torch.sequence.stack_parts import Decoder, Embedded, Ends, Settings, Tail
from equishard.backends.torch.sequence.step import Step
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.sequence.values import TOTAL, Key, Slot, Values
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.randomness import draw_seed, fingerprint, mix, seeded
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError

Graphs = dict[tuple[int, int | None], dict[Key, GradientEdge]]
"""Where the backward of each (layer, chunk) starts. The graphs refer to the stack, so the stack must not hold them."""


class Stack:
    """One forward and its backward.

    Args:
        embedded: `decoder.before` of the whole batch, if that cannot run on pieces. It is then cut into them.
        whole: the layers that run on all tokens at once. They need `embedded`.
        layers: those to run, for a stage of a pipeline. By default all.
    """

    def __init__(
        self,
        decoder: Decoder,
        batch: Batch,
        tail: Tail,
        store: Store,
        how: Settings,
        embedded: Embedded | None = None,
        whole: Container[int] = (),
        layers: range | None = None,
        ends: Ends | None = None,
    ) -> None:
        self.decoder, self.batch, self.tail, self.store, self.holding = decoder, batch, tail, store, how.holding
        self.how, self.fused, self.embedded, self.whole = how, how.fused, embedded, whole
        self.blocks, self.chunks, self.values = list(decoder.blocks), range(len(batch.schedule)), Values(store)
        self.layers = layers = layers or range(len(self.blocks))
        self.entering, self.before, self.after = ends or Ends()
        self.input_only, self.everything = layers[: how.kept.input_only], layers[len(layers) - how.kept.everything :]
        self._states: dict[int, list[Key]] = {}  # by layer: what its last call has carried to the next chunk
        self._sends_gradients = False
        self.top = self.layers.stop  # the tail's layer
        self.arguments: list[list[Any]] = []  # by chunk and layer
        self.attention: dict[tuple[int, int], ChunkedAttention] = {}
        self.seed = fingerprint(batch.world.device)
        self._drew = False
        self.lowest = self.top + 1  # the first layer that needs a backward; −1 is the embedding
        self.rerunning = False  # True while backward runs a block again
        self.total: Tensor | None = None
        self._total_gradient: Tensor | None = None
        self._trainable: set[Hashable] = set()  # the names of the embedding's slots that need a gradient
        device = batch.world.device.type
        self.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def run(self) -> tuple[list[Tensor], Tensor | None]:
        """The tail's result for each of this rank's pieces, and the sum of all given to `Step.add_to_total`."""
        sources = self.embedded or self.batch.per_token, self.entering
        given = {id(t): t for t in tensors_in(sources) if t.requires_grad}
        trainable = [p for p in self.decoder.model.parameters() if p.requires_grad]
        if not torch.is_grad_enabled() or not (trainable or given):
            with torch.no_grad():
                return self.forward(None), self.total
        leaves = {key: tensor.detach().requires_grad_() for key, tensor in given.items()}
        inputs = map_tensors(lambda t: leaves.get(id(t), t), (self.embedded, self.batch.per_token, self.entering))
        self.embedded, self.batch.per_token, self.entering = inputs
        # The parameters are inputs only so that a backward for some of them reaches the node, which refuses it.
        *results, total = _Node.apply(self, list(leaves.values()), *given.values(), *trainable)
        return results, total

    def forward(self, graphs: Graphs | None) -> list[Tensor]:
        """Fills `graphs`, unless no backward will follow."""
        if graphs is not None:
            trains = [any(p.requires_grad for p in self.blocks[layer].parameters()) for layer in self.layers]
            self.lowest = self.layers.start + [*trains, True].index(True)
        embedding, results = [] if self.embedded else [self.decoder.embedding], list[Tensor]()
        for chunks in self._rounds(self.chunks):
            with self._holding_all(embedding):
                for index in chunks:
                    self._embed_forward(index, graphs is not None)
            if graphs is not None and (self._trainable or any(t.requires_grad for t in tensors_in(self.embedded))):
                self.lowest = -1
            for layer in self.layers:
                has_graph = layer >= self.lowest and layer not in self.input_only
                with self._holding_block(layer):
                    self._layer_forward(layer, chunks, graphs if has_graph else None)
            with self._holding_all(self.tail.modules):
                results += [self._tail_forward(index, graphs) for index in chunks]
        self.store.flush()
        self.how.check()
        if self._drew:
            draw_seed()  # so that the next batch gets other masks
        return results[:1] if self.after else results

    def backward(self, graphs: Graphs, grads: tuple[Tensor, ...]) -> None:
        """Adds to the gradients of the parameters, and of the leaves that stand for the stack's inputs."""
        self._total_gradient = grads[-1]
        layers = range(max(self.lowest, self.layers.start), self.top)
        embedding = [self.decoder.embedding] if self._trainable and not self.embedded else []
        with self.holding(self.decoder.model), contextlib.ExitStack() as throughout:
            if self.how.by_chunks:  # a block's gradients are complete only after the last round
                throughout.enter_context(self._holding_all([*embedding, *self.tail.modules]))
                for layer in layers:
                    throughout.enter_context(self._holding_block(layer))
            for chunks in self._rounds(self.chunks[::-1]):
                with self._holding_all(self.tail.modules):
                    for index in chunks:
                        self._tail_backward(index, graphs, grads)
                for layer in reversed(layers):
                    with self._holding_block(layer):
                        self._layer_backward(layer, chunks, graphs)
                with self._holding_all(embedding):
                    for index in chunks if self._trainable else ():
                        self._embed_backward(index)
        self.store.flush()
        self.how.check()

    def _rounds(self, chunks: range) -> list[range]:
        """The chunks that go through each block together."""
        return [chunks[at : at + 1] for at in range(len(chunks))] if self.how.by_chunks else [chunks]

    def _holding_block(self, layer: int) -> AbstractContextManager[None]:
        return self.holding(self.blocks[layer], self if layer in self.everything else None)

    def is_differentiable(self, slot: Slot) -> bool:
        return slot.name in self._trainable if slot.layer < 0 else slot.layer >= self.lowest

    @contextlib.contextmanager
    def _holding_all(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            for module in modules:
                held.enter_context(self.holding(module))
            yield

    def _embed_forward(self, index: int, tracks: bool) -> None:
        with torch.set_grad_enabled(tracks):
            made, arguments = self._embed(index)
        if self.before is not None:
            hidden, self._sends_gradients = self.before.receive("forward")
            made[self.layers.start, "in", index] = hidden.requires_grad_(self._sends_gradients and tracks)
        for key, tensor in made.items():
            self.store.put(key, tensor)
            self._trainable |= {key[1]} if tensor.requires_grad else set()
        self.arguments.append(arguments)

    def _embed_backward(self, index: int) -> None:
        self.store.prefetch(("grad", (self.layers.start, "in", index - 1)))
        if self.before is not None and self._sends_gradients:
            self.before.send("backward", self.values.take_gradient((self.layers.start, "in", index)))
        if self.before is not None and self._trainable == {"in"}:
            return
        with torch.enable_grad():
            _backward(
                {key: t for key, t in self._embed(index)[0].items() if t.requires_grad}, self.values.take_gradient
            )

    def _embed(self, index: int) -> tuple[dict[Key, Tensor], list[Any]]:
        """What goes into the store, and the blocks' arguments with slots in its place.

        A constant that most blocks take, such as the rotary table, stays on the device instead.
        """
        if self.embedded is None:
            with self._replayable("embed", index):
                hidden, arguments = self.decoder.before(self.batch.inputs(index), self.batch.last_position)
        else:
            chunked = [None if layer in self.whole else one for layer, one in enumerate(self.embedded[1])]
            pieces = {id(t): self.batch.cut(t, index) for t in tensors_in([self.embedded[0], chunked])}
            hidden, arguments = map_tensors(lambda tensor: pieces[id(tensor)], (self.embedded[0], chunked))
        if self.entering and self.before is None:
            hidden = self.entering[index].to(hidden.device)
        arguments = [one if layer in self.layers else None for layer, one in enumerate(arguments)]
        uses = collections.Counter(id(t) for one in arguments for t in {id(t): t for t in tensors_in(one)}.values())
        made: dict[Key, Tensor] = {} if self.before else {(self.layers.start, "in", index): hidden}
        names = {key: number for number, key in enumerate(uses)}

        def stash(tensor: Tensor) -> Any:
            if not tensor.requires_grad and (2 * uses[id(tensor)] > len(self.layers) or tensor.device != hidden.device):
                return tensor
            slot = Slot(-1, names[id(tensor)])
            made[slot.key(index)] = tensor
            return slot

        return made, map_tensors(stash, arguments)

    def _layer_forward(self, layer: int, chunks: range, graphs: Graphs | None, pass_on: bool = True) -> None:
        states = self._states.pop(layer, [])
        for index in (None,) if layer in self.whole else chunks:
            outputs = self._call(functools.partial(self._block, layer, index, graphs is not None), layer, index, graphs)
            if graphs is not None:
                graphs[layer, index] = {key: get_gradient_edge(t) for key, t in outputs.items() if t.requires_grad}
            if (term := outputs.pop(TOTAL, None)) is not None and pass_on:
                self.total = term.detach() if self.total is None else self.total + term.detach()
            for key in states if graphs is None else ():
                self.store.drop(key)
            states = list(filter(_is_state, outputs))
            for key in outputs if pass_on else states:
                self.store.put(key, outputs[key])
            del outputs, term
            for key in ((layer, "in", index), *self._keys(layer, index, "out")) if pass_on else ():
                self.store.rest(key)
        if chunks[-1] != self.chunks[-1]:
            self._states[layer] = states
            return
        for key in (key for index in self.chunks for key in self._keys(layer, index, "kv")):
            if graphs is None:
                self.store.drop(key)
            elif pass_on:
                self.store.rest(key, read_once=False)

    def _tail_backward(self, index: int, graphs: Graphs, grads: tuple[Tensor, ...]) -> None:
        if self.after is None:
            for key in (self.top, "in", index - 1), ("head", index - 2, 0):
                self.store.recall(key)
            self.store.prefetch((self.top, "in", index))
            self.store.prefetch(("head", index - 1, 0))
            self._call_backward(self.top, index, graphs, lambda _: grads[index])
        elif self.lowest < self.top and (grad := self.after.receive("backward")[0]) is not None:
            self.store.put(("grad", (self.top, "in", index)), grad)

    def _tail_forward(self, index: int, graphs: Graphs | None) -> Tensor:
        if self.after is not None:
            (hidden,) = self.store.pop((self.top, "in", index))
            self.after.send("forward", hidden, differentiable=graphs is not None and self.lowest < self.top)
            return hidden.new_empty(0)
        hidden = self._call(lambda: self.tail.body(self._input(self.top, index), index), self.top, index, graphs)
        with torch.set_grad_enabled(graphs is not None), self.store.saving(("head", index), hidden.numel()):
            result = self.tail.head(hidden, index)
        if graphs is not None and result.requires_grad:
            graphs[self.top, index] = {("result",): get_gradient_edge(result)}
        self.store.rest((self.top, "in", index))
        return result.detach()

    def _call(self, function: Callable[[], Any], layer: int, index: int | None, graphs: Graphs | None) -> Any:
        """With `graphs`, `function` is checkpointed, unless its block keeps everything."""

        def run() -> Any:
            with self._replayable(layer, index):
                return function()

        if graphs is None:
            return run()
        with torch.enable_grad():
            if index is not None and layer in self.everything:
                with self.how.watching(self.blocks[layer], self.batch.rows * self.batch.schedule.width(index)):
                    return run()
            return checkpoint(run, use_reentrant=False, preserve_rng_state=False)

    def _input(self, layer: int, index: int) -> Tensor:
        """It also starts to fetch the next call's."""
        following = (layer, "in", index + 1) if index < self.chunks[-1] else (layer + 1, "in", 0)
        keep = layer >= self.lowest and not self.rerunning and layer not in self.everything
        self.store.recall((layer, "in", index + 2))
        return self.values.read((layer, "in", index), layer > self.lowest, keep, None if self.rerunning else following)

    def _block(self, layer: int, index: int | None, save: bool) -> dict[Key, Tensor]:
        step, block, batch = (
            Step(self, layer, index, save and layer not in self.everything),
            self.blocks[layer],
            self.batch,
        )
        if index is not None:
            out = self.decoder.run_block(block, self._input(layer, index), self.arguments[index][layer], step)
            return {(layer + 1, "in", index): out} | step.outputs
        assert self.embedded is not None
        dim = batch.token_dim(self.embedded[0])
        hidden = torch.cat([batch.gather(self._input(layer, i), i, dim) for i in self.chunks], dim)
        out = self.decoder.run_block(block, hidden, self.embedded[1][layer], step)
        chunks = enumerate(out.split(batch.schedule.chunk, dim))
        return {(layer + 1, "in", i): batch.scatter(chunk, i, dim) for i, chunk in chunks} | step.outputs

    def _layer_backward(self, layer: int, chunks: range, graphs: Graphs) -> None:
        if layer in self.input_only:
            self._layer_forward(layer, self.chunks, graphs, pass_on=False)
        if layer in self.whole:
            self._call_backward(layer, None, graphs, self._gradient)
        for index in () if layer in self.whole else chunks:
            following = self._next_in_backward(layer, index)
            for key in self._read_in_backward(*self._next_in_backward(*following)):
                self.store.recall(key)
            self.store.recall(((layer - 1, 0), "kv", index), if_room=True)
            now = [*self._read_in_backward(layer, index), ((layer, 0), "kv", index)]
            for key in (*now, *self._read_in_backward(*following)):
                self.store.prefetch(key)
            self._call_backward(layer, index, graphs, self._gradient)

    def _next_in_backward(self, layer: int, index: int) -> tuple[int, int]:
        if self.how.by_chunks:
            return (layer - 1, index) if layer > self.layers.start else (self.top - 1, index - 1)
        return (layer, index - 1) if index else (layer - 1, self.chunks[-1])

    def _read_in_backward(self, layer: int, index: int) -> list[Key]:
        return [(layer, "in", index), ((layer, 0), "out", index), ("grad", (layer + 1, "in", index))]

    def _gradient(self, key: Key) -> Tensor | None:
        return self._total_gradient if key == TOTAL else self.values.take_gradient(key)

    def _call_backward(self, layer: int, index: int | None, graphs: Graphs, gradient: Callable[..., Any]) -> None:
        edges, self.rerunning = graphs.pop((layer, index), {}), True
        _backward(edges, gradient)
        self.rerunning = False
        for key in edges:
            if key[0] == layer:  # what it passed to the next chunk, or to later blocks
                self.store.drop(key)
        for chunk in self.chunks if index is None else (index,):
            self.store.drop((layer, "in", chunk))
            for key in self._keys(layer, chunk, "out", "kv"):
                self.store.drop(key)

    def _keys(self, layer: int, index: int | None, *kinds: str) -> list[Key]:
        """Of the layer's attentions."""
        return [(name, kind, index) for name in self.attention if name[0] == layer for kind in kinds]

    @contextlib.contextmanager
    def _replayable(self, layer: object, index: int | None) -> Iterator[None]:
        """The same dropout masks and autocast in backward as in forward. A whole block's are the same on all ranks."""
        rank = index is not None and self.batch.group.rank
        autocast = torch.autocast(*self.autocast, cache_enabled=False)
        own_stream = seeded(mix(self.seed, rank, layer, index), self.batch.world.device)
        with own_stream as stream, autocast, torch_compat.same_compiled_graphs():
            yield
        self._drew |= stream.used


def weight_versions(model: nn.Module) -> dict[int, int]:
    """By identity. peft's adapters on stacked experts reorder and touch the frozen stacks whenever they run."""
    wrappers: list[Any] = [module for module in model.modules() if hasattr(type(module), "get_param")]
    stacks = {id(wrapper.get_param()) for wrapper in wrappers}
    return {id(p): torch_compat.version(p) for p in model.parameters() if id(p) not in stacks}


def _is_state(key: Key) -> bool:
    return isinstance(key[1], tuple) and key[1][0] == "state"


def _backward(outputs: dict[Key, Any], gradient: Callable[[Key], Tensor | None]) -> None:
    pairs = [(output, grad) for key, output in outputs.items() if (grad := gradient(key)) is not None]
    if pairs:
        torch.autograd.backward(*zip(*pairs, strict=True))


def refuse_other_backwards(name: str, is_first: bool) -> None:
    """Call in the backward of a node that runs backward passes of its own. `name` is its technique's."""
    if not torch_compat.backward_reaches_all():
        raise EquishardError(
            f"{name} always adds to the parameters' gradients, so torch.autograd.grad and "
            "backward(inputs=...) are not supported. Call backward(), read an input's .grad or "
            "backend.full_gradients(model), then zero_grad()."
        )
    if not is_first or torch.is_grad_enabled():
        raise EquishardError(
            f"{name} frees its activations during backward, so retain_graph and create_graph are not "
            "supported. Add your losses up and call backward() once."
        )


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: Stack, leaves: list[Tensor], *inputs: Tensor) -> tuple[Tensor | None, ...]:
        ctx.stack, ctx.graphs, ctx.state, ctx.name = stack, {}, ModuleState(stack.decoder.model), stack.how.name
        ctx.leaves, ctx.parameters = leaves, inputs[len(leaves) :]
        ctx.versions = weight_versions(stack.decoder.model)
        results, total = stack.forward(ctx.graphs), stack.total
        stack.total = None  # it will refer to this node, which holds the stack
        return *results, total

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        refuse_other_backwards(ctx.name, is_first=ctx.stack is not None)
        stack, graphs, leaves, ctx.stack, ctx.graphs, ctx.leaves = ctx.stack, ctx.graphs, ctx.leaves, None, None, None
        if ctx.versions != weight_versions(stack.decoder.model):
            raise EquishardError("The weights changed between forward and backward. Call backward() before step().")
        with ctx.state.restored():
            stack.backward(graphs, grads)
        for parameter in ctx.parameters:
            hooks.hide_none(parameter)
        return None, None, *(leaf.grad for leaf in leaves), *(None for _ in ctx.parameters)
