"""FPDT for any block: it runs on parts of the tokens, one chunk after another.

A chunk cannot pass attention before the others have given their keys. So the block runs in sweeps over the chunks:

    forward    sweep 0   each chunk runs up to attention, and leaves its q, k and v      then attention, for all chunks
               sweep 1   each chunk runs again, takes its attention's output, and finishes
    backward   sweep 1   each chunk runs again, and goes back as far as that output      then attention's backward
               sweep 0   each chunk runs up to attention, and goes back from dq, dk and dv

A block with more such meetings has more sweeps. Between forward and backward, the store holds only the block's input
and the meetings' results. Any other operation across the chunks raises `Coupled`, and the caller runs the block whole.
"""

import contextlib
import dataclasses
import gc
import itertools
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.checks.surroundings import SMALL, Surroundings
from equishard.backends.torch.parts import AnyPart, Cut, TokenPart, as_part, whole
from equishard.backends.torch.parts.turns import Coupled, Waiting
from equishard.backends.torch.sequence.chunk import Chunk
from equishard.backends.torch.sequence.meetings import Meeting
from equishard.backends.torch.sequence.peers import SequenceRanks
from equishard.backends.torch.sequence.stack import refuse_other_backwards, weight_versions
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.graphs import reaches_older_graph
from equishard.backends.torch.utils.randomness import Generators, PythonGenerators, python_generators_kept
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError
from equishard.plan import FPDT

Inputs = tuple[tuple[Any, ...], dict[str, Any]]

_SAMPLE = 256  # values of a chunk's result, by which its rerun is checked


@dataclass(frozen=True)
class _Stored:
    """Stands for a part among the block's inputs. `sizes` are those of all ranks' chunks."""

    number: int
    axis: int
    sizes: tuple[int, ...]
    requires_grad: bool


class Sweeps:
    """One call of one block, and its backward. `edits_unseen` says that it may write through `.data`.

    Attributes:
        count: the number of chunks on each rank.
        plain: leaves for the inputs that are no parts.
        tracks: whether gradients are on.
        rerunning: True once forward is over.
        gives_again: True in backward's first sweep, which gives the meetings the inputs that they have not kept.
    """

    def __init__(
        self,
        block: nn.Module,
        inner: Callable[..., Any],
        ranks: SequenceRanks,
        settings: FPDT,
        store: Store,
        edits_unseen: bool,
    ) -> None:
        self.block = block
        self.inner = inner
        self.ranks = ranks
        self.settings = settings
        self.store = store
        self.meetings: list[Meeting] = []
        self.count = 0
        self.tracks = torch.is_grad_enabled()
        self.rerunning = False
        self.gives_again = False
        self._edits_unseen = edits_unseen
        self._samples: list[Tensor | None] = []  # of each chunk's result
        device = ranks.world.device
        self._generators = Generators(device), PythonGenerators()
        self._autocast = device.type, torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)

    def run(self, inputs: Inputs) -> Any:
        """The block's result. If it raises, the modules and the generators are as they were."""
        parts = list({id(t): t for t in tensors_in(inputs) if type(t) is TokenPart}.values())
        plain = list({id(t): t for t in tensors_in(inputs) if type(t) is not TokenPart}.values())
        self.count = max(-(-size // self.settings.chunk) for part in parts for size in part.cut.sizes)
        stored = {id(part): self._store(number, part) for number, part in enumerate(parts)}
        self._stored = list(stored.values())
        self.plain = [_leaf(tensor) for tensor in plain]
        places = stored | dict(zip(map(id, plain), self.plain, strict=True))
        self._inputs = map_tensors(lambda tensor: places[id(tensor)], inputs)
        self._state = Surroundings(self.block, self._inputs, self._edits_unseen)
        try:
            results = self._forward()
        except BaseException:
            self._state.put_back()
            self._rewind()
            raise
        self._state.forget_unchanged()
        self.rerunning = True
        if self.settings.recompute:
            for key in [key for key in self.store.entries if key[0] != "in"]:  # type: ignore[index]
                self.store.drop(key)
        self.store.flush()
        return self._connect(results, parts, plain)

    def backward(self, grads: dict[int, Tensor], pieces: list[torch.Size]) -> list[Tensor | None]:
        """From the gradients of the result's tensors, by place, to those of the inputs' pieces and plain tensors."""
        device = self.ranks.world.device
        totals: dict[int, Tensor] = {}
        with Generators(device).restored(), python_generators_kept():
            for stop, meeting in enumerate(self.meetings) if self.settings.recompute else ():
                for number in range(self.count):
                    with self._state.restored(), saved_tensors_hooks(_save_nothing, _save_nothing):
                        chunk = self._run(number, stop)[0]
                    meeting.give(chunk, chunk.given or [])
                meeting.compute()
            for stop in reversed(range(len(self.meetings) + 1)):
                self.gives_again = stop == len(self.meetings)
                for number in range(self.count):
                    leaves = self._chunk_backward(number, stop, grads)
                    for one, leaf in zip(self._stored, leaves, strict=True):
                        if leaf.grad is not None:
                            if one.number not in totals:
                                totals[one.number] = leaf.new_zeros(pieces[one.number])
                            self.own_chunk(totals[one.number], one.axis, one.sizes, number).add_(leaf.grad)
                self.gives_again = False
                if stop:
                    self.meetings[stop - 1].backward()
        self.store.flush()
        found = [*(totals.get(one.number) for one in self._stored), *(leaf.grad for leaf in self.plain)]
        for leaf in self.plain:
            leaf.grad = None
        return found

    def _store(self, number: int, part: AnyPart) -> _Stored:
        chunk = self.settings.chunk
        steps = range(0, self.count * chunk, chunk)
        sizes = tuple(min(max(size - start, 0), chunk) for size in part.cut.sizes for start in steps)
        for index in range(self.count):
            own = self.own_chunk(part.piece, part.axis, sizes, index)
            self.store.put(("in", number, index), own.clone(memory_format=torch.contiguous_format))
        return _Stored(number, part.axis, sizes, part.requires_grad and self.tracks)

    def own_chunk(self, piece: Tensor, axis: int, sizes: tuple[int, ...], number: int) -> Tensor:
        """A view of this rank's piece."""
        own = sizes[self.ranks.index * self.count :][: self.count]
        return piece.narrow(axis, sum(own[:number]), own[number])

    def _forward(self) -> "_Results":
        results = _Results(self)
        for stop in itertools.count():
            ends = set()
            for number in range(self.count):
                self._state.put_back()
                first_node = torch_compat.next_node_number()
                with saved_tensors_hooks(_save_nothing, _save_nothing):
                    chunk, result, _ = self._run(number, stop)
                ends.add(chunk.given is None)
                if len(ends) > 1 or len(self.meetings) > stop + 1:
                    raise Coupled("its chunks take different paths")
                if not number and reaches_older_graph(chunk.given or result, first_node):
                    raise Coupled("it uses a tensor with a gradient that is not among its inputs")
                if chunk.given is None:
                    results.add(number, result)
                    self._samples.append(_sample(result))
                else:
                    self.meetings[stop].give(chunk, chunk.given)
                chunk.given = result = None
                if not number and (_any_alive(chunk.made) or self._keeps_a_graph(first_node)):
                    raise Coupled("it keeps a tensor that it has made")
            if True in ends:
                return results
            self.meetings[stop].compute()
        raise AssertionError

    def _keeps_a_graph(self, first_node: int) -> bool:
        with torch_compat.unguarded():
            nodes = [tensor.grad_fn for tensor in Surroundings(self.block, self._inputs).tensors]
        return any(node is not None and torch_compat.node_number(node) >= first_node for node in nodes)

    def _run(self, number: int, stop: int) -> tuple[Chunk, Any, list[Tensor]]:
        """One chunk, up to a meeting or to the end. Also returns the result, and the leaves of its pieces."""
        chunk = Chunk(self, number, stop)
        leaves = []
        for one in self._stored:
            (piece,) = self.store.get(("in", one.number, number))
            self.store.prefetch(("in", one.number, (number + 1) % self.count))
            leaves.append(piece.detach().requires_grad_(one.requires_grad))
        self._rewind()
        result = None
        with torch.set_grad_enabled(self.tracks), torch.autocast(*self._autocast, cache_enabled=False):
            made: dict[Any, Tensor] = {
                one: as_part(leaf.clone(), one.axis, Cut(one.sizes, chunk))
                for one, leaf in zip(self._stored, leaves, strict=True)
            }
            made |= {
                id(leaf): leaf.clone() if leaf.requires_grad or leaf.numel() <= SMALL else leaf for leaf in self.plain
            }
            inputs = map_tensors(lambda x: made[x if type(x) is _Stored else id(x)], self._inputs, (Tensor, _Stored))
            tables = zip((*inputs[0], *inputs[1].values()), (*self._inputs[0], *self._inputs[1].values()), strict=True)
            copies = [new for new, old in tables if new is not old]  # the caller would not see what is written there
            before = _describe(copies)
            with contextlib.suppress(Waiting):
                result = self.inner(*inputs[0], **inputs[1])
        chunk.in_forward = False
        if _describe(copies) != before:
            raise Coupled("it changes its inputs")
        return chunk, result, leaves

    def _chunk_backward(self, number: int, stop: int, grads: dict[int, Tensor]) -> list[Tensor]:
        with self._state.restored():
            chunk, result, leaves = self._run(number, stop)
        if chunk.given is not None:
            pairs = list(zip(chunk.given, self.meetings[stop].gradients(chunk, chunk.given), strict=True))
        else:
            _require_same(self.block, self._samples[number], _sample(result))
            pairs = []
            with torch.enable_grad(), torch_compat.unguarded():
                for place, tensor in enumerate(tensors_in(result)):
                    if place in grads and isinstance(tensor, AnyPart):
                        pairs.append(
                            (tensor.bare(), self.own_chunk(grads[place], tensor.axis, tensor.cut.sizes, number))
                        )
                    elif place in grads and number == self.count - 1:
                        pairs.append((tensor, whole(grads[place])))
        pairs = [(tensor, grad) for tensor, grad in pairs if tensor.requires_grad and grad is not None]
        chunk.given = result = None
        chunk.in_backward = True
        if pairs:
            starts, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(starts, gradients)
        chunk.in_backward = False
        return leaves

    def _rewind(self) -> None:
        for generators in self._generators:
            generators.put_back()

    def _connect(self, results: "_Results", parts: list[TokenPart], plain: list[Tensor]) -> Any:
        """The result, with this call as one node of the graph."""
        values = results.values
        if places := [place for place, needed in enumerate(results.needs_gradient) if needed]:
            with torch_compat.unguarded():
                given = [*(part.bare() for part in parts), *plain]
            trainable = [parameter for parameter in self.block.parameters() if parameter.requires_grad]
            made = _Node.apply(self, {place: values[place] for place in places}, len(parts), *given, *trainable)
            values = [dict(zip(places, made, strict=True)).get(place, value) for place, value in enumerate(values)]
        tensors = iter(map(self._as_result, values, results.cuts))
        return map_tensors(lambda _: next(tensors), results.form, _Place)

    def _as_result(self, value: Tensor, cut: tuple[int, tuple[int, ...]] | None) -> Tensor:
        """One that is not cut as an input is, such as the text beside an image, is not worth keeping in pieces."""
        if cut is None:
            return value
        axis, sizes = cut
        by_rank = tuple(sum(sizes[start : start + self.count]) for start in range(0, len(sizes), self.count))
        part = as_part(value, axis, Cut(by_rank, self.ranks))
        return part if any(one.sizes == sizes for one in self._stored) else whole(part, "a result of a block")


class _Place:
    """Stands for a tensor in a result."""


class _Results:
    """This rank's piece of each tensor in the block's result, filled chunk by chunk."""

    def __init__(self, sweeps: Sweeps) -> None:
        self.sweeps = sweeps
        self.values: list[Tensor] = []

    @torch.no_grad()
    def add(self, number: int, result: Any) -> None:
        sweeps = self.sweeps
        tensors = tensors_in(result)
        if any(isinstance(tensor, AnyPart) and tensor.cut.repeats > 1 for tensor in tensors):
            raise Coupled("it returns its rows and tokens in one dimension")
        cuts = [(tensor.axis, tensor.cut.sizes) if isinstance(tensor, AnyPart) else None for tensor in tensors]
        if not number:
            self.cuts = cuts
            self.needs_gradient = [tensor.requires_grad and sweeps.tracks for tensor in tensors]
            self.values = list(map(self._allocate, tensors))
        if cuts != self.cuts:
            raise Coupled("its chunks take different paths")
        for value, tensor in zip(self.values, tensors, strict=True):
            if isinstance(tensor, AnyPart):
                sweeps.own_chunk(value, tensor.axis, tensor.cut.sizes, number).copy_(tensor.piece)
        self.form = map_tensors(lambda _: _Place(), result)

    def _allocate(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, AnyPart):
            return tensor.detach()
        count = self.sweeps.count
        size = sum(tensor.cut.sizes[self.sweeps.ranks.index * count :][:count])
        return tensor.piece.new_empty(*tensor.shape[: tensor.axis], size, *tensor.shape[tensor.axis + 1 :])


class _Node(torch.autograd.Function):
    """The parameters are inputs only so that a backward for some of them reaches the node, which refuses it."""

    @staticmethod
    def forward(ctx: Any, sweeps: Sweeps, results: dict[int, Tensor], parts: int, *inputs: Tensor) -> Any:
        given = parts + len(sweeps.plain)
        ctx.sweeps = sweeps
        ctx.places = list(results)
        ctx.pieces = [piece.shape for piece in inputs[:parts]]
        ctx.parameters = inputs[given:]
        ctx.versions = weight_versions(sweeps.block), torch_compat.versions(sweeps.plain)
        ctx.set_materialize_grads(False)
        return tuple(result.detach() for result in results.values())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        sweeps = ctx.sweeps
        refuse_other_backwards("FPDT", is_first=sweeps is not None)
        if ctx.versions != (weight_versions(sweeps.block), torch_compat.versions(sweeps.plain)):
            raise EquishardError(
                "A block's weights or inputs changed between forward and backward. Call backward() before step()."
            )
        ctx.sweeps = sweeps if torch_compat.backward_keeps_graph() else None
        given = {place: grad for place, grad in zip(ctx.places, grads, strict=True) if grad is not None}
        found = sweeps.backward(given, ctx.pieces)
        for parameter in ctx.parameters:
            hooks.hide_none(parameter)
        return None, None, None, *found, *(None for _ in ctx.parameters)


def _save_nothing(tensor: Any) -> Any:
    """Forward's graphs only show what needs a gradient. Backward makes its own."""


def _describe(tree: Any) -> Any:
    """Equal while nothing has been written into it."""
    if isinstance(tree, Tensor):
        return id(tree), None if tree.is_inference() else torch_compat.version(tree)
    if isinstance(tree, Mapping):
        return [(key, _describe(value)) for key, value in tree.items()]
    if isinstance(tree, tuple | list):
        return list(map(_describe, tree))
    return _describe(vars(tree)) if dataclasses.is_dataclass(tree) and hasattr(tree, "__dict__") else id(tree)


def _leaf(tensor: Tensor) -> Tensor:
    """A small one is copied, since the caller may go on to change it."""
    values = tensor.detach()
    return (values.clone() if tensor.numel() <= SMALL else values).requires_grad_(tensor.requires_grad)


@torch.no_grad()
def _sample(result: Any) -> Tensor | None:
    """A few values of the first part in it."""
    pieces = (x.piece for x in tensors_in(result) if isinstance(x, AnyPart) and x.is_floating_point())
    flat = next((piece.flatten() for piece in pieces if piece.numel()), None)
    return None if flat is None else flat[:: len(flat) // _SAMPLE | 1].nan_to_num(0, 0, 0)


def _require_same(block: nn.Module, first: Tensor | None, again: Tensor | None) -> None:
    if first is not None and again is not None:
        tolerance = {8: 1e-6, 4: 1e-3}.get(first.itemsize, 2**-4)
        torch_compat.require(
            (first - again).abs().max() <= tolerance * first.abs().max(),
            f"{type(block).__name__} gave another result when FPDT ran it again in backward, so something that it "
            "reads has changed since its forward. Pass that as an argument, or use fpdt=None.",
        )


def _any_alive(made: list[weakref.ref[Tensor]]) -> bool:
    if any(reference() is not None for reference in made):
        gc.collect()
    return any(reference() is not None for reference in made)
