"""`verify`: the harness's check on a user's own model and plan."""

import copy
import dataclasses
import inspect
import os
import pickle
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from equishard.errors import EquishardError
from equishard.mesh import AXES
from equishard.plan import Plan
from equishard.records import check_choice
from equishard.research.equivalence import oracle, own_model
from equishard.research.equivalence.cases import Data, exact
from equishard.research.equivalence.harness import Harness
from equishard.research.equivalence.on_torch import Shard
from equishard.research.equivalence.optimizers import OPTIMIZERS
from equishard.research.equivalence.report import Report
from equishard.research.equivalence.scaling import TOKENS, local_plan
from equishard.research.equivalence.trial import Batch, Loss, Trial
from equishard.research.ranks import RankFailure
from equishard.tables import format_table

_STEPS = 3
_IMPORTABLE = (
    "The ranks import the model's classes, `loss` and `shard`. Define them at the top level of a file, and if that is "
    'the script itself, call verify under `if __name__ == "__main__":`.'
)


def verify(
    model: nn.Module | str | os.PathLike[str],
    plan: Plan,
    *,
    batch: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    optimizer: str = "adamw",
    full: bool = False,
    jax: bool = True,
    shard: Shard | None = None,
    harness: Harness | None = None,
) -> Report:
    """Train for three steps in float64, unsharded and under `plan` on local CPU ranks, and compare the results.

    Args:
        model: a module, of which a copy is checked at its own size; or a Hugging Face name or folder, of which only the
            config is read.
        plan: the plan to check. A large mesh is scaled down to one that uses the same axes.
        batch: a global batch. A transformers language model gets random tokens by default.
        loss: `loss(model, batch)`, a mean over the batch's rows. Defaults to `model(**batch).loss`.
        optimizer: "sgd", "adamw", "adagrad", "adafactor" or "muon".
        full: keep the width and depth of a model given by name or folder. By default it is scaled down.
        jax: also run the JAX backend, if it supports the architecture and the plan.
        shard: a function that the ranks call instead of `backend.shard`.
        harness: a harness to use and leave open, which saves starting its processes again.
    """
    if not isinstance(plan, Plan) or not isinstance(model, nn.Module | str | os.PathLike):
        raise EquishardError(
            f"verify takes a module, name or folder and a Plan, not {type(model).__name__} and {type(plan).__name__}."
        )
    check_choice("optimizer", optimizer, tuple(OPTIMIZERS))
    if batch is not None and not isinstance(batch, Mapping):
        raise EquishardError(f"`batch` must be a dict of tensors, not {type(batch).__name__}.")
    tokens = TOKENS if batch is None else getattr(batch.get("input_ids"), "shape", [None])[-1]
    local = local_plan(plan, tokens)
    with torch.random.fork_rng([]), torch.enable_grad():
        ranks = local.mesh.size()
        ready = (
            own_model.from_module(model, ranks) if isinstance(model, nn.Module) else own_model.load(model, full, ranks)
        )
        trial = _trial(ready, local, batch, loss, optimizer)
        try:
            pickle.dumps((trial.loss, shard, *map(type, ready.modules())))
        except (pickle.PicklingError, AttributeError) as error:
            raise EquishardError(f"{error}. {_IMPORTABLE}") from error
        running = harness or Harness()
        try:
            report = running.compare(trial, local, jax=jax, shard=shard)
        except RankFailure as failure:
            if re.search(r"pickle\.loads\(job\)|^Rank \d+ died", str(failure)):
                raise EquishardError(f"{str(failure).strip().splitlines()[-1]}\n{_IMPORTABLE}") from failure
            raise
        finally:
            if harness is None:
                running.close()
        _explain(report, trial)
    report.notes = _notes(ready, plan, local, optimizer, tokens, scaled=not (full or isinstance(model, nn.Module)))
    return report


def own_loss(model: nn.Module, batch: Batch) -> Tensor:
    return model(**batch).loss


def _trial(model: nn.Module, plan: Plan, batch: Mapping[str, Any] | None, loss: Loss | None, optimizer: str) -> Trial:
    causal = loss is None and own_model.is_causal(model)
    if batch is None:
        steps = _random_steps(model, causal, plan.mesh.size("replica", "data"))
    elif causal and "labels" not in batch:
        raise EquishardError("The batch has no labels. Add them, or pass `loss`.")
    else:
        steps = [[{key: _widened(value) for key, value in batch.items()}]] * _STEPS
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise EquishardError("The model has no trainable parameter, so there is no training to compare.")
    trial = Trial(model, steps, None if causal else loss or own_loss, optimizer, max_grad_norm=1.0)
    try:
        probe = copy.deepcopy(exact(trial).model)
        first, second = (float(oracle.loss_of(trial, probe, steps[0][0], steps[0]).detach()) for _ in range(2))
    except Exception as error:  # the user's model and loss may raise anything
        raise EquishardError(
            f"The plain {type(model).__name__} does not give a loss in float64 on the CPU: {error!r}. "
            "In Python, pass verify a small model, a `batch` that it takes, and a `loss`."
        ) from error
    if not abs(first - second) <= 1e-12 * abs(first):
        raise EquishardError(
            f"The plain model gives the losses {first} and {second} for one batch, so there is no one right result. "
            "Take the randomness out of the model and the loss, and see that the loss is finite."
        )
    return trial


def _explain(report: Report, trial: Trial) -> None:
    """Recognise two causes of a difference that are in the user's model or loss, not in the plan."""
    if "jax" in report.differences:
        stock = Report()
        rebuilt = exact(dataclasses.replace(trial, model=own_model.stock_copy(trial.model)))
        stock.add("stock", oracle.train(trial), [oracle.train(rebuilt)])
        if not stock.equal:
            del report.errors["jax"], report.differences["jax"]
            report.absent["jax"] = "it builds the model from its config, and this module computes something else."
    if "torch" in report.differences:
        dtype = oracle.loss_of(trial, copy.deepcopy(trial.model), trial.steps[0][0], trial.steps[0]).dtype
        if dtype != torch.float64:
            report.differences["torch"] += (
                f". The loss is {dtype}, whose rounding exceeds the tolerance: remove that cast for the check"
            )


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", torch.float64 if value.is_floating_point() else value.dtype)


def _random_steps(model: Any, causal: bool, ranks: int) -> list[list[Batch]]:
    """Packed and padded rows in turn. Any other model's own loss is a mean only if every label counts."""
    if getattr(model, "main_input_name", None) != "input_ids":
        raise EquishardError(f"verify cannot guess the inputs of {type(model).__name__}. Pass `batch` and `loss`.")
    packs = "position_ids" in inspect.signature(own_model.base_of(model).forward).parameters
    masks = ("documents" if packs else "none", "right") if causal else ("none", "none")
    vocabulary = len(model.get_input_embeddings().weight)
    kinds = [Data(steps=1, rows=2, tokens=TOKENS, ignored=0.2 * causal, mask=mask) for mask in masks]
    return [kinds[step % 2].draw(model, vocabulary, ranks, seed=step)[0] for step in range(_STEPS)]


def _notes(model: nn.Module, given: Plan, plan: Plan, optimizer: str, tokens: int | None, scaled: bool) -> list[str]:
    size = sum(parameter.numel() for parameter in model.parameters())
    mesh = " × ".join(f"{axis} {plan.mesh.size(axis)}" for axis in AXES if plan.mesh.size(axis) > 1) or "one rank"
    lowered = any(plan.mesh.size(axis) < given.mesh.size(axis) for axis in AXES)
    rows = {
        "model": f"{type(model).__name__}, {'scaled down to ' * scaled}{size:,} parameters",
        "plan": f"{mesh}{f' (for your {given.mesh.size()} ranks)' * lowered}, ZeRO {plan.zero}"
        + (f", chunks of {plan.fpdt.chunk}" if plan.fpdt else ""),
        "run": f"{_STEPS} steps of {optimizer}{f' on rows of {tokens} tokens' * bool(tokens)}, no dropout, "
        f"on the CPU in float64{f' (for your {given.precision})' * bool(given.precision)}",
    }
    return format_table(list(rows.items())).splitlines()
