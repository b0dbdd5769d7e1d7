"""Where a stock transformers decoder hands us its attention.

Two stateless functions are registered under a name of our own, which only a sharded model's modules ask for. What a
call needs travels with it, in the place of the mask. Without that, attention is the model's own.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.sequence.batch import FOR_FLASH_ONLY, Reach
from equishard.backends.torch.sequence.chunked import Options
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.errors import EquishardError

NAME = "equishard"
_MODEL_CONFIG, _ROUTE, _IN_CHUNK = "_equishard_model_config", "_equishard_route", "_equishard_in_chunk"
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position", *FOR_FLASH_ONLY)

Attend = Callable[[Tensor, Tensor, Tensor, Reach, Options, Tensor | None], Tensor]
"""(q, k, v, reach, options, sinks) → the output. All but the sinks are [batch, tokens, heads, dim]."""


class Causal:
    """Stands for a layer's mask, so that no tokens × tokens tensor is built.

    Attributes:
        reach: what the mask means, or why we cannot apply it. Some models build masks that no layer uses.
        build: makes the model's own mask, for a block that runs whole.
        attend: computes the attention under it.
    """

    def __init__(self, reach: Reach | str, build: Callable[[], Any] | None, attend: Attend | None) -> None:
        self.reach, self.build, self.attend = reach, build, attend

    def __getitem__(self, index: tuple[Any, ...]) -> "Causal":
        """Gemma 4 takes all of its mask by slices."""
        if not all(isinstance(part, slice) and part.indices(2**62) == (0, 2**62, 1) for part in index):
            raise TypeError("a part of the attention mask was asked for")
        return self


class _UnknownMask(EquishardError):
    def __init__(self, why: str) -> None:
        super().__init__(f"This batch cannot be split by token: {why}. Use a plan with sequence=1 and no fpdt.")
        self.why = why


def route_attention(blocks: Iterable[nn.Module], model_config: Any, patches: Patches) -> None:
    """Send the attention of every module in `blocks` to `_attention`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    for module in (module for block in blocks for module in block.modules()):
        if "config" in vars(module) and (hasattr(module, "is_causal") or "Attention" in type(module).__name__):
            config = copy.copy(module.config)
            vars(config).update({hf_compat.ATTENTION_SETTING: NAME, _MODEL_CONFIG: model_config})
            patches.set(module, "config", config)


def routed(config: Any, attend: Attend | None = None, whole: bool = False) -> contextlib.AbstractContextManager[None]:
    """Inside, the model of this text `config` builds `Causal` records. With `whole`, they can build real masks."""
    own = hf_compat.attention_name(config) if whole else None
    return temporarily([(config, hf_compat.ATTENTION_SETTING, NAME), (config, _ROUTE, (own, attend))])


def _mask(**kwargs: Any) -> Causal:
    from transformers import AttentionMaskInterface

    own, attend = getattr(kwargs.get("config"), _ROUTE, (None, None))
    build = functools.cache(lambda: AttentionMaskInterface()[own](**kwargs)) if own else None
    return Causal(_reach(kwargs["mask_function"], kwargs.get("local_size"), kwargs), build, attend)


def _reach(function: Callable[..., Tensor], size: int | None, kwargs: dict[str, Any]) -> Reach | str:
    """A function of the indices alone is tried on a few far-apart ones. One that reads the batch must be known."""
    unknown = "its attention mask is neither causal, nor a causal window, nor causal within runs"
    overlays = hf_compat.mask_overlays(function)
    if overlays is None:
        return unknown
    if "blockwise" in overlays:
        q = torch.arange(kwargs["q_length"] - 1, device=kwargs["device"])[None]
        rows = torch.arange(kwargs["batch_size"], device=q.device)[:, None]
        if function(rows, rows * 0, q, q + 1).any():
            return "its image tokens attend in both directions"
    if overlays:
        return Reach(run=size) if "chunked" in overlays else Reach(size)
    reach = size or 1 << 20
    points = torch.tensor([0, 1, 2, reach - 1, reach, reach + 1, reach + 2, 2 * reach, 2 * reach + 1], device="cpu")
    q, k, zero = points[:, None], points[None], points[0]
    expected = (k <= q) & (q - k < reach) if size else k <= q
    return Reach(size) if torch.equal(function(zero, zero, q, k).expand_as(expected), expected) else unknown


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    if not isinstance(attention_mask, Causal):
        from transformers import AttentionInterface

        config = getattr(module.config, _MODEL_CONFIG)
        if getattr(config, _IN_CHUNK, False):
            raise EquishardError("its attention gets a mask of its own")
        stock = AttentionInterface().get(hf_compat.attention_name(config)) or hf_compat.eager_attention(module)
        return stock(module, q, k, v, attention_mask, **kwargs)  # type: ignore[misc]
    if isinstance(attention_mask.reach, str):
        raise _UnknownMask(attention_mask.reach)
    if odd := [name for name, value in kwargs.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]:
        raise EquishardError(f"its attention also takes {odd[0]}")
    assert attention_mask.attend is not None
    scale = kwargs.get("scaling") or q.shape[-1] ** -0.5
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # to [batch, tokens, heads, dim]
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (t.to(torch.get_autocast_dtype(q.device.type)) for t in (q, k, v))
    options = Options(scale, kwargs.get("softcap"), kwargs.get("dropout") or 0.0)
    return attention_mask.attend(q, k, v, attention_mask.reach, options, kwargs.get("s_aux")), None


def on_chunks(config: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, attention that does not get our mask is an error: it would see one chunk alone."""
    return temporarily([(config, _IN_CHUNK, True)])
