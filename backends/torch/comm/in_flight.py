"""Differentiable collectives that run beside other work, in forward and in backward.

    flight = InFlight(start, adjoint, x)     # starts it;  in backward, waits for the adjoint
    ...                                      # other work; in backward, its gradient
    (y,) = flight.wait()                     # waits;      in backward, starts the adjoint

Autograd runs nodes latest first, so whatever hides a collective in forward also hides its adjoint.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equishard import rates
from equishard.backends.torch.comm.group import Group

Finish = Callable[[], Sequence[Tensor]]
Start = Callable[..., Finish]
"""Starts a linear function of some tensors. The result waits for it, and gives its values."""


def is_worth_overlap(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.is_cuda and tensor.nbytes >= rates.OVERLAP_BYTES


def unchanged(*tensors: Tensor) -> Finish:
    return lambda: tensors


def summing_in_place(group: Group) -> Start:
    """An all-reduce of a tensor that nothing else reads."""

    def start(x: Tensor) -> Finish:
        total = x.contiguous()
        pending = group.all_reduce(total)
        return lambda: pending.give([total])

    return start


@dataclass
class _Shared:
    """What the two nodes of one collective know."""

    start: Start
    adjoint: Start
    finish: Finish | None = None
    returning: "InFlight | None" = None


class InFlight:
    """`start(*tensors)`, under way. `adjoint` starts its backward. Call `wait` once."""

    def __init__(self, start: Start, adjoint: Start, *tensors: Tensor) -> None:
        self._shared = _Shared(start, adjoint)
        self._link = _Start.apply(self._shared, *tensors)

    def wait(self) -> tuple[Tensor, ...]:
        return _Wait.apply(self._shared, self._link)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: _Shared, *tensors: Tensor) -> Tensor:
        ctx.shared = shared
        ctx.set_materialize_grads(False)
        shared.finish = shared.start(*(tensor.detach() for tensor in tensors))
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        returning, ctx.shared.returning = ctx.shared.returning, None
        return None, *returning.wait()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shared: _Shared, _: Tensor) -> tuple[Tensor, ...]:
        ctx.shared = shared
        finish, shared.finish = shared.finish, None
        assert finish is not None
        return tuple(tensor.detach() for tensor in finish())  # detached, they are no views, and may be changed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None]:
        ctx.shared.returning = InFlight(ctx.shared.adjoint, ctx.shared.start, *grads)
        return None, None
