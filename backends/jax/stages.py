"""Cuts a model into the stages of a pipeline."""

import math
from dataclasses import dataclass

from equishard.backends.jax.config import DOWN, GATE_UP, HEAD, POSITIONS, Config
from equishard.pipeline import EMBEDDING_COST, count_stages, cut_stages
from equishard.plan import Plan


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks, and the pipeline `rank` that runs them.

    Attributes:
        weights: the names of the weights that it reads.
        cost: its share of the work, in any unit.
    """

    rank: int
    blocks: range
    weights: tuple[str, ...]
    cost: float


def decoder_stages(config: Config, plan: Plan) -> tuple[Stage, ...]:
    """A decoder's stages. The first also has the embedding, and the last the final norm and the head."""
    layers, ranks, outer = len(config.windows), plan.mesh.pipeline, config.outer_shapes()
    active = config.experts.chosen / config.experts.count if config.experts else 1
    shapes = config.block_shapes()
    block = sum(math.prod(shape) * (active if name in (GATE_UP, DOWN) else 1) for name, shape in shapes.items())
    head = config.vocabulary * config.hidden
    first = [name for name in outer if name in (config.embedding, POSITIONS)]
    last = [name for name in outer if name not in first or name == config.aliases.get(HEAD)]
    cut = cut_stages([block] * layers, count_stages(plan.schedule, ranks, layers), EMBEDDING_COST * head, head)

    def stage(index: int, blocks: range) -> Stage:
        starts, ends = blocks.start == 0, blocks.stop == layers
        own = [config.layer_name(layer, name) for layer in blocks for name in shapes]
        cost = block * len(blocks) + head * (EMBEDDING_COST * starts + ends)
        return Stage(index % ranks, blocks, (*first * starts, *own, *last * ends), cost)

    return tuple(stage(index, blocks) for index, blocks in enumerate(cut))
