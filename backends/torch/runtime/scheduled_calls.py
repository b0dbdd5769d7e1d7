"""A trainer's call of a model in a pipeline, with the memory of `Plan.schedule` and not of GPipe.

A trainer makes a forward, and then a backward, which would keep every micro-batch's activations in between. Instead
the forward keeps none, and the schedule runs, with its own forwards, once the gradients of the results are known.

If the trainer can say beforehand what the gradient of the loss will be, the schedule runs at once, and no forward is
repeated. Should that turn out wrong, the difference is run afterwards: gradients are linear in it.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.messages import Header
from equishard.backends.torch.pipeline.run import Microbatch
from equishard.backends.torch.runtime import microbatches as passes
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import Generators

Encoded = tuple[Header, list[Tensor]]

_OF_A_CALL = ("on_pieces", "filler", "batch", "tokens")  # what the wrappers around the pipeline have set in `World`


def join_results(tensors: Sequence[Tensor]) -> Tensor:
    """Of the micro-batches. A number is a term of a loss, and all else has rows."""
    if len(tensors) == 1:
        return tensors[0]
    return torch.cat(list(tensors)) if tensors[0].ndim else torch.stack(list(tensors)).sum()


class ScheduledCall:
    """`inputs` are the whole call's. `expected` is the gradient that its loss will get, if that is known.

    Attributes:
        result: the joined result, encoded. None on all but the last stage.
    """

    def __init__(self, state: Sharded, calls: list[Microbatch], inputs: dict[str, Any], expected: float | None) -> None:
        self.state = state
        self.calls = calls
        self.inputs = inputs
        self.expected = None if state.lm is None or state.lm.has_balancing(inputs) else expected
        self._generators = Generators(state.world.device)
        self._surroundings: list[tuple[Any, str, Any]] = [
            (state.world, name, getattr(state.world, name)) for name in _OF_A_CALL
        ]
        self._surroundings += [(state.lm, "call", state.lm.call)] if state.lm else []
        device = state.world.device.type
        self._autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        self._made: list[Encoded] = []
        self._leaves: list[Tensor] = []
        if self.expected is None:
            with torch.no_grad():
                self._run(None)
        else:
            self._run(lambda _, __, tensor: None if tensor.ndim else self.expected)
        self.result: Encoded | None = None
        if self._made:
            joined = list(map(join_results, zip(*(tensors for _, tensors in self._made), strict=True)))
            header = messages.encode(messages.decode(self._made[0][0], joined))[0]
            self.result = header, joined
        self._rows = [[len(tensor) if tensor.ndim else 0 for tensor in tensors] for _, tensors in self._made]
        self._made = []

    def take_gradients(self, values: list[Tensor]) -> list[Tensor]:
        """The call's results on any rank, as leaves. Their gradients wait in them for `finish`."""
        self._leaves = [value.requires_grad_(value.is_floating_point()) for value in values]
        return [leaf.clone() if leaf.requires_grad else leaf for leaf in self._leaves]

    def finish(self) -> None:
        """Call after the trainer's backward. Collective."""
        grads = [self._missing(leaf) for leaf in self._leaves]
        if "True" not in self.state.world.control.meet("a backward", str(any(grad is not None for grad in grads))):
            return

        def own(microbatch: int, index: int, tensor: Tensor) -> Tensor | None:
            if (grad := grads[index]) is None or not tensor.ndim:
                return grad
            return grad.narrow(0, sum(rows[index] for rows in self._rows[:microbatch]), len(tensor))

        as_then = temporarily(self._surroundings)
        with self._generators.restored(), torch.enable_grad(), torch.autocast(*self._autocast), as_then:
            self._run(own)
        self._made = []

    def _missing(self, leaf: Tensor) -> Tensor | None:
        """The gradient that has not been run yet."""
        if self.expected is None or leaf.ndim or not leaf.requires_grad:
            return leaf.grad
        grad = torch.zeros_like(leaf) if leaf.grad is None else leaf.grad
        return None if abs(float(grad) - self.expected) <= 2e-7 * abs(self.expected) else grad - self.expected

    def _run(self, gradient: Any) -> None:
        """`gradient(micro-batch, index, tensor)` is that of a result. Without it, there is no backward."""
        state = self.state

        def surrogate(number: int) -> Tensor:
            header, tensors = messages.encode(self.calls[number]())
            self._made.append((header, [tensor.detach() for tensor in tensors]))
            loss = torch.zeros((), device=state.world.device, requires_grad=True)
            for index, tensor in enumerate(tensors) if gradient else ():
                if tensor.requires_grad and (grad := gradient(number, index, tensor)) is not None:
                    loss = loss + (tensor * grad).sum()
            return loss

        microbatches: list[Microbatch] = [functools.partial(surrogate, number) for number in range(len(self.calls))]
        run = passes.run_with_backward if gradient else passes.run_forwards
        balanced = passes.balanced(state, self.inputs, microbatches, forwards_first=not gradient)
        with passes.in_microbatches(state, {}), balanced as to_run:
            run(state, passes.as_one_forward(state, to_run))
