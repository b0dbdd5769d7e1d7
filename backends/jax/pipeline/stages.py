"""Cuts a model into the stages of a pipeline."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

from equishard.backends.jax.decoder.config import DOWN, GATE_UP, HEAD, POSITIONS, Config
from equishard.backends.jax.modules.graph import Graph, dotted
from equishard.backends.jax.pipeline.chain import find_chain
from equishard.layout import Shape
from equishard.pipeline import EMBEDDING_COST, count_stages, cut_stages
from equishard.plan import Plan


@dataclass(frozen=True)
class Stage:
    """Consecutive blocks, and the pipeline `rank` that runs them.

    Attributes:
        weights: the names of its weights.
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


def module_stages(graph: Graph, shapes: Mapping[str, Shape], plan: Plan) -> tuple[Stage, ...]:
    """The stages of a module's chain. An entry of its list that has no weights goes with the block before it."""
    path, ranks = find_chain(graph, shapes), plan.mesh.pipeline
    blocks: dict[int, list[str]] = {}
    for own in graph.paths:
        if own[: len(path)] == path and dotted(own) in shapes:
            blocks.setdefault(own[len(path)], []).append(dotted(own))
    indices = sorted(blocks)
    costs = [sum(math.prod(shapes[name]) for name in blocks[index]) for index in indices]
    outside = sum(map(math.prod, shapes.values())) - sum(costs)
    cut = cut_stages(costs, count_stages(plan.schedule, ranks, len(blocks)), outside)
    edges = [0, *(indices[part.start] for part in cut[1:]), indices[-1] + 1]
    return tuple(
        Stage(
            number % ranks,
            range(*entries),
            tuple(name for block in part for name in blocks[indices[block]]),
            sum(costs[block] for block in part),
        )
        for number, (part, entries) in enumerate(zip(cut, itertools.pairwise(edges), strict=True))
    )
