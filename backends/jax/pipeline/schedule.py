"""Runs a pipeline's schedule: the host starts each stage's compiled passes in order, and sends their results on.

JAX returns before a program has run, so the ranks work at the same time, and a send overlaps the sender's next pass.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import jax

from equishard.backends.jax.pipeline.transfers import move
from equishard.backends.jax.structure import Structure
from equishard.pipeline import MICROBATCHES_PER_RANK, Action, make_schedule, simulate
from equishard.plan import Plan

MICROBATCH_TOKENS = 16384
"""Unless the plan gives their number, micro-batches have at most this many tokens on a device, or one row."""
QUEUED_PASSES = 2
"""The host waits while a rank has this many passes unfinished. Each has its outputs allocated from the start."""


class Passes(Protocol):
    """One stage's compiled passes. `x` is its input, and `shared` what all stages read of the micro-batch."""

    def forward(self, x: Any, shared: Any) -> Any:
        """The stage's output."""

    def backward(self, x: Any, shared: Any, dy: Any) -> tuple[Any, Any]:
        """Run the forward again, and add to the weights' gradients. Returns the output and the gradient of `x`."""


def cut_rows(plan: Plan, rows: int, tokens: int = 1) -> list[range]:
    """The micro-batches of one device's rows. They differ by at most one row, and none is empty."""
    least = -(-rows // max(MICROBATCH_TOKENS // tokens, 1))
    count = min(plan.microbatches or max(MICROBATCHES_PER_RANK * plan.mesh.pipeline, least), rows)
    return [range(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def ordered(structure: Structure, schedule: str, microbatches: int) -> list[Action]:
    """All ranks' actions, by when they would start. Each rank's keep their order, and each follows its input's."""
    costs = [stage.cost for stage in structure.stages]
    actions = make_schedule(schedule, len(structure.meshes), microbatches, len(costs))
    timeline = simulate(actions, costs, [3 * cost for cost in costs])
    return [action for action, _, _ in sorted((span for own in timeline.spans for span in own), key=lambda s: s[1])]


class Flow:
    """The micro-batches of one call of a model, on their way through the stages.

    Attributes:
        outputs: the last stage's output for each micro-batch, on its rank.
        input_gradients: the gradient of the first stage's input for each micro-batch, on its rank.
    """

    def __init__(
        self, structure: Structure, passes: Sequence[Passes], inputs: Sequence[Any], shared: Sequence[Any]
    ) -> None:
        self._structure, self._passes = structure, passes
        self._meshes = [structure.meshes[stage.rank] for stage in structure.stages]
        self._shared = [move(list(shared), mesh) for mesh in structure.meshes]
        # Both by micro-batch and stage. A stage's input is all that it keeps for the backward.
        self._inputs = {(index, 0): move(x, self._meshes[0]) for index, x in enumerate(inputs)}
        self._gradients: dict[tuple[int, int], Any] = {}
        self._queues = [collections.deque[Any]() for _ in structure.meshes]
        self.outputs: list[Any] = [None] * len(inputs)
        self.input_gradients: list[Any] = [None] * len(inputs)

    def forward(self, keep: bool) -> None:
        """Run all forwards. With `keep`, `backward` can follow."""
        for action in self._actions("gpipe", "forward"):
            self._forward(action, keep)

    def backward(self, output_gradients: Sequence[Any]) -> None:
        """Run all backwards."""
        self._seed(output_gradients)
        for action in self._actions("gpipe", "backward"):
            self._backward(action)

    def forward_backward(self, output_gradients: Sequence[Any]) -> None:
        """Follow the plan's schedule, for outputs whose gradients are known before they are."""
        self._seed(output_gradients)
        for action in self._actions(self._structure.plan.schedule, "forward", "backward"):
            if action.kind == "backward":
                self._backward(action)
            elif action.stage < len(self._passes) - 1:  # the last stage's backward gives its output too
                self._forward(action, True)

    def _actions(self, schedule: str, *kinds: str) -> Iterable[Action]:
        return (action for action in ordered(self._structure, schedule, len(self.outputs)) if action.kind in kinds)

    def _seed(self, gradients: Sequence[Any]) -> None:
        last = len(self._passes) - 1
        self._gradients = {(index, last): move(dy, self._meshes[last]) for index, dy in enumerate(gradients)}

    def _forward(self, action: Action, keep: bool) -> None:
        _, index, stage = action
        x = self._inputs[index, stage] if keep else self._inputs.pop((index, stage))
        rank = self._structure.stages[stage].rank
        y = self._start(rank, self._passes[stage].forward, x, self._shared[rank][index])
        if stage == len(self._passes) - 1:
            self.outputs[index] = y
        else:
            self._inputs[index, stage + 1] = self._send(y, stage, stage + 1)

    def _backward(self, action: Action) -> None:
        _, index, stage = action
        x, dy = self._inputs.pop((index, stage)), self._gradients.pop((index, stage), None)
        if dy is None:  # nothing up to this stage is trained
            return
        rank = self._structure.stages[stage].rank
        y, dx = self._start(rank, self._passes[stage].backward, x, self._shared[rank][index], dy)
        if stage == len(self._passes) - 1:
            self.outputs[index] = y
        if stage == 0:
            self.input_gradients[index] = dx
        else:
            self._gradients[index, stage - 1] = self._send(dx, stage, stage - 1)

    def _send(self, value: Any, stage: int, to: int) -> Any:
        for array in jax.tree.leaves(value) if self._structure.stages[stage].rank == 0 else ():
            self._structure.traffic.add("send", "pipeline", array.addressable_data(0).nbytes)
        return move(value, self._meshes[to])

    def _start(self, rank: int, run: Any, *inputs: Any) -> Any:
        queue = self._queues[rank]
        if len(queue) == QUEUED_PASSES:
            jax.block_until_ready(queue.popleft())
        queue.append(run(*inputs))
        return queue[-1]
