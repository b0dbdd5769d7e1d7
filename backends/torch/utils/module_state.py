"""A forward that runs again in backward must find its modules as they were the first time, and must leave no trace."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat


class ModuleState:
    """The attributes and buffers of a module and all inside it: modes, adapter switches, hooks, running statistics."""

    def __init__(self, root: nn.Module) -> None:
        self._found = [(module, _copied(vars(module))) for module in root.modules()]

    def put_back(self) -> None:
        """Make the modules what they were."""
        for module, attributes in self._found:
            object.__setattr__(module, "__dict__", _copied(attributes))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Inside, the modules work on copies of what was found."""
        present = [(module, vars(module)) for module, _ in self._found]
        self.put_back()
        try:
            yield
        finally:
            for module, attributes in present:
                object.__setattr__(module, "__dict__", attributes)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Containers are copied one level deep, and so are tensors that are outside any graph. Parameters are shared."""
    copies = dict(attributes)
    for name, value in attributes.items():
        if name == torch_compat.BUFFERS:
            copies[name] = _copied(value)
        elif isinstance(value, dict | list | set) and name not in (torch_compat.CHILDREN, torch_compat.PARAMETERS):
            copies[name] = value.copy() if type(value).__module__ in ("builtins", "collections") else copy.copy(value)
        elif type(value) is Tensor and not value.requires_grad:
            copies[name] = value.clone()
    return copies
