"""DeepSpeed's learning-rate schedules, as functions of the step.

DeepSpeed steps its scheduler after the optimizer and counts from −1, so training step 1 has `count` −1.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from equishard.deepspeed.keys import Section
from equishard.errors import EquishardError

_WARMUP = {"warmup_num_steps": 1000, "warmup_type": "log"}
_REQUIRED = object()
DEFAULTS: dict[str, dict[str, Any]] = {
    "WarmupLR": _WARMUP | {"warmup_min_lr": 0.0, "warmup_max_lr": None},
    "WarmupDecayLR": _WARMUP | {"warmup_min_lr": 0.0, "warmup_max_lr": 0.001, "total_num_steps": None},
    "WarmupCosineLR": _WARMUP | {"warmup_min_ratio": 0.0, "cos_min_ratio": 0.0001, "total_num_steps": None},
    "LRRangeTest": {
        "lr_range_test_min_lr": 0.001,
        "lr_range_test_step_size": 2000,
        "lr_range_test_step_rate": 1.0,
        "lr_range_test_staircase": False,
    },
    "OneCycle": {
        "cycle_min_lr": _REQUIRED,
        "cycle_max_lr": _REQUIRED,
        "cycle_first_step_size": 2000,
        "cycle_second_step_size": None,
        "cycle_first_stair_count": 0,
        "cycle_second_stair_count": None,
        "decay_lr_rate": 0.0,
        "decay_step_size": 0,
    },
}
"""DeepSpeed's defaults. None means that the value comes from the run's own settings."""
_FROM_THE_RUN = ("warmup_num_steps", "warmup_max_lr")
_POSITIVE = ("lr_range_test_step_size", "cycle_first_step_size", "cycle_second_step_size")


@dataclass(frozen=True)
class Schedule:
    """One of `DEFAULTS`, with its parameters."""

    kind: str
    params: Mapping[str, Any]

    def learning_rate(self, step: int, *, lr: float, steps: int, warmup: int = 0) -> float:
        """The rate of training step `step`, from 1. The run's `lr`, `steps` and `warmup` stand in for "auto"."""
        run = {"warmup_max_lr": lr, "total_num_steps": steps, "warmup_num_steps": warmup}
        p = run | {key: value for key, value in self.params.items() if value is not None}
        count = step - 2
        if self.kind == "LRRangeTest":
            interval = (count + 1) / p["lr_range_test_step_size"]
            interval = math.floor(interval) if p["lr_range_test_staircase"] else interval
            return p["lr_range_test_min_lr"] * (1 + p["lr_range_test_step_rate"] * interval)
        if self.kind == "OneCycle":
            return _one_cycle(count, p)
        rise, total = max(2, p["warmup_num_steps"]), p["total_num_steps"]
        if count < 0:
            return p.get("warmup_min_lr", 0.0)
        if count < rise:
            height = 1.0 / math.log(rise) * math.log(count + 1) if p["warmup_type"] == "log" else count / rise
            floor = p.get("warmup_min_ratio")
        elif self.kind == "WarmupCosineLR":
            height = (1 + math.cos(math.pi * min(1.0, (count - rise + 1) / max(1, total - rise)))) / 2
            floor = p["cos_min_ratio"]
        else:
            height = max(0.0, (total - count) / max(1, total - rise)) if self.kind == "WarmupDecayLR" else 1.0
            floor = None
        if floor is not None:  # the cosine schedule scales the optimizer's rate
            return lr * (floor + height * (1.0 - floor))
        return p["warmup_min_lr"] + (p["warmup_max_lr"] - p["warmup_min_lr"]) * height


def _one_cycle(count: int, p: Mapping[str, Any]) -> float:
    up = p["cycle_first_step_size"]
    down, low = p.get("cycle_second_step_size", up), p["cycle_min_lr"]
    if count >= up + down:
        intervals = (count + 1 - up - down) / p["decay_step_size"] if p["decay_step_size"] else 0
        return low / (1 + p["decay_lr_rate"] * intervals)
    place, stairs = (count + 1) % (up + down), p["cycle_first_stair_count"]
    if place > up:
        place, up, stairs = up + down - place, down, p.get("cycle_second_stair_count", stairs)
    height = math.floor(place * stairs / up) / stairs if stairs else place / up
    return low + (p["cycle_max_lr"] - low) * height


def read_schedule(scheduler: Section) -> Schedule | None:
    kind, params = scheduler.choice("type", {name: name for name in DEFAULTS}), scheduler.section("params")
    if kind is None:
        if params.table:
            raise EquishardError(f"scheduler has params but no type. Choose from: {', '.join(DEFAULTS)}.")
        return None
    values = {}
    for key, default in DEFAULTS[kind].items():
        if key == "warmup_type":
            value = params.choice(key, {"log": "log", "linear": "linear"})
        else:
            value = params.flag(key) if isinstance(default, bool) else params.number(key, int(key in _POSITIVE))
        if value is None and default is _REQUIRED:
            raise params.wrong(key, "a number")
        values[key] = default if value is None and not (key in _FROM_THE_RUN and key in params.table) else value
    if params.number("last_batch_iteration", -1) not in (None, -1):
        raise params.wrong("last_batch_iteration", "-1 (a resumed run knows its step)")
    if kind == "OneCycle":
        if params.flag("cycle_momentum") is not False:
            raise EquishardError(
                'OneCycle also cycles the momentum, which is not supported. Set "cycle_momentum": false.'
            )
        for key in ("cycle_min_mom", "cycle_max_mom", "decay_mom_rate"):
            params.skip(key)
    return Schedule(kind, values)
