"""What every integration asks of the ranks."""

import os
import random
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from equishard.backends.torch.comm import launch
from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils.patches import temporarily
from equishard.errors import EquishardError
from equishard.mesh import Mesh
from equishard.plan import Plan


def check_plan(plan: Any) -> None:
    if not isinstance(plan, Plan):
        raise EquishardError(
            f"The plan must be an equishard.Plan, not a {type(plan).__name__}. For a DeepSpeed config, pass "
            "Plan.from_deepspeed(config)."
        )


def start_ranks(plan: Plan) -> World:
    """All ranks, as one group."""
    return World(find_process_groups(launch.start(plan.timeout), plan.timeout), Mesh())


def local_rank(world: World) -> int:
    found = launch.find_launch()
    return found.local_rank if found else world.rank


def launcher_plugins() -> list[str]:
    """The settings by which `accelerate launch` asks for another way to split the model."""
    names = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_PARALLELISM_CONFIG")
    return [name for name in names if os.environ.get(name, "").lower() == "true"]


def share_generators(world: World, source: int = 0) -> None:
    """Give every rank the random generators of one, so that all shuffle and mask their data alike."""
    if world.all.size == 1:
        return
    generators = [torch.default_generator]
    generators += [torch.cuda.default_generators[world.device.index]] if world.device.type == "cuda" else []
    numpy_state: Any = np.random.get_state()
    own = random.getstate(), [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]]
    world.control.meet("the start of a trainer's run")
    (version, words, gauss), numpy_state = world.all.from_rank(source, own)
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(numpy_state))
    for generator in generators:
        state = generator.get_state()
        world.all.broadcast(state, source).wait()
        generator.set_state(state)


def generators_digest(world: World) -> str:
    """Equal on the ranks whose generators are in step."""
    legacy: Any = np.random.get_state()
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state(world.device)] if world.device.type == "cuda" else [])]
    checksums = [zlib.crc32(state.numpy().data) for state in states]
    return digest([checksums, hash(random.getstate()[1]), zlib.crc32(legacy[1].data), legacy[2:]])


def accelerate_alone() -> AbstractContextManager[None]:
    """Inside, accelerate's free functions, such as `gather_object`, take this process for the only one."""
    from accelerate import PartialState
    from accelerate.utils import DistributedType

    state = PartialState()
    return temporarily([(state, "distributed_type", DistributedType.NO), (state, "num_processes", 1)])


def any_rank(world: World, operation: str, flags: Sequence[object]) -> list[bool]:
    """For each of `flags`, whether any rank has set it."""
    notes = world.control.meet(operation, "".join("1" if flag else "0" for flag in flags))
    return ["1" in column for column in zip(*notes, strict=True)]


def saves_alone(world: World) -> bool:
    """Whether other ranks have gone past this save, as under `if rank == 0:`. They then wait, and serve requests."""
    return set(world.control.settle("The start of a save", "save")) != {"save"}


def refuse_untrained(state: Sharded, optimizers: Sequence[Any], steps: int, last_loss: torch.Tensor | None) -> None:
    """At the end of a run of `steps` steps. A plain optimizer would have shown the fault, by making the weights NaN."""
    skipped = [optimizer.skipped for optimizer in optimizers if isinstance(optimizer, ShardedOptimizer)]
    scaler = state.engine.scaler
    if not (any(skipped) and 0 < steps <= scaler.skips):
        return
    if scaler.dynamic and scaler.scale > 1 and last_loss is not None and last_loss.isfinite().all():
        return  # the loss scale was still on its way down, as in a plain fp16 run
    raise EquishardError(
        f"The model was not trained: the gradients held inf or NaN in every one of the run's {steps} steps. Check the "
        "data, the loss and the model's weights" + (', or use precision="bf16".' if scaler.dynamic else ".")
    )
