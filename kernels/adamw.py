"""One pass of AdamW that also unscales and clips the gradient, and writes the 16-bit copy of the weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

__all__ = ["adamw_step_"]


@torch.no_grad()
def adamw_step_(
    master: Tensor,
    grad: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    step: Tensor,
    copy: Tensor | None,
    *,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    grad_scale: Tensor,
    skip: Tensor,
    fused: bool = True,
) -> None:
    """`torch.optim.AdamW`'s update of flat tensors, for the gradient `grad * grad_scale`.

    `step` (already incremented), `grad_scale` and `skip` are scalars on the device. Nothing is written if `skip`.
    """
    if skip:
        return
    count = float(step)
    rate, root = lr / (1 - beta1**count), math.sqrt(1 - beta2**count)
    size = 2**16 if master.is_cpu else 2**24  # Bounds the temporaries, and on a CPU keeps all passes in the cache.
    for first in range(0, len(master), size):
        part = slice(first, first + size)
        scaled = grad[part].to(master.dtype) * grad_scale
        mean = exp_avg[part].lerp_(scaled, 1 - beta1)
        square = exp_avg_sq[part].mul_(beta2).addcmul_(scaled, scaled, value=1 - beta2)
        master[part].mul_(1 - lr * weight_decay).addcdiv_(mean, square.sqrt().div_(root).add_(eps), value=-rate)
        if copy is not None:
            copy[part] = master[part]
