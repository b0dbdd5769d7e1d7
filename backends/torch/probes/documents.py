"""Decides by behaviour whether a causal language model treats the documents of a packed row independently."""

from typing import Any

import torch

from equishard.backends.torch.utils.randomness import seeded
from equishard.backends.torch.utils.stand_in import differs, make_stand_in
from equishard.backends.torch.utils.trials import Failure, attempt
from equishard.backends.torch.zero.parameter import whole_shape


@torch.no_grad()
def why_documents_meet(model: Any) -> str | None:
    """None if, given positions that restart, it treats each document as if it were alone."""
    ids = torch.arange(3, 10, device="cpu")[None]
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device="cpu")

    def second_document_changes() -> bool:
        stand_in = make_stand_in(model, whole_shape)
        packed = stand_in(input_ids=ids, position_ids=positions, use_cache=False).logits
        alone = stand_in(input_ids=ids[:, 3:], position_ids=positions[:, 3:], use_cache=False).logits
        return differs(packed[:, 3:], alone)

    with seeded(0, torch.device("cpu")), torch.autocast("cpu", enabled=False):
        changes = attempt("a packed row on a copy of it", second_document_changes)
    if isinstance(changes, Failure):
        return changes.why
    return "the documents of its packed row see each other" if changes else None
