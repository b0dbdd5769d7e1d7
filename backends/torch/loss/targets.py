"""What a loss is computed against, and where a model's result has it."""

from collections.abc import Mapping
from typing import Any

import torch.nn.functional as F
from torch import Tensor


def shift_labels(labels: Tensor) -> Tensor:
    """Each token's target. This happens once, on whole rows, before any split."""
    return F.pad(labels[..., 1:], (0, 1), value=-100)


def targets_of(inputs: Mapping[str, Any]) -> Tensor | None:
    """From a call's arguments: each token's target, or −100. None without labels."""
    ignored = inputs.get("ignore_index", -100)
    for key in ("shift_labels", "labels"):
        if (given := inputs.get(key)) is not None:
            given = given.masked_fill(given == ignored, -100)
            return shift_labels(given) if key == "labels" else given
    return None


def loss_in(result: Any) -> Tensor | None:
    """The `loss` entry or attribute of a model's result. Else the result itself, if it is one number.

    Of a tuple it is the first item, or else the only item that is one number, as in `(logits, loss)`.
    """
    if type(result) in (tuple, list):
        numbers = [item for item in result if isinstance(item, Tensor) and item.is_floating_point() and not item.ndim]
        result = numbers if len(numbers) == 1 and isinstance(result[0], Tensor) else result
    result = result[0] if type(result) in (tuple, list) and result else result
    loss = result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
    return loss if isinstance(loss, Tensor) and (loss is not result or not loss.ndim) else None
