"""Finds the chain of blocks in a user's module, and notes how a forward calls them instead of running them."""

import collections
import contextlib
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, get_opaque_trace_state
from jax.interpreters.partial_eval import dce_jaxpr

from equishard.backends.jax.modules.graph import Graph, dotted
from equishard.errors import EquishardError
from equishard.layout import Shape

_INSIDE = "inside the chain"
"""Marks the stand-ins for the outputs of all blocks but the last."""


def refuse(reason: str) -> NoReturn:
    raise EquishardError(f"mesh.pipeline needs a module whose blocks form a chain, but {reason}")


def follow(module: Any, path: Sequence[Any]) -> Any:
    for key in path:
        module = module[key] if isinstance(key, int) or isinstance(module, Mapping) else getattr(module, key)
    return module


def find_chain(graph: Graph, shapes: Mapping[str, Shape]) -> tuple[Any, ...]:
    """The path of the list of callables with the most parameters."""
    module, sizes = graph.build({name: name for name in graph.names}), collections.Counter[tuple[Any, ...]]()
    for path in graph.paths:
        for depth, key in enumerate(path):
            if isinstance(key, int) and dotted(path) in shapes:
                sizes[path[:depth]] += math.prod(shapes[dotted(path)])
    for path, _ in sizes.most_common():
        items = follow(module, path)
        if isinstance(items, nnx.List | list) and all(map(callable, items)):
            return path
    refuse("this one has no list of blocks. Keep them in an nnx.List or nnx.Sequential, not stacked for nnx.scan.")


@dataclass(frozen=True)
class Call:
    """One call of a block, without values.

    Attributes:
        name: the block's path.
        block: the graph of a module, or a plain function.
        state, variables: the pytree of the module's state, and the name of each leaf.
        arguments, sources: the pytree of (args, kwargs), and where each leaf is from: ("previous", i) is a leaf of the
            block before's output, ("input", i) one of the chain's inputs, and ("constant", value) a Python value.
    """

    name: str
    block: Any
    state: Any
    variables: tuple[str, ...]
    arguments: Any
    sources: tuple[tuple[str, Any], ...]

    def run(self, values: Mapping[str, Array], previous: Sequence[Array], inputs: Any) -> Any:
        """The block's output, for its variables' `values` by name."""
        given = {"previous": previous, "input": inputs}
        leaves = [given[kind][key] if kind in given else key for kind, key in self.sources]
        args, kwargs = jax.tree.unflatten(self.arguments, leaves)
        if self.state is None:
            return self.block(*args, **kwargs)
        before = [values[name] for name in self.variables]
        block = nnx.merge(self.block, jax.tree.unflatten(self.state, before))
        output = block(*args, **kwargs)
        definition, state = nnx.split(block)
        if definition != self.block or list(map(id, jax.tree.leaves(state))) != list(map(id, before)):
            refuse(
                f"{self.name} changes its state, as dropout and batch norm do in training. Micro-batches would change "
                "the result. Call model.eval(), or move such layers out of the blocks."
            )
        return output


class Recorder:
    """While `recording`, the blocks of `module` note their calls and return zeros. The last one returns `output`.

    Attributes:
        values: the module's arrays by name, as they were at first.
        inputs: the arrays that the blocks get from outside the chain.
        output: the leaves of the last block's output.
    """

    def __init__(self, module: Any, graph: Graph, path: tuple[Any, ...], output: Sequence[Array] | None) -> None:
        self._path, self._list, self._trace = path, follow(module, path), get_opaque_trace_state()
        self._blocks, self._given = list(self._list), output
        self._classes = [type(block) for block in self._blocks]
        self.values = dict(zip(graph.names, jax.tree.leaves(nnx.to_flat_state(nnx.state(module)).leaves), strict=True))
        self._names = {id(value): name for name, value in self.values.items()}
        self.calls: list[Call] = []
        self.inputs: list[Any] = []
        self.output: list[Array] = []

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        # A module gets a subclass and not a wrapper, so that a loss still finds its weights and attributes.
        for index, (block, kind) in enumerate(zip(self._blocks, self._classes, strict=True)):
            if isinstance(block, nnx.Module):
                note = functools.wraps(kind.__call__)(lambda block, /, *a, **k: self._note(block, *a, **k))
                object.__setattr__(block, "__class__", type(kind.__name__, (kind,), {"__call__": note}))
            else:
                self._list[index] = functools.wraps(block)(functools.partial(self._note, block))
        yield
        for index, block in enumerate(self._blocks):
            if isinstance(block, nnx.Module):
                object.__setattr__(block, "__class__", self._classes[index])
            else:
                self._list[index] = block
        if len(self.calls) < len(self._blocks):
            refuse(f"{self._name(len(self.calls))} is not called as `block(x)`. A pipeline recomputes without remat.")

    def _name(self, index: int) -> str:
        return dotted((*self._path, index))

    def _note(self, block: Any, /, *args: Any, **kwargs: Any) -> Any:
        index = len(self.calls)
        if get_opaque_trace_state() != self._trace:
            refuse("a block is called inside a JAX transform, such as jit or remat. Call it directly.")
        if index == len(self._blocks) or block is not self._blocks[index]:
            refuse(f"the blocks in {dotted(self._path) or 'its list'} are not called once each, in their order.")
        leaves, arguments = jax.tree.flatten((args, kwargs), is_leaf=lambda x: isinstance(x, nnx.Variable))
        call = Call(self._name(index), *self._take_apart(block, index), arguments, tuple(map(self._source, leaves)))
        values = {name: self.values[name] for name in call.variables}
        shapes, tree = jax.tree.flatten(jax.eval_shape(call.run, values, self.output, self.inputs))
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in shapes):
            refuse(f"{call.name} returns more than floating-point arrays. Pass masks to each block from outside.")
        self.calls.append(call)
        self.output = [jnp.zeros(x.shape, x.dtype) for x in shapes]
        if index < len(self._blocks) - 1:
            self.output = [checkpoint_name(x, _INSIDE) for x in self.output]
        elif self._given is not None:
            self.output = list(self._given)
        return jax.tree.unflatten(tree, self.output)

    def _take_apart(self, block: Any, index: int) -> tuple[Any, Any, tuple[str, ...]]:
        if not isinstance(block, nnx.Module):
            return block, None, ()
        noting = type(block)
        object.__setattr__(block, "__class__", self._classes[index])
        definition, state = nnx.split(block)
        object.__setattr__(block, "__class__", noting)
        leaves, tree = jax.tree.flatten(state)
        if not all(id(leaf) in self._names for leaf in leaves):
            refuse(f"a variable of {self._name(index)} changes before the block is called. Pass it as an argument.")
        return definition, tree, tuple(self._names[id(leaf)] for leaf in leaves)

    def _source(self, leaf: Any) -> tuple[str, Any]:
        if isinstance(leaf, bool | int | float | str):
            return "constant", leaf
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            refuse(f"{self._name(len(self.calls))} gets a {type(leaf).__name__}. Pass only arrays and plain values.")
        for kind, known in ("previous", self.output), ("input", self.inputs):
            if id(leaf) in (ids := list(map(id, known))):
                return kind, ids.index(id(leaf))
        self.inputs.append(leaf)
        return "input", len(self.inputs) - 1


def check_closed(jaxpr: Jaxpr) -> None:
    """Refuse a traced recording in which a block's output goes anywhere but straight into the next block."""
    for step in dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0].eqns:
        if step.primitive.name == "name" and step.params["name"] == _INSIDE:
            refuse(
                "a block's output is changed between the blocks, or used by more than the next one. "
                "Move activations and skip connections into the blocks."
            )
