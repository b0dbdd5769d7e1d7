"""Notices modules and parameters that were added, removed or replaced since the model was sharded."""

import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError


class ModuleTree:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._modules = dict(model.named_modules())
        readers = (torch_compat.children, torch_compat.own_parameters)
        self._tables = [table(module) for module in self._modules.values() for table in readers]
        self._members = self._list_members()

    def changed(self) -> bool:
        members = self._list_members()
        return len(members) != len(self._members) or not all(map(operator.is_, members, self._members))

    @torch.compiler.disable(recursive=False)
    def refuse_removals(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wraps the forward under tensor parallelism, whose collectives go with the module that they were put on."""
        self._check_removals()
        return inner(*args, **kwargs)

    @torch.compiler.disable
    def _check_removals(self) -> None:
        present = set(self.model.modules()) if self.changed() else None
        for name, module in self._modules.items() if present else ():
            if present and module not in present and next(module.parameters(), None) is not None:
                raise EquishardError(
                    f"{name} was removed or replaced after shard(), and with it its part of the tensor split. Change "
                    "modules before shard(), or inside `with backend.gathered(model):`."
                )

    def _list_members(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(dict.values, self._tables)))


def refuse_stored_views(model: nn.Module) -> None:
    """Sharding moves the parameters to new memory, which a view that was taken before would not follow."""
    owners = {
        id(torch_compat.storage_of(p)): name for name, p in model.named_parameters() if p.numel() and not p.is_meta
    }
    for prefix, module in model.named_modules():
        # A hook may replace the attribute before each forward, as those of torch's older spectral_norm do.
        stored = {} if torch_compat.has_forward_hooks(module) else vars(module) | torch_compat.own_buffers(module)
        for key, value in stored.items():
            if type(value) is torch.Tensor and (owner := owners.get(id(torch_compat.storage_of(value)))):
                raise EquishardError(
                    f"{f'{prefix}.{key}'.lstrip('.')} is a view of {owner}, and would not follow its updates once "
                    "it is sharded. Take the view in forward, or store a clone if it should stay fixed."
                )
