"""Batch norm of each rank's own rows takes the statistics of all ranks' rows, as it does for a part."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Cut, Part, Peers, as_part, local
from equishard.backends.torch.parts.watch import Watch
from equishard.backends.torch.utils.patches import Patches

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def synchronise_batch_norms(model: nn.Module, world: World, patches: Patches) -> None:
    for module in model.modules() if world.data_ranks.size > 1 else ():
        if isinstance(module, BATCH_NORMS) and type(module).forward in {kind.forward for kind in BATCH_NORMS}:
            patches.wrap(module, functools.partial(_forward, module, world))


def _forward(norm: Any, world: World, inner: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if not norm.training and norm.running_mean is not None:
        return inner(x)
    # SyncBatchNorm's own forward would add up the ranks a second time.
    forward = functools.partial(nn.BatchNorm1d.forward, norm) if isinstance(norm, nn.SyncBatchNorm) else inner
    if type(x) is Part or world.batch.size == 1:
        return forward(x)
    peers = Peers(world, own_shapes=True)
    own = x[:0] if world.filler else x
    result = local(forward(as_part(own, 0, Cut(peers.exchange(len(own), "batch norm"), peers), Watch({}))))
    return torch.cat([result, x.detach()]) if world.filler else result
