"""Spares autograd a large tensor that is cheap to compute again."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from equishard.backends.torch.utils import torch_compat

_VERSION = "_equishard_version"


def recomputed(consumer: Callable[[Tensor], Any], producer: Callable[..., Tensor], *inputs: Tensor) -> Any:
    """`consumer(producer(*inputs))`. Where the consumer would save its input, backward runs the producer again.

    Under checkpointing or other saved-tensor hooks, those decide instead.
    """
    made = producer(*inputs)
    if torch.compiler.is_compiling() or not made.requires_grad or torch_compat.has_saved_tensor_hooks():
        return consumer(made)
    saver = _Saver(made, producer, list(map(_held, inputs)))
    try:
        with saved_tensors_hooks(saver.pack, _unpack):
            return consumer(made)
    finally:
        saver.forget()


class _Saver:
    """Autograd keeps its hooks as long as what they packed, so this must forget its tensors afterwards."""

    def __init__(self, made: Tensor, producer: Callable[..., Tensor], inputs: list[Tensor]) -> None:
        self.storage = torch_compat.storage_of(made)
        self.version = torch_compat.version(made)
        self.producer = producer
        self.inputs = inputs

    def pack(self, tensor: Tensor) -> Any:
        """Other tensors stay tensors, so that ZeRO still finds the views of its weights."""
        if torch_compat.storage_of(tensor) is self.storage and torch_compat.version(tensor) == self.version:
            return _Recipe(self.producer, self.inputs, (tensor.shape, tensor.stride(), tensor.storage_offset()))
        return _held(tensor)

    def forget(self) -> None:
        self.storage = None
        self.inputs = []


class _Recipe(NamedTuple):
    """`layout` is that of the saved view of what the producer makes."""

    producer: Callable[..., Tensor]
    inputs: list[Tensor]
    layout: tuple[Any, ...]


def _held(tensor: Tensor) -> Tensor:
    """Without its node, which would leak. With its version, which autograd does not check under hooks."""
    held = tensor.detach()
    vars(held)[_VERSION] = torch_compat.version(tensor)
    return held


def _unpack(packed: Tensor | _Recipe) -> Tensor:
    if isinstance(packed, _Recipe):
        return packed.producer(*map(_unpack, packed.inputs)).as_strided(*packed.layout)
    if torch_compat.version(packed) != vars(packed)[_VERSION]:
        raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
    return packed
