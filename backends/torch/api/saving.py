"""`save`, `load` and `export`. Every rank calls them, and every rank gets the same result or an error."""

import dataclasses
import functools
import os
import shutil
import tempfile
from collections.abc import Sequence
from typing import Any

from torch import nn, optim

from equishard.backends.torch.checkpoint.arrays import to_array, to_tensor
from equishard.backends.torch.checkpoint.background import Saving, finish_saving, start_saving
from equishard.backends.torch.checkpoint.generators import generators_to_save, unpack_generators
from equishard.backends.torch.checkpoint.model_state import check_model, pack_model, unpack_model
from equishard.backends.torch.checkpoint.optimizer_state import check_optimizer, pack_optimizer, unpack_optimizer
from equishard.backends.torch.checkpoint.transfer import find_destination, readable, write_checkpoint
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.unfreeze import adopt_unfrozen
from equishard.checkpoint import Shard, export_folder, read_checkpoint
from equishard.checkpoint.export import FILE_SIZE
from equishard.checkpoint.files import reporting
from equishard.errors import EquishardError

Folder = str | os.PathLike[str]
Optimizers = optim.Optimizer | Sequence[optim.Optimizer] | None


def _begin(operation: str, model: nn.Module) -> tuple[nn.Module, Engine]:
    """The model without wrappers such as torch.compile's, and its engine, once all ranks are here."""
    module_hooks = sharded(model).module_hooks
    module_hooks.recover()
    world = module_hooks.engine.world
    world.control.meet(operation)
    with world.together():
        finish_saving(world)
    adopt_unfrozen(module_hooks.engine)
    module_hooks.engine.absorb_edits()
    return module_hooks.model, module_hooks.engine


def _optimizers(given: Optimizers, engine: Engine) -> list[ShardedOptimizer]:
    found = []
    for optimizer in given if isinstance(given, Sequence) else [] if given is None else [given]:
        if not isinstance(optimizer, ShardedOptimizer) or optimizer.engine is not engine:
            raise EquishardError(
                f"Got a {type(optimizer).__name__} in place of this model's backend.optimizer(...), or a list of "
                "those. Schedulers and other state go in `extra`."
            )
        optimizer.adopt_unfrozen()
        _ = optimizer.skipped  # lets the loss scale hear of the last step
        found.append(optimizer)
    return found


def save(
    path: Folder,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    background: bool = False,
    frozen: bool = True,
) -> Saving | None:
    """Write a checkpoint that any mesh, stage and backend can load. An earlier one at `path` stays until it is whole.

    Args:
        path: a folder. Rank 0's counts, and ranks that cannot reach it send their parts to rank 0.
        model: a sharded model.
        optimizer: its optimizer, or a list of them.
        extra: plain data, arrays and tensors, such as a scheduler's `state_dict()`. Rank 0's is kept.
        background: copy the state to host memory and return; `wait()` on the result returns when it is on disk.
        frozen: False leaves out frozen weights, and `load` then keeps the model's own.

    Example:
        backend.save("runs/step-100", model, optimizer, extra={"step": 100})
    """
    model, engine = _begin("save()", model)
    world = engine.world
    generators = generators_to_save(world.device, world.all)
    with world.together():
        contents = pack_model(model, engine, frozen)
        contents.optimizers = [pack_optimizer(one) for one in _optimizers(optimizer, engine)]
        contents.loss_scale = dataclasses.asdict(engine.scaler)
        contents.rng, contents.extra = {world.rank: generators}, extra
        shard = Shard(world.rank, contents, to_array)
        if background:
            shard.snapshot()
    folder, remote = find_destination(path, world)
    if background:
        return start_saving(world, functools.partial(write_checkpoint, shard, folder, remote))
    write_checkpoint(shard, folder, remote, world)
    return None


def load(path: Folder, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Restore a checkpoint and return its `extra`. If it is damaged or does not fit, nothing changes.

    Gradients are dropped. With `optimizer`, its state and settings, the loss scale and the random generators are
    restored too.

    Args:
        path: a folder that `save` wrote, on any mesh. Rank 0's counts, and a machine that lacks it gets a copy.
        model: a sharded model.
        optimizer: its optimizer, or the list that was saved.

    Example:
        step = backend.load("runs/step-100", model, optimizer)["step"]
    """
    extra = load_beside_gradients(path, model, optimizer)
    for bucket in sharded(model).engine.buckets:
        bucket.gradients.clear(bucket.params)
    return extra


def load_beside_gradients(path: Folder, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """`load`, but the gradients stay, as they do when other libraries load in the middle of an accumulation."""
    model, engine = _begin("load()", model)
    with readable(path, engine.world) as local:
        return _load(local, model, engine, optimizer)


def _load(path: Folder, model: nn.Module, engine: Engine, optimizer: Optimizers) -> Any:
    world = engine.world
    with world.together():
        optimizers = _optimizers(optimizer, engine)
        saved = read_checkpoint(
            path, optimizers=bool(optimizers), rank=world.rank, ranks=world.all.size, to_tensor=to_tensor
        )
        check_model(path, saved, model, engine)
        if len(saved.optimizers) != len(optimizers):
            raise EquishardError(
                f"{path} holds the state of {len(saved.optimizers)} optimizers, but {len(optimizers)} were given. "
                "Pass those that were saved, or none to load only the weights."
            )
        for state, one in zip(saved.optimizers, optimizers, strict=True):
            check_optimizer(path, state, one)
    unpack_model(saved, model, engine)
    with world.together():
        for state, one in zip(saved.optimizers, optimizers, strict=True):
            unpack_optimizer(state, saved, one)
        if optimizers:
            engine.resumed = True
            unpack_generators(saved.rng, world.rank, world.device)
            if saved.loss_scale and saved.loss_scale["dynamic"] == engine.scaler.dynamic:
                engine.scaler = dataclasses.replace(engine.scaler, **saved.loss_scale)
    for one in optimizers:
        one.owners.share_attributes()
    return saved.extra


def export(
    path: Folder, model: nn.Module, *, dtype: str | None = None, merge: bool = False, file_size: int = FILE_SIZE
) -> None:
    """Write a Hugging Face folder. The ranks pass their shards through it, so no rank holds a whole tensor.

    Args:
        path: a folder. Rank 0's counts, and ranks that cannot reach it send their parts to rank 0.
        model: a sharded model.
        dtype: "fp32", "bf16", "fp16" or "fp64" for the weights. By default fp32, except that fp64 stays, and that a
            quantised model is decoded to 16 bits.
        merge: add a LoRA adapter to the base weights, rather than write it alone.
        file_size: the most bytes in one file, unless one tensor has more.

    Example:
        backend.export("runs/model", model, dtype="bf16")
    """
    model, engine = _begin("export()", model)
    world, scratch = engine.world, None
    try:
        with world.together(), reporting(f"export to {path}"):
            if world.rank == 0:
                os.makedirs(path, exist_ok=True)
                scratch = tempfile.mkdtemp(prefix=".shards-", dir=path)
            shard = Shard(world.rank, pack_model(model, engine, frozen=True), to_array)
        write_checkpoint(shard, *find_destination(scratch or path, world), world)
        with world.together():
            if scratch is not None:
                export_folder(path, read_checkpoint(scratch), dtype=dtype, merge=merge, file_size=file_size)
                shutil.rmtree(scratch, ignore_errors=True)  # before the other ranks return
    finally:
        if scratch is not None:
            shutil.rmtree(scratch, ignore_errors=True)
