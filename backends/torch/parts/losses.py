"""Rules for torch's losses: each row's loss on the bare piece, and then the sum or the mean of the whole batch."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.parts.edges import Rows, any_parts_in
from equishard.backends.torch.parts.functions import total
from equishard.backends.torch.parts.part import FUNCTION_RULES, AnyPart

_BY_CLASS = (F.cross_entropy, F.nll_loss)
_BY_ROW = (*_BY_CLASS, F.multi_margin_loss, F.cosine_embedding_loss, F.triplet_margin_loss)
_BY_ELEMENT = (
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.kl_div,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.poisson_nll_loss,
    F.soft_margin_loss,
    F.hinge_embedding_loss,
    F.margin_ranking_loss,
)
_WEIGHTS = ("weight", "pos_weight")


def _loss(func: Any, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(func).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    tensors = {name: value for name, value in given.items() if isinstance(value, Tensor)}
    first = next(iter(tensors.values()))
    lead = any_parts_in(tensors)[0]
    operands = [value for name, value in tensors.items() if name not in _WEIGHTS]
    if func in _BY_ROW:
        fits = lead.axis == 0 and first.ndim > 1
    else:
        weighted_mean = func in (F.mse_loss, F.l1_loss, F.huber_loss) and "weight" in tensors
        fits = all(operand.shape == first.shape for operand in operands) and not weighted_mean
    legacy = any(given.get(name) is not None for name in ("size_average", "reduce"))
    if not fits or legacy or all(lead is not operand for operand in operands):
        return NotImplemented
    rows = Rows(lead, tensors)

    def piece(name: str, tensor: Tensor) -> Tensor:
        axis = lead.axis if name not in _WEIGHTS else lead.axis - first.ndim + tensor.ndim
        return rows.share(tensor) if axis < 0 else rows.take(tensor, axis, fill=False)

    pieces = {name: piece(name, tensor) for name, tensor in tensors.items()}
    losses = rows.give(rows.run(func, **(given | pieces | {"reduction": "none"})), lead.axis)
    reduction = given["reduction"]
    if reduction == "none":
        return losses
    if reduction == "batchmean":
        return total(torch.sum, losses) / len(first)
    if reduction == "mean" and func in _BY_CLASS and not pieces["target"].is_floating_point():
        counted = pieces["target"] != given["ignore_index"]
        weights = counted if "weight" not in pieces else pieces["weight"][pieces["target"] * counted] * counted
        precise = torch.promote_types(losses.dtype, torch.float32)
        return (total(torch.sum, losses, dtype=precise) / rows.give(weights, 0).sum()).to(losses.dtype)
    return total(torch.sum if reduction == "sum" else torch.mean, losses)


def _ctc(func: Any, log_probs: Any, targets: Tensor, *lengths: Any, reduction: str = "mean", **named: Any) -> Any:
    """Targets in one row are the rows' targets in turn. A part of those is cut where the rows are."""
    if not isinstance(log_probs, AnyPart) or (log_probs.ndim, log_probs.axis) != (3, 1):
        return NotImplemented
    rows = Rows(log_probs, (targets, lengths))
    own_lengths = [rows.take(torch.as_tensor(length), 0) for length in lengths]
    if targets.ndim == 2:
        own_targets = rows.take(targets, 0)
    else:
        needed = rows.cut.peers.exchange(int(own_lengths[1].sum()), "ctc_loss")
        if not isinstance(targets, AnyPart) or targets.cut.sizes != needed:
            return NotImplemented
        own_targets = targets.bare()
    losses = func(rows.take(log_probs, 1), own_targets, *own_lengths, reduction="none", **named)
    if reduction == "mean":
        return total(torch.mean, rows.give(losses / own_lengths[1].clamp(min=1).to(losses.device), 0))
    return rows.give(losses, 0) if reduction == "none" else total(torch.sum, rows.give(losses, 0))


FUNCTION_RULES.update(dict.fromkeys((*_BY_ROW, *_BY_ELEMENT), _loss))
FUNCTION_RULES[F.ctc_loss] = _ctc
