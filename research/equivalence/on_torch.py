"""A trial on one torch rank, through the backend's public interface alone."""

import copy
import math
from collections.abc import Callable

import torch.distributed as dist
from torch import Tensor, nn

from equishard.backends import torch as backend
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.equivalence.optimizers import assign
from equishard.research.equivalence.report import sampled
from equishard.research.equivalence.trial import Batch, Outcome, Trial, arrays, count_labels, tracing

Shard = Callable[[nn.Module, Plan], nn.Module]


def _registered(model: nn.Module) -> nn.Module:
    """transformers finds a model's hidden states only if this process has constructed its class. Ranks unpickle it."""
    for module in model.modules():
        for base in type(module).__mro__:
            if base.__name__ == "PreTrainedModel":
                base.__init__(object.__new__(type(module)), copy.deepcopy(module.config))  # type: ignore[misc]
    return model


def loss_of(trial: Trial, model: nn.Module, batch: Batch, step: list[Batch]) -> Tensor:
    local = backend.local_batch(model, batch)
    if trial.loss is not None:
        return trial.loss(model, local) / len(step)
    return model(**local, **({"num_items_in_batch": count_labels(step)} if len(step) > 1 else {})).loss


def _backward(trial: Trial, plan: Plan, model: nn.Module, batch: Batch, step: list[Batch]) -> float:
    """Add the gradients of a global micro-batch, and return its loss. With `microbatches`, a step has only one."""
    follows_schedule = plan.mesh.pipeline > 1 and len(step) == 1 and trial.loss is None
    if plan.microbatches or follows_schedule:
        return backend.forward_backward(model, batch, trial.loss_fn).item()
    loss = loss_of(trial, model, batch, step)
    loss.backward()
    return loss.item()


def train(trial: Trial, plan: Plan, shard: Shard | None) -> Outcome:
    model, outcome = (shard or backend.shard)(_registered(trial.model), plan), Outcome()
    if not isinstance(model, nn.Module):
        raise EquishardError(f"`shard` must return the sharded model, not {type(model).__name__}.")
    optimizers = [
        backend.optimizer(model, cls, parameters, trial.max_grad_norm, **settings)
        for cls, parameters, settings in assign(model, trial.optimizer)
    ]
    for step in trial.steps:
        outcome.losses.append(sum(_backward(trial, plan, model, batch, step) for batch in step))
        outcome.gradients.append(arrays(backend.full_gradients(model)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        outcome.norms.append(math.hypot(*(float(optimizer.grad_norm or 0) for optimizer in optimizers)))
    outcome.weights = arrays(backend.full_state_dict(model))
    return sampled(outcome) if dist.get_rank() else outcome


def trace(trial: Trial, plan: Plan, shard: Shard | None) -> Outcome:
    """This rank's pieces of the modules' outputs for the first micro-batch."""
    model, outcome = (shard or backend.shard)(_registered(trial.model), plan), Outcome()
    with tracing(model, outcome.outputs):
        loss_of(trial, model, trial.steps[0][0], trial.steps[0])
    for name, module in model.named_modules():
        if hasattr(model, "get_output_embeddings") and module is model.get_output_embeddings():  # type: ignore[operator]
            outcome.outputs.pop(name, None)  # the head is fused into the loss, and makes no logits
    return outcome
