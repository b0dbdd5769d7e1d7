"""One pass of AdamW that also unscales and clips the gradient, and writes the 16-bit copy of the weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from equishard.kernels.runtime import cdiv, jit, launch, tl, use_triton
from equishard.kernels.selfcheck import Random, passes

__all__ = ["adamw_step_"]

NAME = "Triton AdamW"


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
    tensors = (master, grad, exp_avg, exp_avg_sq, copy)
    fits = use_triton(fused, *tensors) and all(tensor is None or tensor.is_contiguous() for tensor in tensors)
    if not (fits and passes(NAME, _sample, master.device, (master if copy is None else copy).dtype)):
        return adamw_reference_(*tensors, step, grad_scale, skip, lr, beta1, beta2, eps, weight_decay)
    # Near 1, fp32 holds 1 - beta and log(beta) to full precision, and beta itself to too little.
    logs = [math.log(max(beta, 1e-300)) for beta in (beta1, beta2)]
    settings = map(float, (lr, 1 - lr * weight_decay, 1 - beta1, beta2, 1 - beta2, *logs, eps))
    size = len(master)
    launch(_adamw, cdiv(size, 1024), *tensors, step, grad_scale, skip, *settings, size, BLOCK=1024, num_warps=8)


def adamw_reference_(
    master: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, copy: Tensor | None,
    step: Tensor, grad_scale: Tensor, skip: Tensor,
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float,
) -> None:  # fmt: skip
    """`adamw_step_` in plain torch. It reads `skip` and `step` on the host."""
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


def _sample(random: Random, _: int, fused: bool) -> list[Tensor]:
    copy = random(1500)
    master, grad, mean, square = (random(1500).float() for _ in range(4))
    step, scale, skip = master.new_full((), 3), master.new_full((), 0.5), master.new_zeros((), dtype=torch.bool)
    settings = {"lr": 0.5, "beta1": 0.5, "beta2": 0.75, "eps": 0.125, "weight_decay": 0.25}
    adamw_step_(master, grad, mean, square.abs_(), step, copy, **settings, grad_scale=scale, skip=skip, fused=fused)
    return [master, mean, square, copy]


@jit("step", "grad_scale", "skip", "size")
def _adamw(
    master: tl.tensor, grad: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, copy: tl.tensor | None,
    step: tl.tensor, grad_scale: tl.tensor, skip: tl.tensor,
    lr: float, decay: float, gain1: float, beta2: float, gain2: float, log_beta1: float, log_beta2: float, eps: float,
    size: tl.int64, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    if tl.load(skip) == 0:
        count = tl.load(step).to(tl.float32)
        rate, unbias = lr / _one_minus_exp(count * log_beta1), 1 / tl.sqrt(_one_minus_exp(count * log_beta2))
        settings = (tl.load(grad_scale).to(tl.float32), rate, unbias, decay, gain1, beta2, gain2, eps)
        first = tl.program_id(0).to(tl.int64) * BLOCK
        index = first + tl.arange(0, BLOCK)
        if first + BLOCK <= size:  # Without a mask the accesses are vectorised, whatever the size.
            _update(master, grad, exp_avg, exp_avg_sq, copy, settings, index, None)
        else:
            _update(master, grad, exp_avg, exp_avg_sq, copy, settings, index, index < size)


@jit()
def _update(
    master: tl.tensor, grad: tl.tensor, exp_avg: tl.tensor, exp_avg_sq: tl.tensor, copy: tl.tensor | None,
    settings: tl.tuple, index: tl.tensor, inside: tl.tensor | None,
) -> None:  # fmt: skip
    grad_scale, rate, unbias, decay, gain1, beta2, gain2, eps = settings
    scaled = tl.load(grad + index, inside).to(tl.float32) * grad_scale
    mean = tl.load(exp_avg + index, inside).to(tl.float32)
    square = tl.load(exp_avg_sq + index, inside).to(tl.float32)
    weight = tl.load(master + index, inside).to(tl.float32)
    mean += gain1 * (scaled - mean)
    square = beta2 * square + gain2 * scaled * scaled
    weight = weight * decay - rate * (mean / (tl.sqrt(square) * unbias + eps))
    tl.store(exp_avg + index, mean, inside)
    tl.store(exp_avg_sq + index, square, inside)
    tl.store(master + index, weight, inside)
    if copy is not None:
        tl.store(copy + index, weight, inside)


@jit()
def _one_minus_exp(x: tl.tensor) -> tl.tensor:
    """1 - exp(x) for x <= 0, by its series where the subtraction would cancel."""
    series = -x * (1 + x / 2 * (1 + x / 3 * (1 + x / 4 * (1 + x / 5 * (1 + x / 6)))))
    return tl.where(x > -0.25, series, 1 - tl.exp(x))
