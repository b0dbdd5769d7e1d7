"""Activation checkpointing that recomputes each block in backward, except its attention."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches


def checkpoint_blocks(model: nn.Module, patches: Patches) -> None:
    for _, block in find_blocks(model):
        # Batch norm talks to the other ranks in forward, which a rerun in the middle of backward must not.
        if not any(getattr(module, "track_running_stats", False) for module in block.modules()):
            patches.wrap(block, functools.partial(_checkpointed, block))
    for module in model.modules():
        if hf_compat.is_pretrained_model(module) and "use_cache" in inspect.signature(module.forward).parameters:
            patches.wrap(module, functools.partial(_without_cache, module))


def _checkpointed(block: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    cached = any(hasattr(type(value), "get_seq_length") for value in (*args, *kwargs.values()))
    if not torch.is_grad_enabled() or cached or getattr(block, "gradient_checkpointing", False):
        return inner(*args, **kwargs)
    contexts = functools.partial(create_selective_checkpoint_contexts, list(torch_compat.ATTENTION_OPERATORS))
    run: Callable[..., Any] = functools.partial(inner, **kwargs)
    if not torch.compiler.is_compiling():  # a compiled graph has the modules' state built in
        run = _repeatable(block, run)
    return checkpoint(run, *args, use_reentrant=False, context_fn=contexts)


def _repeatable(block: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
    """`run`, whose later calls see `block` as the first did, and change nothing in it."""
    found: list[ModuleState] = []

    def repeatable(*args: Any) -> Any:
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a weight's cast may be cached now, and gone in backward
        try:
            with found[0].restored() if found else contextlib.nullcontext():
                found[:] = found or [ModuleState(block)]
                return run(*args)
        finally:
            torch.set_autocast_cache_enabled(cached)

    return repeatable


def _without_cache(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers fills a cache by default, which a second forward would fill again."""
    if module.training and torch.is_grad_enabled() and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    return inner(*args, **kwargs)
