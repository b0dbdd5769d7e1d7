"""Activation checkpointing that recomputes each block in backward, except its attention."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts, noop_context_fn

from equishard.backends.torch.checks.surroundings import SMALL, Surroundings, is_copyable
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.attention import Causal
from equishard.backends.torch.sequence.device_room import DeviceRoom
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.randomness import PythonGenerators, python_generators_kept
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.parameter import sharded_param
from equishard.backends.torch.zero.unit import mentions_data
from equishard.errors import EquishardError
from equishard.keeping import Block, Keeping, Room, choose


class Checkpoints:
    """Of one model's blocks. If it `spares_blocks`, the highest keep their activations while a GPU has room.

    Attributes:
        last: the choice for the last forward, if there was one to make.
    """

    def __init__(self, model: nn.Module, world: World, patches: Patches, spares_blocks: bool) -> None:
        self.room = DeviceRoom(world.device)
        self.last: Keeping | None = None
        self._world = world
        self._decided_in = -1
        # Batch norm talks to the other ranks in forward, which a rerun in the middle of backward must not.
        self._blocks = [
            block
            for _, block in find_blocks(model)
            if not any(getattr(module, "track_running_stats", False) for module in block.modules())
        ]
        # A rerun repeats the collectives of experts and of parts, whose ranks cannot all be asked here.
        spares_blocks &= world.device.type == "cuda" and world.expert.size == 1 and hf_compat.is_stock(model)
        for block in self._blocks:
            patches.wrap(block, functools.partial(self._run if spares_blocks else checkpointed, block))
        for module in model.modules():
            if hf_compat.is_pretrained_model(module) and "use_cache" in inspect.signature(module.forward).parameters:
                patches.wrap(module, functools.partial(_without_cache, module))

    def _run(self, block: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        hidden = tensors_in((args, kwargs))[0]
        if not torch.is_grad_enabled() or type(hidden) is not torch.Tensor or torch.compiler.is_compiling():
            return checkpointed(block, inner, *args, **kwargs)
        tokens, own = hidden.shape[:-1].numel(), self._own
        if self._decided_in != self._world.passes:
            self._decided_in, self.last = self._world.passes, self._choose(own, hidden, tokens)
        if self.last is None or block not in own[len(own) - self.last.everything :]:
            return checkpointed(block, inner, *args, **kwargs)
        with self.room.watching(block, tokens):
            return inner(*args, **kwargs)

    @functools.cached_property
    def _own(self) -> list[nn.Module]:
        """Without those of other stages."""
        held = {block: map(sharded_param, block.parameters()) for block in self._blocks}
        return [block for block, params in held.items() if all(param is None or param.held for param in params)]

    def _choose(self, blocks: list[nn.Module], hidden: torch.Tensor, tokens: int) -> Keeping:
        graphs = [self.room.activations(block, tokens, hidden.itemsize) for block in blocks]
        kept = 2 * len(blocks) * hidden.nbytes  # inputs, and attention's outputs
        spare = self.room.spare(max(graphs)) // self._world.pipeline.size  # as many micro-batches may wait
        sizes = [Block(hidden.nbytes, hidden.nbytes, graph, 1.0) for graph in graphs]
        choice = choose(sizes, 0, Room(max(spare, kept), 0), recompute=False)
        return choice._replace(everything=min(self._world.tensor.exchange(choice.everything)))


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
    if torch.compiler.is_compiling():  # a compiled graph has the modules' state built in
        return checkpoint(functools.partial(inner, **kwargs), *args, use_reentrant=False, context_fn=contexts)
    first, again = contexts()
    rerun = _Rerun(block, (args, kwargs), again)
    run = functools.partial(_run, inner, kwargs)
    result = checkpoint(run, *map(_unsaved_if_small, args), use_reentrant=False, context_fn=lambda: (first, rerun))
    rerun.surroundings.forget_unchanged()
    return result


@dataclass
class _Unsaved:
    """A small input, such as a counter. torch's checkpoint would refuse a later edit, which `Surroundings` undoes."""

    tensor: torch.Tensor


def _unsaved_if_small(value: Any) -> Any:
    return _Unsaved(value) if is_copyable(value) and value.numel() <= SMALL else value


def _run(inner: Callable[..., Any], kwargs: dict[str, Any], *args: Any) -> Any:
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)  # a weight's cast may be cached now, and gone in backward
    try:
        return inner(*(value.tensor if isinstance(value, _Unsaved) else value for value in args), **kwargs)
    finally:
        torch.set_autocast_cache_enabled(cached)


class _Rerun:
    """The context of each rerun. It shows `block` and its surroundings as they are now, and keeps no change."""

    def __init__(self, block: nn.Module, inputs: Any, inner: Any) -> None:
        self._block = block
        self._inner = inner
        self._edits_unseen = mentions_data(block.modules())
        self._versions = torch_compat.versions(block.parameters())
        self._generators = PythonGenerators()  # torch's checkpoint puts back only its own
        self.surroundings = Surroundings(block, inputs, self._edits_unseen)

    def __enter__(self) -> None:
        with contextlib.ExitStack() as stack:
            if self._edits_unseen or self._versions != torch_compat.versions(self._block.parameters()):
                stack.enter_context(_weights_unchanged(self._block))
            stack.enter_context(self.surroundings.restored())
            stack.enter_context(python_generators_kept())
            self._generators.put_back()
            stack.enter_context(self._inner)
            self._stack = stack.pop_all()

    def __exit__(self, *error: Any) -> None:
        self._stack.__exit__(*error)


@contextlib.contextmanager
def _weights_unchanged(block: nn.Module) -> Iterator[None]:
    """A rerun may repeat an edit that changes nothing the second time, such as a clamp."""
    before = [(name, p, p.detach().clone()) for name, p in block.named_parameters()]
    try:
        yield
    finally:  # torch ends a rerun by an exception, once it has what backward needs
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
