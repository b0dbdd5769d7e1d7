"""A pipeline schedule of one's own: a greedy one, which runs whatever is ready within a limit on memory.

    python examples/own_schedule.py

A backward goes before a forward, and the latest micro-batch goes first. So the order is neither GPipe's nor 1F1B's.
"""

import itertools
from dataclasses import dataclass

import equishard as es
from equishard.backends.torch import Extensions
from equishard.pipeline import Action, simulate
from equishard.research.equivalence import Decoder, verify


@dataclass(frozen=True)
class Greedy:
    """At most `limit` micro-batches are in the pipeline at once."""

    limit: int

    def __call__(self, ranks: int, microbatches: int, stages: int) -> list[list[Action]]:
        actions: list[list[Action]] = [[] for _ in range(ranks)]
        waiting = set(
            itertools.starmap(Action, itertools.product(("forward", "backward"), range(microbatches), range(stages)))
        )
        done: set[Action] = set()
        while waiting:  # in each tick, each rank runs one action
            inside = sum((1 if action.kind == "forward" else -1) for action in done if action.stage == 0)
            ready = [action for action in waiting if self._may_run(action, done, inside, stages)]
            for rank in range(ranks):
                if own := [action for action in ready if action.stage % ranks == rank]:
                    actions[rank].append(chosen := max(own, key=_urgency))
                    waiting.remove(chosen)
                    done.add(chosen)
        return actions

    def _may_run(self, action: Action, done: set[Action], inside: int, stages: int) -> bool:
        if action.kind == "forward":
            return action._replace(stage=action.stage - 1) in done if action.stage else inside < self.limit
        if action.stage == stages - 1:
            return action._replace(kind="forward") in done
        return action._replace(stage=action.stage + 1) in done


def _urgency(action: Action) -> tuple[bool, int, int]:
    return action.kind == "backward", action.stage, action.microbatch


def main() -> None:
    timeline = simulate(Greedy(limit=4)(4, 8, 4), [1] * 4, [2] * 4)
    print(f"{timeline.draw()}\n{timeline.bubble:.0%} idle\n")
    plan = es.Plan(mesh=es.Mesh(pipeline=2, data=1), microbatches=5)
    report = verify(Decoder(layers=3).build(), plan, extensions=Extensions(schedule=Greedy(limit=3)))
    print(report)
    assert report.equal


if __name__ == "__main__":  # the ranks import this file
    main()
