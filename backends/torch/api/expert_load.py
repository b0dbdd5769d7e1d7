"""`expert_load`: how many tokens each expert got."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.loss.balancing import balancing_loss
from equishard.backends.torch.runtime.state import Sharded, sharded
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.trees import tensors_in


@dataclass
class ExpertLoad:
    """Over all ranks, and all forwards that ran inside `expert_load`.

    Attributes:
        tokens: for each layer of experts, by name, how many tokens each expert got. Padding is not counted.
        balancing_loss: without its coefficient, as if the forwards were one batch. None if they computed none.
    """

    tokens: dict[str, Tensor] = field(default_factory=dict)
    balancing_loss: float | None = None

    @property
    def imbalance(self) -> float | None:
        """The busiest expert's tokens over its layer's mean, in the worst layer. 1 is even, and None no tokens."""
        return max((float(n.max() / n.double().mean()) for n in self.tokens.values() if n.any()), default=None)


@contextlib.contextmanager
def expert_load(model: nn.Module) -> Iterator[ExpertLoad]:
    """Count the routing of the forwards that run inside. The result is filled in on leaving, which is collective.

    A block that backward runs again is not counted again, so the counts are the same under every plan.

    Args:
        model: a sharded model. One without experts gives empty counts.

    Example:
        with backend.expert_load(model) as load:
            backend.forward_backward(model, batch)
        print(load.imbalance)
    """
    state, load, patches, tallies = sharded(model), ExpertLoad(), Patches(), list[Tensor]()
    sizes = [layer.count for layer in state.experts]
    counts = torch.zeros(sum(sizes), dtype=torch.float64, device=state.world.device)
    for layer, own in zip(state.experts, counts.split(sizes), strict=True):
        patches.wrap(layer.module, functools.partial(_count, state, own))
    if state.lm is not None:
        patches.set(state.lm.routers, "listeners", [*state.lm.routers.listeners, tallies])
    try:
        yield load
    finally:
        patches.undo()
    if sizes:
        state.world.control.meet("the end of expert_load()")
        state.world.all.uncounted().all_reduce(counts).wait()
        names = [layer.name for layer in state.experts]
        load.tokens = dict(zip(names, counts.round().long().cpu().split(sizes), strict=True))
    if tallies:
        total = torch.stack(tallies).sum(0)
        load.balancing_loss = float(balancing_loss(total, total))
    load.balancing_loss = state.world.pipeline.exchange(load.balancing_loss)[-1]  # only the last stage computes it


@torch.compiler.disable(recursive=False)
def _count(state: Sharded, counts: Tensor, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    world, tokens = state.world, state.lm.routers.tokens if state.lm else None
    if torch_compat.backward_pass() is None and not state.rehearsing and not world.filler:
        index = next(tensor for tensor in tensors_in((args, kwargs)) if not tensor.is_floating_point())
        index = index.reshape(-1, index.shape[-1]).long()
        if tokens is None:
            weights = counts.new_full((len(index),), 1 / world.model.size)
        else:
            weights = tokens.weights(len(index)) * tokens.by_token.size / world.tensor.size
        weights = weights * world.batch.size / world.data_ranks.size  # the data ranks may all be running the same rows
        known = index < len(counts)
        counts.index_add_(0, (index * known).flatten(), (weights[:, None] * known).flatten())
    return inner(*args, **kwargs)
