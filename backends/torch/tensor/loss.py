"""A linear head and cross-entropy in one, never holding the whole logits."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.comm.collectives import AnyGroup, replicate
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError
from equishard.kernels import loss as kernel


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """Each token's cross-entropy under the logits softcap × tanh(scale × (hidden weightᵀ + bias) / softcap).

    `hidden` is [..., features] and `labels` [...], not shifted here. A label of −100 gives 0.
    """
    return Head(scale, softcap, Group(), 0, len(weight)).losses(hidden, weight, bias, labels)


def vocab_parallel_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    group: AnyGroup = None,
    scale: float = 1.0,
    softcap: float | None = None,
) -> Tensor:
    """The same, where the ranks of `group` hold consecutive rows of `weight` and `bias`, and the same `hidden`."""
    ranks = Group.of(group)
    sizes = torch.zeros(ranks.size, dtype=torch.int64, device=weight.device)
    sizes[ranks.rank] = len(weight)
    ranks.all_gather(sizes).wait()
    head = Head(scale, softcap, ranks, int(sizes[: ranks.rank].sum()), int(sizes.sum()))
    return head.losses(hidden, weight, bias, labels)


@dataclass(frozen=True)
class Head:
    """This rank holds the rows from `start` of `size`."""

    scale: float
    softcap: float | None
    group: Group
    start: int
    size: int
    fused: bool = True

    def losses(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        """Per token. Backward computes the logits again, since only then are the tokens' weights known."""
        flat, targets = self._flat(hidden, weight, labels)
        return _Losses.apply(self, flat, weight, bias, targets).view(labels.shape)

    def total(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, factor: Tensor) -> Tensor:
        """`factor` × the sum. The gradients are computed with it, which saves a quarter of the head's matmuls."""
        if not torch.is_grad_enabled() or weight.dtype == torch.float16:  # fp16 must wait for the loss scale
            return self.losses(hidden, weight, bias, labels).sum() * factor
        flat, targets = self._flat(hidden, weight, labels)
        return _Total.apply(self, flat, weight, bias, targets, factor)

    def run(self, tensors: tuple[Any, ...], weights: Tensor | None = None, wanted: tuple[bool, ...] = ()) -> Any:
        """The losses, and the gradients of their weighted sum for those of (hidden, weight, bias) that are `wanted`."""
        hidden, weight, bias, labels = tensors
        precise = torch.promote_types(weight.dtype, torch.float32)
        grad_weight, grad_bias = (
            torch.zeros_like(tensor, dtype=precise) if wanted and wanted[at] else None
            for at, tensor in ((1, weight), (2, bias))
        )
        with torch.autocast(hidden.device.type, enabled=False):
            losses, grad_hidden = kernel.linear_cross_entropy(
                hidden,
                weight,
                bias,
                labels,
                scale=self.scale,
                softcap=self.softcap,
                vocab_start=self.start,
                vocab_size=self.size,
                gather=self._gather if self.group.size > 1 else None,
                token_weights=weights,
                grad_weight=grad_weight,
                grad_bias=grad_bias,
                fused=self.fused,
            )
        return losses, (grad_hidden, grad_weight, grad_bias)

    def _flat(self, hidden: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        if hidden.shape[:-1] != labels.shape:
            raise EquishardError(
                f"The labels have the shape {list(labels.shape)}, the tokens {list(hidden.shape[:-1])}."
            )
        check_labels(labels, self.size)
        return replicate(hidden.to(weight.dtype), self.group).reshape(-1, hidden.shape[-1]), labels.reshape(-1)

    def _gather(self, statistics: Tensor) -> Tensor:
        table = statistics.new_empty(self.group.size, *statistics.shape)
        table[self.group.rank] = statistics
        self.group.all_gather(table).wait()
        return table


def check_labels(labels: Tensor, size: int) -> None:
    known = ((labels >= 0) & (labels < size)) | (labels == -100)
    torch_compat.require(known.all(), f"A label is outside the vocabulary of {size}. Mark tokens to ignore with -100.")


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, *tensors: Any) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(*tensors)
        return head.run(tensors)[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.head.run(ctx.saved_tensors, grad.contiguous(), ctx.needs_input_grad[1:4])[1], None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, *tensors: Any) -> Tensor:
        *inputs, labels, factor = tensors
        weights = factor.expand(len(labels)).contiguous()
        losses, grads = head.run((*inputs, labels), weights, ctx.needs_input_grad[1:4])
        ctx.save_for_backward(*(None if g is None else g.to(x.dtype) for g, x in zip(grads, inputs, strict=True)))
        return losses.sum() * factor

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if saved is None else scaled(saved, grad) for saved in ctx.saved_tensors), None, None


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """In `tensor`'s dtype, but without rounding `factor` to it, as multiplying by a scalar tensor would."""
    return torch.mul(tensor, factor.reshape(1), out=torch.empty_like(tensor))
