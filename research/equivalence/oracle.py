"""The reference result: the unsharded model, in float64, in one process. It uses no code of the core or a backend."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.research.equivalence.optimizers import assign
from equishard.research.equivalence.trial import Batch, Outcome, Trial, arrays, count_labels, tracing


def loss_of(trial: Trial, model: nn.Module, batch: Batch, step: list[Batch]) -> Tensor:
    """One micro-batch's share of the loss of its `step`."""
    if trial.loss is not None:
        return trial.loss(model, batch) / len(step)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    result = model(**inputs, use_cache=False)  # with a cache, transformers does not separate documents
    total = F.cross_entropy(result.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten(), reduction="sum")
    loss, config = total / max(count_labels(step), 1), model.config.get_text_config()  # type: ignore[operator,union-attr]
    if isinstance(result.get("aux_loss"), Tensor) and batch.get("attention_mask", torch.ones(1)).any():
        loss = loss + getattr(config, "router_aux_loss_coef", 0) * result.aux_loss
    return loss


def train(trial: Trial) -> Outcome:
    model, outcome = copy.deepcopy(trial.model), Outcome()
    optimizers = [cls(parameters, **settings) for cls, parameters, settings in assign(model, trial.optimizer)]
    for step in trial.steps:
        outcome.losses.append(0.0)
        for batch in step:
            loss = loss_of(trial, model, batch, step)
            loss.backward()
            outcome.losses[-1] += loss.item()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
        outcome.gradients.append(arrays({name: parameter.grad for name, parameter in model.named_parameters()}))
        norms = []
        for optimizer in optimizers:
            parameters = optimizer.param_groups[0]["params"]
            norms.append(float(torch.nn.utils.clip_grad_norm_(parameters, trial.max_grad_norm or math.inf)))
            optimizer.step()
            optimizer.zero_grad()
        outcome.norms.append(math.hypot(*norms))
    outcome.weights = arrays(model.state_dict())
    return outcome


def trace(trial: Trial) -> Outcome:
    """The modules' outputs for the first micro-batch."""
    model, outcome, batch = copy.deepcopy(trial.model), Outcome(), trial.steps[0][0]
    with tracing(model, outcome.outputs, batch.get("attention_mask")):
        loss_of(trial, model, batch, trial.steps[0])
    return outcome
