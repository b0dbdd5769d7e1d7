"""The sharded model: creating it, feeding it batches, and reading its full weights and gradients."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from equishard.backends.jax.arrays import check_dtype
from equishard.backends.jax.batch import as_array, check_rows, check_tokens
from equishard.backends.jax.collectives import BATCH
from equishard.backends.jax.config import Config
from equishard.backends.jax.decoder import Decoder, match_weights, named_parameters
from equishard.backends.jax.llama import Output
from equishard.backends.jax.structure import Graph, Structure, make_structure
from equishard.checkpoint import Lazy, ModelInfo
from equishard.checkpoint.lazy import in_memory
from equishard.errors import EquishardError
from equishard.plan import Plan


class ShardedModel:
    """A model's arrays on a mesh, by name, in their padded stored form.

    Attributes:
        weights: what the forward reads.
        masters: the float32 master copies of trainable 16-bit weights.
        gradients: the sum of the backward passes since `zero_grad`; empty before the first.
        info: what `export` writes besides the weights.
    """

    structure: Structure
    info: ModelInfo
    weights: dict[str, Array]
    masters: dict[str, Array]
    gradients: dict[str, Array]

    def __init__(self, structure: Structure, tensors: Mapping[str, Lazy]) -> None:
        self.structure = structure
        self.info = ModelInfo(dict(structure.module.source) if isinstance(structure.module, Config) else None)
        self.weights, self.masters, self.gradients = {}, {}, {}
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
        """The forward on a global batch, without gradients."""
        inputs = dict(zip(("input_ids",), args, strict=False)) if isinstance(self.structure.module, Config) else {}
        args, kwargs = local_batch(self, (args[len(inputs) :], local_batch(self, inputs | kwargs)))
        return _evaluate(self.structure, self.weights, args, kwargs)

    def load_state_dict(self, weights: Mapping[str, Any]) -> None:
        """Replace every weight by a whole array of the same name. Compiled steps stay valid."""
        self.fill(match_weights(weights, self.structure.shapes, self.structure.aliases))

    def fill(self, tensors: Mapping[str, Lazy]) -> None:
        """Set the weights that `tensors` names, and their masters. If a read fails, nothing changes."""
        structure, stage, weights, masters = self.structure, self.plan.zero, {}, {}
        for name, tensor in tensors.items():
            layout, dtype = structure.layouts[name], structure.dtypes[name]
            weights[name] = layout.place(tensor.read, dtype, structure.mesh, stage == 3)
            if dtype.itemsize < 4 and name not in structure.frozen:
                masters[name] = layout.place(tensor.read, np.float32, structure.mesh, stage >= 1)
        self.weights, self.masters = self.weights | weights, self.masters | masters


def shard(
    model: nnx.Module, plan: Plan, *, frozen: Iterable[str] = (), devices: Sequence[jax.Device] | None = None
) -> ShardedModel:
    """Return a sharded copy of `model`.

    Args:
        model: a `Decoder`, which takes any plan, or any other `nnx.Module`, which takes ZeRO and MiCS.
        plan: how to shard it.
        frozen: names of the parameters that are not trained, or patterns such as "model.layers.0.*".
        devices: defaults to all of JAX's devices. A mesh with a fixed `data` size takes the first ones.
    """
    if not isinstance(model, nnx.Module):
        raise EquishardError(f"shard takes a flax.nnx module such as Decoder(config), not {type(model).__name__}.")
    if isinstance(model, Decoder):
        module: Config | Graph = model.config
        tensors = match_weights(named_parameters(model), model.config.shapes(), model.config.aliases)
    else:
        tensors = {name: in_memory(np.asarray(value)) for name, value in named_parameters(model).items()}
        module = Graph.of(model)
    return ShardedModel(make_structure(module, tensors, plan, frozen, devices), tensors)


def check_model(model: object) -> Structure:
    if not isinstance(model, ShardedModel):
        raise EquishardError(f"Pass the model that shard(model, plan) returned, not a {type(model).__name__}.")
    for dtype in set(model.structure.dtypes.values()):
        check_dtype(dtype)
    return model.structure


def row_specs(batch: Any) -> Any:
    return jax.tree.map(lambda x: PartitionSpec(BATCH) if x.ndim else PartitionSpec(), batch)


def local_batch(model: ShardedModel, batch: Any) -> Any:
    """Validate a global batch, and put each device's rows on that device.

    Args:
        model: a sharded model.
        batch: a pytree of arrays. Rows are split over replica × data, and scalars are replicated.
    """
    structure = check_model(model)
    if isinstance(structure.module, Config) and isinstance(batch, Mapping):
        batch = check_tokens(structure.module, batch)
    batch, ranks = jax.tree.map(as_array, batch), structure.plan.mesh.size(*BATCH)
    check_rows(batch, ranks)
    return jax.device_put(batch, jax.tree.map(partial(NamedSharding, structure.mesh), row_specs(batch)))


@partial(jax.jit, static_argnums=0)
def _evaluate(structure: Structure, weights: dict[str, Array], args: Any, kwargs: Any) -> Any:
    def forward(weights: dict[str, Array], args: Any, kwargs: Any) -> Any:
        return structure.local_model(weights, {})(*args, **kwargs)

    rows = PartitionSpec(BATCH)
    outputs = Output(PartitionSpec(), rows) if isinstance(structure.module, Config) else rows  # type: ignore[arg-type]
    inputs = structure.specs(weights, 3), row_specs(args), row_specs(kwargs)
    return structure.on_devices(forward, inputs, outputs)(weights, args, kwargs)


def _whole(structure: Structure, stored: Mapping[str, Array]) -> dict[str, np.ndarray]:
    return {name: layout.whole(np.array(stored[name])) for name, layout in structure.layouts.items() if name in stored}


def full_state_dict(model: ShardedModel) -> dict[str, np.ndarray]:
    """Return the full weights as numpy arrays, in master precision. A tied weight appears under both names.

    Args:
        model: a sharded model.
    """
    structure = check_model(model)
    whole = _whole(structure, model.weights | model.masters)
    return whole | {alias: whole[name] for alias, name in structure.aliases.items()}


def full_gradients(model: ShardedModel) -> dict[str, np.ndarray]:
    """Return the full gradients before clipping, as numpy arrays. A tied weight appears under its first name.

    Args:
        model: a sharded model. Only its trainable parameters have gradients.
    """
    return _whole(check_model(model), model.gradients)


@contextlib.contextmanager
def gathered(model: ShardedModel) -> Iterator[Any]:
    """Yield the unsharded `nnx` module, in master precision. Edits are written back, unless the block raises.

    Args:
        model: a sharded model.
    """
    module, whole = check_model(model).module, full_state_dict(model)
    if isinstance(module, Config):
        plain = Decoder(module.source, whole)
    else:
        plain = module.build(jax.tree.map(jnp.array, whole))
    yield plain
    if isinstance(module, Config) and plain.config != module:
        raise EquishardError("A sharded decoder's config cannot change. Shard a new Decoder(config, weights).")
    model.load_state_dict(named_parameters(plain))
    if isinstance(module, Graph):
        model.structure = dataclasses.replace(model.structure, module=Graph.of(plain))
