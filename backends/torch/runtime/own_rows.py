"""A data rank's own batch, passed straight to a transformers model: its `.loss` is that of all ranks' rows."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.rows import join_own_rows
from equishard.backends.torch.parts import local, parts_in
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import Patches

_TARGETS = ("label", "_positions", "target", "future_values", "return_loss", "bool_masked_pos", "negative_indices")


def make_losses_global(model: nn.Module, world: World, patches: Patches, decoder: nn.Module | None) -> None:
    """For the outermost transformers models in `model`. The `decoder` does it by itself."""
    for module in hf_compat.outermost_models(model):
        if hf_compat.unwrap_adapters(module) is not decoder:
            patches.wrap(module, functools.partial(_forward, module, world))


@torch.compiler.disable(recursive=False)
def _forward(module: nn.Module, world: World, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not hf_compat.is_causal_lm(hf_compat.unwrap_adapters(module)):
        kwargs.pop("return_logits", None)  # it always returns them
    if world.batch.size == 1 or world.on_pieces or torch_compat.backward_pass() is not None or parts_in((args, kwargs)):
        return inner(*args, **kwargs)
    inputs = dict(zip(inspect.signature(inner).parameters, args, strict=False)) | kwargs
    given = [name for name, value in inputs.items() if value is not None and value is not False]
    if not any(word in name for name in given for word in _TARGETS) and "PreTraining" not in type(module).__name__:
        return inner(*args, **kwargs)
    return local(inner(**join_own_rows(module, inputs, world, own_shapes=True)))
