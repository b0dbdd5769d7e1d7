"""Other libraries that would take a sharded model for a plain one."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.errors import EquishardError

_TRAINERS = {
    "transformers.trainer": "with_plan(Trainer, plan)(...), from equishard.integrations.transformers",
    "lightning.pytorch.trainer.trainer": "Trainer(strategy=Strategy(plan)), from equishard.integrations.lightning",
}


class LibraryCheck:
    """`trainer_knows` is True once one of our integrations drives the model."""

    def __init__(self, model: nn.Module, patches: Patches) -> None:
        self.patches, self.trainer_knows = patches, False
        self._models = [module for module in model.modules() if hf_compat.is_pretrained_model(module)]
        for method in (torch_compat.CONVERT, "train"):
            patches.wrap(model, self._refuse_plain_trainer, method)
        for module in dict.fromkeys([model, *hf_compat.outermost_models(model)]):
            if type(module).forward is not nn.Module.forward:
                patches.wrap(module, self._keep_patches)

    def _refuse_plain_trainer(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        frame = None if self.trainer_knows else inspect.currentframe()
        while frame is not None:
            if remedy := _TRAINERS.get(frame.f_globals.get("__name__", "")):
                raise EquishardError(
                    f"This model is sharded, and a plain Trainer would scale its loss and split its data wrongly. Use "
                    f"{remedy}."
                )
            frame = frame.f_back
        return inner(*args, **kwargs)

    def _keep_patches(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._check()
        return inner(*args, **kwargs)

    @torch.compiler.disable
    def _check(self) -> None:
        if any(map(hf_compat.uses_hub_kernels, self._models)):
            raise EquishardError(
                "use_kernels was turned on after shard(), and transformers has replaced methods that sharding had "
                "wrapped. Load the model again and leave it off. Plan.kernels brings its own."
            )
        self.patches.restore_removed()


def drop_hub_kernels(model: nn.Module) -> None:
    """With them, each `train()` and `eval()` would replace or delete the `forward`s that sharding wraps."""
    for module in filter(hf_compat.uses_hub_kernels, model.modules()):
        forwards = {inner: vars(inner)["forward"] for inner in module.modules() if "forward" in vars(inner)}
        module.use_kernels = False  # type: ignore[assignment]
        for inner, forward in forwards.items():  # that has removed the user's own too
            if not hf_compat.is_set_by_hub_kernels(inner, forward):
                vars(inner)["forward"] = forward
