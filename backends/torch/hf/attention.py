"""Where a stock transformers decoder hands us its attention.

Two stateless functions are registered under a name of our own, which a model's config has only during our calls. What a
call needs travels with it, in the place of the mask. Without that, attention is the model's own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from equishard.backends.torch.hf.attention_kinds import attention_kind, runs_restart_at_documents, sdpa_ignores_softcap
from equishard.backends.torch.sequence.chunked import Options
from equishard.backends.torch.sequence.row_mask import DOCUMENT_ARGUMENTS, Flash, Reach
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.errors import EquishardError

NAME = "equishard"
_ROUTE = "_equishard_route"
_IN_CHUNK = "_equishard_in_chunk"
_KNOWN_TENSORS = ("s_aux", "position_ids", "cache_position", "num_items_in_batch", *DOCUMENT_ARGUMENTS)

Attend = Callable[..., Tensor]
"""(q, k, v, reach, options, sinks) → the output. All but the sinks are [batch, tokens, heads, dim]."""


class Causal:
    """Stands for a layer's mask, so that no tokens × tokens tensor is built.

    Attributes:
        reach: what the mask means, or why we cannot apply it. Some models build masks that no layer uses.
        own: the name of the model's own attention.
        build: makes the model's own mask. None if attention runs on a part of the tokens.
        attend: computes the attention under it.
        kept: if a checkpoint will run the block again, each attention module's results from the first time.
    """

    def __init__(self, reach: Reach | str, own: str, build: Callable[[], Any] | None, attend: Attend | None) -> None:
        self.reach = reach
        self.own = own
        self.build = build
        self.attend = attend
        self.kept: dict[nn.Module, list[Tensor]] | None = None

    def __getitem__(self, index: tuple[Any, ...]) -> "Causal":
        """Gemma 4 takes all of its mask by slices."""
        if not all(isinstance(part, slice) and part.indices(2**62) == (0, 2**62, 1) for part in index):
            raise TypeError("a part of the attention mask was asked for")
        return self

    def keeping_results(self) -> "Causal":
        mask = Causal(self.reach, self.own, self.build, self.attend)
        mask.kept = {}
        return mask


MakeMask = Callable[[Causal, dict[str, Any]], Any]
"""From our record of a mask and transformers' arguments for it, to what the layers get."""


class _Route(NamedTuple):
    own: str
    make_mask: MakeMask


class _UnknownMask(EquishardError):
    def __init__(self, why: str) -> None:
        super().__init__(f"This batch cannot be split by token: {why}. Use a plan with sequence=1 and no fpdt.")
        self.why = why


def route_attention(blocks: Iterable[nn.Module], text_config: Any, patches: Patches) -> None:
    """Send each attention module of `blocks` to `_attention` when it gets a `Causal`, also in a rerun."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, _attention)
    AttentionMaskInterface.register(NAME, _mask)
    for module in dict.fromkeys(module for block in blocks for module in block.modules()):
        if is_attention(module):
            patches.wrap(module, functools.partial(_with_setting, module, text_config))


def is_attention(module: nn.Module) -> bool:
    return "config" in vars(module) and (hasattr(module, "is_causal") or "Attention" in type(module).__name__)


def routed(config: Any, make_mask: MakeMask) -> contextlib.AbstractContextManager[None]:
    """Inside, the model of this text `config` gets its masks from `make_mask`."""
    route = _Route(own_attention(config), make_mask)
    return temporarily([(config, hf_compat.ATTENTION_SETTING, NAME), (config, _ROUTE, route)])


def on_chunks(config: Any) -> contextlib.AbstractContextManager[None]:
    """Inside, attention that does not get our mask is an error: it would see one chunk alone."""
    return temporarily([(config, _IN_CHUNK, True)])


def own_attention(config: Any) -> str:
    """The name of the attention that the user has set."""
    route = vars(config).get(_ROUTE)
    return route.own if route else hf_compat.attention_name(config) or "eager"


def own_mask(own: str, arguments: dict[str, Any]) -> Any:
    """As in transformers, an attention that has no mask registered gets none."""
    from transformers import AttentionMaskInterface

    build = AttentionMaskInterface().get(own)
    return None if build is None else build(**arguments)


def _with_setting(module: Any, text_config: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    config = module.config
    in_chunk = getattr(text_config, _IN_CHUNK, False)
    if in_chunk or any(isinstance(value, Causal) for value in (*args, *kwargs.values())):
        with temporarily([(config, hf_compat.ATTENTION_SETTING, NAME), (config, _IN_CHUNK, in_chunk)]):
            return inner(*args, **kwargs)
    route = getattr(config, _ROUTE, None)
    if route is None:
        return inner(*args, **kwargs)
    # `temporarily` would break the graph of a compiled block.
    setting = getattr(config, hf_compat.ATTENTION_SETTING)
    setattr(config, hf_compat.ATTENTION_SETTING, route.own)
    try:
        return inner(*args, **kwargs)
    finally:
        setattr(config, hf_compat.ATTENTION_SETTING, setting)


@torch.compiler.disable
def _mask(**arguments: Any) -> Any:
    own, make_mask = getattr(arguments["config"], _ROUTE)
    reach = _reach(arguments["mask_function"], arguments.get("local_size"), arguments)
    build = functools.cache(functools.partial(own_mask, own, arguments))
    return make_mask(Causal(reach, own, build, None), arguments)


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
        return Reach(run=size, restarts=runs_restart_at_documents()) if "chunked" in overlays else Reach(size)
    reach = size or 1 << 20
    points = torch.tensor([0, 1, 2, reach - 1, reach, reach + 1, reach + 2, 2 * reach, 2 * reach + 1], device="cpu")
    q, k, zero = points[:, None], points[None], points[0]
    expected = (k <= q) & (q - k < reach) if size else k <= q
    return Reach(size) if torch.equal(function(zero, zero, q, k).expand_as(expected), expected) else unknown


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **kwargs: Any) -> Any:
    mask = attention_mask
    if not isinstance(mask, Causal):
        if getattr(module.config, _IN_CHUNK, False):
            raise EquishardError("its attention gets a mask of its own")
        return _call_own(own_attention(module.config), module, (q, k, v, mask), kwargs)
    if isinstance(mask.reach, str):
        raise _UnknownMask(mask.reach)
    if odd := [name for name, value in kwargs.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]:
        if mask.build is None:
            raise EquishardError(f"its attention also takes {odd[0]}")
        return _call_own(mask.own, module, (q, k, v, mask.build()), kwargs)
    assert mask.attend is not None
    reach = mask.reach
    softcap = kwargs.get("softcap")
    kind = attention_kind(mask.own)
    if kind == "flash":
        flash = Flash(kwargs.get("max_length_q") is not None, kwargs.get("position_ids") is not None)
        reach = Reach(kwargs.get("sliding_window"), reach.run, flash, reach.restarts)
    elif kind == "sdpa" and softcap is not None and sdpa_ignores_softcap():
        softcap = None
    options = Options(kwargs.get("scaling") or q.shape[-1] ** -0.5, softcap, kwargs.get("dropout") or 0.0)
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))  # to [batch, tokens, heads, dim]
    if torch.is_autocast_enabled(q.device.type):
        q, k, v = (t.to(torch.get_autocast_dtype(q.device.type)) for t in (q, k, v))
    kept = {} if mask.kept is None else {"kept": mask.kept.setdefault(module, [])}
    return mask.attend(q, k, v, reach, options, kwargs.get("s_aux"), **kept), None


def _call_own(own: str, module: Any, tensors: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    from transformers import AttentionInterface

    function: Any = AttentionInterface().get(own) or hf_compat.eager_attention(module)
    with temporarily([(module.config, hf_compat.ATTENTION_SETTING, own)]):
        return function(module, *tensors, **kwargs)
