"""A run's settings. The `Recipe` determines the result; the rest of the `Job` does not affect it."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from equishard.deepspeed.config import DeepSpeedConfig
from equishard.deepspeed.schedules import Schedule
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.quantization import FROM_BITSANDBYTES, bitsandbytes_settings
from equishard.records import Record, check_choice, check_integer

DECAYS = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1.0 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}
_ADAM = {"betas": [0.9, 0.999], "eps": 1e-8}
OPTIMIZERS: dict[str, dict[str, Any]] = {
    "AdamW": _ADAM,
    "Adam": _ADAM,
    "SGD": {"momentum": 0},
    "Adafactor": {},
    "Adagrad": {"eps": 1e-10},
    "RMSprop": {"eps": 1e-8, "momentum": 0},
}
"""Classes in torch.optim, each with the settings that flags can give it, and torch's defaults for those."""
OPTIMIZER_FLAGS = ("betas", "eps", "momentum")
TRACKERS = ("tensorboard", "wandb")
BUILTIN_LR = 1e-3
MAX_BATCH_TOKENS, MAX_BATCH_ROWS = 2**27, 2**20
"""Every rank holds the tokens of a whole step."""

MAY_CHANGE = ("steps", "epochs", "model", "tokenizer", "data", "columns", "split", "subset")
"""Fields that a resume may change. Checksums show whether the model and the data are still the same."""
MAY_CHANGE_ON_REWIND = ("lr", "max_grad_norm")
"""Fields that may also change with --resume-from, so that a run can go on after it has diverged."""


@dataclass(frozen=True, kw_only=True)
class Recipe(Record):
    """The fields are the flags of `equishard train`, but for these.

    Attributes:
        steps: with `epochs`, it is counted from the data.
        optimizer_settings: the optimizer's arguments besides `lr` and `weight_decay`.
        schedule: the fields of a DeepSpeed `Schedule`, which takes the place of `decay`.
    """

    model: str | None = None
    tokenizer: str | None = None
    data: str | None = None
    columns: Mapping[str, str] | None = None
    split: str | None = None
    subset: str | None = None
    steps: int = 100
    epochs: int | None = None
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
    lora_alpha: float | None = None
    lora_targets: Sequence[str] | None = None
    quantize: str | None = None
    dropout: bool = False
    optimizer: str = "AdamW"
    optimizer_settings: Mapping[str, Any] = field(default_factory=dict)
    schedule: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        for name, least in ("steps", 1), ("seq_len", 2), ("batch", 1), ("seed", 0), ("warmup", 0):
            check_integer(name, getattr(self, name), least)
        check_choice("decay", self.decay, list(DECAYS))
        check_choice("optimizer", self.optimizer, list(OPTIMIZERS))
        if self.batch > MAX_BATCH_ROWS or self.batch * self.seq_len > MAX_BATCH_TOKENS:
            raise EquishardError(
                f"--batch {self.batch} × --seq-len {self.seq_len} is too large: a step may have at most "
                f"{MAX_BATCH_ROWS:,} rows and {MAX_BATCH_TOKENS:,} tokens. --batch counts rows, not tokens."
            )
        if not self.lora and (self.lora_alpha or self.lora_targets):
            raise EquishardError(f"--lora-{'alpha' if self.lora_alpha else 'targets'} needs --lora.")
        check_choice("quantize", self.quantize, [None, *FROM_BITSANDBYTES])
        if self.quantize and not self.lora:
            raise EquishardError(f"Weights in {self.quantize} cannot be trained. Add --lora, or leave out --quantize.")

    @property
    def quantization_config(self) -> dict[str, Any] | None:
        return bitsandbytes_settings(self.quantize) if self.quantize else None

    def settings(self) -> dict[str, Any]:
        """Every setting by name, with defaults filled in and the optimizer's among them, for comparing two."""
        values = json.loads(json.dumps(dataclasses.asdict(self)))
        values["lora_alpha"] = self.lora and (self.lora_alpha or 2 * self.lora)
        values["lora_targets"] = self.lora_targets and sorted(self.lora_targets)
        of_optimizer = OPTIMIZERS[self.optimizer] | values.pop("optimizer_settings")
        return values | of_optimizer

    @property
    def follows_lr(self) -> bool:
        """False if a DeepSpeed scheduler sets the rate by itself."""
        return not self.schedule or _has_effect(Schedule(**self.schedule))["lr"]

    def learning_rate(self, step: int) -> float:
        """The rate of `step`, from 1. It reaches `lr` at step `warmup`, and would reach 0 one step after the last."""
        if self.schedule:
            return Schedule(**self.schedule).learning_rate(step, lr=self.lr, steps=self.steps, warmup=self.warmup)
        if step <= self.warmup:
            return self.lr * step / self.warmup
        return self.lr * DECAYS[self.decay]((step - 1 - self.warmup) / (self.steps - self.warmup))


@dataclass(frozen=True, kw_only=True)
class Options(Record):
    """The flags that a resume inherits, besides the recipe's and the plan's.

    Attributes:
        keep_through: checkpoints up to this step are never pruned, because the run's own --keep is not known.
    """

    accumulate: int | None = None
    skip_broken: bool = False
    eval_data: str | None = None
    eval_split: str | None = None
    eval_every: int | None = None
    save_every: int | None = None
    keep: int = 3
    keep_through: int | None = None
    export: bool = True
    report_to: Sequence[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        for name in ("accumulate", "eval_every", "save_every", "keep", "keep_through"):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), 1)
        for name in self.report_to:
            check_choice("--report-to", name, TRACKERS)
        if self.eval_every and not (self.eval_data or self.eval_split):
            raise EquishardError("--eval-every needs --eval-data or --eval-split.")


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    """What run.json says. `record` is the whole file."""

    recipe: Recipe
    plan: Plan
    backend: str
    options: Options
    record: Mapping[str, Any]


def flag(name: str) -> str:
    """How a message names a setting."""
    known = name in (*Recipe.field_names(), *Options.field_names(), *OPTIMIZER_FLAGS) and name != "schedule"
    return f"--{name.replace('_', '-')}" if known else f"the {name}"


def show(value: object) -> str:
    """How a message shows a setting's value."""
    if isinstance(value, Mapping) and value:
        return ",".join(f"{key}={item}" for key, item in value.items())
    if isinstance(value, list | tuple) and value:
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return "on" if value else "off"
    return "none" if value in (None, [], {}, ()) else str(value)


@dataclass(frozen=True, kw_only=True)
class Job:
    """One start of `equishard train`.

    Attributes:
        given: the fields of the recipe, and the `OPTIMIZER_FLAGS`, that flags set.
        saved: the run that is resumed. Its settings are already merged into `plan`, `backend` and `options`.
        inherits_mesh: the plan's mesh is the saved run's, and gives way if it does not fit the ranks at hand.
        chooses_plan: the plan gives only the precision and the number of ranks. The fastest that fits takes its place.
        resume_from: a step or a checkpoint's folder, instead of the newest checkpoint.
    """

    plan: Plan
    given: Mapping[str, Any]
    deepspeed: DeepSpeedConfig | None
    backend: str
    options: Options
    out: Path | None
    saved: SavedRun | None = None
    inherits_mesh: bool = False
    resume_from: int | Path | None = None
    allow_changed_data: bool = False
    chooses_plan: bool = False

    def recipe(self, data_ranks: int) -> Recipe:
        """Merge the settings. Flags override the DeepSpeed config, which overrides the defaults or the saved run."""
        saved = self.saved.recipe if self.saved else None
        base = saved or Recipe(lr=Recipe.lr if "model" in self.given else BUILTIN_LR)
        config = self._from_deepspeed(data_ranks, saved)
        asked = json.loads(json.dumps(config | dict(self.given)))
        kind = asked.get("optimizer", base.optimizer)
        if config.get("optimizer", kind) != kind:
            del asked["optimizer_settings"]
        if flags := {name: asked.pop(name) for name in OPTIMIZER_FLAGS if name in asked}:
            if odd := [name for name in flags if name not in OPTIMIZERS[kind]]:
                raise EquishardError(f"{kind} has no --{odd[0]}. Leave it out, or choose another --optimizer.")
            asked["optimizer_settings"] = {**asked.get("optimizer_settings", base.optimizer_settings), **flags}
        if "steps" in asked:
            asked["epochs"] = None
        if saved and "data" in asked and (data := Path(asked["data"])).exists():  # it may have been downloaded
            asked = {"subset": None} | ({"split": None} if data.is_file() else {}) | asked
        recipe = dataclasses.replace(base, **asked)
        if saved:
            self._check_unchanged(saved, recipe)
        return recipe

    def _check_unchanged(self, saved: Recipe, recipe: Recipe) -> None:
        before, now = saved.settings(), recipe.settings()
        for name in dict.fromkeys((*before, *now)):
            was, value = before.get(name), now.get(name)
            builtin_replaced = name == "model" and was is None
            if was == value or (name in MAY_CHANGE and not builtin_replaced):
                continue
            remedy = "Resume it unchanged, or start a new run."
            if name in MAY_CHANGE_ON_REWIND and (name != "lr" or recipe.follows_lr):
                if self.resume_from is not None:
                    continue
                remedy = "Resume it unchanged, or change it from a checkpoint on by adding --resume-from STEP."
            raise EquishardError(f"This run was started with {flag(name)} {show(was)}, not {show(value)}. {remedy}")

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

    def micro_steps(self, batch: int, data_ranks: int, default: int = 1) -> int:
        """The number of micro-batches per step. `default` applies if neither a flag nor a config gives one."""
        rows, config = -(-batch // data_ranks), self.deepspeed
        if self.options.accumulate is None and config:
            return -(-rows // config.micro_batch) if config.micro_batch else min(config.accumulation or default, rows)
        return min(self.options.accumulate or default, rows)


def _has_effect(schedule: Schedule) -> dict[str, bool]:
    """For --lr and --warmup, whether the scheduler reads them."""
    open_keys = {key for key, value in schedule.params.items() if value is None}
    return {
        "lr": schedule.kind == "WarmupCosineLR" or "warmup_max_lr" in open_keys,
        "warmup": "warmup_num_steps" in open_keys,
    }


def _check_schedule_flags(schedule: Schedule, given: Mapping[str, Any]) -> None:
    """Refuse a flag that would have no effect because the config's scheduler overrides it."""
    has_effect = _has_effect(schedule)
    for name in has_effect.keys() & given.keys():
        if not has_effect[name]:
            raise EquishardError(
                f"--{name} would have no effect: the config's {schedule.kind} scheduler sets it. "
                f'Leave --{name} out, write "auto" in the config, or replace the scheduler with --decay.'
            )
