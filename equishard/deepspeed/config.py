"""A DeepSpeed config as a plan and training settings."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from equishard.deepspeed.reader import open_config, translate
from equishard.deepspeed.schedules import Schedule
from equishard.errors import EquishardError
from equishard.plan import Plan


@dataclass(frozen=True, kw_only=True)
class DeepSpeedConfig:
    """The settings of a DeepSpeed config. None, or a missing optimizer setting, means our default.

    Args:
        plan: the sharding settings.
        ignored: the keys that have no effect here, so that they can be shown to the user.
        global_batch: train_batch_size.
        micro_batch: train_micro_batch_size_per_gpu.
        accumulation: gradient_accumulation_steps.
        max_grad_norm: gradient_clipping. 0 turns clipping off.
        optimizer: the name of a class in torch.optim.
        optimizer_settings: its keyword arguments, with DeepSpeed's defaults where they differ from torch's.
        schedule: the learning rate as a function of the step.
    """

    plan: Plan
    ignored: tuple[str, ...]
    global_batch: int | None
    micro_batch: int | None
    accumulation: int | None
    max_grad_norm: float | None
    optimizer: str | None
    optimizer_settings: Mapping[str, Any]
    schedule: Schedule | None

    def batches(self, ranks: int, default: int) -> tuple[int, int]:
        """Return the global batch size and the micro-batch size of one rank.

        Args:
            ranks: the number of data-parallel ranks (replica × data).
            default: the global batch size to use if the config gives neither size.
        """
        steps = self.accumulation or 1
        if self.global_batch is None and self.micro_batch is None:
            micro = -(-default // (ranks * steps))
            return micro * ranks * steps, micro
        micro = self.micro_batch or (self.global_batch or 0) // (ranks * steps)
        total = self.global_batch or micro * ranks * steps
        if not micro or total % (micro * ranks) or (self.accumulation and total != micro * ranks * steps):
            raise EquishardError(
                f"train_batch_size ({total}) must be train_micro_batch_size_per_gpu ({self.micro_batch or 'auto'}) × "
                f"gradient_accumulation_steps ({self.accumulation or 'auto'}) × the data ranks ({ranks}). "
                'Change one of them, or set it to "auto".'
            )
        return total, micro


def read_config(path_or_dict: str | os.PathLike[str] | Mapping[str, Any], ranks: int | None = None) -> DeepSpeedConfig:
    """Read a DeepSpeed config. Settings that would make the result differ from DeepSpeed's are refused.

    Args:
        path_or_dict: the config file, or its contents.
        ranks: the number of ranks, which MiCS fills with replicas. Defaults to the launcher's WORLD_SIZE; without
            that variable there is one replica.
    """
    with open_config(path_or_dict) as table:
        settings = translate(table, Plan.field_names(), ranks)
        return DeepSpeedConfig(plan=Plan.from_dict(settings.plan), **settings.training)
