"""`torch.autograd.grad` returns gradients past the engine, which is what sums them over the ranks."""

from typing import NoReturn

from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat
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
