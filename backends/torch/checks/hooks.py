"""Finds users' hooks. Those that a plan cannot show a whole tensor are refused, unless a piece is enough for them."""

import functools
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.errors import EquishardError

# Those of torch compute a weight, as for pruning, and never see the batch.
_KNOWN = ("equishard.backends.", "equishard.integrations.", "torch.nn.utils.")


def needs_whole_tokens(module: nn.Module) -> bool:
    return any(map(_needs_whole, _users(torch_compat.module_hooks(module))))


def sees_whole(module: nn.Module) -> bool:
    """Whether a user's hook, of any kind, expects whole tensors in and out of `module`."""
    found = [*torch_compat.module_hooks(module), *torch_compat.global_module_hooks()]
    return bool(found) and any(map(_needs_whole, _users(found)))


def needs_whole_gradient(module: nn.Module) -> bool:
    return any(map(_needs_whole, _users(torch_compat.backward_hooks(module))))


def refuse_terms(tensors: Iterable[Tensor], hooked: bool, name: str) -> None:
    """For tensors of which this stage computes one term of the gradient. `hooked`: a module's hook will see it."""

    def refuse(gradient: Tensor | None) -> None:
        if gradient is not None:
            raise EquishardError(
                f"A hook is on the gradient of {name}. Several stages use that tensor, so the hook would see one "
                "stage's term of its gradient. Remove it, or use a plan without a pipeline. If it is linear, set "
                "`hook.piecewise = True`."
            )

    for tensor in tensors:
        users = _users(torch_compat.gradient_hooks(tensor).values())
        if tensor.grad_fn is not None and (hooked or any(map(_needs_whole, users))):
            with torch_compat.unguarded():
                tensor.register_hook(refuse)


def has_any_users_hook(module: nn.Module) -> bool:
    return bool(_users(torch_compat.module_hooks(module)))


def has_users_hook_anywhere(model: nn.Module) -> bool:
    """On any of its modules or parameters."""
    with torch_compat.unguarded():
        on_parameters = [hook for p in model.parameters() for hook in torch_compat.gradient_hooks(p).values()]
    on_modules = [hook for module in model.modules() for hook in torch_compat.module_hooks(module)]
    return bool(_users([*on_parameters, *on_modules, *torch_compat.global_module_hooks()]))


def has_users_hook(module: nn.Module, before: bool = True) -> bool:
    """A forward hook. With `before`, a pre-hook counts too."""
    return bool(_users(torch_compat.forward_hooks(module, before)))


def observed(root: nn.Module) -> bool:
    """Whether a hook may look at what goes into or comes out of a module inside `root`."""
    for module in root.modules():
        forward = torch_compat.forward_hooks(module)
        watched = _users(forward) or any(map(hf_compat.is_row_hook, forward)) or torch_compat.has_backward_hooks(module)
        if watched and module is not root:
            return True
    return torch_compat.has_global_module_hooks()


def refuse_hooks_on_tokens(model: nn.Module, whole: nn.Module | None = None) -> None:
    """The module `whole` sees all tokens at once."""
    for name, module in model.named_modules():
        if module is not model and module is not whole and needs_whole_tokens(module):
            kind = "forward" if has_users_hook(module) else "backward"
            raise EquishardError(
                f"{name} has a {kind} hook, which under this plan would see a few tokens at a time, perhaps without "
                "gradients. Remove it, or use a plan that keeps the tokens together. If it treats each token alone "
                "and no loss is made from what it keeps, set `hook.piecewise = True`."
            )


def drop_users_hooks(module: nn.Module) -> None:
    """For a stand-in."""
    for table in torch_compat.forward_hook_tables(module):
        for key in [key for key, hook in table.items() if _users([hook])]:
            del table[key]


def refuse_hooks_inside(model: nn.Module, reason: str, remedy: str) -> None:
    for name, module in model.named_modules():
        if module is not model and _users(torch_compat.forward_hooks(module)):
            raise EquishardError(f"{name} has a forward hook. {reason} Remove the hook while training, or {remedy}.")


class GradientHooks:
    """Checks the hooks of `parameters`. Those named in `partial` see only a term or a slice of their gradient."""

    def __init__(self, parameters: Mapping[str, nn.Parameter], partial: Set[str]) -> None:
        self.parameters, self.partial = parameters, partial
        self._own = -1  # how many hooks there are when none is a user's

    def check(self) -> None:
        count, found = torch_compat.count_gradient_hooks(self.parameters.values()), False
        for name, parameter in self.parameters.items() if count != self._own else ():
            if _users(torch_compat.post_accumulate_hooks(parameter)):
                raise EquishardError(
                    f"{name} has a post-accumulate gradient hook, but during backward its gradient is still spread "
                    "over the ranks. Remove the hook, and step with backend.optimizer after backward(). To save the "
                    "gradients' memory, use zero=2, or offload the optimizer."
                )
            users = _users(torch_compat.gradient_hooks(parameter).values())
            if name in self.partial and any(map(_needs_whole, users)):
                raise EquishardError(
                    f"{name} has a gradient hook, which under this plan would see one term or one slice of the "
                    "gradient. Remove it. If it is linear, as a mask is, and fits this rank's shape, set "
                    "`hook.piecewise = True`."
                )
            found |= bool(users)
        self._own = self._own if found else count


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
    return [hook for hook in hooks if not (_home(hook).startswith(_KNOWN) or hf_compat.is_piecewise_hook(hook))]


def _home(hook: Any) -> str:
    return _home(hook.func) if isinstance(hook, functools.partial) else getattr(hook, "__module__", None) or ""


def _needs_whole(hook: Callable[..., Any]) -> bool:
    return not getattr(hook, "piecewise", False)
