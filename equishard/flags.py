"""Writes a plan as command-line flags, for messages that recommend one. `cli/plan_flags.py` parses them."""

from collections.abc import Mapping
from typing import Any

from equishard.plan import FPDT, Plan

PLAN_FLAGS = {name: name.replace("_", "-") for name in Plan.field_names() if name != "fpdt"}
"""Maps each field of `Plan` to its flag."""
FPDT_FLAGS = {name: name.replace("_", "-") for name in FPDT.field_names()} | {"offload": "chunk-offload"}
"""Maps each field of `FPDT` to its flag."""


def _flags(values: Mapping[str, Any], defaults: Mapping[str, Any], names: Mapping[str, str]) -> list[str]:
    flags = []
    for field, name in names.items():
        value, default = values.get(field), defaults.get(field)
        if isinstance(value, dict):
            changed = [f"{key}={item}" for key, item in value.items() if item != (default or {}).get(key)]
            flags += [f"--{name}", ",".join(changed)] if changed else []
        elif value != default:
            flags += (
                [f"--{name}" if value else f"--no-{name}"] if isinstance(value, bool) else [f"--{name}", str(value)]
            )
    return flags


def plan_flags(plan: Plan) -> list[str]:
    """Return the fewest flags that give `plan`. `shlex.join` turns them into a command line.

    Args:
        plan: the plan to describe. Fields at their defaults get no flag.
    """
    flags = _flags(plan.to_dict(), Plan().to_dict(), PLAN_FLAGS)
    if plan.fpdt:
        flags += _flags(plan.fpdt.to_dict(), FPDT().to_dict() | {"chunk": None}, FPDT_FLAGS)
    return flags
