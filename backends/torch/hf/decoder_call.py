"""The parts that a call of a stock decoder was given, before they were made bare."""

import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equishard.backends.torch.hf.rows import DOCUMENT_EDGES
from equishard.backends.torch.parts import Part, as_part, local


class DecoderCall(NamedTuple):
    """What the decoder knows of the call that is under way, beyond its bare arguments.

    Attributes:
        lead: if it was given parts, one that has the rows.
        given: its arguments with those parts.
        keeps_hidden: the head's input is to take the place of the logits that the fused loss does not make.
        has_users_code: hooks or modules of the user's own are to see parts of the rows.
    """

    lead: Part | None = None
    given: Mapping[str, Any] = types.MappingProxyType({})
    keeps_hidden: bool = False
    has_users_code: bool = False

    def as_given(self, key: str, value: Any, lead: Part) -> Any:
        """A bare argument, as the part that it came from."""
        given = self.given.get(key)
        like = lead if key == "attention_mask" and type(given) is not Part else given
        if type(like) is Part and isinstance(value, Tensor):
            return as_part(value.narrow(like.axis, 0, like.cut.size), like.axis, like.cut)
        return given if key in DOCUMENT_EDGES or isinstance(given, list) else value

    def as_bare(self, inputs: dict[str, Any], part: Part) -> Tensor:
        """A filler rank goes on with zeros."""
        piece, lead = local(part), self.lead
        if lead is None or lead.cut.size:
            return piece
        size = next(inputs[key] for key in ("input_ids", "inputs_embeds") if key in inputs).shape[lead.axis]
        shape = list(piece.shape)
        shape[part.axis] = part.cut.total * size // lead.cut.total
        return torch.cat([piece, piece.new_zeros(shape)], part.axis)
