"""`state_dict()`, and so `save_pretrained()`, for code that was written for one process.

The entry of a parameter that is not whole on this rank is a copy on the CPU. One rank alone may ask for it.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.zero.copies import WeightCopy
from equishard.backends.torch.zero.guards import GuardedParameter
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.backends.torch.zero.whole import assemble


class StateDicts:
    """A model has one, however many trainers drive it."""

    def __init__(self, state: Sharded) -> None:
        self.world = state.world
        self._params = list(state.engine.params.values())
        self._id = state.world.control.register(self)
        self._answer: list[Tensor] = []
        self.from_masters = False
        for module in state.model.modules():
            if next(module.parameters(recurse=False), None) is not None:
                state.patches.set(module, torch_compat.SAVE_STATE, functools.partial(self._add_entries, module))

    @classmethod
    def of(cls, state: Sharded) -> "StateDicts":
        """Collective."""
        state.state_dicts = state.state_dicts or cls(state)
        return state.state_dicts

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Inside, a 16-bit parameter that is whole on this rank gives its master weights too."""
        with temporarily([(self, "from_masters", True)]):
            yield

    def serve(self, action: str, index: int, asked: bool) -> None:
        param = self._params[index]
        param.bucket.absorb_edits()
        whole = assemble(param, param.piece(param.bucket.master))
        if asked:
            self._answer.append(whole.cpu())

    def _add_entries(self, module: nn.Module, entries: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        own: dict[str, Any] = {}
        getattr(type(module), torch_compat.SAVE_STATE)(module, own, prefix, True)
        for name, value in own.items():
            if keep_vars or not isinstance(value, Tensor):
                entries[name] = value
            elif (param := sharded_param(value)) is not None and self._needs_copy(param):
                entries[name] = self._copy(param, entries)
            else:
                entries[name] = value.detach()

    def _needs_copy(self, param: ShardedParam) -> bool:
        has_master = param.bucket.master.dtype != param.dtype
        return isinstance(param.parameter, GuardedParameter) or (self.from_masters and has_master)

    def _copy(self, param: ShardedParam, entries: dict[str, Any]) -> Tensor:
        """Tied names share one copy, which is how `save_pretrained` finds the tie."""
        for entry in entries.values() if len(param.names) > 1 else ():
            if getattr(entry, "copy_of", None) == param.name:
                return entry
        copy = WeightCopy(param, functools.partial(self._read, param))
        linked: Any = copy.link(copy.whole)
        linked.copy_of = param.name
        return linked

    def _read(self, param: ShardedParam) -> Tensor:
        self.world.control.request(self._id, "master", self._params.index(param), f"The read of {param.name}")
        return self._answer.pop()
