"""Warns of a run that is unlikely to fit in memory, and suggests a plan after an out-of-memory error."""

import contextlib
import dataclasses
import resource
import shlex
import sys
from collections.abc import Iterator

from equishard.cost import Architecture, Prediction, Workload, predict, rank_plans
from equishard.cost.inputs import USABLE
from equishard.cost.words import need
from equishard.errors import EquishardError
from equishard.flags import plan_flags
from equishard.plan import Plan
from equishard.research.train import report
from equishard.research.train.engine import Engine
from equishard.research.train.job import Recipe
from equishard.research.train.source import Source

_OPTIMIZER_MOMENTS = {"Adam": 2, "AdamW": 2, "Adagrad": 1, "RMSprop": 1}
_RETRY_MEMORY_FRACTION = 0.8  # a suggested plan needs at most this share of the memory of the plan that ran out


def peak_resident() -> int:
    """The most bytes of host memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


@contextlib.contextmanager
def watch_memory(engine: Engine, source: Source, recipe: Recipe, plan: Plan, rows: int) -> Iterator[None]:
    """Wrap loading and training. `rows` is the micro-batch size of one rank, and `plan`'s mesh is resolved."""
    model, cost = _predict_cost(engine, source, recipe, plan, rows) or (None, None)
    if model and cost and not cost.fits and not engine.rank:
        report.print_message(
            f"Warning: this run is unlikely to fit: a rank needs {need(cost)}. {_advice(model, cost, False)}"
        )
    try:
        yield
    except Exception as error:
        if not (isinstance(error, MemoryError) or engine.process.is_out_of_memory(error)):
            raise
        advice = _advice(model, cost, True) if model and cost else f"Try {' or '.join(_remedies(recipe, plan, rows))}."
        raise EquishardError(
            f"Out of memory with {rows} × {recipe.seq_len} tokens in a forward pass. {advice}"
        ) from error


def _predict_cost(
    engine: Engine, source: Source, recipe: Recipe, plan: Plan, rows: int
) -> tuple[Architecture, Prediction] | None:
    """Return None if the cost model does not cover this backend, model or plan. Unknown costs count as zero."""
    if (hardware := engine.process.hardware()) is None:
        return None
    workload = Workload(
        seq_len=recipe.seq_len,
        batch=recipe.batch,
        accumulate=-(-recipe.batch // (rows * plan.mesh.size("replica", "data"))),
        frozen=bool(recipe.lora),
        moments=_OPTIMIZER_MOMENTS.get(recipe.optimizer, 0),
    )
    try:
        model = Architecture.from_config({"quantization_config": recipe.quantization_config} | source.config.to_dict())
        return model, predict(model, plan, workload, hardware, rank=None)
    except EquishardError:
        return None


def _advice(model: Architecture, cost: Prediction, ran_out: bool) -> str:
    hardware = cost.hardware
    if ran_out and hardware.memory:
        used = cost.peak + (sum(cost.host.values()) if hardware.kind == "cpu" else 0)
        hardware = dataclasses.replace(
            hardware, memory=min(hardware.memory, round(_RETRY_MEMORY_FRACTION * used / USABLE))
        )
    # The data may pack documents, so the advice leaves room for their masks.
    found = rank_plans(model, dataclasses.replace(cost.workload, accumulate=1, masked=True), hardware, cost.plan)
    if not found:
        return "No other plan is predicted to fit. Use more devices, a shorter --seq-len, or --offload optimizer=disk."
    flags = shlex.join([*plan_flags(found[0].plan), "--accumulate", str(found[0].passes)])
    return (
        "This plan is predicted to fit, and gives the same result; with --resume, add --reset-plan, and "
        f"use it in place of yours: {flags}"
    )


def _remedies(recipe: Recipe, plan: Plan, rows: int) -> list[str]:
    """The flags that lower memory and keep the result."""
    options = {
        "a larger --accumulate": rows > 1,
        f"--chunk {max(min(plan.fpdt.chunk if plan.fpdt else recipe.seq_len, 32768) // 2, 1)}": True,
        "--zero 3": plan.zero < 3 and plan.mesh.size("data", "sequence") > 1,
        "--offload optimizer=cpu": not plan.offload.optimizer,
    }
    return [flag for flag, helps in options.items() if helps]
