"""Where a stock transformers decoder hands us its attention.

Two stateless functions are registered under a name of our own, which only a sharded model's modules ask for. What a
call needs travels with it, as the keyword argument `ATTEND`. Without one, attention is the model's own.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.sequence.chunked import Options
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.errors import EquishardError

NAME = "equishard"
_MODEL_CONFIG = "_equishard_model_config"
ATTEND = "equishard_attend"


@dataclass(frozen=True)
class Causal:
    """Stands for a layer's mask, so that no tokens × tokens tensor is built."""

    window: int | None


def route_attention(blocks: nn.Module, model_config: Any, patches: Patches) -> None:
    """Send the attention of every module in `blocks` to `_attention`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    for module in blocks.modules():
        if "config" in vars(module) and (hasattr(module, "is_causal") or "Attention" in type(module).__name__):
            config = copy.copy(module.config)
            vars(config).update({hf_compat.ATTENTION_SETTING: NAME, _MODEL_CONFIG: model_config})
            patches.set(module, "config", config)


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Causal:
    """Check on a few far-apart positions that the mask is the causal, perhaps sliding, one that we will apply."""
    reach = local_size or 1 << 20
    points = torch.tensor([0, 1, 2, reach - 1, reach, reach + 1, reach + 2, 2 * reach, 2 * reach + 1], device="cpu")
    q, k, zero = points[:, None], points[None], points[0]
    expected = (k <= q) & (q - k < reach) if local_size else k <= q
    if not torch.equal(mask_function(zero, zero, q, k).expand_as(expected), expected):
        raise EquishardError("its attention mask is neither causal nor a causal sliding window")
    return Causal(local_size)


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    attend = kwargs.pop(ATTEND, None)
    if attend is None and not isinstance(attention_mask, Causal):
        from transformers import AttentionInterface

        own = hf_compat.attention_name(getattr(module.config, _MODEL_CONFIG))
        stock = AttentionInterface().get(own) or hf_compat.eager_attention(module)
        return stock(module, q, k, v, attention_mask, **kwargs)  # type: ignore[misc]
    if attend is None or not isinstance(attention_mask, Causal):
        raise EquishardError("its attention gets a mask of its own, or not the model's keyword arguments")
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # to [batch, tokens, heads, dim]
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (t.to(torch.get_autocast_dtype(q.device.type)) for t in (q, k, v))
    options = Options(scale, kwargs.get("softcap"), kwargs.get("dropout") or 0.0)
    return attend(q, k, v, attention_mask.window, options), None
