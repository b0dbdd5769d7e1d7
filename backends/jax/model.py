"""The sharded model: creating it, feeding it batches, and reading its full weights and gradients."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from equishard.backends.jax.arrays import check_dtype
from equishard.backends.jax.batch import as_array, check_numbers, check_rows, check_tokens, row_specs
from equishard.backends.jax.calls import decoder_of
from equishard.backends.jax.counting import counted
from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.decoder.module import Decoder, match_weights
from equishard.backends.jax.modules import partitioned
from equishard.backends.jax.modules.graph import Graph, as_numbers, from_numbers, named_arrays, take_apart
from equishard.backends.jax.parallel.collectives import BATCH
from equishard.backends.jax.pipeline import chained, pipelined
from equishard.backends.jax.pipeline.transfers import by_rank
from equishard.backends.jax.structure import Structure, make_structure
from equishard.checkpoint import Lazy, ModelInfo
from equishard.checkpoint.lazy import in_memory
from equishard.errors import EquishardError
from equishard.plan import Plan


class ShardedModel:
    """A model's arrays on a mesh, by name, in their padded stored form.

    Attributes:
        weights: what the forward reads.
        masters: the float32 master copies of trainable 16-bit weights.
        gradients: the sum of the backward passes since `zero_grad`. A weight that no loss used has none.
        buffers: a module's other arrays, such as batch statistics and random streams, whole on every device.
        training: False after `eval`.
        info: what `export` writes besides the weights.
        between_microbatches: if set, `forward_backward` calls it before each. It may raise, to give the batch up.
    """

    structure: Structure
    info: ModelInfo
    training: bool
    weights: dict[str, Array]
    masters: dict[str, Array]
    gradients: dict[str, Array]
    buffers: dict[str, Array]
    between_microbatches: Callable[[], None] | None = None

    def __init__(
        self, structure: Structure, tensors: Mapping[str, Lazy], buffers: Mapping[str, Any] | None = None
    ) -> None:
        self.structure, self.training = structure, True
        self.info = ModelInfo(dict(structure.module.source) if isinstance(structure.module, Config) else None)
        self.weights, self.masters, self.gradients = {}, {}, {}
        self.buffers = _replicate(structure, buffers or {})
        self.fill(tensors)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ShardedModel.__annotations__:
            raise EquishardError(
                f"Setting {name} on a sharded model would not reach its module. Set it inside "
                "`with backend.gathered(model) as module:`."
            )
        super().__setattr__(name, value)

    @property
    def plan(self) -> Plan:
        return self.structure.plan

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The forward on a global batch, without gradients. A module's state changes as the plain module's does."""
        structure = check_model(self)
        if isinstance(structure.module, Graph):
            inputs = local_batch(self, partitioned.hide_flags((args, kwargs)))
            call = chained.call if structure.stages else partitioned.call
            result, changes = call(structure, self.weights, self.buffers, inputs)
            self.keep(changes, (args, kwargs))
            return result
        inputs = dict(zip(("input_ids",), args, strict=False))
        args, kwargs = local_batch(self, (args[len(inputs) :], local_batch(self, inputs | kwargs)))
        run = pipelined.evaluate if structure.stages else partial(counted, _evaluate)
        return run(structure, self.weights, args, kwargs)

    def train(self, mode: bool = True, **attributes: Any) -> Self:
        """Call the module's `train(**attributes)`, or with `mode=False` its `eval`. Returns this model."""
        module = self.structure.module
        if isinstance(module, Graph):
            plain = module.build(self.weights | self.buffers)
            (plain.train if mode else plain.eval)(**attributes)
            self.structure = dataclasses.replace(self.structure, module=take_apart(plain)[0])
        elif mode and module.dropout:
            raise EquishardError(
                f"The config sets {', '.join(module.dropout)}, but the JAX decoder has no dropout. Call model.eval() "
                "to train without it, or use the torch backend."
            )
        self.training = mode
        return self

    def eval(self, **attributes: Any) -> Self:
        """Turn off dropout, and use batch norm's running statistics. Returns this model."""
        return self.train(False, **attributes)

    def keep(self, changes: partitioned.Changes, inputs: Any) -> None:
        """Take over what a forward changed in the module, and in the caller's `inputs`."""
        for count, value in zip(partitioned.random_counts(inputs), changes.counts, strict=True):
            count.set_value(jnp.asarray(np.asarray(value)))
        if changes.graph != self.structure.module:
            self.structure = dataclasses.replace(self.structure, module=changes.graph)
        for rank, weights in by_rank(self.structure, changes.weights).items():
            if masters := {name: self.masters[name] for name in weights if name in self.masters}:
                self.masters |= partitioned.edit_masters(self.structure.on_rank(rank), masters, weights)
        self.weights, self.buffers = self.weights | changes.weights, changes.buffers

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace every weight and buffer by a whole array of the same name. Random streams may be left out."""
        self.fill(self.match(weights))

    def match(self, given: Mapping[str, Any], omitted: Iterable[str] = ()) -> dict[str, Lazy]:
        """Check that `given` holds this model's tensors, but for the `omitted` ones and maybe its random streams."""
        structure, module = self.structure, self.structure.module
        absent = {*omitted, *(module.random - given.keys() if isinstance(module, Graph) else ())}
        shapes = structure.shapes | {name: as_numbers(value).shape for name, value in self.buffers.items()}
        given = {name: as_numbers(value) for name, value in given.items()}
        return match_weights(given, {name: shapes[name] for name in shapes if name not in absent}, structure.aliases)

    def fill(self, tensors: Mapping[str, Lazy]) -> None:
        """Set the weights and buffers that `tensors` names, and the masters. If a read fails, nothing changes."""
        structure, stage, weights, masters = self.structure, self.plan.zero, {}, {}
        buffers = {
            name: from_numbers(tensors[name].read(), old) for name, old in self.buffers.items() if name in tensors
        }
        for name, tensor in tensors.items():
            if name in buffers:
                continue
            layout, dtype, mesh = structure.layouts[name], structure.dtypes[name], structure.mesh_of(name)
            weights[name] = layout.place(tensor.read, dtype, mesh, stage == 3)
            if dtype.itemsize < 4 and name not in structure.frozen:
                masters[name] = layout.place(tensor.read, np.float32, mesh, stage >= 1)
        self.weights, self.masters = self.weights | weights, self.masters | masters
        self.buffers = self.buffers | _replicate(structure, buffers)


def _replicate(structure: Structure, buffers: Mapping[str, Any]) -> dict[str, Array]:
    """Copies of `buffers` on every device."""
    for value in buffers.values():
        if isinstance(value, np.ndarray):
            check_dtype(value.dtype)
    return {name: jax.device_put(jnp.array(value), structure.sharding()) for name, value in buffers.items()}


def shard(
    model: nnx.Module, plan: Plan, *, frozen: Iterable[str] = (), devices: Sequence[jax.Device] | None = None
) -> ShardedModel:
    """Return a sharded copy of `model`.

    Args:
        model: a `Decoder`, which takes any plan, or any other `nnx.Module`, which takes ZeRO, MiCS and tensor
            parallelism, and a pipeline if its blocks form a chain.
        plan: how to shard it.
        frozen: names of the parameters that are not trained, or patterns such as "model.layers.0.*".
        devices: defaults to all of JAX's devices. A mesh with a fixed `data` size takes the first ones.

    Example:
        model = backend.shard(backend.Decoder(config), Plan(mesh=Mesh(tensor=2), zero=3))
    """
    if not isinstance(model, nnx.Module):
        raise EquishardError(f"shard takes a flax.nnx module such as Decoder(config), not {type(model).__name__}.")
    if isinstance(model, Decoder):
        tensors = match_weights(named_arrays(model), model.config.shapes(), model.config.aliases)
        return ShardedModel(make_structure(model.config, tensors, plan, frozen, devices), tensors)
    graph, values = take_apart(model)
    tensors = {name: in_memory(np.asarray(values.pop(name))) for name in graph.parameters}
    return ShardedModel(make_structure(graph, tensors, plan, frozen, devices), tensors, values)


def check_model(model: object) -> Structure:
    if not isinstance(model, ShardedModel):
        raise EquishardError(f"Pass the model that shard(model, plan) returned, not a {type(model).__name__}.")
    for dtype in set(model.structure.dtypes.values()):
        check_dtype(dtype)
    return model.structure


def local_batch(model: ShardedModel, batch: Any) -> Any:
    """Validate a global batch, and put each device's rows on that device.

    Args:
        model: a sharded model.
        batch: a pytree of arrays. Rows are split over replica × data, and scalars are replicated. Only a
            decoder needs rows that divide.

    Example:
        batch = backend.local_batch(model, {"input_ids": ids, "labels": ids})
    """
    structure = check_model(model)
    if isinstance(structure.module, Config) and isinstance(batch, Mapping):
        batch = check_tokens(structure.module, batch)
    batch, ranks = jax.tree.map(as_array, batch), structure.plan.mesh.size(*BATCH)
    check_numbers(batch)
    if isinstance(structure.module, Config):
        check_rows(batch, ranks)
    return jax.device_put(batch, jax.tree.map(structure.sharding, row_specs(batch, ranks)))


@partial(jax.jit, static_argnums=0)
def _evaluate(structure: Structure, weights: dict[str, Array], args: Any, kwargs: Any) -> Any:
    return decoder_of(structure, weights, {})(*args, **kwargs)


def _whole(structure: Structure, stored: Mapping[str, Array]) -> dict[str, np.ndarray]:
    return {name: layout.whole(np.array(stored[name])) for name, layout in structure.layouts.items() if name in stored}


def full_state_dict(model: ShardedModel) -> dict[str, np.ndarray]:
    """Return the full weights, in master precision, and the buffers as numpy arrays.

    A decoder's tied weight appears under both names, and a random key as its integers.

    Args:
        model: a sharded model.

    Example:
        other.load_state_dict(backend.full_state_dict(model))
    """
    structure = check_model(model)
    whole = _whole(structure, model.weights | model.masters)
    whole |= {name: np.array(as_numbers(value)) for name, value in model.buffers.items()}
    return whole | {alias: whole[name] for alias, name in structure.aliases.items()}


def full_gradients(model: ShardedModel) -> dict[str, np.ndarray]:
    """Return the full gradients before clipping, as numpy arrays. A tied weight appears under its first name.

    Args:
        model: a sharded model. Only the trainable parameters that a loss used have gradients.

    Example:
        gradient = backend.full_gradients(model)["lm_head.weight"]
    """
    return _whole(check_model(model), model.gradients)


@contextlib.contextmanager
def gathered(model: ShardedModel) -> Iterator[Any]:
    """Yield the unsharded `nnx` module, in master precision. Edits are written back, unless the block raises.

    Args:
        model: a sharded model.

    Example:
        with backend.gathered(model) as module:
            print(module)
    """
    module, whole = check_model(model).module, full_state_dict(model)
    if isinstance(module, Config):
        plain = Decoder(module.source, whole)
    else:
        buffers = {name: from_numbers(whole[name], value) for name, value in model.buffers.items()}
        plain = module.build(jax.tree.map(jnp.array, whole | buffers))
    yield plain
    if isinstance(module, Config):
        if plain.config != module:
            raise EquishardError("A sharded decoder's config cannot change. Shard a new Decoder(config, weights).")
        model.load_state_dict(named_arrays(plain))
        return
    graph, values = take_apart(plain, module)
    weights = match_weights({name: values.pop(name) for name in graph.parameters}, model.structure.shapes, {})
    model.buffers = _replicate(model.structure, values)
    model.fill(weights)
    model.structure = dataclasses.replace(model.structure, module=graph)
