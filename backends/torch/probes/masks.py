"""Decides by behaviour, on a stand-in, whether our attention can take a model's packed and padded rows."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.hf.decoder import Decoder
from equishard.backends.torch.hf.traits import MaskTraits
from equishard.backends.torch.hf.whole_tokens import WholeTokens
from equishard.backends.torch.probes.chunks import FAILURES, observe, packed_positions
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.utils.stand_in import differs
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError


@torch.no_grad()
def probe_masks(stand_in: Any, ids: Tensor) -> MaskTraits | str:
    """The model's conventions, or why its attention must stay its own."""
    for module in stand_in.modules():
        hooks.drop_users_hooks(module)
    traits = MaskTraits()
    holes = torch.ones_like(ids)
    holes[0, -2:] = holes[1, 1:3] = 0
    if why := _Trial(stand_in, ids, attention_mask=holes).why_not(traits):
        return why
    packed = _Trial(stand_in, ids, position_ids=packed_positions())
    if packed.why_not(traits):
        traits = dataclasses.replace(traits, reads_documents=False)
        if packed.expected is not None and (why := packed.why_not(traits)):
            return why

    # A module that keeps state, or counts the tokens before it, would take the joined rows for one.
    seen = observe(stand_in, ids)
    if not hf_compat.is_stock(stand_in) or seen.carriers or seen.offset_readers:
        return traits
    ends = holes.clone()
    ends[0, :2] = ends[1, -1] = 0
    padded = _Trial(stand_in, ids, attention_mask=ends)
    for counts_positions in () if padded.has_other_results else (False, True):  # those would lack the padding
        dropping = dataclasses.replace(traits, drops_padding=True, counts_positions=counts_positions)
        if not padded.why_not(dropping):
            return dropping
    return traits


class _Trial:
    """A batch, and the head's input that the model makes of it. That is None if it does not take such a batch."""

    def __init__(self, stand_in: Any, ids: Tensor, **inputs: Tensor) -> None:
        self.decoder = Decoder(stand_in)
        self.inputs = {"input_ids": ids, "use_cache": False, **inputs}
        self.real = inputs.get("attention_mask", torch.ones_like(ids)).bool()
        self.expected: Tensor | None = None
        self.has_other_results = False
        self.refusal = ""
        try:
            result, self.expected = self.decoder.up_to_head(self.inputs)
            self.has_other_results = len(tensors_in(result)) > 1
        except FAILURES as error:
            self.refusal = f"it does not take {next(iter(inputs))} ({error!r})"

    def why_not(self, traits: MaskTraits) -> str | None:
        if self.expected is None:
            return self.refusal
        patches = Patches()
        try:
            whole = WholeTokens(self.decoder, traits, torch.device("cpu"), False, patches)
            if whole.shows_mask_to_user("eager"):
                return "code of its own gets the mask"
            if (arranged := whole.arrange(self.inputs, lambda: self.real)) is None:
                return "its attention is not causal"
            with arranged.routed():
                got = arranged.put_back(self.decoder.up_to_head(arranged.inputs)[1])
        except (*FAILURES, EquishardError) as error:
            return f"it needs a mask of its own ({error!r})"
        finally:
            patches.undo()
        if not arranged.attended and not self.real.all():
            return "it does not take its masks and its attention from transformers' interfaces"
        return "it gives another result" if differs(self.expected[self.real], got[self.real]) else None
