"""Pipeline parallelism without a framework: where a model is cut, and what each rank does in which order.

A model is cut into stages of consecutive blocks. Stage s runs on pipeline rank s % ranks, so a rank has several stages
only under the interleaved schedule. A schedule is one list of actions for each rank. An action waits only for its
input: a forward for the stage before it, and a backward for the stage after it.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from equishard.errors import EquishardError

__all__ = ["SCHEDULES", "Action", "Timeline", "cut_stages", "make_schedule", "simulate"]

SCHEDULES = ("gpipe", "1f1b", "interleaved")
MICROBATCHES_PER_RANK = 4
"""Unless the plan gives a number, a batch is cut into this many micro-batches for each pipeline rank."""
EMBEDDING_COST = 0.1
"""The cost of a weight that is only looked up, where one that every token is multiplied by costs 1."""

TYPICAL_CHUNKS = 16
"""The stages are cut before any row is known. Under FPDT, attention is counted as for a row of so many chunks.

It costs a token as much as that row's tokens × the hidden size in weights.
"""


class Action(NamedTuple):
    """One pass of one micro-batch through one stage."""

    kind: Literal["forward", "backward"]
    microbatch: int
    stage: int


def count_stages(schedule: str, ranks: int, blocks: int) -> int:
    """How many stages a model is cut into. Interleaving gives each rank two, if there are enough blocks."""
    if blocks < ranks:
        raise EquishardError(
            f"Mesh.pipeline = {ranks} needs a block for each stage, but the model has {blocks}. "
            f"Use pipeline={max(blocks, 1)} or less."
        )
    return 2 * ranks if schedule == "interleaved" and 1 < ranks <= blocks // 2 else ranks


def cut_stages(costs: Sequence[float], stages: int, before: float = 0.0, after: float = 0.0) -> list[range]:
    """The blocks of each stage, at least one each, so that the costliest stage costs as little as possible.

    Among such cuts it takes the most even one.

    Args:
        costs: the cost of each block.
        stages: how many stages, at most one for each block.
        before: the cost of what precedes the blocks, which the first stage bears.
        after: the cost of what follows them, which the last stage bears.

    Example:
        stages = cut_stages([1.0] * 8, 3, after=2.0)
    """
    blocks, sums = len(costs), [0.0, *itertools.accumulate(costs)]

    def cost(start: int, stop: int) -> float:
        return sums[stop] - sums[start] + before * (start == 0) + after * (stop == blocks)

    largest = {0: 0.0}  # by the number of blocks placed so far
    for _ in range(stages):
        largest = {
            stop: min(max(most, cost(start, stop)) for start, most in largest.items() if start < stop)
            for stop in range(min(largest) + 1, blocks + 1)
        }
    best: dict[int, tuple[float, list[range]]] = {0: (0.0, [])}  # the least sum of squares within that limit
    for _ in range(stages):
        longer: dict[int, tuple[float, list[range]]] = {}
        for start, (squares, cut) in best.items():
            for stop in range(start + 1, blocks + 1):
                total = squares + cost(start, stop) ** 2
                if cost(start, stop) <= largest[blocks] and total < longer.get(stop, (math.inf,))[0]:
                    longer[stop] = total, [*cut, range(start, stop)]
        best = longer
    return best[blocks][1]


def make_schedule(schedule: str, ranks: int, microbatches: int, stages: int | None = None) -> list[list[Action]]:
    """Each rank's actions, in order.

    A rank runs some forwards, then alternates a forward and a backward, then runs the remaining backwards. The
    schedules differ in how many forwards come first: all in GPipe (arXiv 1811.06965), and in 1F1B one for each later
    rank. Interleaved 1F1B (arXiv 2104.04473) takes a round of micro-batches through each of a rank's stages in turn.

    Args:
        schedule: one of `SCHEDULES`.
        ranks: the size of the pipeline axis.
        microbatches: any number, also fewer than `ranks`.
        stages: a multiple of `ranks`. Defaults to `ranks`.

    Example:
        actions = make_schedule("1f1b", ranks=4, microbatches=8)
    """
    turns = (stages or ranks) // ranks
    count = max(1, microbatches // ranks)
    edges = [-(-microbatches * index // count) for index in range(count + 1)]
    rounds = [range(start, stop) for start, stop in itertools.pairwise(edges)]
    order = [(microbatch, turn) for each in rounds for turn in range(turns) for microbatch in each]
    actions = []
    for rank in range(ranks):
        forwards = [Action("forward", microbatch, turn * ranks + rank) for microbatch, turn in order]
        backwards = [Action("backward", microbatch, (turns - 1 - turn) * ranks + rank) for microbatch, turn in order]
        later = ranks - 1 - rank
        ahead = later if turns == 1 else 2 * later + (turns - 1) * len(rounds[0])
        ahead = len(order) if schedule == "gpipe" else min(ahead, len(order))
        alternating = [action for pair in zip(forwards[ahead:], backwards, strict=False) for action in pair]
        actions.append([*forwards[:ahead], *alternating, *backwards[len(order) - ahead :]])
    return actions


def checked_schedule(
    actions: Sequence[Sequence[Action]], ranks: int, microbatches: int, stages: int
) -> list[list[Action]]:
    """`actions`, if each rank has every pass through its own stages once, and nothing else."""
    if len(actions) != ranks:
        raise EquishardError(f"The schedule has the actions of {len(actions)} ranks, not of {ranks}.")
    for rank, own in enumerate(actions):
        passes = itertools.product(("forward", "backward"), range(microbatches), range(rank, stages, ranks))
        given, needed = Counter(itertools.starmap(Action, own)), Counter(itertools.starmap(Action, passes))
        for odd in (given - needed) + (needed - given):
            raise EquishardError(
                f"The schedule has {odd} {given[odd]} times on rank {rank}, not {needed[odd]}. Stage s runs "
                "on rank s % ranks, once forward and once backward for each micro-batch."
            )
    return [list(itertools.starmap(Action, own)) for own in actions]


@dataclass(frozen=True)
class Timeline:
    """A schedule on a simulated clock.

    Attributes:
        spans: for each rank, its actions with the times at which they start and end.
    """

    spans: list[list[tuple[Action, float, float]]]

    @property
    def length(self) -> float:
        """When the last action ends."""
        return max(spans[-1][2] for spans in self.spans)

    def idle(self, rank: int) -> float:
        """The time for which `rank` waits: its bubble."""
        return self.length - sum(end - start for _, start, end in self.spans[rank])

    @property
    def bubble(self) -> float:
        """The share of all ranks' time that is idle."""
        return sum(map(self.idle, range(len(self.spans)))) / (len(self.spans) * self.length)

    def held(self, rank: int) -> int:
        """The most forwards on `rank` that wait for their backward at once. Each holds one stage's activations."""
        return max(itertools.accumulate(1 if action.kind == "forward" else -1 for action, _, _ in self.spans[rank]))

    def draw(self, tick: float = 1.0) -> str:
        """One line for each rank and one character for each `tick`: digits for forwards, letters for backwards."""
        lines = []
        for rank, spans in enumerate(self.spans):
            cells = ["."] * round(self.length / tick)
            for action, start, end in spans:
                marks = "0123456789" if action.kind == "forward" else "abcdefghij"
                for cell in range(round(start / tick), round(end / tick)):
                    cells[cell] = marks[action.microbatch % 10]
            lines.append(f"rank {rank:<2} {''.join(cells)}")
        return "\n".join(lines)


def simulate(actions: Sequence[Sequence[Action]], forward: Sequence[float], backward: Sequence[float]) -> Timeline:
    """Run a schedule on a clock, with sends that take no time. Raises if it is incomplete or deadlocks.

    Args:
        actions: each rank's, as from `make_schedule`.
        forward: the time of one forward through each stage.
        backward: the time of one backward through each stage.

    Example:
        print(simulate(actions, forward=[1] * 4, backward=[2] * 4).draw())
    """
    microbatches = 1 + max((action.microbatch for own in actions for action in own), default=-1)
    actions = checked_schedule(actions, len(actions), microbatches, len(forward))

    def input_of(action: Action) -> Action | None:
        if action.kind == "forward":
            return action._replace(stage=action.stage - 1) if action.stage else None
        last = action.stage == len(forward) - 1
        return action._replace(kind="forward") if last else action._replace(stage=action.stage + 1)

    spans: list[list[tuple[Action, float, float]]] = [[] for _ in actions]
    ended: dict[Action | None, float] = {None: 0.0}
    waiting: dict[Action | None, list[int]] = {}
    ready = list(range(len(actions)))
    while ready:
        rank = ready.pop()
        done = spans[rank]
        while len(done) < len(actions[rank]):
            action = actions[rank][len(done)]
            if (needed := input_of(action)) not in ended:
                waiting.setdefault(needed, []).append(rank)
                break
            start = max(ended[needed], done[-1][2] if done else 0.0)
            ended[action] = start + (forward if action.kind == "forward" else backward)[action.stage]
            done.append((action, start, ended[action]))
            ready += waiting.pop(action, [])
    if waiting:
        needed, (rank, *_) = next(iter(waiting.items()))
        raise EquishardError(f"The schedule deadlocks: rank {rank} waits for {needed}, which never runs.")
    return Timeline(spans)


class Transfer(NamedTuple):
    """One end of the message that `action`, on another rank, has as its input."""

    end: Literal["send", "receive"]
    action: Action


def with_transfers(actions: Sequence[Sequence[Action]], stages: int) -> list[list[Action | Transfer]]:
    """Each rank's actions, with its sends and receives between them.

    A send on a GPU ends only when its receive is posted, and any wait for the whole device waits for it. So all ranks
    take the transfers in one order: that in which the simulated clock makes them. A receive then never stands behind
    an action that needs a later send, and two neighbours launch a crossing pair together, in the same order.

    Args:
        actions: each rank's, as from `make_schedule`.
        stages: how many the model has.
    """
    ranks = len(actions)
    events: list[list[tuple[float, bool, Action, Action | Transfer]]] = [[] for _ in actions]
    for rank, spans in enumerate(simulate(actions, [1] * stages, [2] * stages).spans):
        for action, start, end in spans:
            events[rank].append((start, True, action, action))
            following = action._replace(stage=action.stage + (1 if action.kind == "forward" else -1))
            if 0 <= following.stage < stages:
                events[rank].append((end, False, following, Transfer("send", following)))
                events[following.stage % ranks].append((end, False, following, Transfer("receive", following)))
    return [[step for *_, step in sorted(own, key=lambda event: event[:3])] for own in events]
