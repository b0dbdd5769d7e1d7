"""Activation checkpointing that recomputes each block in backward, except its attention."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.unit import find_blocks


def checkpoint_blocks(model: nn.Module, patches: Patches) -> None:
    for _, block in find_blocks(model):
        # A second forward would update running statistics twice.
        if not any(getattr(module, "track_running_stats", False) for module in block.modules()):
            patches.wrap(block, functools.partial(_checkpointed, block))
    for module in model.modules():
        if hasattr(type(module), "_init_weights") and "use_cache" in inspect.signature(module.forward).parameters:
            patches.wrap(module, functools.partial(_without_cache, module))


def _checkpointed(block: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    cached = any(hasattr(type(value), "get_seq_length") for value in (*args, *kwargs.values()))
    if not torch.is_grad_enabled() or cached or getattr(block, "gradient_checkpointing", False):
        return inner(*args, **kwargs)
    contexts = functools.partial(create_selective_checkpoint_contexts, list(torch_compat.ATTENTION_OPERATORS))
    run = functools.partial(inner, **kwargs)
    if not torch.compiler.is_compiling():  # a compiled graph has the switches built in
        run = functools.partial(_under, ModuleState(block), run)
    return checkpoint(run, *args, use_reentrant=False, context_fn=contexts)


def _under(switches: ModuleState, run: Callable[..., Any], /, *args: Any) -> Any:
    with switches.restored():
        return run(*args)


def _without_cache(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers fills a cache by default, which a second forward would fill again."""
    if module.training and torch.is_grad_enabled() and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    return inner(*args, **kwargs)
