"""A linear head and its cross-entropy, in tiles of tokens, so that the whole logits never exist."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equishard.errors import EquishardError
from equishard.kernels.runtime import cdiv, jit, launch, power_of_two, tanh, tl, use_triton, wide
from equishard.kernels.selfcheck import Random, passes

__all__ = ["linear_cross_entropy"]

NAME, SUMMARY_NAME = "Triton cross-entropy", "Triton token statistics"


@torch.no_grad()
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    vocab_start: int = 0,
    vocab_size: int | None = None,
    gather: Callable[[Tensor], Tensor] | None = None,
    token_weights: Tensor | None = None,
    grad_weight: Tensor | None = None,
    grad_bias: Tensor | None = None,
    fused: bool = True,
    summary: Tensor | None = None,
    entropy_terms: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss, and with `token_weights` the gradient of sum(token_weights * losses) for `hidden`.

    The logits are softcap * tanh((hidden @ weight.T + bias) * scale / softcap). A negative label is ignored. One past
    the vocabulary is an error on a CPU, and an infinite loss on a GPU, where a check would stall the host.
    The gradients of `weight` and `bias` are added to `grad_weight` and `grad_bias`, which are at least fp32.

    `weight` may be the rows from `vocab_start` of a head with `vocab_size` rows. `gather` then stacks a tensor over
    all shards, and is called once per tile; the gradient for `hidden` is this shard's term of a sum over shards.

    `summary`, [4, tokens], is filled as `summary_reference` says. `entropy_terms`, [tokens, 2], holds a weight and the
    entropy of each token; the gradients are then those of the weighted sum of the losses and the entropies.
    """
    tokens, local = len(hidden), len(weight)
    if vocab_size is None and gather is None:
        vocab_size = vocab_start + local
    if labels.is_cpu and tokens and vocab_size is not None and labels.max() >= vocab_size:
        raise EquishardError(
            f"Label {int(labels.max())} is outside the model's vocabulary of {vocab_size}. "
            "Use the model's own tokenizer, or resize its embeddings."
        )
    kernels = use_triton(fused, hidden, weight) and passes(NAME, _sample, hidden.device, hidden.dtype)
    if kernels and (summary is not None or entropy_terms is not None):
        kernels = passes(SUMMARY_NAME, _sample_with_summary, hidden.device, hidden.dtype)
    statistics, gradient_ = (_statistics, _gradient_) if kernels else (statistics_reference, gradient_reference_)
    summarise = _summary if kernels else summary_reference
    dtype = hidden.dtype if hidden.is_cuda or kernels else wide(hidden.dtype)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    ignored, targets = labels < 0, labels.long() - vocab_start
    losses = hidden.new_empty(tokens, dtype=wide(dtype))
    grad_hidden = None
    if token_weights is not None:
        token_weights = (token_weights.to(losses.dtype) * scale).masked_fill_(ignored, 0).contiguous()
        grad_hidden = hidden.new_empty(hidden.shape, dtype=dtype)
    if entropy_terms is not None:
        entropy_terms = entropy_terms.to(losses.dtype, copy=True).contiguous()
        entropy_terms[:, 0].mul_(scale).masked_fill_(ignored, 0)

    tile = tile_tokens(tokens, vocab_size, dtype, hidden.device, hidden.shape[1])
    # Rows start on aligned addresses whatever the vocabulary, which cuBLAS and vector loads both need.
    buffer = hidden.new_empty(tile, cdiv(local, 64) * 64 if hidden.is_cuda or kernels else local, dtype=dtype)
    for first in range(0, tokens, tile):
        rows = slice(first, first + tile)
        inputs = hidden[rows].to(dtype)
        logits = torch.mm(inputs, weight.T, out=buffer[: len(inputs), :local])
        if bias is not None:
            logits += bias
        stats = statistics(logits, targets[rows], scale, softcap)
        lse, picked = stats
        if gather is not None:
            stats = gather(stats)
            lse, picked = stats[:, 0].logsumexp(0), stats[:, 1].amax(0)
        torch.sub(lse, picked, out=losses[rows])
        if summary is not None:
            sums = summarise(logits, targets[rows], lse, picked, scale, softcap)
            summary[:, rows] = sums if gather is None else gather(sums).sum(0)
        if token_weights is None or grad_hidden is None:
            continue
        entropy = None if entropy_terms is None else entropy_terms[rows]
        gradient_(logits, targets[rows], lse, token_weights[rows], scale, softcap, entropy)
        torch.mm(logits, weight, out=grad_hidden[rows])
        if grad_weight is not None:
            _add_product_(grad_weight, logits.T, inputs)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=losses.dtype)
    return losses.masked_fill_(ignored, 0), None if grad_hidden is None else grad_hidden.to(hidden.dtype)


def tile_tokens(
    tokens: int, vocab_size: int | None, dtype: torch.dtype, device: torch.device, features: int = 0
) -> int:
    """Tokens per tile. It reads nothing that differs between shards, as they must gather equally often."""
    budget, step = (2**28, 256) if device.type == "cuda" else (2**24, 64)
    tile = max(budget // ((vocab_size or 2**17) * dtype.itemsize) // step, 1) * step
    # Each tile reads the whole head three times, so logits under half the head's size are not worth cutting.
    return min(tile, max(cdiv(tokens, 4), features // 2), tokens) if tokens > 16 else max(tokens, 1)


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, without rounding the product to 16 bits."""
    narrow = left.dtype.itemsize == 2 and total.dtype == torch.float32
    if not (narrow and total.is_cuda and torch.cuda.get_device_capability(total.device) >= (8, 0)):
        total.addmm_(left.to(total.dtype), right.to(total.dtype))
        return
    try:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    except RuntimeError:  # Some releases of torch refuse an fp32 addend, before they write anything.
        for part, rows in zip(total.split(16384), left.split(16384), strict=True):
            part += torch.mm(rows, right, out_dtype=total.dtype)


def statistics_reference(logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
    """[2, tokens]: each row's log-sum-exp, and its target's logit, or -inf if another shard holds that."""
    capped = _capped_reference(logits, scale, softcap)
    if not logits.shape[1]:
        return capped.new_full((2, len(logits)), -torch.inf)
    index = targets.clamp(0, logits.shape[1] - 1)
    picked = capped.gather(1, index[:, None])[:, 0].masked_fill_(index != targets, -torch.inf)
    return torch.stack([capped.logsumexp(1), picked])


def summary_reference(
    logits: Tensor, targets: Tensor, lse: Tensor, picked: Tensor, scale: float, softcap: float | None
) -> Tensor:
    """[4, tokens]: this shard's terms of −Σ p log p, Σ logits, Σ p², and the number of logits that argmax prefers
    to the target's.
    """
    capped = _capped_reference(logits, scale, softcap)
    column, target, picked = torch.arange(logits.shape[1], device=logits.device), targets[:, None], picked[:, None]
    ahead = torch.where(column < target, capped >= picked, (capped > picked) & (column != target)).sum(1)
    log_p = capped - lse[:, None]
    p = log_p.exp()
    return torch.stack([-log_p.mul_(p).sum(1), capped.sum(1), p.square_().sum(1), ahead.to(p.dtype)])


def gradient_reference_(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    weights: Tensor,
    scale: float,
    softcap: float | None,
    entropy_terms: Tensor | None = None,
) -> None:
    """Overwrite the raw `logits` with their gradient. All weights already include the factor `scale`."""
    if not logits.shape[1]:
        return
    capped = _capped_reference(logits, scale, softcap)
    slope = 1 - (capped / softcap).square_() if softcap else None
    index = targets.clamp(0, logits.shape[1] - 1)
    log_p, factor = capped.sub_(lse[:, None]), weights[:, None]
    if entropy_terms is not None:  # dH/dx = −p (log p + H)
        factor = factor - entropy_terms[:, :1] * (log_p + entropy_terms[:, 1:])
    grad = log_p.exp_().mul_(factor).scatter_add_(1, index[:, None], -((index == targets) * weights)[:, None])
    logits.copy_(grad if slope is None else grad.mul_(slope))


def _capped_reference(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = logits.to(wide(logits.dtype))
    if softcap:
        return (logits * (scale / softcap)).tanh_().mul_(softcap)
    return logits if scale == 1 else logits * scale


def _sample(random: Random, _: int, fused: bool) -> list[Tensor]:
    """The vocabulary is wider than the kernels' largest block, as real ones are."""
    hidden, weight = random(5, 8), random(8200, 8)
    labels, weights = torch.arange(5, device=hidden.device) * 2049, random(5).float()
    grad_weight = torch.zeros_like(weight, dtype=torch.float32)
    options: dict[str, Any] = {"token_weights": weights, "grad_weight": grad_weight, "fused": fused}
    losses, grad_hidden = linear_cross_entropy(hidden, weight, None, labels, **options)
    assert grad_hidden is not None
    return [losses, grad_hidden, grad_weight]


def _sample_with_summary(random: Random, _: int, fused: bool) -> list[Tensor]:
    hidden, weight = random(5, 8), random(8200, 8)
    labels, summary = torch.arange(5, device=hidden.device) * 2049, hidden.new_empty(4, 5, dtype=torch.float32)
    terms: dict[str, Any] = {"token_weights": random(5).float(), "entropy_terms": random(5, 2).float()}
    _, grad_hidden = linear_cross_entropy(hidden, weight, None, labels, summary=summary, fused=fused, **terms)
    assert grad_hidden is not None
    return [summary[0], summary[2], summary[3], grad_hidden]


def _statistics(logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
    stats = logits.new_empty(2, len(logits), dtype=torch.float32)
    launch(
        _statistics_kernel, len(logits), logits, targets, stats, logits.stride(0), logits.shape[1],
        *_factors(scale, softcap), BLOCK=min(power_of_two(logits.stride(0)), 8192), num_warps=8,
    )  # fmt: skip
    return stats


def _summary(
    logits: Tensor, targets: Tensor, lse: Tensor, picked: Tensor, scale: float, softcap: float | None
) -> Tensor:
    sums = logits.new_empty(4, len(logits), dtype=torch.float32)
    launch(
        _summary_kernel, len(logits), logits, targets, lse, picked, sums, logits.stride(0), logits.shape[1],
        *_factors(scale, softcap), BLOCK=min(power_of_two(logits.stride(0)), 8192), num_warps=8,
    )  # fmt: skip
    return sums


def _gradient_(
    logits: Tensor,
    targets: Tensor,
    lse: Tensor,
    weights: Tensor,
    scale: float,
    softcap: float | None,
    entropy_terms: Tensor | None,
) -> None:
    block = min(power_of_two(logits.stride(0)), 4096)
    launch(
        _gradient_kernel, len(logits) * cdiv(logits.shape[1], block), logits, targets, lse, weights, entropy_terms,
        logits.stride(0), logits.shape[1], *_factors(scale, softcap), BLOCK=block, num_warps=8,
    )  # fmt: skip


def _factors(scale: float, softcap: float | None) -> tuple[float, float | None]:
    return (scale / softcap, float(softcap)) if softcap else (float(scale), None)


# The kernels mask their accesses by the padded row, `stride`, which keeps them vectorised for any vocabulary `size`.
@jit("targets", "stats", "size")
def _statistics_kernel(
    logits: tl.tensor, targets: tl.tensor, stats: tl.tensor,
    stride: int, size: int, gain: float, cap: float | None, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    top, total = tl.full((), -1e38, tl.float32), tl.zeros((), tl.float32)
    for first in range(0, size, BLOCK):
        column = first + tl.arange(0, BLOCK)
        x = tl.where(column < size, _capped(tl.load(logits + column, column < stride), gain, cap), -float("inf"))
        peak = tl.maximum(top, tl.max(x, 0))
        total = total * tl.exp(top - peak) + tl.sum(tl.exp(x - peak), 0)
        top = peak
    target = tl.load(targets + row)
    here = (target >= 0) & (target < size)
    picked = _capped(tl.load(logits + target, here), gain, cap)
    tl.store(stats + row, top + tl.log(total))
    tl.store(stats + tl.num_programs(0) + row, tl.where(here, picked, -float("inf")))


@jit("targets", "lse", "picked", "sums", "size")
def _summary_kernel(
    logits: tl.tensor, targets: tl.tensor, lse: tl.tensor, picked: tl.tensor, sums: tl.tensor,
    stride: int, size: int, gain: float, cap: float | None, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, rows = tl.program_id(0), tl.num_programs(0)
    logits += row.to(tl.int64) * stride
    target, own, normaliser = tl.load(targets + row), tl.load(picked + row), tl.load(lse + row)
    entropy, total = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    squares, ahead = tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, size, BLOCK):
        column = first + tl.arange(0, BLOCK)
        x = tl.where(column < size, _capped(tl.load(logits + column, column < stride), gain, cap), 0.0)
        p = tl.where(column < size, tl.exp(x - normaliser), 0.0)
        preferred = ((x > own) & (column != target)) | ((x == own) & (column < target))
        entropy -= tl.sum(p * (x - normaliser), 0)
        total += tl.sum(x, 0)
        squares += tl.sum(p * p, 0)
        ahead += tl.sum(tl.where(preferred & (column < size), 1.0, 0.0), 0)
    tl.store(sums + row, entropy)
    tl.store(sums + rows + row, total)
    tl.store(sums + 2 * rows + row, squares)
    tl.store(sums + 3 * rows + row, ahead)


@jit("targets", "lse", "weights", "entropy_terms", "size")
def _gradient_kernel(
    logits: tl.tensor, targets: tl.tensor, lse: tl.tensor, weights: tl.tensor, entropy_terms: tl.tensor | None,
    stride: int, size: int, gain: float, cap: float | None, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    blocks = tl.cdiv(size, BLOCK)
    row, column = tl.program_id(0) // blocks, tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    logits += row.to(tl.int64) * stride + column
    x = _capped(tl.load(logits, column < stride), gain, cap)
    log_p = x - tl.load(lse + row)
    p = tl.exp(log_p)
    grad = (p - tl.where(column == tl.load(targets + row), 1.0, 0.0)) * tl.load(weights + row)
    if entropy_terms is not None:
        grad -= tl.load(entropy_terms + 2 * row) * p * (log_p + tl.load(entropy_terms + 2 * row + 1))
    if cap is not None:
        grad *= 1 - (x / cap) * (x / cap)
    tl.store(logits, tl.where(column < size, grad, 0.0), column < stride)


@jit()
def _capped(raw: tl.tensor, gain: float, cap: float | None) -> tl.tensor:
    x = raw.to(tl.float32) * gain
    if cap is not None:
        x = cap * tanh(x)
    return x
