"""Runs a schedule: passes of one micro-batch through one stage, and the sends and receives between them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.pipeline.draws import Draws
from equishard.backends.torch.pipeline.failure import Failure
from equishard.backends.torch.pipeline.links import Arriving, Link
from equishard.backends.torch.pipeline.relay import Message, Relay, is_chunk
from equishard.backends.torch.pipeline.stage import StageEnded
from equishard.pipeline import Action, Transfer, checked_schedule, make_schedule, with_transfers

Microbatch = Callable[[], Any]
"""Calls the model once, on one micro-batch. It returns on the last stage only."""

Roots = list[tuple[Tensor | GradientEdge, Tensor | None]]
"""Where a backward starts, and with which gradients."""

_SENDS_PER_RANK = 4  # without backwards, nothing else bounds the messages that wait for a slower stage


@functools.lru_cache(16)
def _steps(schedule: str, ranks: int, microbatches: int, stages: int) -> list[list[Action | Transfer]]:
    return with_transfers(make_schedule(schedule, ranks, microbatches, stages), stages)


class Gradients(Protocol):
    """What keeps the parameters' gradients."""

    def forward(self, stage: int, passes_on: bool) -> AbstractContextManager[Any]:
        """Around a stage's forward. It `passes_on` its results unless it is the last."""

    def backward(self, stage: int, last: bool) -> AbstractContextManager[Any]:
        """Around a stage's backward, which may be the batch's `last`."""


class _Saved(NamedTuple):
    """Of one forward: the leaves for what it received, and where the gradients of what it sent go."""

    leaves: list[Tensor]
    edges: list[GradientEdge | None]


class Run:
    """One batch's way through the pipeline. Every method is collective.

    Attributes:
        nodes: after `forwards`, some of the stages' autograd nodes. A tensor that left by a hook depends on one.
    """

    def __init__(self, pipeline: Pipeline, gradients: Gradients, microbatches: Sequence[Microbatch]) -> None:
        self.pipeline = pipeline
        self.gradients = gradients
        self.microbatches = microbatches
        self.world = pipeline.world
        self._results: dict[int, Any] = {}
        self.nodes: list[Any] = []
        self._saved: dict[tuple[int, int], _Saved] = {}
        self._arriving: dict[Action, Arriving] = {}
        self._made: Message | None = None  # by the last pass, until it is sent
        is_one_pass = len(microbatches) == 1 and len(pipeline.layout.cut) == self.world.pipeline.size
        self._relay = Relay(pipeline.links) if is_one_pass else None
        self._keep_graph = False
        self._notes_nodes = False
        self._roots: Callable[[int], Roots] = self._from_loss

    def forget_results(self) -> None:
        self._results.clear()

    @property
    def results(self) -> list[Any]:
        """On the last stage, what each micro-batch returned. Empty on the others."""
        return [self._results[number] for number in sorted(self._results)]

    def train(self, schedule: str) -> None:
        """Each micro-batch returns a loss, whose backward runs when `schedule` says."""
        self._execute(schedule, "forward", "backward")

    def forwards(self) -> None:
        self._notes_nodes = True
        self._execute("gpipe", "forward")
        self.nodes += self.pipeline.attributes.nodes

    def backwards(self, roots: Callable[[int], Roots], keep_graph: bool) -> None:
        """After `forwards`. `roots` gives those of each micro-batch, on the last stage."""
        self._roots, self._keep_graph = roots, keep_graph
        self._execute("gpipe", "backward")

    def _execute(self, schedule: str, *kinds: str) -> None:
        """The passes of these `kinds`."""
        world, failure, has_graph = self.world, Failure(self.world), torch.is_grad_enabled()
        sizes = world.pipeline.size, len(self.microbatches), len(self.pipeline.layout.cut)
        own = world.extensions.schedule if len(kinds) > 1 else None
        steps = (
            _steps(schedule, *sizes) if own is None else with_transfers(checked_schedule(own(*sizes), *sizes), sizes[2])
        )
        if self._relay is not None:
            self._relay.talking = functools.partial(self._talking, failure)
        self._draws = Draws(world, is_one_batch=self.pipeline.in_turns or len(self.microbatches) == 1)
        with self.pipeline.buffers.sharing_changes(), self.pipeline.attributes.sharing_changes():
            with world.within_stage(), torch.inference_mode(False), torch.set_grad_enabled(has_graph):
                for step in steps[world.pipeline.rank]:
                    if isinstance(step, Transfer) and step.action.kind in kinds:
                        self._transfer(step, failure)
                    elif isinstance(step, Action) and step.kind in kinds:
                        self._pass(step, failure)
                self._release(failure, keep=0)
            self._draws.finish("drew" in failure.finish("drew" * self._draws.drew))

    def _pass(self, action: Action, failure: Failure) -> None:
        received = None
        if action in self._arriving:
            arriving = self._arriving.pop(action)
            with self._talking(failure, self.pipeline.links.incoming[action.kind]):
                received = arriving.wait()
            failure.message = failure.message or received[0].get("failure")
            if received[0].get("microbatch", action.microbatch) != action.microbatch:
                failure.message = f"{action} got micro-batch {received[0]['microbatch']}: the ranks' schedules differ."
        relay = self._relay if is_chunk(received) else None
        if relay is not None and received is not None:
            received = relay.begin(action.kind, received)
        if failure.message is None:
            with failure.catching(action.stage):
                self._made = (self._forward if action.kind == "forward" else self._backward)(action, received)
        if relay is not None and (earlier := relay.end(action.kind)[0].get("failure")):
            failure.take(earlier)

    def _transfer(self, transfer: Transfer, failure: Failure) -> None:
        links = self.pipeline.links
        kind = transfer.action.kind
        if transfer.end == "receive":
            with self._talking(failure, links.incoming[kind]):
                self._arriving[transfer.action] = links.post_receive(kind)
            return
        message, self._made = self._made, None
        if failure.message is not None or message is None:
            message = {"failure": failure.message, "tensors": []}, []
        with self._talking(failure, links.outgoing[kind]):
            links.send(kind, message[0] | {"microbatch": transfer.action.microbatch}, message[1])
        if not self._saved and kind == "forward":
            self._release(failure, keep=_SENDS_PER_RANK * self.world.pipeline.size)

    def _talking(self, failure: Failure, link: Link) -> AbstractContextManager[None]:
        return failure.talking_to(self.world.mesh.coordinate(link.peer, "pipeline"), link.peer)

    def _release(self, failure: Failure, keep: int) -> None:
        for link in self.pipeline.links.outgoing.values():
            with self._talking(failure, link):
                link.release(link.count - keep)

    def _forward(self, action: Action, received: Message | None) -> Message | None:
        leaves, handover = list[Tensor](), None
        if received is not None:
            header, leaves = received
            for leaf, needed in zip(leaves, messages.differentiable(header), strict=True):
                leaf.requires_grad_(needed and torch.is_grad_enabled())
            handover = messages.decode(header, [_Alias.apply(t) if t.requires_grad else t for t in leaves])
            if handover is None:  # an earlier stage has given up this pass of the micro-batch
                return messages.encode(None)
        sent = None
        with self.pipeline.stage(action.stage, handover) as stage, self._draws.forward(action.microbatch):
            stage.relay = self._relay
            with self.gradients.forward(action.stage, passes_on=not stage.last), contextlib.suppress(StageEnded):
                self._results[action.microbatch] = self.microbatches[action.microbatch]()
            if not stage.last:
                sent = messages.encode(self.pipeline.passed_on)
        self.nodes += stage.nodes if self._notes_nodes else []
        if torch.is_grad_enabled():
            edges = [get_gradient_edge(t) if t.requires_grad else None for t in (sent[1] if sent else ())]
            self._saved[action.microbatch, action.stage] = _Saved(leaves, edges)
        return sent

    def _backward(self, action: Action, received: Message | None) -> Message:
        key = action.microbatch, action.stage
        saved = self._saved[key] if self._keep_graph else self._saved.pop(key)
        if received is None:
            roots = self._roots(action.microbatch)
        else:
            pairs = zip(saved.edges, messages.decode(*received), strict=True)
            roots = [(edge, grad) for edge, grad in pairs if edge is not None and grad is not None]
        if roots:
            with self.gradients.backward(action.stage, action.microbatch == len(self.microbatches) - 1):
                starts, gradients = zip(*roots, strict=True)
                torch.autograd.backward(starts, gradients, retain_graph=self._keep_graph)
        grads = [leaf.grad for leaf in saved.leaves]
        for leaf in saved.leaves:
            leaf.grad = None
        return messages.encode(grads)

    def _from_loss(self, microbatch: int) -> Roots:
        loss, self._results[microbatch] = self._results[microbatch], self._results[microbatch].detach()
        return [(loss, None)]


class _Alias(torch.autograd.Function):
    """The same values, but no leaf, so that the model may change them in place."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad
