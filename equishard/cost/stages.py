"""A model under a pipeline: its cut, the part that a rank has, and what the schedule makes a rank hold and wait."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from equishard.cost.architecture import Architecture
from equishard.cost.blocks import Block, elements
from equishard.errors import EquishardError
from equishard.pipeline import (
    EMBEDDING_COST,
    MICROBATCHES_PER_RANK,
    TYPICAL_CHUNKS,
    Action,
    count_stages,
    cut_stages,
    make_schedule,
    simulate,
)

_SIMULATED = 32  # micro-batches, or `MICROBATCHES_PER_RANK` for each rank if those are more


@functools.lru_cache(256)
def cut_model(model: Architecture, schedule: str, ranks: int, chunk: int = 0) -> tuple[range, ...]:
    """The blocks of each stage, as the backend cuts them. `chunk` is FPDT's."""
    if ranks == 1:
        return (range(len(model.blocks)),)
    if not model.is_chain:
        raise EquishardError(
            "A pipeline is predicted only for a plain causal language model that runs each block once. Use pipeline=1."
        )
    stages = count_stages(schedule, ranks, len(model.blocks))
    routed = model.chosen / max(model.experts, 1)
    attention = TYPICAL_CHUNKS * chunk * model.hidden
    costs = [elements(block.dense) + routed * elements(block.experts) + attention for block in model.blocks]
    before, after = (elements([w for w in model.root if w.end in (end, "both")]) for end in ("first", "last"))
    return tuple(cut_stages(costs, stages, EMBEDDING_COST * before, after))


@functools.lru_cache(4096)
def part_of(model: Architecture, cut: tuple[range, ...], stages: range) -> Architecture:
    """The weights and blocks of some `stages`, as a model of their own. Equal parts are one object."""
    if len(cut) == 1:
        return model
    blocks = tuple(model.blocks[index] for stage in stages for index in cut[stage])
    return _part(model, blocks, 0 in stages, len(cut) - 1 in stages)


@functools.lru_cache(1024)
def _part(model: Architecture, blocks: tuple[Block, ...], first: bool, last: bool) -> Architecture:
    held = {"first": first, "last": last, "both": first or last}
    share = -(-model.windowed * len(blocks) // model.layers)  # formulas do not say which layers have the window
    return dataclasses.replace(
        model,
        root=tuple(weight for weight in model.root if held[weight.end]),
        blocks=blocks,
        layers=len(blocks),
        windowed=sum(block.windowed for block in blocks) if model.measured else share,
    )


class Backlog(NamedTuple):
    """The forwards on a rank that wait for their backward at one moment.

    Attributes:
        microbatches: their activations, in passes through all the rank's blocks. Interleaving makes it a fraction.
        forwards: how many there are, each through one stage.
        losses: how many of them went through the last stage.
    """

    microbatches: float
    forwards: int
    losses: int


class Order(NamedTuple):
    """A schedule on a cut. A long one repeats itself, so only its start and end are simulated."""

    schedule: str
    ranks: int
    microbatches: int
    cut: tuple[range, ...]

    @property
    def _skipped(self) -> int:
        """Whole rounds of micro-batches."""
        return (
            max(self.microbatches - max(_SIMULATED, MICROBATCHES_PER_RANK * self.ranks), 0) // self.ranks * self.ranks
        )

    def backlogs(self, rank: int) -> tuple[Backlog, Backlog]:
        """The largest on pipeline rank `rank` until its first backward, and the largest at any later backward."""
        shortened = self._replace(microbatches=self.microbatches - self._skipped)
        return _backlogs(shortened, rank, self._skipped if self.schedule == "gpipe" else 0)

    def length(self, forward: Sequence[float], backward: Sequence[float]) -> float:
        """The time from the first action to the last, given that of one pass through each stage."""
        actions = _actions(self.schedule, self.ranks, self.microbatches - self._skipped, len(self.cut))
        busiest = max(
            sum(forward[rank :: self.ranks]) + sum(backward[rank :: self.ranks]) for rank in range(self.ranks)
        )
        return simulate(actions, forward, backward).length + self._skipped * busiest


@functools.lru_cache(32)
def _actions(schedule: str, ranks: int, microbatches: int, stages: int) -> list[list[Action]]:
    return make_schedule(schedule, ranks, microbatches, stages)


@functools.lru_cache(4096)
def _backlogs(order: Order, rank: int, more: int) -> tuple[Backlog, Backlog]:
    """`more` micro-batches wait at each stage besides those of `order`."""
    cut, own = order.cut, range(rank, len(order.cut), order.ranks)
    waiting, blocks, seen = Counter(dict.fromkeys(own, more)), sum(len(cut[stage]) for stage in own), []
    for action in _actions(order.schedule, order.ranks, order.microbatches, len(cut))[rank]:
        if action.kind == "backward":
            share = sum(waiting[stage] * len(cut[stage]) for stage in own) / blocks
            seen.append(Backlog(share, waiting.total(), waiting[len(cut) - 1]))
        waiting[action.stage] += 1 if action.kind == "forward" else -1
    return seen[0], max(seen[1:], default=seen[0])
