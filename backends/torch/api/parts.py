"""A batch that runs in micro-batches: how many there are, and what keeps them together one forward of the model."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from equishard.backends.torch.pipeline.run import Part, Run
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.zero.batch_norm import BATCH_NORMS
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.pipeline import MICROBATCHES_PER_RANK

if TYPE_CHECKING:
    from equishard.backends.torch.api.sharding import Sharded

_TOKENS = 16384  # in a micro-batch on each data rank, by default


def default_count(state: "Sharded", rows: int, tokens: int) -> int:
    """For a data rank's `rows`. `tokens` is their length, or 0 if they have none."""
    count = -(-rows // max(_TOKENS // tokens, 1)) if tokens else 1
    return count if state.pipeline is None else max(count, MICROBATCHES_PER_RANK * state.world.pipeline.size)


def batch_norm_in(model: nn.Module) -> str | None:
    """The name of a module that takes statistics over the whole batch."""
    norms = ((name, m) for name, m in model.named_modules() if isinstance(m, BATCH_NORMS))
    return next((name for name, norm in norms if norm.training or norm.running_mean is None), None)


def as_one_forward(state: "Sharded", parts: list[Part]) -> list[Part]:
    """Only the last part may change a module's state, such as a step count."""
    return [*(_leaving_no_trace(state, part) for part in parts[:-1]), parts[-1]]


@contextlib.contextmanager
def in_parts(state: "Sharded", inputs: dict[str, Any], count: int) -> Iterator[None]:
    """`inputs` are the global batch's, or empty if the caller has only this rank's rows."""
    check, lm, positions = state.state_check, state.lm, inputs.get("position_ids")
    changes: list[Any] = [(check, "split", check.split or count > 1)]
    if lm is not None:
        changes.append((lm, "has_other_parts", count > 1))
    if lm is not None and lm.decoder.scaled_ropes and positions is not None:
        changes.append((lm, "last_position", int(positions.max())))
    with temporarily(changes):
        yield


def run_forwards(state: "Sharded", parts: list[Part]) -> list[Any]:
    """What each part returns. In a pipeline, only the ranks of the last stage get any."""
    if state.pipeline is None:
        return [part() for part in parts]
    run = pipeline_run(state, parts)
    run.forwards()
    return run.results


def rehearse(state: "Sharded", parts: list[Part], listeners: list[list[torch.Tensor]]) -> list[Any]:
    """`run_forwards`, leaving the modules, the random generators and the experts' counts as they were."""
    device, lm = state.world.device, state.lm
    generators = torch.random.fork_rng([device] if device.type == "cuda" else [])
    unheard = [(lm.routers, "listeners", listeners)] if lm else []
    with torch.no_grad(), generators, temporarily([*unheard, (state, "rehearsing", True)]):
        return run_forwards(state, [_leaving_no_trace(state, part) for part in parts])


@contextlib.contextmanager
def balanced(state: "Sharded", inputs: dict[str, Any], parts: list[Part]) -> Iterator[None]:
    """A balancing loss needs every expert's count over the whole batch, so `parts` first run once to count."""
    lm, tallies = state.lm, list[torch.Tensor]()
    if lm is None or len(parts) == 1 or not lm.has_balancing(inputs):
        yield
        return
    rehearse(state, parts, [tallies])
    with temporarily([(lm.routers, "whole_batch", torch.stack(tallies).sum(0) if tallies else None)]):
        yield


def pipeline_run(state: "Sharded", parts: list[Part]) -> Run:
    assert state.pipeline is not None
    state.module_hooks.recover()
    return Run(state.pipeline, _StageGradients(state.module_hooks), parts)


def _leaving_no_trace(state: "Sharded", part: Part) -> Part:
    def run() -> Any:
        with ModuleState(state.model).restored():
            return part()

    return run


class _StageGradients:
    """ZeRO, as a pipeline's `Run` needs it."""

    def __init__(self, module_hooks: ModuleHooks) -> None:
        self.module_hooks = module_hooks

    def forward(self, stage: int, passes_on: bool) -> AbstractContextManager[None]:
        return temporarily([(self.module_hooks, "passes_on", passes_on), (self.module_hooks.engine, "stage", stage)])

    def later_backward(self, stage: int) -> Callable[[bool], AbstractContextManager[None]]:
        module_hooks, share = self.module_hooks, self.module_hooks.share

        @contextlib.contextmanager
        def backward(last: bool) -> Iterator[None]:
            # The caller may add more to this update, so the last part is left to the engine.
            not_last = [] if last else [(module_hooks.engine, "last_backward", False)]
            with module_hooks.backward_of(share), temporarily([*not_last, (module_hooks.engine, "stage", stage)]):
                yield

        return backward
