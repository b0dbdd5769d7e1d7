"""A forward that is run again in backward must find its modules as they were the first time."""

from contextlib import AbstractContextManager

from torch import nn

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.patches import temporarily

_SWITCHES = ("training", "_disable_adapters", "_active_adapter", *torch_compat.FORWARD_HOOK_TABLES)


class ModuleState:
    """The train or eval modes, peft's adapter switches and the forward hooks of a module and all inside it."""

    def __init__(self, root: nn.Module) -> None:
        found = ((m, name, vars(m)[name]) for m in root.modules() for name in _SWITCHES if name in vars(m))
        self._found = [(m, name, value.copy() if isinstance(value, dict | list) else value) for m, name, value in found]

    def restored(self) -> AbstractContextManager[None]:
        return temporarily([(m, name, value) for m, name, value in self._found if vars(m)[name] != value])
