"""What other libraries' optimizers need beyond torch's interface. None of them is imported with it."""

import copy
import importlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.optim.updates import Groups
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.errors import EquishardError

_BITSANDBYTES = "bitsandbytes.optim."
_WRAPPED = "__bnb_optimizer_quant_state__"
_TORCHAO_STATES = {
    "OptimState8bit": "subclass_8bit",
    "OptimState4bit": "subclass_4bit",
    "OptimStateFp8": "subclass_fp8",
}
_KIND, _OBJECT = ".torchao", ".object"

PROGRESS = ("initialized",)
"""Attributes that only say whether an optimizer has stepped."""


def treats_tensors_alone(cls: type) -> bool:
    """They quantise the state of large tensors only, which a trial would not see."""
    return cls.__module__.startswith((_BITSANDBYTES, "torchao.optim.adam"))


def follow_overrides(inner: Any, groups: Groups, tensors: Mapping[ShardedParam, Tensor]) -> None:
    """bitsandbytes keeps settings for single parameters, such as 32 bits for embeddings, in one global manager.

    It knows a parameter by its identity or its place. The inner optimizer's tensors have neither, so it gets its own.
    """
    if not any(base.__module__.startswith(_BITSANDBYTES) for base in type(inner).__mro__):
        return
    shared = type(inner.mng).get_instance()
    by_module = {id(getattr(module, name)): config for module, name, config in shared.module_weight_config_triple}
    inner.mng = copy.copy(shared)
    inner.mng.initialize()
    for index, group in enumerate(groups):
        for place, parameter in enumerate(group["params"]):
            if (param := sharded_param(parameter)) is not None and param in tensors:
                by_identity = by_module.get(id(parameter)) or shared.pid2config.get(id(parameter), {})
                inner.mng.pid2config[id(tensors[param])] = shared.index2config.get((index, place), {}) | by_identity


def as_plain_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter's state, as a checkpoint can hold it.

    Each of torchao's quantised tensors becomes its parts and a note of how they join. An object, such as GaLore's
    projector, becomes its attributes and its class's name. What bitsandbytes nests in a state dict is brought up.
    """
    flat = dict(state.get(_WRAPPED, {}))
    for key, value in ((key, value) for key, value in state.items() if key != _WRAPPED):
        if hasattr(value, "__dict__") and not isinstance(value, Tensor | Mapping) and not callable(value):
            flat[key + _OBJECT] = type(value).__module__, type(value).__name__, dict(vars(value))
            continue
        if type(value).__name__ not in _TORCHAO_STATES:
            flat[key] = value
            continue
        names, settings = value.__tensor_flatten__()
        settings = [str(item) if isinstance(item, torch.dtype) else item for item in settings]
        flat[key + _KIND] = type(value).__name__, list(names), settings
        flat |= {f"{key}.{name}": getattr(value, name) for name in names}
    return flat


def from_plain_tensors(flat: Mapping[str, Any], optimizer_class: type) -> dict[str, Any]:
    """The inverse of `as_plain_tensors`. An object must be of a class from the optimizer's own package."""
    state = dict(flat)
    for key in (key.removesuffix(_OBJECT) for key in flat if key.endswith(_OBJECT)):
        home, name, attributes = state.pop(key + _OBJECT)
        found: Any = getattr(sys.modules.get(home), name, None)
        packages = {base.__module__.partition(".")[0] for base in optimizer_class.__mro__} - {"torch", "builtins"}
        if not isinstance(found, type) or found.__module__.partition(".")[0] not in packages:
            raise EquishardError(
                f"The optimizer's state has a {home}.{name}, which is not a class of {optimizer_class.__name__}'s "
                "package, and so is not rebuilt. Define it beside the optimizer."
            )
        state[key] = object.__new__(found)
        vars(state[key]).update(attributes)
    for key in (key.removesuffix(_KIND) for key in flat if key.endswith(_KIND)):
        kind, names, settings = state.pop(key + _KIND)
        cls = getattr(importlib.import_module(f"torchao.optim.{_TORCHAO_STATES[kind]}"), kind)
        settings = [getattr(torch, item.removeprefix("torch.")) if isinstance(item, str) else item for item in settings]
        state[key] = cls.__tensor_unflatten__({name: state.pop(f"{key}.{name}") for name in names}, settings)
    return state
