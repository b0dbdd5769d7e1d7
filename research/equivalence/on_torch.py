"""A trial on one torch rank, through the backend's public interface alone."""

import copy
from collections.abc import Callable

import torch.distributed as dist
from torch import nn

from equishard.backends import torch as backend
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.equivalence import entries, quantized
from equishard.research.equivalence.report import sampled
from equishard.research.equivalence.trial import Outcome, Trial, arrays, tracing

Shard = Callable[[nn.Module, Plan], nn.Module]


def _registered(model: nn.Module) -> nn.Module:
    """transformers finds a model's hidden states only if this process has constructed its class. Ranks unpickle it."""
    for module in model.modules():
        for base in type(module).__mro__:
            if base.__name__ == "PreTrainedModel":
                base.__init__(object.__new__(type(module)), copy.deepcopy(module.config))  # type: ignore[misc]
    return model


def _entry(trial: Trial, plan: Plan) -> str:
    follows_schedule = plan.mesh.pipeline > 1 and len(trial.steps[0]) == 1 and trial.loss is None
    return trial.entry or ("forward_backward" if plan.microbatches or follows_schedule else "call")


def train(trial: Trial, plan: Plan, shard: Shard | None) -> Outcome:
    entry = _entry(trial, plan)
    model = quantized.pack(_registered(trial.model), trial.quantized)
    if shard is not None or entry != "trainer":  # a trainer shards the model itself
        model = (shard or backend.shard)(model, plan)
    if not isinstance(model, nn.Module):
        raise EquishardError(f"`shard` must return the sharded model, not {type(model).__name__}.")
    outcome = entries.RUNS[entry](trial, model, plan)
    outcome.weights = quantized.decoded(arrays(backend.full_state_dict(model)), trial.quantized)
    return sampled(outcome) if dist.get_rank() else outcome


def trace(trial: Trial, plan: Plan, shard: Shard | None) -> Outcome:
    """This rank's pieces of the modules' outputs for the first micro-batch."""
    model, outcome = (
        (shard or backend.shard)(quantized.pack(_registered(trial.model), trial.quantized), plan),
        Outcome(),
    )
    with tracing(model, outcome.outputs):
        entries.loss_of(trial, model, backend.local_batch(model, trial.steps[0][0]), trial.steps[0])
    for name, module in model.named_modules():
        if hasattr(model, "get_output_embeddings") and module is model.get_output_embeddings():  # type: ignore[operator]
            outcome.outputs.pop(name, None)  # the head is fused into the loss, and makes no logits
    return outcome
