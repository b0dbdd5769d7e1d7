"""Moves a model's weights between torch and JAX, through the torch backend's public names alone.

A plain torch module is read and written in memory. A sharded one streams through a temporary checkpoint: that is how
the torch backend gives and takes master weights under any plan without holding the whole model anywhere.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from equishard.backends import torch as backend
from equishard.checkpoint import Contents, Lazy, Shard, Share, commit, read_checkpoint
from equishard.checkpoint.files import reporting
from equishard.errors import EquishardError
from equishard.interop.dtypes import numpy_dtype, tensor_bytes, tensor_from_bytes
from equishard.layout import Box


def copy_weights(source: Any, target: Any, *, folder: str | os.PathLike[str] | None = None) -> None:
    """Copy the weights and buffers of a torch model into a JAX model, or the reverse, one tensor at a time.

    Either may be sharded, under any plan. Values are read in master precision and take the target's dtype. If a name
    or a shape does not match, nothing changes.

    With a sharded torch model, every rank makes this call. Rank 0's JAX model is the source; as a target, each rank's
    is filled. Ranks that have no JAX model pass None for it.

    Args:
        source: a `torch.nn.Module`; or an `nnx.Module`, or what the JAX backend's `shard` returned.
        target: the model in the other framework.
        folder: where a sharded torch model's weights pass through. All ranks must see it. Defaults to the system's
            temporary folder.

    Example:
        interop.copy_weights(in_torch, in_jax)
    """
    to_jax = isinstance(source, nn.Module)
    if to_jax == isinstance(target, nn.Module):
        raise EquishardError(
            f"copy_weights takes one torch.nn.Module and one JAX model, not a {type(source).__name__} and a "
            f"{type(target).__name__}. Within one framework, use load_state_dict, or save and load."
        )
    module, other = (source, target) if to_jax else (target, source)
    side = _TorchSide(module)
    if not _is_sharded(module):
        if to_jax:
            side.paired_with(other).write({name: _lazy(name, x) for name, x in side.tensors.items()})
        else:
            side.write(side.paired_with(other).read())
        return
    with _shared_folder(folder) as path:
        if to_jax:
            backend.save(path, module)
            _on_ranks(other is not None, lambda: side.paired_with(other).write(read_checkpoint(path).state_dict()))
        else:
            _on_ranks(_is_first(), lambda: side.save(path, side.paired_with(other).read()))
            backend.load(path, module)


def _is_sharded(module: nn.Module) -> bool:
    try:
        backend.describe(module)
    except EquishardError:
        return False
    return True


class _TorchSide:
    """A torch model's parameters and persistent buffers. A tied tensor is listed under its first name."""

    def __init__(self, module: nn.Module) -> None:
        named: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
        for name, buffer in module.named_buffers(remove_duplicate=False):
            owner, _, own = name.rpartition(".")
            if own not in module.get_submodule(owner)._non_persistent_buffers_set:
                named[name] = buffer
        first: dict[int, str] = {}
        self.names = {name: first.setdefault(id(tensor), name) for name, tensor in named.items()}
        self.tensors = {name: named[name] for name in first.values()}
        layers = module.named_modules(remove_duplicate=False)
        conv1d = (name for name, layer in layers if any(kind.__name__ == "Conv1D" for kind in type(layer).__mro__))
        self.inputs_first = {f"{name}.weight".removeprefix(".") for name in conv1d}  # as GPT-2's are

    def paired_with(self, model: Any) -> Any:
        from equishard.interop.flax_side import FlaxSide  # flax is slow to import, and only this call needs it

        return FlaxSide(model, self.names, self.inputs_first)

    def write(self, given: dict[str, Lazy]) -> None:
        for name, tensor in given.items():
            if tensor.shape != (held := self.tensors[name]).shape:
                raise EquishardError(f"{name} is {list(held.shape)} in torch, but {list(tensor.shape)} from JAX.")
            _check_has_data(name, held)
        with torch.no_grad():
            for name, tensor in given.items():
                self.tensors[name].copy_(tensor_from_bytes(tensor.read(), tensor.shape, tensor.dtype))

    def save(self, path: str, given: dict[str, Lazy]) -> None:
        """Write `given` as a checkpoint of this model. A buffer that only torch has keeps its value."""
        contents = Contents[Share](aliases={alias: name for alias, name in self.names.items() if alias != name})
        for name, tensor in self.tensors.items():
            group = contents.weights if isinstance(tensor, nn.Parameter) else contents.buffers
            group[name] = Share.whole(given[name] if name in given else _lazy(name, tensor))
        commit(path, [Shard(0, contents).write(path)])


def _check_has_data(name: str, tensor: Tensor) -> None:
    if tensor.is_meta:
        raise EquishardError(f"{name} is on the meta device. Shard the model first, or call its to_empty.")


def _lazy(name: str, tensor: Tensor) -> Lazy:
    _check_has_data(name, tensor)
    dtype = numpy_dtype(tensor.dtype)

    def fill(box: Box, out: np.ndarray) -> None:
        np.copyto(out, tensor_bytes(tensor.detach()[box.slices()]).view(dtype).reshape(box.shape), casting="unsafe")

    return Lazy(tuple(tensor.shape), dtype, fill)


def _is_first() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _on_ranks(here: bool, action: Callable[[], Any]) -> Any:
    """Run `action` where `here` is set, and return rank 0's result. If it fails on one rank, all raise."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return action()
    result, failure = None, None
    try:
        result = action() if here else None
    except Exception as error:
        failure = error
    outcomes: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(outcomes, (result, None if failure is None else str(failure)))
    if failure is not None:
        raise failure
    for rank, (_, message) in enumerate(outcomes):
        if message is not None:
            raise EquishardError(f"copy_weights failed on rank {rank}: {message}")
    return outcomes[0][0]


@contextlib.contextmanager
def _shared_folder(parent: str | os.PathLike[str] | None) -> Iterator[str]:
    """A new folder that rank 0 makes and removes."""

    def make() -> str:
        with reporting(f"make a folder in {parent or tempfile.gettempdir()}"):
            return os.path.abspath(tempfile.mkdtemp(prefix="equishard-weights-", dir=parent))

    def check() -> None:
        if not os.path.isdir(path):
            raise EquishardError(f"This rank cannot see rank 0's {path}. Pass a folder that all ranks share.")

    path = _on_ranks(_is_first(), make)
    try:
        _on_ranks(True, check)
        yield path
        _on_ranks(True, lambda: None)  # all have finished reading
    finally:
        if _is_first():
            shutil.rmtree(path, ignore_errors=True)
