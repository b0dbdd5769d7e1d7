"""A run's settings. The `Recipe` determines the result; the rest of the `Job` does not affect it."""

import dataclasses
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from equishard.deepspeed.config import DeepSpeedConfig
from equishard.deepspeed_settings.schedules import Schedule
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.records import Record

DECAYS = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
BUILTIN_LR = 1e-3
_MAY_CHANGE = ("steps", "data")  # on resuming; the data position has a checksum of its own
_DEEPSPEED_ONLY = ("optimizer", "optimizer_settings", "schedule")


@dataclass(frozen=True, kw_only=True)
class Recipe(Record):
    """The fields are the flags of `equishard train`, but for three that only a DeepSpeed config sets.

    Attributes:
        optimizer: the name of a class in torch.optim.
        optimizer_settings: its arguments besides `lr` and `weight_decay`.
        schedule: the fields of a DeepSpeed `Schedule`, which takes the place of `decay`.
    """

    model: str | None = None
    tokenizer: str | None = None
    data: str | None = None
    steps: int = 100
    seq_len: int = 256
    batch: int = 4
    seed: int = 0
    shuffle: bool = False
    lr: float = 1e-4
    warmup: int = 0
    decay: str = "constant"
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0
    lora: int | None = None
    dropout: bool = False
    optimizer: str = "AdamW"
    optimizer_settings: Mapping[str, Any] = field(default_factory=dict)
    schedule: Mapping[str, Any] | None = None

    def learning_rate(self, step: int) -> float:
        """The rate of `step`, from 1. It reaches `lr` at step `warmup`, and would reach 0 one step after the last."""
        if self.schedule:
            return Schedule(**self.schedule).learning_rate(step, lr=self.lr, steps=self.steps, warmup=self.warmup)
        if step <= self.warmup:
            return self.lr * step / self.warmup
        return self.lr * DECAYS[self.decay]((step - 1 - self.warmup) / (self.steps - self.warmup))


@dataclass(frozen=True, kw_only=True)
class Job:
    """`given` holds the fields of the recipe that flags set. The other fields are flags too."""

    plan: Plan
    given: Mapping[str, Any]
    deepspeed: DeepSpeedConfig | None
    backend: str
    accumulate: int | None
    eval_data: Path | None
    eval_every: int | None
    out: Path | None
    resume: bool
    save_every: int | None
    keep: int
    export: bool

    def recipe(self, data_ranks: int, saved: Recipe | None = None) -> Recipe:
        """Merge the settings. Flags override the DeepSpeed config, which overrides the defaults or the `saved` run."""
        asked = json.loads(json.dumps(self._from_deepspeed(data_ranks, saved) | dict(self.given)))
        if saved is None:
            return Recipe.from_dict(({} if "model" in asked else {"lr": BUILTIN_LR}) | asked)
        for name, value in asked.items():
            if name not in _MAY_CHANGE and value != (was := getattr(saved, name)):
                setting = f"the {name}" if name in _DEEPSPEED_ONLY else f"--{name.replace('_', '-')}"
                raise EquishardError(
                    f"This run was started with {setting} {was}, not {value}. Resume it unchanged, or start a new run."
                )
        return dataclasses.replace(saved, **asked)

    def _from_deepspeed(self, data_ranks: int, saved: Recipe | None) -> dict[str, Any]:
        if not (config := self.deepspeed):
            return {}
        settings = dict(config.optimizer_settings)
        values = {name: settings.pop(name, None) for name in ("lr", "weight_decay")}
        values |= {"max_grad_norm": config.max_grad_norm, "optimizer": config.optimizer}
        if config.optimizer:
            values["optimizer_settings"] = settings
        if config.schedule and "decay" not in self.given:
            values["schedule"] = dataclasses.asdict(config.schedule)
            _check_schedule_flags(config.schedule, self.given)
        # A batch that follows from the number of ranks must not change when a run resumes on other ranks.
        if "batch" not in self.given and (config.global_batch or (config.micro_batch and not saved)):
            values["batch"] = config.batches(data_ranks, Recipe.batch)[0]
        return {name: value for name, value in values.items() if value is not None}

    def micro_steps(self, batch: int, data_ranks: int) -> int:
        """The number of micro-batches per step."""
        rows, config = -(-batch // data_ranks), self.deepspeed
        if self.accumulate is None and config:
            return -(-rows // config.micro_batch) if config.micro_batch else min(config.accumulation or 1, rows)
        return min(self.accumulate or 1, rows)


def _check_schedule_flags(schedule: Schedule, given: Mapping[str, Any]) -> None:
    """Refuse a flag that would have no effect because the config's scheduler overrides it."""
    open_keys = {key for key, value in schedule.params.items() if value is None}
    has_effect = {
        "lr": schedule.kind == "WarmupCosineLR" or "warmup_max_lr" in open_keys,
        "warmup": "warmup_num_steps" in open_keys,
    }
    for name in has_effect.keys() & given.keys():
        if not has_effect[name]:
            raise EquishardError(
                f"--{name} would have no effect: the config's {schedule.kind} scheduler sets it. "
                f'Leave --{name} out, write "auto" in the config, or replace the scheduler with --decay.'
            )
