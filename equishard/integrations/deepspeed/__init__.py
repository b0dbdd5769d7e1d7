"""DeepSpeed's `initialize`, on a plan. `from equishard.integrations import deepspeed` replaces `import deepspeed`."""

import argparse
import dataclasses
from typing import Any

from torch import nn

from equishard.backends.torch.comm import launch
from equishard.deepspeed import read_config
from equishard.errors import EquishardError
from equishard.integrations import ranks
from equishard.integrations.deepspeed.engine import Engine
from equishard.integrations.deepspeed.pipe import LayerSpec, PipelineModule
from equishard.plan import Plan

__all__ = ["Engine", "LayerSpec", "PipelineModule", "add_config_arguments", "init_distributed", "initialize"]


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    *,
    collate_fn: Any = None,
    config: Any = None,
    config_params: Any = None,
    dist_init_required: bool | None = None,
    plan: Plan | None = None,
) -> tuple[Engine, Any, Any, Any]:
    """Shard `model` as a DeepSpeed config says. Returns the engine, the optimizer, the loader and the scheduler.

    Args:
        args: its `deepspeed_config` names the config, if `config` does not.
        model: any module.
        optimizer: an optimizer, or a function from the parameters to one. It takes the place of the config's.
        model_parameters: the parameters or groups to train. By default, all that are trainable.
        training_data: a data set. The loader's batches are parts of the global micro-batch.
        lr_scheduler: a scheduler, or a function from the optimizer to one. It takes the place of the config's.
        collate_fn: for the loader.
        config, config_params: a DeepSpeed config, as a path or a dict.
        dist_init_required: unused. The ranks are started if they are not yet.
        plan: takes the place of the config's sharding, so that it can use what DeepSpeed lacks.

    Example:
        engine, optimizer, loader, _ = deepspeed.initialize(model=model, training_data=data, config="ds.json")
    """
    source = next(
        (one for one in (config, config_params, getattr(args, "deepspeed_config", None)) if one is not None), None
    )
    if source is None or not isinstance(model, nn.Module):
        raise EquishardError("initialize needs a model and a config, as in initialize(model=model, config=path).")
    if type(model).__module__.startswith("deepspeed."):
        raise EquishardError(
            f"DeepSpeed's {type(model).__name__} has already split its layers. Use the PipelineModule of "
            "equishard.integrations.deepspeed, or pass the plain model."
        )
    if plan is not None:
        ranks.check_plan(plan)
    everyone = ranks.start_ranks(plan or Plan())
    settings = read_config(source, everyone.all.size)
    if plan is not None:
        plan = dataclasses.replace(plan, precision=plan.precision or settings.plan.precision)
    elif isinstance(model, PipelineModule):
        plan = model.plan(settings.plan)
    settings = dataclasses.replace(settings, plan=plan or settings.plan)
    engine = Engine(model, settings, optimizer, model_parameters, lr_scheduler, collate_fn)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


def init_distributed(*_: Any, **__: Any) -> None:
    """Start torch.distributed from the launcher's environment. The backend follows from the device.

    Example:
        deepspeed.init_distributed()
    """
    launch.start(Plan().timeout)


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Add the flags that DeepSpeed's scripts take.

    Args:
        parser: the script's parser.

    Example:
        args = deepspeed.add_config_arguments(parser).parse_args()
    """
    parser.add_argument("--deepspeed", action="store_true", help="has no effect")
    parser.add_argument("--deepspeed_config", help="a DeepSpeed config")
    return parser
