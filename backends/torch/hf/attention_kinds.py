"""Tells transformers' own attentions from those that a user has registered."""

import functools
from typing import Any

import torch
from torch import nn

_KNOWN_ATTENTION: dict[tuple[Any, ...], str] = {
    (None, "transformers.masking_utils", "eager_mask"): "eager",
    ("transformers.integrations.sdpa_attention", "transformers.masking_utils", "sdpa_mask"): "sdpa",
    ("transformers.integrations.flex_attention", "transformers.masking_utils", "flex_attention_mask"): "flex",
    ("transformers.integrations.flash_attention", "transformers.masking_utils", "flash_attention_mask"): "flash",
}
"""By the module of the attention function, and the module and name of the mask's."""


def attention_kind(name: str) -> str | None:
    """Which of transformers' own softmax attentions, with its own mask, stands under this name. None for any other."""
    from transformers import AttentionInterface, AttentionMaskInterface

    function = AttentionInterface().get(name)
    mask = AttentionMaskInterface().get(name)
    homes = (getattr(function, "__module__", None), getattr(mask, "__module__", None), getattr(mask, "__name__", None))
    return _KNOWN_ATTENTION.get(homes) if function is not None or name == "eager" else None


@functools.cache
def sdpa_ignores_softcap() -> bool:
    """Early releases leave a soft cap out of "sdpa" without a word. Later ones refuse it."""
    from transformers import AttentionInterface

    x = torch.ones(1, 1, 1, 8, device="cpu")
    try:
        AttentionInterface()["sdpa"](nn.Module(), x, x, x, None, softcap=1.0)
    except ValueError:
        return False
    return True


def runs_restart_at_documents() -> bool:
    """Whether chunked attention counts its runs from each packed document's start. Early releases count by row."""
    from transformers import masking_utils

    return hasattr(masking_utils, "remap_positions_for_packed_sequence")
