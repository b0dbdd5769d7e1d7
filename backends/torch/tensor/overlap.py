"""Hides the tensor ranks' all-reduces behind the compute of a stock block, on a GPU.

Forward, the tokens go through the feed-forward in two halves (after Domino, arXiv 2409.15241):

    compute   attention │         │ feed-forward 1 │ feed-forward 2 │
    traffic             │ sum a1  │ sum a2         │ sum f1         │ sum f2

Backward, a layer's weight gradient is put off until the all-reduce of an input gradient is under way (Megatron-LM).
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.in_flight import InFlight, is_worth_overlap, summing_in_place, unchanged
from equishard.backends.torch.tensor.layers import add_bias
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.halves import Half, Halves, halves_of, in_halves, joined
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import map_tensors, tensors_in

Terms = list[tuple[Tensor, Tensor]]
"""For each use of a layer: its input and its output's gradient, as [tokens, features]."""


class Overlap:
    """Of one model.

    Attributes:
        allowed: False while any tensor rank has a hook, which must see whole tensors.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.allowed = True
        self._in_block = False
        self._hooks: Any = None
        self._in_feed_forward = False
        self._in_half = False
        self._rows: list[nn.Module] = []
        self._late: dict[nn.Module, tuple[Tensor, Terms]] = {}

    @property
    def active(self) -> bool:
        """While a block runs in this way. Not under a checkpoint inside it, whose rerun would go the plain way.

        The hooks that a fused feed-forward sets around its row layer rerun no layer.
        """
        return self._in_feed_forward or (self._in_block and torch_compat.saved_tensor_hooks() == self._hooks)

    def block(self, rows: list[nn.Module], inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps a block that has these row layers."""
        if not self.allowed or torch.compiler.is_compiling() or torch.is_autocast_enabled("cuda"):
            return inner(*args, **kwargs)
        hidden = tensors_in((args, kwargs))[0]
        if not is_worth_overlap(hidden) or hidden.shape[:-1].numel() < 2:
            return inner(*args, **kwargs)
        settings = {"_in_block": True, "_rows": rows, "_late": {}, "_hooks": torch_compat.saved_tensor_hooks()}
        with temporarily([(self, name, value) for name, value in settings.items()]):
            return map_tensors(joined, inner(*args, **kwargs))

    def enter(self, x: Tensor, columns: Iterable[nn.Module]) -> Tensor:
        """Megatron's f. The weight gradients of the `columns` and of the block's row layers hide its backward."""
        flight = InFlight(unchanged, summing_in_place(self.group), joined(x))
        for layer in (*columns, *self._rows) if torch.is_grad_enabled() else ():
            if layer not in self._late and type(layer) is nn.Linear and layer.weight.requires_grad:
                terms = Terms()
                self._late[layer] = _WeightGradient.apply(layer.weight, terms), terms
        return flight.wait()[0]

    def linear(self, layer: Any, with_bias: bool, x: Tensor) -> Tensor:
        """Takes the place of a split `nn.Linear`'s forward."""
        bias = layer.bias if with_bias else None
        if not self.active or layer not in self._late:
            return F.linear(x, layer.weight, bias)
        return _Product.apply(x, layer.weight, bias, *self._late[layer])

    def leave(self, partial: Tensor, bias: Tensor | None) -> Halves:
        """Megatron's g, and then the bias."""
        if self._hooks is not None:  # a selective checkpoint may have kept the product, which the sum would overwrite
            partial = partial.clone()
        halves = [partial] if self._in_half else [half() for half in halves_of(partial)]
        flights = [InFlight(summing_in_place(self.group), unchanged, half) for half in halves]
        return in_halves(partial, [functools.partial(_arrived, flight, bias) for flight in flights])

    def feed_forward(self, inner: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Wraps a feed-forward that treats each token alone, and returns what its row layer gives."""
        (x,) = *args, *kwargs.values()
        if not self.active:
            return inner(*args, **kwargs) if type(x) is not Halves else inner(joined(x))
        with temporarily([(self, "_in_feed_forward", True)]):
            if type(x) is not Halves:
                return inner(*args, **kwargs)
            results: list[Half] = []
            for half in x.halves:  # each has weight gradients of its own, to hide its own all-reduce
                with temporarily([(self, "_in_half", True), (self, "_late", dict(self._late))]):
                    results += halves_of(inner(half()))
        return in_halves(x, results)


def _arrived(flight: InFlight, bias: Tensor | None) -> Tensor:
    return add_bias(flight.wait()[0], bias)


class _WeightGradient(torch.autograd.Function):
    """Autograd runs this node at the place where it was made, which is earlier in forward than the layer."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, terms: Terms) -> Tensor:
        ctx.terms = terms
        ctx.set_materialize_grads(False)
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, None]:
        total = None
        while ctx.terms:
            x, grad = ctx.terms.pop()
            total = grad.T @ x if total is None else total.addmm_(grad.T, x)
        return total, None


class _Product(torch.autograd.Function):
    """`F.linear`, which leaves its weight gradient to the `_WeightGradient` behind `link`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, link: Tensor, terms: Terms) -> Tensor:
        ctx.terms = terms
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        inputs, outputs = x.flatten(0, -2), grad.flatten(0, -2)
        grad_weight = None
        if torch_compat.backward_reaches_all() and not torch.is_grad_enabled():
            ctx.terms.append((inputs, outputs))
        else:  # the other node may not run
            grad_weight = outputs.T @ inputs
        grad_x = grad @ weight if ctx.needs_input_grad[0] else None
        return grad_x, grad_weight, outputs.sum(0) if ctx.needs_input_grad[2] else None, None, None
