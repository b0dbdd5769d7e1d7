"""`--plan FILE`: a plan in TOML or JSON, or a DeepSpeed config."""

import difflib
import os
from typing import NamedTuple

from equishard.deepspeed.config import DeepSpeedConfig, read_config
from equishard.deepspeed.keys import TOP_LEVEL
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.settings_file import read_settings

__all__ = ["PlanFile", "read_plan_file"]


class PlanFile(NamedTuple):
    """The contents of a plan file.

    Args:
        plan: the sharding settings.
        deepspeed: all settings of the file if it is a DeepSpeed config, otherwise None.
    """

    plan: Plan
    deepspeed: DeepSpeedConfig | None


def read_plan_file(path: str | os.PathLike[str]) -> PlanFile:
    """Read a plan or a DeepSpeed config. The file's keys decide which of the two it is.

    Args:
        path: a TOML or JSON file.
    """
    settings = read_settings(path)
    fields = Plan.field_names()
    nearest = {near for key in settings for near in difflib.get_close_matches(key, [*fields, *TOP_LEVEL], 1, 0.8)}
    try:
        if nearest.difference(fields).isdisjoint(TOP_LEVEL):  # both have "compile"
            return PlanFile(Plan.from_dict(settings), None)
        config = read_config(settings)
    except EquishardError as error:
        raise EquishardError(f"{path}: {error}") from None
    return PlanFile(config.plan, config)
