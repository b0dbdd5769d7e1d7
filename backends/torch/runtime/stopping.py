"""On a signal, all ranks give up the running step at the same point, so that the last finished one can be saved.

A signal handler may run in the middle of a collective, and on one rank only, so it just takes a note. The ranks compare
their notes when a step starts. If steps are slow, they also do so at each call of a block, in forward and in backward,
which under FPDT is once for each chunk. That comparison is a request like ZeRO's, so it keeps its place among the
other collectives whatever path each rank takes.
"""

import contextlib
import copy
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from equishard.backends.torch.checkpoint.generators import pack_generators, unpack_generators
from equishard.backends.torch.checkpoint.model_state import stateful_modules
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.blocks import find_blocks
from equishard.backends.torch.utils.trees import tensors_in
from equishard.checkpoint.signals import Interrupted, StopRequest
from equishard.errors import EquishardError

SLOW_STEP = 5.0
"""Seconds. A quicker step is simply finished: torchrun and SLURM leave 30 between SIGTERM and SIGKILL."""
_REMEMBERED_STEPS = 32


class _Pace:
    """How long the latest steps of one kind took."""

    def __init__(self) -> None:
        self._durations = deque[float](maxlen=_REMEMBERED_STEPS)
        self._count = 0

    @property
    def is_slow(self) -> bool:
        return max(self._durations, default=SLOW_STEP) >= SLOW_STEP

    def add(self, seconds: float) -> None:
        if self._count == 1:  # the first step also probed and compiled
            self._durations.clear()
        self._count += 1
        self._durations.append(seconds)


class Stopper:
    """Of one run. Every rank makes the same calls.

    Attributes:
        request: this rank's note of a signal.
        polling: True while the blocks of the running step compare the ranks' notes.
    """

    def __init__(self, world: World, request: StopRequest) -> None:
        self.world = world
        self.request = request
        self.polling = False
        self._models: list[StopPoints] = []
        self._training_pace = _Pace()
        self._evaluation_pace = _Pace()
        self._polled_before = False
        self._generators: dict[str, Any] | None = None

    def watch(self, state: Sharded) -> None:
        """Let a step end inside this model."""
        state.stop_points = state.stop_points or StopPoints(state)
        if state.stop_points.stopper is not self:
            state.stop_points.stopper = self
            self._models.append(state.stop_points)

    def check(self, slow: bool = False) -> bool:
        """Raise `Interrupted` on every rank if any has got a signal. Returns whether any passed `slow`."""
        notes = self.world.control.meet("the start of a step", f"{self.request.number} {int(slow)}")
        if number := max(int(note.split()[0]) for note in notes):
            raise Interrupted(number)
        return any(note.endswith(" 1") for note in notes)

    @contextlib.contextmanager
    def step(self, training: bool = True) -> Iterator[None]:
        """Around forward and backward passes. It may raise `Interrupted`, after which the ranks are in step again."""
        pace = self._training_pace if training else self._evaluation_pace
        self.polling = self.check(pace.is_slow)
        if self.polling != self._polled_before:
            self._polled_before = self.polling
            self._forget_orders()
        began = time.monotonic()
        try:
            yield
            if self._polled_before:  # another rank may have blocks left, and ask
                self.world.control.meet("the end of a step")
        except Interrupted:
            self.polling = False
            self.world.control.meet("the end of a step that was given up")
            for points in self._models:
                points.state.module_hooks.recover()
            raise
        finally:
            self.polling = False
        pace.add(time.monotonic() - began)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Around code that fetches batches. The signal may have ended its workers; the others are at the next step."""
        try:
            yield
        except (RuntimeError, OSError, EOFError) as error:
            if self.request.number and not isinstance(error, EquishardError):
                self.check()
            raise

    def finish_step(self) -> None:
        """The weights are about to change, so the running step can no longer be given up."""
        self.polling = False

    def mark(self) -> None:
        """Note what a forward can change besides gradients: buffers, modules' extra state and the generators."""
        self._generators = pack_generators(self.world.device)
        for points in self._models:
            points.mark()

    def rewind(self) -> None:
        """Go back to the last `mark`, and drop the gradients."""
        if self._generators is not None:
            unpack_generators({self.world.rank: self._generators}, self.world.rank, self.world.device)
        for points in self._models:
            points.rewind()

    def _forget_orders(self) -> None:
        """The comparisons are among the requests whose order a pass is expected to repeat."""
        self.world.control.forget_orders()
        for points in self._models:
            with points.state.world.within_stage():
                points.state.world.control.forget_orders()


class StopPoints:
    """The places in one model at which a step can end. A model has one, however many runs drive it."""

    def __init__(self, state: Sharded) -> None:
        self.state = state
        self.stopper: Stopper | None = None
        self._id = state.world.control.register(self)
        self._queued: torch.cuda.Event | None = None
        self._buffer_names = [
            (module, name)
            for module in state.model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if torch_compat.is_persistent(module, name)
        ]
        self._stateful = list(stateful_modules(state.model).values())
        self._buffers: list[tuple[nn.Module, str, torch.Tensor]] = []
        self._extra_state: list[tuple[nn.Module, Any]] = []
        for _, block in find_blocks(state.model):
            if type(block).forward is not nn.Module.forward:
                state.patches.wrap(block, self._forward)

    def mark(self) -> None:
        self._buffers = [
            (module, name, module.get_buffer(name).detach().clone()) for module, name in self._buffer_names
        ]
        self._extra_state = [(module, copy.deepcopy(module.get_extra_state())) for module in self._stateful]

    def rewind(self) -> None:
        for module, name, values in self._buffers:
            module.get_buffer(name).data = values.clone()
        for module, extra_state in self._extra_state:
            module.set_extra_state(extra_state)
        for bucket in self.state.engine.buckets:
            bucket.gradients.clear(bucket.params)

    def serve(self, action: str, index: int, asked: bool) -> None:
        """Compare the notes. In a pipeline, only one stage does, and the ranks that asked then fail their pass."""
        assert self.stopper is not None
        world = self.state.world
        number = torch.tensor([self.stopper.request.number], device="cpu")
        world.all.uncounted().all_reduce(number, dist.ReduceOp.MAX).wait()
        if number and self.stopper.polling and (asked or not world.in_stage):
            if world.device.type == "cuda":
                torch.cuda.synchronize(world.device)  # side streams still use buffers that the exception frees
            raise Interrupted(int(number))

    @property
    def _polling(self) -> bool:
        return self.stopper is not None and self.stopper.polling

    @torch.compiler.disable(recursive=False)
    def _forward(self, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._polling:
            return inner(*args, **kwargs)
        self._poll()
        result = inner(*args, **kwargs)
        self._poll_in_backward(result)
        return result

    @torch.compiler.disable
    def _poll_in_backward(self, result: Any) -> None:
        if torch_compat.in_torch_func():
            return
        for tensor in [tensor for tensor in tensors_in(result) if tensor.grad_fn is not None][:1]:
            tensor.register_hook(lambda _: self._poll())

    @torch.compiler.disable
    def _poll(self) -> None:
        if not self._polling or torch_compat.in_torch_func():
            return
        world = self.state.world
        if world.device.type == "cuda":  # else the host would queue minutes of work, which no signal can take back
            if self._queued is not None:
                self._queued.synchronize()
            self._queued = torch.cuda.current_stream(world.device).record_event()
        world.control.request(self._id, "stop", 0, "The check for a signal")
