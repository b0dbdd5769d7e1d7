"""Losses and hooks as researchers write them, for one process. Most of them use all rows of the batch together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.records import check_choice
from equishard.research.equivalence.trial import Batch


def _scores_and_targets(output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """[rows, classes, tokens] and [rows, tokens]."""
    logits = output if isinstance(output, Tensor) else output.logits
    labels = batch["labels"][:, 1:]
    return logits[:, :-1].transpose(1, 2), torch.where(labels == -100, labels, labels % logits.shape[-1])


def _summed(model: nn.Module, output: Any, batch: Batch) -> Tensor:
    return F.cross_entropy(*_scores_and_targets(output, batch), reduction="sum") / 16


def _labelled_mean(model: nn.Module, output: Any, batch: Batch) -> Tensor:
    scores, targets = _scores_and_targets(output, batch)
    return F.cross_entropy(scores, targets, reduction="mean" if (targets != -100).any() else "sum")


def _contrastive(model: nn.Module, output: Any, batch: Batch) -> Tensor:
    scores, targets = _scores_and_targets(output, batch)
    rows = (scores * (targets != -100)[:, None]).mean(2)
    return F.cross_entropy(rows @ rows.tanh().T, torch.arange(len(rows))) + rows.square().mean()


def _penalised(model: nn.Module, output: Any, batch: Batch) -> Tensor:
    return _labelled_mean(model, output, batch) + sum(weight.square().sum() for weight in model.parameters()) / 64


LOSSES: dict[str, Callable[[nn.Module, Any, Batch], Tensor]] = {
    "labelled mean": _labelled_mean,
    "sum": _summed,
    "contrastive": _contrastive,
    "weight penalty": _penalised,
}


def _edited(output: Any, edit: Callable[[Tensor], Tensor]) -> Any:
    return edit(output) if isinstance(output, Tensor) else (edit(output[0]), *output[1:])


def _squash(block: nn.Module, args: Any, output: Any) -> Any:
    return _edited(output, Tensor.tanh)


_squash.piecewise = True  # type: ignore[attr-defined]


def _centre(block: nn.Module, args: Any, output: Any) -> Any:
    return _edited(output, lambda x: x - x.mean(0) / 2)


def _shrink(gradient: Tensor) -> Tensor:
    return gradient / (1 + gradient.square().sum())


def _clip_gradient(block: nn.Module, args: Any, output: Any) -> None:
    first = output if isinstance(output, Tensor) else output[0]
    if first.requires_grad:
        first.register_hook(_shrink)


HOOKS = {"squash": _squash, "centre": _centre, "clip gradient": _clip_gradient}
TOKENWISE_HOOKS = ("squash",)


@dataclass(frozen=True, kw_only=True)
class UsersCode:
    """What a script adds to its model.

    Args:
        loss: a loss of the logits: "labelled mean", "sum", "contrastive" or "weight penalty". None is the model's
            own, which a `Head` always has.
        hook: a forward hook on the first block: "squash" is `piecewise`, "centre" subtracts a mean over the
            rows, and "clip gradient" scales the output's gradient by its norm.
    """

    loss: str | None = None
    hook: str | None = None

    def __post_init__(self) -> None:
        check_choice("UsersCode.loss", self.loss, (None, *LOSSES))
        check_choice("UsersCode.hook", self.hook, (None, *HOOKS))

    def add_hook(self, model: nn.Module) -> None:
        if self.hook is not None:
            blocks = next(module for module in model.modules() if isinstance(module, nn.ModuleList))
            blocks[0].register_forward_hook(HOOKS[self.hook])


def loss_of_output(loss_fn: Callable[[nn.Module, Any, Batch], Tensor], model: nn.Module, batch: Batch) -> Tensor:
    """What `forward_backward` does with a `loss_fn`, as a plain script."""
    if not hasattr(model, "config"):
        return loss_fn(model, model(batch["input_ids"]), batch)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return loss_fn(model, model(**inputs, use_cache=False), batch)
