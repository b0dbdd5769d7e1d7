"""A linear head and its cross-entropy, in tiles of tokens, so that the whole logits never exist."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from equishard.errors import EquishardError
from equishard.kernels.runtime import cdiv, use_triton, wide

__all__ = ["linear_cross_entropy"]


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
) -> tuple[Tensor, Tensor | None]:
    """Each token's loss, and with `token_weights` the gradient of sum(token_weights * losses) for `hidden`.

    The logits are softcap * tanh((hidden @ weight.T + bias) * scale / softcap). A negative label is ignored. One past
    the vocabulary is an error on a CPU, and an infinite loss on a GPU, where a check would stall the host.
    The gradients of `weight` and `bias` are added to `grad_weight` and `grad_bias`, which are at least fp32.

    `weight` may be the rows from `vocab_start` of a head with `vocab_size` rows. `gather` then stacks a tensor over
    all shards, and is called once per tile; the gradient for `hidden` is this shard's term of a sum over shards.
    """
    tokens, local = len(hidden), len(weight)
    if vocab_size is None and gather is None:
        vocab_size = vocab_start + local
    if labels.is_cpu and tokens and vocab_size is not None and labels.max() >= vocab_size:
        raise EquishardError(
            f"Label {int(labels.max())} is outside the model's vocabulary of {vocab_size}. "
            "Use the model's own tokenizer, or resize its embeddings."
        )
    kernels = use_triton(fused, hidden, weight)
    statistics, gradient_ = statistics_twin, gradient_twin_
    dtype = hidden.dtype if hidden.is_cuda or kernels else wide(hidden.dtype)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    ignored, targets = labels < 0, labels.long() - vocab_start
    losses = hidden.new_empty(tokens, dtype=wide(dtype))
    grad_hidden = None
    if token_weights is not None:
        token_weights = (token_weights.to(losses.dtype) * scale).masked_fill_(ignored, 0).contiguous()
        grad_hidden = hidden.new_empty(hidden.shape, dtype=dtype)

    tile = tile_tokens(tokens, vocab_size, dtype, hidden.device)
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
        if token_weights is None or grad_hidden is None:
            continue
        gradient_(logits, targets[rows], lse, token_weights[rows], scale, softcap)
        torch.mm(logits, weight, out=grad_hidden[rows])
        if grad_weight is not None:
            _add_product_(grad_weight, logits.T, inputs)
        if grad_bias is not None:
            grad_bias += logits.sum(0, dtype=losses.dtype)
    return losses.masked_fill_(ignored, 0), None if grad_hidden is None else grad_hidden.to(hidden.dtype)


def tile_tokens(tokens: int, vocab_size: int | None, dtype: torch.dtype, device: torch.device) -> int:
    """Tokens per tile. It reads nothing that differs between shards, as they must gather equally often."""
    budget, step = (2**29, 256) if device.type == "cuda" else (2**24, 64)
    tile = max(budget // ((vocab_size or 2**17) * dtype.itemsize) // step, 1) * step
    return min(tile, cdiv(tokens, 4)) if tokens > 16 else max(tokens, 1)


def _add_product_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left @ right, without rounding the product to 16 bits."""
    narrow = left.dtype.itemsize == 2 and total.dtype == torch.float32
    if narrow and total.is_cuda and torch.cuda.get_device_capability(total.device) >= (8, 0):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def statistics_twin(logits: Tensor, targets: Tensor, scale: float, softcap: float | None) -> Tensor:
    """[2, tokens]: each row's log-sum-exp, and its target's logit, or -inf if another shard holds that."""
    capped = _capped_twin(logits, scale, softcap)
    if not logits.shape[1]:
        return capped.new_full((2, len(logits)), -torch.inf)
    index = targets.clamp(0, logits.shape[1] - 1)
    picked = capped.gather(1, index[:, None])[:, 0].masked_fill_(index != targets, -torch.inf)
    return torch.stack([capped.logsumexp(1), picked])


def gradient_twin_(
    logits: Tensor, targets: Tensor, lse: Tensor, weights: Tensor, scale: float, softcap: float | None
) -> None:
    """Overwrite the raw `logits` with their gradient. `weights` already include the factor `scale`."""
    if not logits.shape[1]:
        return
    capped = _capped_twin(logits, scale, softcap)
    slope = 1 - (capped / softcap).square_() if softcap else None
    index = targets.clamp(0, logits.shape[1] - 1)
    grad = capped.sub_(lse[:, None]).exp_()
    grad.scatter_add_(1, index[:, None], -(index == targets).to(grad.dtype)[:, None]).mul_(weights[:, None])
    logits.copy_(grad if slope is None else grad.mul_(slope))


def _capped_twin(logits: Tensor, scale: float, softcap: float | None) -> Tensor:
    logits = logits.to(wide(logits.dtype))
    if softcap:
        return (logits * (scale / softcap)).tanh_().mul_(softcap)
    return logits if scale == 1 else logits * scale
