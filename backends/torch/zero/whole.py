"""Whole tensors from the ranks' pieces."""

import torch
from torch import Tensor

from equishard.backends.torch.zero.parameter import Slot


@torch.no_grad()
def assemble(slot: Slot, piece: Tensor) -> Tensor:
    """The whole tensor of which each rank has a `piece` laid out like `slot`'s, on every rank's device. Collective."""
    world = slot.bucket.setting.world
    whole = torch.zeros(slot.shape, dtype=piece.dtype, device=world.device)
    local = slot.bucket.group.size == 1 and slot.placement is None
    for box, view in slot.boxes(piece, owned=not local):
        whole[box.slices()] = view
    if not local and whole.numel():  # one rank gives each byte, so adding bytes copies them exactly
        world.all.all_reduce(whole.view(-1).view(torch.uint8)).wait()
    return whole


@torch.no_grad()
def scatter(slot: Slot, whole: Tensor, piece: Tensor) -> None:
    """Copy this rank's boxes of `whole` into `piece`."""
    for box, view in slot.boxes(piece):
        view.copy_(whole[box.slices()])
