"""Lets the first call after a resume run twice: watched, and then as the run that was saved would have run it.

A module gives other last bits and other dropout masks on parts than on bare pieces.
"""

from typing import Any

import torch
from torch import nn

from equishard.backends.torch.checks import hooks, own_code
from equishard.backends.torch.checks.settings import Settings
from equishard.backends.torch.runtime.judge import describe_inputs
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.randomness import Generators, PythonGenerators
from equishard.backends.torch.zero.unit import mentions_data


class Restart:
    """Make it before the call."""

    def __init__(self, module: nn.Module, inputs: Any, device: torch.device) -> None:
        self._module = module
        self._inputs = inputs
        self._state = ModuleState(module)
        self._generators = Generators(device), PythonGenerators()
        self._before = self._traces()

    def is_possible(self) -> bool:
        """Whether the call has had no effect that a second one would repeat."""
        modules = list(self._module.modules())
        hooked = any(map(hooks.has_users_hook, modules[1:])) or torch_compat.has_saved_tensor_hooks()
        return not hooked and not mentions_data(modules) and self._traces() == self._before

    def go_back(self) -> None:
        self._state.put_back()
        for generators in self._generators:
            generators.put_back()

    def _traces(self) -> Any:
        own = [module for module in self._module.modules() if not own_code.is_library_module(module)]
        return Settings(own, {}), torch_compat.versions(self._module.parameters()), describe_inputs(self._inputs)
