"""Users' hooks that a plan would show only a part of a tensor are refused, unless they say that this is enough."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.errors import EquishardError


def refuse_hooks_on_tokens(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if module is not model and any(map(_needs_whole, _users(torch_compat.forward_hooks(module)))):
            raise EquishardError(
                f"{name} has a forward hook, which under this plan would see a few tokens at a time, perhaps without "
                "gradients. Remove it, or use a plan that keeps the tokens together. If it treats each token alone "
                "and no loss is made from what it keeps, set `hook.piecewise = True`."
            )


def refuse_hooks_on_head(head: nn.Module) -> None:
    if _users(torch_compat.forward_hooks(head, before=False)):
        raise EquishardError(
            "The model's head has a forward hook, but the fused loss makes no logits for it to see. "
            "Remove it, or call the model without labels and compute the loss from its logits."
        )


def refuse_hooks_inside(model: nn.Module, reason: str, remedy: str) -> None:
    for name, module in model.named_modules():
        if module is not model and _users(torch_compat.forward_hooks(module)):
            raise EquishardError(f"{name} has a forward hook. {reason} Remove the hook while training, or {remedy}.")


def refuse_hooks_on_gradient(name: str, parameter: nn.Parameter) -> None:
    if any(map(_needs_whole, _users(torch_compat.gradient_hooks(parameter).values()))):
        raise EquishardError(
            f"{name} has a gradient hook, which under this plan would see one term or one slice of the gradient. "
            "Remove it. If it is linear, as a mask is, and fits this rank's shape, set `hook.piecewise = True`."
        )


def hide_none(parameter: nn.Parameter) -> None:
    """For the rest of this backward, spares users' gradient hooks the None of a node that gives the leaf nothing."""
    table = torch_compat.gradient_hooks(parameter)
    originals = {key: hook for key, hook in table.items() if _users([hook]) and not isinstance(hook, _UnlessNone)}
    if originals:
        table.update({key: _UnlessNone(hook) for key, hook in originals.items()})
        torch_compat.after_backward(
            lambda: table.update({key: originals[key] for key in originals.keys() & table.keys()})
        )


class _UnlessNone:
    def __init__(self, hook: Callable[..., Any]) -> None:
        functools.update_wrapper(self, hook)
        self._hook = hook

    def __call__(self, grad: Tensor | None) -> Any:
        return None if grad is None else self._hook(grad)


def _users(hooks: Iterable[Callable[..., Any]]) -> list[Callable[..., Any]]:
    return [hook for hook in hooks if not (_home(hook).startswith("equishard.") or hf_compat.is_piecewise_hook(hook))]


def _home(hook: Any) -> str:
    return _home(hook.func) if isinstance(hook, functools.partial) else getattr(hook, "__module__", None) or ""


def _needs_whole(hook: Callable[..., Any]) -> bool:
    return not getattr(hook, "piecewise", False)
