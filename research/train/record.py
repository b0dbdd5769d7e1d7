"""run.json: the settings that a resume inherits, and what each start of the run used."""

import contextlib
import datetime
import importlib.metadata
import platform
import secrets
from collections.abc import Mapping
from typing import Any

from equishard import __version__
from equishard.plan import Plan
from equishard.research.train.job import MAY_CHANGE, MAY_CHANGE_ON_REWIND, Job, Options, Recipe, SavedRun, flag, show

_PACKAGES = ("torch", "triton", "transformers", "tokenizers", "peft", "numpy", "jax", "flax", "optax")
_DATA_PACKAGES = ("datasets", "pyarrow")


def versions() -> dict[str, str]:
    found = {"equishard": __version__, "python": platform.python_version()}
    for name in (*_PACKAGES, *_DATA_PACKAGES):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def run_record(
    job: Job, recipe: Recipe, plan: Plan, options: Options, step: int, used: Mapping[str, Any]
) -> dict[str, Any]:
    """The new contents of run.json.

    Args:
        job: this start.
        recipe: its merged recipe.
        plan: its plan, with the mesh resolved.
        options: its options, with the accumulation that a DeepSpeed config gave.
        step: the step that it starts after.
        used: its "devices", "model", "data" and "evaluation".
    """
    earlier = job.saved.record if job.saved else {}
    launches = list(earlier.get("launches", []))
    if job.saved and not launches:  # version 0.1 kept only the last plan
        launches.append({"backend": job.saved.backend, "plan": job.saved.plan.to_dict()})
    launch = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "first_step": step + 1,
        **{name: getattr(recipe, name) for name in ("steps", *MAY_CHANGE_ON_REWIND)},
        "backend": job.backend,
        "plan": plan.to_dict(),
        "accumulate": options.accumulate or 1,
        **used,
        "versions": versions(),
    }
    return {
        "id": earlier.get("id") or secrets.token_hex(8),
        "recipe": recipe.to_dict(),
        "plan": plan.to_dict(),
        "open_data_axis": job.plan.mesh.data is None,
        "backend": job.backend,
        "options": options.to_dict(),
        "launches": [*launches, launch],
    }


def changes(saved: SavedRun, record: Mapping[str, Any]) -> list[str]:
    """What differs between the last start and this one, as "name: old → new"."""

    def settings(run: Mapping[str, Any]) -> dict[str, Any]:
        launch = (run.get("launches") or [{}])[-1]
        plan = Plan.from_dict(run.get("plan", {})).to_dict()
        values = {flag(name): run["recipe"].get(name) for name in (*MAY_CHANGE, *MAY_CHANGE_ON_REWIND)}
        values |= {name: plan.get(name) for name in Plan.field_names()} | {"backend": run.get("backend")}
        if "options" in run:
            values |= {flag(name): run["options"].get(name) for name in Options.field_names() if name != "keep_through"}
        return values | dict(launch.get("versions", {}))

    before, now = settings(saved.record), settings(record)
    return [f"{name}: {show(was)} → {show(now[name])}" for name, was in before.items() if now.get(name, was) != was]
