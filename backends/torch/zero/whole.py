"""Whole tensors from the ranks' pieces."""

import torch
from torch import Tensor

from equishard.backends.torch.zero.parameter import ShardedParam


@torch.no_grad()
def assemble(param: ShardedParam, piece: Tensor) -> Tensor:
    """The whole tensor of which each rank has a `piece` laid out like `param`'s, on every rank's device. Collective."""
    world = param.bucket.context.world
    whole = torch.zeros(param.shape, dtype=piece.dtype, device=world.device)
    local = param.bucket.group.size == 1 and not param.spread
    for box, view in param.boxes(piece, owned=not local):
        whole[box.slices()] = view
    if not local and whole.numel():  # one rank gives each byte, so adding bytes copies them exactly
        world.all.all_reduce(whole.view(-1).view(torch.uint8)).wait()
    return whole


@torch.no_grad()
def scatter(param: ShardedParam, whole: Tensor, piece: Tensor) -> None:
    """Copy this rank's boxes of `whole` into `piece`."""
    for box, view in param.boxes(piece):
        view.copy_(whole[box.slices()])
