"""A linear head and cross-entropy in one, never holding the whole logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.comm.collectives import AnyGroup, replicate
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.parts import by_rows
from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError
from equishard.kernels import loss as kernel
from equishard.kernels.first_order import first_order


@by_rows("hidden", "labels")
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

    The result has the shape of `labels`. It is differentiable once, and the logits are never held.

    Args:
        hidden: [..., features].
        weight, bias: the head's, [vocabulary, features] and [vocabulary].
        labels: [...], not shifted here. A label of −100 gives 0.
        scale, softcap: as in the formula. None is no cap.

    Example:
        loss = backend.linear_cross_entropy(hidden, head.weight, labels).mean()
    """
    return Head(scale, softcap, Group(), 0, len(weight)).losses(hidden, weight, bias, labels)


@by_rows("hidden", "labels")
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
    """`linear_cross_entropy` with the vocabulary split over ranks (Megatron-LM, arXiv 1909.08053, section 3).

    The gradient of `hidden` is summed over the group.

    Args:
        hidden, labels: the same on every rank, and so is the result.
        weight, bias: this rank's rows. The ranks hold consecutive runs, of any lengths.
        group: a process group; None is the default one.
        scale, softcap: as for `linear_cross_entropy`.

    Example:
        losses = backend.vocab_parallel_cross_entropy(hidden, own_rows, labels, group=groups.tensor)
    """
    ranks = Group.of(group)
    sizes = torch.zeros(ranks.size, dtype=torch.int64, device=weight.device)
    sizes[ranks.rank] = len(weight)
    ranks.all_gather(sizes).wait()
    head = Head(scale, softcap, ranks, int(sizes[: ranks.rank].sum()), int(sizes.sum()))
    return head.losses(hidden, weight, bias, labels)


def statistics_of(logits: Tensor, labels: Tensor) -> Tensor:
    """[..., 5]: the label's log-probability, the entropy, the mean logit, log Σ p², and 1 if argmax is the label.

    All are 0 where the label is −100. The first two are differentiable.
    """
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    log_p = logits.log_softmax(-1)
    columns = [log_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0], -(log_p.exp() * log_p).sum(-1)]
    with torch.no_grad():
        columns += [logits.mean(-1), (2 * log_p).logsumexp(-1), (logits.argmax(-1) == labels).to(logits.dtype)]
    return torch.stack(columns, -1).masked_fill(labels[..., None] < 0, 0)


def gradients_in_forward(dtype: torch.dtype) -> bool:
    """Whether `Head.total` computes its gradients along with the loss. fp16 must wait for the loss scale."""
    return dtype != torch.float16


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

    def statistics(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor) -> Tensor:
        """[..., 5], as `statistics_of` gives them from logits."""
        flat, targets = self._flat(hidden, weight, labels)
        return _Statistics.apply(self, flat, weight, bias, targets).view(*labels.shape, -1)

    def total(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        factor: Tensor,
        sums: "GradientSums | None" = None,
        report: Callable[[Tensor], None] | None = None,
    ) -> Tensor:
        """`factor` × the sum. The gradients are computed with it, which saves a quarter of the head's matmuls.

        `report` is called with the detached `statistics`.
        """
        if torch.is_grad_enabled() and gradients_in_forward(weight.dtype):
            flat, targets = self._flat(hidden, weight, labels)
            shaped = report and (lambda table: report(table.view(*labels.shape, -1)))
            return _Total.apply(self, flat, weight, bias, targets, factor, sums or GradientSums(1), shaped)
        if report is None:
            return self.losses(hidden, weight, bias, labels).sum() * factor
        table = self.statistics(hidden, weight, bias, labels)
        report(table.detach())
        return -table[..., 0].sum() * factor

    def run_with_statistics(self, tensors: tuple[Any, ...], *gradients: Any) -> tuple[Tensor, Tensor | None]:
        """`run`, with the [tokens, 5] statistics in the place of the losses."""
        hidden, *_, labels = tensors
        summary = hidden.new_empty(4, len(labels), dtype=torch.promote_types(hidden.dtype, torch.float32))
        losses, grad_hidden = self.run(tensors, *gradients, summary=summary)
        entropy, total, squares, ahead = summary
        table = torch.stack([-losses, entropy, total / self.size, squares.log(), (ahead == 0).to(losses.dtype)], 1)
        return table.masked_fill_(labels[:, None] < 0, 0), grad_hidden

    def run(
        self, tensors: tuple[Any, ...], weights: Tensor | None = None, sums: Sequence[Any] = (None, None), **more: Any
    ) -> Any:
        """The losses, and the gradient for hidden of their weighted sum. Those for weight and bias go into `sums`."""
        hidden, weight, bias, labels = tensors
        with torch.autocast(hidden.device.type, enabled=False):
            return kernel.linear_cross_entropy(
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
                grad_weight=sums[0],
                grad_bias=sums[1],
                fused=self.fused,
                **more,
            )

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


@dataclass
class GradientSums:
    """The gradients of a head's weight and bias, added up over the `pieces` of one loss that are still to come.

    The last piece's backward gives them all, so the caller must do nothing with the pieces but add them.
    """

    pieces: int
    tensors: list[Tensor | None] = field(default_factory=list)


def _zero_gradients(ctx: Any, weight: Tensor, bias: Tensor | None) -> list[Tensor | None]:
    precise = torch.promote_types(weight.dtype, torch.float32)
    pairs = zip((weight, bias), ctx.needs_input_grad[2:4], strict=True)
    return [
        torch.zeros_like(tensor, dtype=precise) if tensor is not None and wanted else None for tensor, wanted in pairs
    ]


def check_labels(labels: Tensor, size: int) -> None:
    known = ((labels >= 0) & (labels < size)) | (labels == -100)
    torch_compat.require(known.all(), f"A label is outside the vocabulary of {size}. Mark tokens to ignore with -100.")


_first_order = first_order("The fused loss", "Pass return_logits=True, or compute the loss from the logits.")


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, *tensors: Any) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(*tensors)
        return head.run(tensors)[0]

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        sums = _zero_gradients(ctx, *tensors[1:3])
        return None, ctx.head.run(tensors, grad.contiguous(), sums)[1], *sums, None


class _Statistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, *tensors: Any) -> Tensor:
        table = head.run_with_statistics(tensors)[0]
        ctx.head = head
        ctx.save_for_backward(*tensors, table[:, 1].clone())
        return table

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *tensors, entropy = ctx.saved_tensors
        sums, entropy_terms = _zero_gradients(ctx, *tensors[1:3]), torch.stack([grad[:, 1], entropy], 1)
        return None, ctx.head.run(tensors, -grad[:, 0], sums, entropy_terms=entropy_terms)[1], *sums, None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, head: Head, *tensors: Any) -> Tensor:
        _, weight, bias, labels, factor, sums, report = tensors
        sums.tensors, sums.pieces = sums.tensors or _zero_gradients(ctx, weight, bias), sums.pieces - 1
        run = head.run if report is None else head.run_with_statistics
        losses, grad_hidden = run(tensors[:4], factor.expand(len(labels)).contiguous(), sums.tensors)
        if report is not None:
            report(losses)
            losses = -losses[:, 0]
        finished: list[Tensor | None] = [None, None]
        if not sums.pieces:
            finished, sums.tensors = [None if total is None else total.to(weight.dtype) for total in sums.tensors], []
        ctx.save_for_backward(grad_hidden if ctx.needs_input_grad[1] else None, *finished)
        return losses.sum() * factor

    @staticmethod
    @_first_order
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(None if saved is None else scaled(saved, grad) for saved in ctx.saved_tensors), *[None] * 4


def scaled(tensor: Tensor, factor: Tensor) -> Tensor:
    """A saved `tensor` × `factor`, in place if no later backward needs it. A scalar `factor` would be rounded first."""
    result = torch.empty_like(tensor) if torch_compat.backward_keeps_graph() else tensor
    return torch.mul(tensor, factor.reshape(1), out=result)
