"""What a training loop calls besides the model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.api.sharding import sharded
from equishard.backends.torch.hf.causal_lm import LOG_PROBS
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.errors import EquishardError


def optimizer(
    model: nn.Module,
    cls: type[torch.optim.Optimizer],
    params: Iterable[Any] | None = None,
    max_grad_norm: float | None = None,
    **settings: Any,
) -> ShardedOptimizer:
    """A torch optimizer of class `cls`, built with `settings`, that steps the sharded model.

    Args:
        model: a sharded model.
        cls: any subclass of `torch.optim.Optimizer` that steps without a closure.
        params: parameters or torch's groups, from `model.named_parameters()` after `shard`. By default all that are
            trainable, now or later.
        max_grad_norm: clips the norm of this optimizer's gradients over all ranks, in the same pass as the update.
        settings: the keyword arguments of `cls`.
    """
    return ShardedOptimizer(sharded(model).module_hooks, cls, params, max_grad_norm, settings)


def token_log_probs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """log p(labels[t] | the tokens before t), as [rows, tokens]: 0 at t = 0 and where the label is −100.

    The result is differentiable and whole on each rank, and the logits are never held. The gradients of a loss built
    from it are averaged over the data ranks, by their rows.

    Args:
        model: a sharded causal language model.
        batch: this rank's rows. The labels default to the `input_ids`.
    """
    if sharded(model).lm is None:
        raise EquishardError(f"token_log_probs needs a transformers causal language model, not {type(model).__name__}.")
    inputs = dict(batch) if isinstance(batch, Mapping) else {}
    if not isinstance(inputs.get("input_ids", inputs.get("labels")), Tensor):
        raise EquishardError('token_log_probs takes a dict of tensors, such as {"input_ids": ids}.')
    if inputs.get("labels") is None:
        inputs["labels"], mask = inputs["input_ids"], inputs.get("attention_mask")
        if mask is not None:
            inputs["labels"] = inputs["labels"].masked_fill(mask.to(inputs["labels"].device) == 0, -100)
    return F.pad(model(**inputs, **{LOG_PROBS: True}).logits[:, :-1], (1, 0))
