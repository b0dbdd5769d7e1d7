"""Cuts one row of packed documents, as a padding-free collator makes it, into runs of whole documents."""

from typing import Any

from torch import Tensor

from equishard.backends.torch.hf.rows import DOCUMENT_EDGES
from equishard.backends.torch.loss.targets import targets_of
from equishard.backends.torch.parts import Cut, Part


def is_packed_row(inputs: dict[str, Any]) -> bool:
    ids, positions = inputs.get("input_ids"), inputs.get("position_ids")
    if not isinstance(ids, Tensor) or not isinstance(positions, Tensor) or inputs.get("attention_mask") is not None:
        return False
    others = [value for key, value in inputs.items() if isinstance(value, Tensor) and key not in DOCUMENT_EDGES]
    return len(ids) == 1 and all(value.shape == ids.shape or not value.ndim for value in others)


def as_parts(inputs: dict[str, Any], cut: Cut) -> dict[str, Any]:
    """The labels are shifted first, since a run's last target lies outside it."""
    if (targets := targets_of(inputs)) is not None:
        inputs = {key: value for key, value in inputs.items() if key not in ("labels", "ignore_index")}
        inputs["shift_labels"] = targets

    def convert(key: str, value: Any) -> Any:
        per_token = isinstance(value, Tensor) and value.ndim and key not in DOCUMENT_EDGES
        return Part(cut.own(value, 1), 1, cut) if per_token else value

    return {key: convert(key, value) for key, value in inputs.items()}
