"""Saves, loads and exports. The checkpoint format is the same for every mesh and for both backends."""

import dataclasses
import os
from typing import Any

import numpy as np

from equishard.backends.jax.model import ShardedModel, check_model
from equishard.backends.jax.modules.graph import as_numbers
from equishard.backends.jax.optim import Optimizer, check_optimizer
from equishard.backends.jax.optim_state import pack_state, unpack_state
from equishard.checkpoint import Contents, Lazy, Shard, Share, commit, export_folder, read_checkpoint
from equishard.checkpoint.lazy import assemble, in_memory
from equishard.errors import EquishardError

Path = str | os.PathLike[str]


def _contents(model: ShardedModel) -> Contents[Share]:
    structure, stored = check_model(model), model.weights | model.masters
    weights = {name: layout.share(stored[name]) for name, layout in structure.layouts.items()}
    buffers = {name: Share.whole(np.asarray(as_numbers(value))) for name, value in model.buffers.items()}
    return Contents(weights, buffers, aliases=structure.aliases, model=model.info)


def save(
    path: Path, model: ShardedModel, optimizer: Optimizer | None = None, extra: Any = None, *, frozen: bool = True
) -> None:
    """Write a checkpoint atomically.

    Args:
        path: the checkpoint's folder.
        model: a sharded model. Its weights are saved in master precision, with its buffers and random streams.
        optimizer: the model's optimizer, whose state is saved too.
        extra: your own data, such as the step number. `load` returns it.
        frozen: False leaves out frozen weights; `load` then keeps the model's current values for them.

    Example:
        backend.save("runs/step-100", model, optimizer, extra={"step": 100})
    """
    contents = dataclasses.replace(_contents(model), extra=extra)
    if optimizer is not None:
        check_optimizer(model, optimizer)
        contents.optimizers = [pack_state(optimizer)]
    if not frozen:
        contents.omitted = sorted(model.structure.frozen)
        contents.weights = {name: share for name, share in contents.weights.items() if name not in contents.omitted}
    commit(path, [Shard(0, contents).write(path)])


def load(path: Path, model: ShardedModel, optimizer: Optimizer | None = None) -> Any:
    """Restore a checkpoint written on any mesh by either backend. If anything does not match, nothing changes.

    Args:
        path: the checkpoint's folder.
        model: the sharded model to fill. Its accumulated gradients are dropped.
        optimizer: the model's optimizer. None loads only the weights.

    Returns:
        The `extra` that was passed to `save`.

    Example:
        step = backend.load("runs/step-100", model, optimizer)["step"]
    """
    structure, saved = check_model(model), read_checkpoint(path, optimizers=optimizer is not None)
    omitted = {structure.aliases.get(name, name) for name in saved.omitted}
    given = saved.state_dict()
    for alias, name in structure.aliases.items():
        if given.get(alias) is given.get(name):
            given.pop(alias, None)
    tensors = model.match(given, omitted)
    if optimizer is not None:
        check_optimizer(model, optimizer)
        if len(saved.optimizers) != 1:
            raise EquishardError(f"{path} holds {len(saved.optimizers)} optimizers, not one. Load only the model.")
        state, missed = unpack_state(optimizer, saved.optimizers[0])
    model.fill(tensors)
    model.gradients = {}
    if optimizer is not None:
        optimizer.state, optimizer.missed = state, missed
    return saved.extra


def export(path: Path, model: ShardedModel, *, dtype: str | None = None) -> None:
    """Write the model as a Hugging Face folder.

    Args:
        path: the folder to write.
        model: a sharded model.
        dtype: "fp32", "bf16", "fp16" or "fp64". Defaults to fp32, or to fp64 for a float64 model.

    Example:
        backend.export("runs/model", model, dtype="bf16")
    """

    export_folder(path, lazy_contents(model), dtype=dtype)


def lazy_contents(model: ShardedModel) -> Contents[Lazy]:
    """The model's whole tensors, in master precision. They stay on their devices until they are read."""

    def joined(share: Share) -> Lazy:
        pieces = [(box, data if isinstance(data, Lazy) else in_memory(data)) for box, data in share.boxes]
        return assemble(share.shape, np.dtype(share.dtype), pieces)

    contents = _contents(model)
    weights, buffers = ({name: joined(x) for name, x in each.items()} for each in (contents.weights, contents.buffers))
    return Contents(weights, buffers, aliases=contents.aliases, model=contents.model)
