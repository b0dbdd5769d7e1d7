"""What a sharded model holds, what it sends, and which path it takes."""

from typing import Any

import jax

from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.model import ShardedModel, check_model
from equishard.backends.jax.optim import Optimizer
from equishard.cost.state import State
from equishard.errors import EquishardError
from equishard.traffic import Traffic


def describe(model: ShardedModel) -> str:
    """A few lines on the devices, the plan and the attention.

    Args:
        model: a sharded model.

    Example:
        print(backend.describe(model))
    """
    structure, plan = check_model(model), model.plan
    lines = [
        f"devices: {plan.mesh.size()} × {structure.mesh.devices.flat[0].device_kind}, JAX {jax.__version__}",
        f"mesh: {plan.mesh}, ZeRO stage {plan.zero}",
    ]
    attention = f"FPDT in chunks of {plan.fpdt.chunk}" if plan.fpdt else "whole rows"
    return "\n".join(lines + [f"attention: {attention}, compiled by XLA"] * isinstance(structure.module, Config))


def memory(model: ShardedModel, *optimizers: Optimizer) -> State:
    """Bytes of model state that the first device holds now. Activations are not counted.

    Args:
        model: a sharded model.
        optimizers: those whose state is to be counted.

    Example:
        print(backend.memory(model, optimizer))
    """
    first = check_model(model).meshes[0].devices.flat[0]

    def count(tree: Any) -> int:
        shards = (shard for array in jax.tree.leaves(tree) for shard in array.addressable_shards)
        return sum(shard.data.nbytes for shard in shards if shard.device == first)

    states = [optimizer.state for optimizer in optimizers]
    return State(count(model.weights), count(model.gradients), count(model.masters), count(states), 0)


def traffic(model: ShardedModel) -> Traffic:
    """The live count of the first device's collectives, as traced, since `shard` or its last `reset()`.

    Args:
        model: a sharded `Decoder`.

    Example:
        print(backend.traffic(model))
    """
    structure = check_model(model)
    if not isinstance(structure.module, Config):
        raise EquishardError("XLA places the collectives of a module of your own. See them with jax.profiler.trace.")
    return structure.traffic
