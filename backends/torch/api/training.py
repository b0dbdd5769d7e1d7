"""What a training loop calls besides the model."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.loss.head import PER_TOKEN, PerToken
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.runtime.state import sharded
from equishard.errors import EquishardError, suggest


def optimizer(
    model: nn.Module,
    cls: type[torch.optim.Optimizer] | str,
    params: Iterable[Any] | None = None,
    max_grad_norm: float | None = None,
    **settings: Any,
) -> ShardedOptimizer:
    """A torch optimizer of class `cls`, built with `settings`, that steps the sharded model.

    Args:
        model: a sharded model.
        cls: any subclass of `torch.optim.Optimizer` that steps without a closure, or the name of one of torch's,
            such as "adamw".
        params: parameters or torch's groups, from `model.named_parameters()` after `shard`. By default all that are
            trainable, now or later.
        max_grad_norm: clips the norm of this optimizer's gradients over all ranks, in the same pass as the update.
        settings: the keyword arguments of `cls`.

    Example:
        optimizer = backend.optimizer(model, torch.optim.AdamW, lr=3e-4, max_grad_norm=1.0)
    """
    if isinstance(cls, str):
        kinds = {name.lower(): kind for name, kind in vars(torch.optim).items() if isinstance(kind, type)}
        if cls.lower() not in kinds:
            raise EquishardError(f"torch has no optimizer {cls!r}. {suggest(cls.lower(), kinds)}")
        cls = kinds[cls.lower()]
    return ShardedOptimizer(sharded(model).module_hooks, cls, params, max_grad_norm, settings)


def step(optimizer: ShardedOptimizer, lr: float | None = None) -> float:
    """Update the weights and clear the gradients. Returns the gradients' norm before clipping.

    The host waits for that number. `optimizer.step()` and `optimizer.zero_grad()` do the same without waiting.

    Args:
        optimizer: from `optimizer`.
        lr: the learning rate of all its groups from this step on.

    Example:
        norm = backend.step(optimizer, lr=1e-4 * min(1, step / 100))
    """
    for group in optimizer.param_groups if lr is not None else ():
        group["lr"] = lr
    optimizer.step()
    optimizer.zero_grad()
    assert optimizer.grad_norm is not None
    return optimizer.grad_norm.item()


class TokenStatistics(NamedTuple):
    """Each is [rows, tokens], describes the prediction of token t, and is 0 at t = 0 and where the label is −100.

    Attributes:
        log_probs: the label's log-probability. Differentiable.
        entropy: in nats. Differentiable.
        mean_logits: over the vocabulary.
        log_sum_sq_probs: log Σ p².
        is_top1: whether argmax gives the label.
    """

    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    log_sum_sq_probs: Tensor
    is_top1: Tensor

    @classmethod
    def of(cls, table: Tensor) -> "TokenStatistics":
        rest = table.detach()
        return cls(table[..., 0].contiguous(), table[..., 1], rest[..., 2], rest[..., 3], rest[..., 4].bool())


def token_log_probs(model: nn.Module, batch: Mapping[str, Any], temperature: float = 1.0) -> Tensor:
    """log p(labels[t] | the tokens before t), as [rows, tokens]: 0 at t = 0 and where the label is −100.

    The result is differentiable and whole on each rank, and the logits are never held. The gradients of a loss built
    from it are averaged over the data ranks, by their rows.

    Args:
        model: a sharded causal language model.
        batch: this rank's rows. The labels default to the `input_ids`.
        temperature: divides the logits.

    Example:
        chosen, rejected = backend.token_log_probs(model, {"input_ids": pair}).sum(1)
    """
    return F.pad(_per_token("token_log_probs", model, batch, PerToken(temperature))[:, :-1], (1, 0))


def token_statistics(model: nn.Module, batch: Mapping[str, Any], temperature: float = 1.0) -> TokenStatistics:
    """`token_log_probs`, with the entropy and other statistics of each prediction.

    Args:
        model, batch, temperature: as for `token_log_probs`.

    Example:
        entropy = backend.token_statistics(model, {"input_ids": ids}).entropy
    """
    table = _per_token("token_statistics", model, batch, PerToken(temperature, statistics=True))
    return TokenStatistics.of(F.pad(table[:, :-1], (0, 0, 1, 0)))


def _per_token(name: str, model: nn.Module, batch: Mapping[str, Any], request: PerToken) -> Tensor:
    if sharded(model).lm is None:
        raise EquishardError(f"{name} needs a transformers causal language model, not {type(model).__name__}.")
    inputs = dict(batch) if isinstance(batch, Mapping) else {}
    if not isinstance(inputs.get("input_ids", inputs.get("labels")), Tensor):
        raise EquishardError(f'{name} takes a dict of tensors, such as {{"input_ids": ids}}.')
    if not request.temperature > 0:
        raise EquishardError(f"temperature must be positive, not {request.temperature!r}.")
    if inputs.get("labels") is None:
        inputs["labels"], mask = inputs["input_ids"], inputs.get("attention_mask")
        if mask is not None:
            inputs["labels"] = inputs["labels"].masked_fill(mask.to(inputs["labels"].device) == 0, -100)
    return model(**inputs, **{PER_TOKEN: request}).logits
