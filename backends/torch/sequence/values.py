"""The tensors that pass between the calls of a stack. They wait in the store, and so do their gradients."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.sequence.store import Store

Key = tuple[Hashable, ...]

TOTAL: Key = ("total",)
"""Among a call's outputs: its term of a sum over all calls, which is not stored."""


@dataclass(frozen=True)
class Slot:
    """Stands, among a block's arguments, for a tensor that the embedding (`layer` −1) or an earlier block has made."""

    layer: int
    name: Hashable

    def key(self, index: int | None) -> Key:
        return self.layer, self.name, index


class Values:
    def __init__(self, store: Store) -> None:
        self.store = store

    def read(self, key: Key, differentiable: bool, keep: bool = True, following: Key | None = None) -> Tensor:
        """The start of a graph that does not hold the tensor. Backward adds to its gradient in the store."""

        def fetch() -> Tensor:
            tensor = (self.store.get if keep else self.store.pop)(key)[0]
            self.store.prefetch(following)
            return tensor.detach()

        anchor = torch.empty(0, device="cpu", requires_grad=differentiable)
        return _Input.apply(anchor, fetch, functools.partial(self._add_gradient, key))

    def take_gradient(self, key: Key) -> Tensor | None:
        """None if nothing depends on the tensor."""
        return self.store.pop(("grad", key))[0] if ("grad", key) in self.store else None

    def _add_gradient(self, key: Key, grad: Tensor) -> None:
        earlier = self.take_gradient(key)
        self.store.put(("grad", key), grad if earlier is None else earlier + grad)


class _Input(torch.autograd.Function):
    """The empty `anchor` says whether the fetched tensor needs a gradient."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, fetch: Callable[[], Tensor], deliver: Callable[[Tensor], None]) -> Tensor:
        ctx.deliver = deliver
        return fetch()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.deliver(grad)
        return None, None, None
