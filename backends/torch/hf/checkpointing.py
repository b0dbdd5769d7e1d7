"""Activation checkpointing that recomputes each block in backward, except its attention."""

import copy
import functools
import inspect
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from equishard.backends.torch.hf.attention import Causal
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.randomness import PythonGenerators, python_generators_kept
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.zero.unit import mentions_data
from equishard.errors import EquishardError


def checkpoint_blocks(model: nn.Module, patches: Patches) -> None:
    for _, block in find_blocks(model):
        # Batch norm talks to the other ranks in forward, which a rerun in the middle of backward must not.
        if not any(getattr(module, "track_running_stats", False) for module in block.modules()):
            patches.wrap(block, functools.partial(checkpointed, block))
    for module in model.modules():
        if hf_compat.is_pretrained_model(module) and "use_cache" in inspect.signature(module.forward).parameters:
            patches.wrap(module, functools.partial(_without_cache, module))


def checkpointed(block: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    cached = any(map(hf_compat.is_cache, (*args, *kwargs.values())))
    if not torch.is_grad_enabled() or cached or getattr(block, "gradient_checkpointing", False):
        return inner(*args, **kwargs)
    contexts: Callable[[], Any] = functools.partial(
        create_selective_checkpoint_contexts, list(torch_compat.ATTENTION_OPERATORS)
    )
    if any(isinstance(value, Causal) for value in (*args, *kwargs.values())):  # our attention keeps its own results
        args, kwargs = map_tensors(Causal.keeping_results, (args, kwargs), Causal)
        contexts = noop_context_fn
    run: Callable[..., Any] = functools.partial(inner, **kwargs)
    if not torch.compiler.is_compiling():  # a compiled graph has the modules' state built in
        run, (first, again) = _repeatable(block, inner, kwargs), contexts()
        guarded = _WeightsUnchanged(block, torch_compat.versions(block.parameters()), again)
        contexts = functools.partial(tuple, (first, guarded))
    return checkpoint(run, *args, use_reentrant=False, context_fn=contexts)


def _repeatable(block: nn.Module, inner: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`inner`, whose later calls see `block` and the dicts among its inputs as the first did, and change neither."""
    found: list[ModuleState] = []
    tables: dict[int, Any] = {}
    generators = PythonGenerators()  # torch's checkpoint puts back only its own

    def as_found(value: Any) -> Any:
        return copy.copy(tables[id(value)]) if id(value) in tables else value

    def repeatable(*args: Any) -> Any:
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # a weight's cast may be cached now, and gone in backward
        try:
            if not found:
                found.append(ModuleState(block))
                given = (*args, *kwargs.values())
                tables.update(
                    {id(value): copy.copy(value) for value in given if isinstance(value, MutableMapping | list)}
                )
                return inner(*args, **kwargs)
            with found[0].restored(), python_generators_kept():
                generators.put_back()
                return inner(*map(as_found, args), **{name: as_found(value) for name, value in kwargs.items()})
        finally:
            torch.set_autocast_cache_enabled(cached)

    return repeatable


@dataclass
class _WeightsUnchanged:
    """The context of a rerun. It may repeat an edit that changes nothing the second time, such as a clamp."""

    block: nn.Module
    versions: list[int]  # of its parameters, before the first run
    inner: Any

    def __enter__(self) -> None:
        block = self.block
        edits = self.versions != torch_compat.versions(block.parameters()) or mentions_data(block.modules())
        self._before = [(name, p, p.detach().clone()) for name, p in block.named_parameters()] if edits else []
        self.inner.__enter__()

    def __exit__(self, *error: object) -> None:
        self.inner.__exit__(*error)
        block, before, self._before = self.block, self._before, []
        changed = [name for name, p, old in before if not torch.allclose(p, old, 1e-6, 0, equal_nan=True)]
        for _, p, old in before:
            p.data.copy_(old)
        if changed:
            raise EquishardError(
                f"{type(block).__name__} changes its {changed[0]} in forward, and checkpointing would change it again "
                "in backward. Change it outside forward, or use checkpointing=False."
            )


def _without_cache(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """transformers fills a cache by default, which a second forward would fill again."""
    if module.training and torch.is_grad_enabled() and kwargs.get("use_cache") is None:
        kwargs["use_cache"] = False
    return inner(*args, **kwargs)
