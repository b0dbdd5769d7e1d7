"""The settings that a resume takes from run.json when no flag gives them."""

import dataclasses
import importlib.util
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from equishard.checkpoint.files import read_json
from equishard.errors import EquishardError
from equishard.mesh import Mesh
from equishard.plan import Offload, Plan
from equishard.records import check_choice
from equishard.research.train.folder import RunFolder
from equishard.research.train.job import Options, Recipe, SavedRun
from equishard.research.train.local import under_launcher


def read_run(path: Path) -> SavedRun:
    folder = RunFolder(path)
    if not folder.record.is_file():
        raise EquishardError(f"{path} holds no run to resume. Check --out, or leave out --resume.")
    record = read_json(folder.record)
    try:
        if "options" in record:
            options = Options.from_dict(record["options"])
        else:  # version 0.1 did not record --keep
            options = Options(keep_through=max(folder.saved_steps(), default=None))
        check_choice("backend", backend := record.get("backend", "torch"), ("torch", "jax"))
        recipe, plan = Recipe.from_dict(record.get("recipe", "none")), Plan.from_dict(record.get("plan", {}))
        recipe.settings()
        if not all(isinstance(launch, dict) for launch in record.get("launches", [])):
            raise TypeError('"launches" must be a list of objects.')
    except (EquishardError, TypeError, ValueError) as error:
        raise EquishardError(f"{folder.record} is damaged: {error} Undo the change, or restore it.") from None
    return SavedRun(recipe=recipe, plan=plan, backend=backend, options=options, record=record)


def inherit_backend(saved: SavedRun) -> str:
    """The saved run's backend, if it can run here."""
    can_run_jax = importlib.util.find_spec("jax") is not None and not under_launcher()
    return "jax" if saved.backend == "jax" and can_run_jax else "torch"


def inherit_plan(saved: SavedRun, backend: str, zero: int | None, precision: str | None, new_mesh: bool) -> Plan:
    """The saved plan, without the settings that the new backend, stage or precision would refuse."""
    plan = saved.plan
    changes: dict[str, Any] = {}
    if new_mesh:
        changes |= {"mesh": Mesh()}
    elif saved.record.get("open_data_axis"):
        changes |= {"mesh": dataclasses.replace(plan.mesh, data=None)}
    if zero not in (None, 3):
        changes |= {"offload": dataclasses.replace(plan.offload, parameters=None)}
    if precision not in (None, plan.precision):
        changes |= {"reduce_dtype": None}
    if backend == "jax":
        changes |= {"offload": Offload(), "sequence_split": False, "tensor_rules": None, "hierarchical_gather": False}
        changes |= {"fpdt": plan.fpdt and dataclasses.replace(plan.fpdt, device_budget=None, host_budget=None)}
    return dataclasses.replace(plan, **changes)


def inherit_options(saved: SavedRun, given: Mapping[str, Any]) -> Options:
    implied: dict[str, Any] = {"keep_through": None} if "keep" in given else {}
    if (data := given.get("eval_data")) and Path(data).is_file():
        implied["eval_split"] = None
    return dataclasses.replace(saved.options, **(implied | dict(given)))
