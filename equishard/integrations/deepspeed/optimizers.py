"""The engine's optimizer and scheduler, from the script or from the config."""

import sys
from typing import Any

from torch import optim

from equishard.backends.torch.optim.adopt import adopt
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.runtime.state import Sharded
from equishard.deepspeed import DeepSpeedConfig
from equishard.deepspeed.schedules import Schedule
from equishard.errors import EquishardError

_DEFAULT_CLIPPING = 1.0  # DeepSpeed's


def build_optimizer(state: Sharded, config: DeepSpeedConfig, given: Any, parameters: Any) -> ShardedOptimizer | None:
    """None for an engine that only infers."""
    if given is None and config.optimizer is None:
        return None
    if not isinstance(given, optim.Optimizer):
        parameters = [p for p in state.model.parameters() if p.requires_grad] if parameters is None else parameters
        given = (
            given(parameters)
            if given
            else getattr(optim, str(config.optimizer))(parameters, **config.optimizer_settings)
        )
    optimizer = adopt(state.module_hooks, _as_torchs(given))
    optimizer.max_grad_norm = (_DEFAULT_CLIPPING if config.max_grad_norm is None else config.max_grad_norm) or None
    return optimizer


def _as_torchs(optimizer: Any) -> optim.Optimizer:
    """DeepSpeed's Adam kernels give way to ours. The two share their groups, so a scheduler goes on."""
    if type(optimizer).__name__ not in ("FusedAdam", "DeepSpeedCPUAdam"):
        return optimizer
    if not all(group["bias_correction"] for group in optimizer.param_groups):
        raise EquishardError("Adam without bias correction is not supported. Pass bias_correction=True.")
    decoupled = getattr(optimizer, "adam_w_mode", getattr(optimizer, "adamw_mode", True))
    return (optim.AdamW if decoupled else optim.Adam)(optimizer.param_groups)


def build_scheduler(optimizer: Any, config: DeepSpeedConfig, given: Any) -> Any:
    if given is not None:
        return given if hasattr(given, "step") else given(optimizer)
    return None if config.schedule is None or optimizer is None else ConfigScheduler(optimizer, config.schedule)


class ConfigScheduler:
    def __init__(self, optimizer: optim.Optimizer, schedule: Schedule) -> None:
        if schedule.params.get("total_num_steps", 0) is None:
            raise EquishardError(f"The config's {schedule.kind} needs a number as its total_num_steps.")
        self.optimizer = optimizer
        self.schedule = schedule
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self.load_state_dict({"last_batch_iteration": -1})

    def step(self) -> None:
        self.load_state_dict({"last_batch_iteration": self.last_batch_iteration + 1})

    def get_last_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    get_lr = get_last_lr

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.last_batch_iteration: int = state["last_batch_iteration"]
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = self.schedule.learning_rate(self.last_batch_iteration + 2, lr=rate, steps=sys.maxsize)
