"""`verify`: the harness's check on a user's own model and plan."""

import copy
import dataclasses
import functools
import math
import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from equishard.backends import torch as backend
from equishard.backends.torch import Extensions
from equishard.errors import EquishardError
from equishard.mesh import AXES
from equishard.plan import Plan
from equishard.quantization import FORMATS
from equishard.records import check_choice
from equishard.research.equivalence import flax_modules, oracle, own_model, quantized
from equishard.research.equivalence.cases import exact
from equishard.research.equivalence.harness import Harness
from equishard.research.equivalence.heads import HEADS
from equishard.research.equivalence.on_torch import Shard
from equishard.research.equivalence.optimizers import OPTIMIZERS
from equishard.research.equivalence.own_trial import STEPS, make_trial
from equishard.research.equivalence.report import TOLERANCE, Report
from equishard.research.equivalence.scaling import local_plan, row_length
from equishard.research.equivalence.trial import Loss, OfOutput, Trial
from equishard.research.ranks import RankFailure
from equishard.tables import format_table

_IMPORTABLE = (
    "The ranks import the model's classes and your functions. Define them at the top level of a file, and if that is "
    'the script itself, call verify under `if __name__ == "__main__":`.'
)


def verify(
    model: Any,
    plan: Plan,
    *,
    batch: Mapping[str, Any] | None = None,
    loss: Loss | None = None,
    optimizer: str = "adamw",
    full: bool = False,
    jax: bool = True,
    shard: Shard | None = None,
    harness: Harness | None = None,
    head: str | None = None,
    quantize: str | None = None,
    loss_fn: Callable[[Any, Any], Any] | None = None,
    extensions: Extensions | None = None,
    tolerance: float = TOLERANCE,
) -> Report:
    """Train for three steps in float64, unsharded and under `plan` on local CPU ranks, and compare the results.

    Args:
        model: a torch or flax module, of which a copy is checked at its own size; or a Hugging Face name or folder, of
            which only the config is read.
        plan: the plan to check. A large mesh is scaled down to one that uses the same axes.
        batch: a global batch. By default a transformers model gets random inputs for its head, with unequal
            numbers of labels on the ranks, and rows that are longer than each size in its config.
        loss: `loss(model, batch)`, as the plain script has it. Defaults to the model's own: the `loss` of
            its output, the one number in a tuple, or the output itself.
        optimizer: "sgd", "adamw", "adagrad", "adafactor" or "muon".
        full: keep the width and depth of a model given by name or folder. By default it is scaled down.
        jax: also run the JAX backend, if it supports the architecture and the plan.
        shard: a function that the ranks call instead of `backend.shard`.
        harness: a harness to use and leave open, which saves starting its processes again.
        head: a key of `HEADS`, such as "token-classification". Defaults to the head of the module, or of the config's
            `architectures`.
        quantize: "nf4", "fp4", "mxfp4" or "fp8", to give a model that is named random weights in that format.
            Defaults to the format of its config. A module is checked with the quantised weights that it has.
        loss_fn: `loss_fn(output, batch)`, in the place of `loss`. The ranks then train through `forward_backward`.
        extensions: what the ranks pass to `backend.shard`. Each rank gets a copy.
        tolerance: the largest relative error that counts as equal. Raise it for a method that loses precision.

    Example:
        assert verify(model, Plan(mesh=Mesh(sequence=2)), extensions=Extensions(attention=ring_attention))
    """
    is_flax = any(kind.__module__.startswith("flax.") for kind in type(model).__mro__)
    if not isinstance(plan, Plan) or not (is_flax or isinstance(model, nn.Module | str | os.PathLike)):
        raise EquishardError(
            f"verify takes a module, name or folder and a Plan, not {type(model).__name__} and {type(plan).__name__}."
        )
    check_choice("optimizer", optimizer, tuple(OPTIMIZERS))
    check_choice("head", head, (None, *HEADS))
    check_choice("quantize", quantize, (None,) if isinstance(model, nn.Module) else (None, *FORMATS))
    if (loss and loss_fn) or (shard and extensions):
        raise EquishardError("Give verify only one of `loss` and `loss_fn`, and only one of `shard` and `extensions`.")
    if not (isinstance(tolerance, int | float) and 0 < tolerance < math.inf):
        raise EquishardError(f"tolerance must be a positive number, not {tolerance!r}.")
    if batch is not None and not isinstance(batch, Mapping):
        raise EquishardError(f"`batch` must be a dict of tensors, not {type(batch).__name__}.")
    if is_flax:
        return flax_modules.verify(model, local_plan(plan, None), batch, loss, loss_fn, optimizer, tolerance, harness)
    if plan.microbatches and loss is not None:
        raise EquishardError(
            "Plan.microbatches is checked through forward_backward. Pass a `loss_fn(output, batch)` in the place of "
            "`loss`, or set microbatches=None."
        )
    if extensions is not None:
        shard, jax = functools.partial(backend.shard, extensions=extensions), False
    local = local_plan(plan, None)
    with torch.random.fork_rng([]), torch.enable_grad():
        ranks = local.mesh.size()
        if isinstance(model, nn.Module):
            ready, stored = own_model.from_module(model, ranks)
        else:
            stages = local.mesh.pipeline * (2 if local.schedule == "interleaved" else 1)
            ready = own_model.load(model, full, ranks, head, layers=stages + 1 if local.mesh.pipeline > 1 else 2)
            quantize = quantize or own_model.stored_format(model)
            stored = quantized.draw(ready, quantize, seed=0) if quantize else {}
        tokens, unreached = _tokens(ready, batch)
        local, given = local_plan(plan, tokens), loss_fn and OfOutput(loss_fn)
        trial, inputs = make_trial(ready, local, batch, given.of_model if given else loss, optimizer, head, tokens or 0)
        trial = dataclasses.replace(trial, quantized=stored)
        if given:
            trial = dataclasses.replace(trial, loss_fn=given.of_output, entry="forward_backward")
        try:
            pickle.dumps((trial.loss, shard, *map(type, ready.modules())))
        except (pickle.PicklingError, AttributeError) as error:
            raise EquishardError(f"{error}. {_IMPORTABLE}") from error
        running = harness or Harness()
        try:
            report = running.compare(trial, local, jax=jax, shard=shard, tolerance=tolerance)
        except RankFailure as failure:
            if re.search(r"pickle\.loads\(job\)|^Rank \d+ died", str(failure)):
                raise EquishardError(f"{str(failure).strip().splitlines()[-1]}\n{_IMPORTABLE}") from failure
            raise
        finally:
            if harness is None:
                running.close()
        _explain(report, trial)
    scaled = not (full or isinstance(model, nn.Module))
    report.notes = _notes(ready, plan, local, optimizer, tokens, inputs, scaled, len(stored))
    report.notes += [
        f"Not checked: the rows are shorter than its {key} of {size:,}." for key, size in unreached.items()
    ]
    return report


def _tokens(model: nn.Module, batch: Mapping[str, Any] | None) -> tuple[int | None, dict[str, int]]:
    """The length of the rows, and the config's windows that they do not pass."""
    config: Any = getattr(model, "config", None)
    settings = config.to_dict() if hasattr(config, "to_dict") else {}
    tokens, unreached = row_length(settings)
    if batch is None:
        return tokens, unreached
    rows = [batch["input_ids"]] if "input_ids" in batch else [x for x in batch.values() if getattr(x, "ndim", 0) > 1]
    return max((x.shape[1] for x in rows if len(getattr(x, "shape", ())) > 1), default=None), {}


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


def _notes(
    model: nn.Module,
    given: Plan,
    plan: Plan,
    optimizer: str,
    tokens: int | None,
    inputs: str,
    scaled: bool,
    packed: int,
) -> list[str]:
    size = sum(parameter.numel() for parameter in model.parameters())
    mesh = " × ".join(f"{axis} {plan.mesh.size(axis)}" for axis in AXES if plan.mesh.size(axis) > 1) or "one rank"
    lowered = any(plan.mesh.size(axis) < given.mesh.size(axis) for axis in AXES)
    rows = {
        "model": f"{type(model).__name__}, {'scaled down to ' * scaled}{size:,} parameters"
        + f", {packed} weights quantised" * bool(packed),
        "plan": f"{mesh}{f' (for your {given.mesh.size()} ranks)' * lowered}, ZeRO {plan.zero}"
        + f", experts over {plan.mesh.expert} ranks" * (plan.mesh.expert > 1)
        + (f", chunks of {plan.fpdt.chunk}" if plan.fpdt else "")
        + f", {plan.schedule}" * (plan.mesh.pipeline > 1)
        + (f", {plan.microbatches} micro-batches" if plan.microbatches else ""),
        "data": inputs,
        "run": f"{STEPS} steps of {optimizer}{f' on rows of {tokens} tokens' * bool(tokens)}, no dropout, "
        f"on the CPU in float64{f' (for your {given.precision})' * bool(given.precision)}",
    }
    return format_table(list(rows.items())).splitlines()
