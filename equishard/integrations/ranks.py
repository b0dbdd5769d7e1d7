"""What every integration asks of the ranks before it has a sharded model."""

import random
from typing import Any

import numpy as np
import torch

from equishard.backends.torch.comm import launch
from equishard.backends.torch.comm.world import World, find_process_groups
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


def share_generators(world: World) -> None:
    """Give every rank the random generators of rank 0, so that all shuffle and mask their data alike."""
    if world.all.size == 1:
        return
    generators = [torch.default_generator]
    generators += [torch.cuda.default_generators[world.device.index]] if world.device.type == "cuda" else []
    numpy_state: Any = np.random.get_state()
    own = random.getstate(), [numpy_state[0], numpy_state[1].tolist(), *numpy_state[2:]]
    world.control.meet("the start of a trainer's run")
    (version, words, gauss), numpy_state = world.all.exchange(own if world.rank == 0 else None)[0]
    random.setstate((version, tuple(words), gauss))
    np.random.set_state(tuple(numpy_state))
    for generator in generators:
        state = generator.get_state()
        world.all.broadcast(state).wait()
        generator.set_state(state)
