"""`torch.autograd.grad` returns gradients past the engine, which is what sums them over the ranks."""

import contextlib
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError


def refuse(name: str) -> NoReturn:
    raise EquishardError(
        f"Under this plan torch.autograd.grad cannot give the whole gradient of {name}. "
        "Call backward(), read backend.full_gradients(model), then zero_grad()."
    )


def refuse_through(result: Tensor, model: nn.Module) -> None:
    """For a result that several ranks computed together: each has only its own term of a parameter's gradient."""

    def check(_: Tensor) -> None:
        for name, parameter in () if torch_compat.backward_reaches_all() else model.named_parameters():
            if torch_compat.is_captured(parameter):
                refuse(name)

    if result.requires_grad:
        result.register_hook(check)


def average_through(result: Any, model: nn.Module, world: World) -> None:
    """For a result of parts. A parameter's gradient that is returned gets the mean over the data ranks, as in ZeRO."""
    ranks = world.data_ranks
    tasks: set[int | None] = set()

    def mean(grad: Tensor) -> Tensor:
        world.control.meet("a gradient that torch.autograd.grad returns")
        total = grad.clone(memory_format=torch.contiguous_format)
        ranks.all_reduce(total).wait()
        return total / ranks.size

    def average(grad: Tensor | None) -> Tensor | None:
        return None if grad is None else linear_map(grad, mean, mean)

    def prepare(_: Tensor) -> None:
        if torch_compat.backward_reaches_all() or torch_compat.backward_pass() in tasks:
            return
        tasks.add(torch_compat.backward_pass())
        removal = contextlib.ExitStack()
        for parameter in filter(torch_compat.is_captured, model.parameters()):
            removal.enter_context(parameter.register_hook(average))
        torch_compat.after_backward(removal.close)

    with torch_compat.unguarded():
        for tensor in tensors_in(result) if ranks.size > 1 else ():
            if tensor.grad_fn is not None:
                tensor.register_hook(prepare)
