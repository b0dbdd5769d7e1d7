"""What a training loop calls besides the model."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.api.sharding import sharded
from equishard.backends.torch.hf.causal_lm import LOG_PROBS, splits_tokens
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.utils.devices import to_device
from equishard.errors import EquishardError


def optimizer(
    model: nn.Module,
    cls: type[torch.optim.Optimizer],
    params: Iterable[Any] | None = None,
    max_grad_norm: float | None = None,
    **settings: Any,
) -> ShardedOptimizer:
    """A torch optimizer of class `cls`, built with `settings`, that steps the sharded model.

    `params` takes parameters or torch's groups, from `model.named_parameters()` after `shard`. `max_grad_norm` clips
    the norm of this optimizer's gradients over all ranks.
    """
    state = sharded(model)
    if params is None:
        params = [param.parameter for param in state.engine.params.values() if param.bucket.trainable]
    return ShardedOptimizer(state.module_hooks, cls, params, max_grad_norm, settings)


def local_batch(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's rows of a global batch, on its device. Ranks that differ only in sequence or tensor get the same.

    Scalars, and tensors of one row beside longer ones, go to every rank. A causal language model's mask and positions
    stay where they are if its tokens are split, since the host plans the attention blocks from them.
    """
    state = sharded(model)
    group, device = state.world.batch, state.world.device
    sizes = {len(value) for value in batch.values() if isinstance(value, Tensor) and value.ndim}
    rows = max(sizes, default=0)
    if sizes - {1, rows}:
        raise EquishardError(f"The batch's tensors have {sorted(sizes)} rows. Give them all the same first dimension.")
    if rows % group.size:
        raise EquishardError(
            f"A batch of {rows} rows does not divide over {group.size} ranks (replica × data). Use a multiple of "
            f"{group.size}; a language model's batch can be filled up with rows whose labels are all -100."
        )
    share = rows // group.size
    on_host = ("attention_mask", "position_ids") if state.lm is not None and splits_tokens(state.plan) else ()

    def own(key: str, value: Any) -> Any:
        if (isinstance(value, list) or (isinstance(value, Tensor) and value.ndim)) and len(value) == rows:
            value = value[group.rank * share : (group.rank + 1) * share]
        return to_device(value, device) if isinstance(value, Tensor) and key not in on_host else value

    return {key: own(key, value) for key, value in batch.items()}


def token_log_probs(model: nn.Module, batch: Mapping[str, Any]) -> Tensor:
    """log p(labels[t] | the tokens before t), as [rows, tokens]: 0 at t = 0 and where the label is −100.

    `batch` is this rank's, and its labels default to its `input_ids`. The result is differentiable and whole on each
    rank, and the logits are never held. The gradients of a loss built from it are averaged over the data ranks.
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
