"""Batch norm over the whole batch. Its statistics would otherwise depend on how the batch is split."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm.collectives import linear_map
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils.patches import Patches
from equishard.errors import EquishardError

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def synchronise_batch_norms(model: nn.Module, world: World, patches: Patches) -> None:
    if world.batch.size == 1:
        return
    for name, module in model.named_modules():
        if isinstance(module, BATCH_NORMS) and type(module).forward in {kind.forward for kind in BATCH_NORMS}:
            patches.wrap(module, functools.partial(_forward, module, world))
        elif getattr(module, "track_running_stats", False):
            raise EquishardError(
                f"{name} ({type(module).__name__}) keeps statistics of the batch, which differ on each data rank. "
                "Use torch's own BatchNorm, which is synchronised, or set track_running_stats=False."
            )


def _total(x: Tensor, world: World) -> Tensor:
    """The sum over the batch ranks, filler rows aside.

    Each rank goes on to its own loss, so the backward is a sum too. In it, those losses have their rows' weights.
    """
    weight, group = world.rows.current.weight, world.batch

    def summed(t: Tensor) -> Tensor:
        world.control.meet("a batch norm")
        t = t.contiguous()
        group.all_reduce(t).wait()
        return t

    return linear_map(x, lambda t: summed(t * bool(weight)), lambda g: summed(g * weight) * (weight and 1 / weight))


def _forward(norm: Any, world: World, inner: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    if world.batch.size == 1 or (not norm.training and norm.running_mean is not None):
        return inner(x)
    others, channel = [0, *range(2, x.ndim)], [-1] + [1] * (x.ndim - 2)
    precise = x.to(torch.promote_types(x.dtype, torch.float32))
    sums = _total(torch.cat([precise.sum(others), precise.new_full((1,), x.numel() // x.shape[1])]), world)
    count = sums[-1].detach()
    mean = sums[:-1] / count
    centred = precise - mean.view(channel)
    variance = _total(centred.square().sum(others), world) / count
    if norm.training and norm.running_mean is not None:
        with torch.no_grad():
            norm.num_batches_tracked += 1
            rate = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.to(norm.running_mean.dtype), rate)
            norm.running_var.lerp_((variance * count / (count - 1)).to(norm.running_var.dtype), rate)
    y = centred * torch.rsqrt(variance + norm.eps).view(channel)
    if norm.weight is not None:
        y = y * norm.weight.view(channel)
    if norm.bias is not None:
        y = y + norm.bias.view(channel)
    return y.to(x.dtype)
