"""A sharded optimizer in the place of a plain one that someone else has built."""

import inspect
from typing import Any

import torch
from torch import optim

from equishard.backends.torch.optim import libraries
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.optim.updates import settings_of
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.errors import EquishardError


def adopt(module_hooks: ModuleHooks, plain: optim.Optimizer) -> ShardedOptimizer:
    """It has `plain`'s class, groups, settings, attributes and state.

    The two share their groups and their step hooks, so `plain`'s schedulers go on.
    """
    if isinstance(plain, ShardedOptimizer):
        return plain
    groups = [dict(group) for group in plain.param_groups]
    optimizer = ShardedOptimizer(module_hooks, type(plain), groups, None, *_recipe(plain))
    torch_compat.share_step_hooks(plain, optimizer)
    if any(float(state.get("step", 1)) for state in plain.state.values() if state):  # Adagrad starts with state
        optimizer.load_state_dict(plain.state_dict())
    plain.state.clear()
    for theirs, ours in zip(plain.param_groups, optimizer.param_groups, strict=True):
        theirs.update(ours)
    optimizer.param_groups = plain.param_groups
    torch_compat.mark_stepped(plain)
    return optimizer


def _recipe(plain: optim.Optimizer) -> tuple[dict[str, Any], dict[str, Any]]:
    """Its constructor's arguments, read from its defaults and attributes, and the attributes that were set later.

    Building another checks the first and shows the second.
    """
    kind, known = type(plain), vars(plain) | plain.defaults
    names: dict[str, None] = {}
    for base in kind.__mro__[: kind.__mro__.index(optim.Optimizer)]:
        parameters = list(inspect.signature(base.__init__).parameters.values())[2:]  # type: ignore[misc]
        names |= dict.fromkeys(parameter.name for parameter in parameters)
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    settings = {name: known[name] for name in names if name in known}
    try:
        groups = [
            settings_of(group) | {"params": [torch.zeros(1, 1, requires_grad=True)]} for group in plain.param_groups
        ]
        rebuilt = vars(kind([group | _on_cpu(group) for group in groups], **settings | _on_cpu(settings)))
        simple = [name for name, value in rebuilt.items() if isinstance(value, int | float | str | tuple | None)]
        changed = [name for name in simple if rebuilt[name] != vars(plain).get(name) and name not in libraries.PROGRESS]
        # Unless all arguments are known, a changed attribute may stand for one that is not.
        why = f"its {changed[0]} differs" if changed and names.keys() - known.keys() else None
    except (TypeError, ValueError, AttributeError, LookupError, AssertionError) as error:
        why = repr(error)
    if why is not None and any(isinstance(value, optim.Optimizer) for value in vars(plain).values()):
        raise EquishardError(
            f"{kind.__name__} must be built again on the shards, but it is built around another optimizer. Give it a "
            "constructor that takes parameter groups, and builds that one itself."
        )
    if why is not None:
        raise EquishardError(
            f"{kind.__name__} must be built again on the shards, but its arguments cannot be read from it ({why}). "
            "Keep each argument in `defaults`, or as an attribute of the same name."
        )
    added = vars(plain).keys() - rebuilt.keys() - torch_compat.SCHEDULERS_ATTRIBUTES
    return settings, {name: value for name, value in vars(plain).items() if name in added or name in changed}


def _on_cpu(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: False for name in ("fused", "capturable") if settings.get(name)}
