"""What keeps the passes over a batch's micro-batches together as one forward of the model."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch

from equishard.backends.torch.loss.balancing import Ledger
from equishard.backends.torch.pipeline.run import Microbatch, Run
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import Generators, python_generators_kept
from equishard.backends.torch.zero.module_hooks import ModuleHooks


def as_one_forward(state: Sharded, microbatches: list[Microbatch]) -> list[Microbatch]:
    """Only the last may change a module's state, such as a step count."""
    return [*(_leaving_no_trace(state, one) for one in microbatches[:-1]), microbatches[-1]]


@contextlib.contextmanager
def in_microbatches(state: Sharded, inputs: dict[str, Any]) -> Iterator[None]:
    """Tells a decoder what it needs of the other micro-batches. `inputs` are the whole batch's."""
    lm = state.lm
    changes: list[Any] = [] if lm is None else [(lm, "has_other_microbatches", True)]
    if lm is not None and lm.decoder.scaled_ropes and inputs.get("position_ids") is not None:
        changes.append((lm, "last_position", int(inputs["position_ids"].max())))
    with temporarily(changes):
        yield


def run_forwards(state: Sharded, microbatches: list[Microbatch]) -> list[Any]:
    """What each returns. In a pipeline, only the ranks of the last stage get any."""
    if state.pipeline is None:
        return [microbatch() for microbatch in microbatches]
    run = pipeline_run(state, microbatches)
    run.forwards()
    return run.results


def run_with_backward(state: Sharded, microbatches: list[Microbatch]) -> list[torch.Tensor]:
    """`run_forwards` for micro-batches that return a loss, with the backward of each."""
    engine = state.engine
    if state.pipeline is not None:
        run = pipeline_run(state, microbatches)
        run.train(state.plan.schedule)
        engine.begin_backward()  # all ranks end a backward together, also those with nothing to train
        engine.end_backward()
        return run.results
    losses = []
    for microbatch in microbatches:
        loss = microbatch()
        # The caller may add more to this update, so the last one is left to the engine's guess.
        with temporarily([(engine, "last_backward", None if microbatch is microbatches[-1] else False)]):
            loss.backward()
        losses.append(loss.detach())
    return losses


def rehearse(state: Sharded, microbatches: list[Microbatch]) -> list[Any]:
    """`run_forwards`, leaving the modules, the random generators and the experts' counts as they were."""
    unheard: list[tuple[Any, str, Any]] = [(state.lm.routers, "listeners", [])] if state.lm else []
    generators = Generators(state.world.device)
    rehearsing = temporarily([*unheard, (state, "rehearsing", True)])
    with torch.no_grad(), generators.restored(), python_generators_kept(), rehearsing:
        return run_forwards(state, [_leaving_no_trace(state, one) for one in microbatches])


@contextlib.contextmanager
def balanced(
    state: Sharded, inputs: dict[str, Any], microbatches: list[Microbatch], forwards_first: bool
) -> Iterator[list[Microbatch]]:
    """The micro-batches to run. The backward of a balancing loss needs every expert's count over the whole batch.

    That costs nothing if all `forwards_first`. Otherwise those that come later are first run to count.
    """
    lm = state.lm
    if lm is None or len(microbatches) == 1 or not lm.has_balancing(inputs):
        yield microbatches
        return
    ledger = Ledger(len(microbatches))

    def count(later: list[Microbatch]) -> None:
        with temporarily([(ledger, "rehearsing", True)]):
            rehearse(state, later)

    def first_and_count() -> Any:
        result = microbatches[0]()
        count(microbatches[1:])
        return result

    with temporarily([(lm.routers, "ledger", ledger)]):
        if forwards_first:
            yield microbatches
        elif state.pipeline is None:
            yield [first_and_count, *microbatches[1:]]
        else:
            count(microbatches)
            yield microbatches


def pipeline_run(state: Sharded, microbatches: list[Microbatch]) -> Run:
    assert state.pipeline is not None
    state.module_hooks.recover()
    return Run(state.pipeline, _StageGradients(state.module_hooks), microbatches)


def _leaving_no_trace(state: Sharded, microbatch: Microbatch) -> Microbatch:
    def run() -> Any:
        with ModuleState(state.model).restored():
            return microbatch()

    return run


class _StageGradients:
    """ZeRO, as a pipeline's `Run` needs it."""

    def __init__(self, module_hooks: ModuleHooks) -> None:
        self.module_hooks = module_hooks

    def forward(self, stage: int, passes_on: bool) -> AbstractContextManager[None]:
        return temporarily([(self.module_hooks, "passes_on", passes_on), (self.module_hooks.engine, "stage", stage)])

    def backward(self, stage: int, last: bool) -> AbstractContextManager[None]:
        """The caller may add more to this update, so the last micro-batch is left to the engine."""
        engine = self.module_hooks.engine
        changes: list[Any] = [] if last else [(engine, "last_backward", False)]
        return temporarily([*changes, (engine, "stage", stage)])
