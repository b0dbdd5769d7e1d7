"""The batches and the loss on which `verify` trains a user's model."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.equivalence import oracle
from equishard.research.equivalence.cases import Data, exact
from equishard.research.equivalence.exact import Float64
from equishard.research.equivalence.heads import base_of, heads_of
from equishard.research.equivalence.trial import Batch, Loss, Trial, own_loss

STEPS = 3


def make_trial(
    model: nn.Module,
    plan: Plan,
    batch: Mapping[str, Any] | None,
    loss: Loss | None,
    optimizer: str,
    head: str | None,
    tokens: int,
) -> tuple[Trial, str]:
    """The trial, and its data in words. Random rows have `tokens`."""
    heads = heads_of(model)
    if head is not None and head not in heads:
        raise EquishardError(f"{type(model).__name__} has no {head} head. Leave the head out, or give another model.")
    if batch is None and not heads and getattr(model, "main_input_name", None) != "input_ids":
        raise EquishardError(f"verify cannot guess the inputs of {type(model).__name__}. Pass `batch` and `loss`.")
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise EquishardError("The model has no trainable parameter, so there is no training to compare.")
    if batch is not None:
        causal = loss is None and heads[:1] == ["causal-lm"]
        if causal and "labels" not in batch:
            raise EquishardError("The batch has no labels. Add them, or pass `loss`.")
        steps = [[{key: _widened(value) for key, value in batch.items()}]] * STEPS
        chosen = None if causal and _is_next_token_loss(model, steps[0][0]) else loss or own_loss
        return _checked(Trial(model, steps, chosen, optimizer, max_grad_norm=1.0)), "your batch"

    # A model of text and images also takes text alone. That is checked where images cannot be.
    splits_tokens = plan.fpdt or plan.sequence_split or plan.mesh.sequence > 1
    first = head or next(iter(heads), "masked-lm")
    may_leave_out_images = first == "vision-language" and head is None
    note = ""
    if not (may_leave_out_images and splits_tokens and "causal-lm" in heads):
        try:
            return _random_trial(
                model, plan, loss, optimizer, first, tokens
            ), f"random {first} batches, with unequal labels"
        except EquishardError:
            if not may_leave_out_images:
                raise
        note = ": verify cannot make this model's images, so pass it a `batch` in Python to check them"
    return _random_trial(model, plan, loss, optimizer, "causal-lm", tokens), f"random text without images{note}"


def _random_trial(model: Any, plan: Plan, loss: Loss | None, optimizer: str, head: str, tokens: int) -> Trial:
    """A causal language model gets packed and padded rows in turn. For any other, the last batch is one row short."""
    ranks = plan.mesh.size("replica", "data")
    data = Data(steps=1, rows=max(min(plan.microbatches or 1, 8), plan.mesh.pipeline + 1), tokens=tokens, ignored=0.2)

    def draw(step: int, head: str, **changes: Any) -> list[Batch]:
        try:
            vocabulary = model.config.vocab_size if head == "speech" else len(model.get_input_embeddings().weight)
            return dataclasses.replace(data, **changes).draw(model, vocabulary, ranks, step, head)[0]
        except Exception as error:  # each model names its settings in its own way
            raise EquishardError(
                f"verify cannot make {head} inputs for {type(model).__name__}: {error!r}. In Python, pass it a `batch`."
            ) from error

    if head == "causal-lm" and loss is None and "causal-lm" in heads_of(model):
        packs = "position_ids" in inspect.signature(base_of(model).forward).parameters
        masks = "documents" if packs else "none", "right"
        steps = [draw(step, head, mask=masks[step % 2]) for step in range(STEPS)]
        if _is_next_token_loss(model, steps[1][0]):
            return _checked(Trial(model, steps, None, optimizer, max_grad_norm=1.0))
    steps = [draw(0, head, mask="right"), draw(1, head), draw(2, head, mask="right", missing_rows=1)]
    return _checked(Trial(model, steps, loss or own_loss, optimizer, max_grad_norm=1.0))


@torch.no_grad()
def _is_next_token_loss(model: nn.Module, batch: Batch) -> bool:
    """Whether the model's own loss is the oracle's cross-entropy. XLNet's is not, nor one with a router's term."""
    trial = Trial(model, [[batch]], None, "sgd", None)
    try:
        with Float64():
            ours = float(oracle.loss_of(trial, copy.deepcopy(model), batch, [batch]))
            own = float(own_loss(copy.deepcopy(model), batch | {"use_cache": False}))
    except Exception:  # `_checked` reports it, if the model's own loss fails too
        return False
    return not abs(ours - own) > 1e-9 * abs(ours)  # with no labels its own is NaN, where the backends give 0


def _checked(trial: Trial) -> Trial:
    """`trial` without float32 casts. It is refused unless the plain model gives one loss for one batch."""
    step = trial.steps[0]
    try:
        exact(trial)
        first, second = (
            float(oracle.loss_of(trial, copy.deepcopy(trial.model), step[0], step).detach()) for _ in range(2)
        )
    except Exception as error:  # the user's model and loss may raise anything
        raise EquishardError(
            f"The plain {type(trial.model).__name__} does not give a loss in float64 on the CPU: {error!r}. "
            "In Python, pass verify a small model, a `batch` that it takes, and a `loss`."
        ) from error
    if not abs(first - second) <= 1e-12 * abs(first):
        raise EquishardError(
            f"The plain model gives the losses {first} and {second} for one batch, so there is no one right result. "
            "Take the randomness out of the model and the loss, and see that the loss is finite."
        )
    return trial


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else value.dtype)
