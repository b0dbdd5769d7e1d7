"""What a pipeline needs to know about transformers' models: probe inputs, costs, and arguments to refuse."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.expert.layers import ExpertLayer, find_experts
from equishard.backends.torch.hf.decoder import find_causal_lm
from equishard.backends.torch.parts import Part
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.utils.stand_in import passing_through
from equishard.errors import EquishardError

_HEAD_ROWS = 64
_TOP_K = ("num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts")


def block_cost(model: nn.Module, layers: list[ExpertLayer]) -> Callable[[nn.Module], float]:
    """The number of a block's weights that a token is multiplied by."""
    lm, idle = find_causal_lm(model), dict[int, float]()
    found = (getattr(lm.config.get_text_config(), name, None) for name in _TOP_K) if lm else ()
    top_k = next((value for value in found if isinstance(value, int)), None)
    for layer in layers if top_k else ():
        idle |= dict.fromkeys(map(id, layer.stacked().values()), 1 - (top_k or 0) / layer.count)
    return lambda block: sum(p.numel() * (1 - idle.get(id(p), 0)) for p in block.parameters())


def place_of_unused(model: nn.Module) -> str:
    """Where the parameters go that a call on text does not use. A tower is needed early, unless the blocks read it."""
    lm: Any = hf_compat.unwrap_adapters(model)
    if not hf_compat.is_multimodal_lm(lm):
        return "everywhere"
    between_blocks = getattr(getattr(lm.config, "vision_config", None), "deepstack_visual_indexes", None)
    cross_attention = any("cross_att" in name for name, _ in lm.get_decoder().named_modules())
    return "everywhere" if between_blocks or cross_attention else "before"


@contextlib.contextmanager
def light(stand_in: nn.Module) -> Iterator[None]:
    """Experts and a whole vocabulary would take a CPU minutes, and have no bearing on what passes between blocks."""
    changes: list[Any] = [(layer.module, "forward", passing_through) for layer in find_experts(stand_in)]
    lm = find_causal_lm(stand_in)
    if lm is not None and type(head := lm.get_output_embeddings()) is nn.Linear:
        changes.append((head, "forward", functools.partial(_first_rows, head)))
    for module in stand_in.modules():
        hooks.drop_users_hooks(module)
    with temporarily(changes):
        yield


def _first_rows(head: nn.Linear, hidden: Tensor) -> Tensor:
    logits = F.linear(hidden, head.weight[:_HEAD_ROWS], None if head.bias is None else head.bias[:_HEAD_ROWS])
    return F.pad(logits, (0, head.out_features - logits.shape[-1]))


def adapt(pipeline: Pipeline, patches: Patches) -> None:
    """Call it after `Pipeline.connect`."""
    models: list[Any] = list(filter(hf_compat.is_pretrained_model, pipeline.entries.values()))
    for model in models:
        patches.wrap(model, functools.partial(_without_cache, model))
        if not hf_compat.is_causal_lm(model):
            patches.wrap(model, functools.partial(_without_router_logits, pipeline, model))
    for table in {embedding for model in models for embedding in _embedding(model)}:
        if pipeline.world.pipeline.rank not in pipeline.holders[id(table.weight)]:
            patches.wrap(table, functools.partial(_blank_embedding, pipeline, table))


def pass_on_hidden_states(pipeline: Pipeline, patches: Patches) -> None:
    """For `output_hidden_states`. Call it before ZeRO wraps the model."""
    for model in list(filter(hf_compat.is_pretrained_model, pipeline.entries.values()))[-1:]:
        patches.wrap(model, functools.partial(_with_hidden_states, pipeline, model))


@torch.compiler.disable(recursive=False)
def _with_hidden_states(pipeline: Pipeline, model: Any, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    stage, wanted = pipeline.running, _setting(model, kwargs, "output_hidden_states")
    if stage is None or not wanted:
        return inner(*args, **kwargs)
    if wanted is not True or kwargs.get("return_dict") is False:
        raise EquishardError("In a pipeline, pass output_hidden_states=True, and leave return_dict on.")
    stage.shown = []
    result = inner(*args, **kwargs)
    if stage.last and result.get("hidden_states") is not None:
        own = result.hidden_states[len(result.hidden_states) - len(stage.shown) :]  # the last one has had the norm
        result["hidden_states"] = (*stage.received.shown, *own)
    return result


def _setting(model: Any, kwargs: dict[str, Any], name: str) -> Any:
    return getattr(model.config, name, False) if kwargs.get(name) is None else kwargs[name]


def _embedding(model: Any) -> list[nn.Embedding]:
    with contextlib.suppress(NotImplementedError, AttributeError):
        return [table for table in [model.get_input_embeddings()] if isinstance(table, nn.Embedding)]
    return []


@torch.compiler.disable(recursive=False)
def _blank_embedding(pipeline: Pipeline, table: nn.Embedding, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Spares a later stage the lookup in a table that it does not hold, and the tensor ranks' sum of it."""
    if not pipeline.world.in_stage or len(args) != 1 or kwargs:
        return inner(*args, **kwargs)

    def blank(ids: Tensor) -> Tensor:
        return table.weight.new_full((*ids.shape, table.embedding_dim), math.nan)

    return args[0].map_piece(blank) if type(args[0]) is Part else blank(args[0])


@torch.compiler.disable(recursive=False)
def _without_cache(model: Any, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    decodes = kwargs.get("use_cache") and not torch.is_grad_enabled() and kwargs.get("labels") is None
    caches = (kwargs.get(name) for name in hf_compat.CACHE_PARAMETERS)
    if decodes or any(cache is not None for cache in caches):
        raise EquishardError(
            "A pipeline keeps no cache of keys and values. Call generate(), or decode inside "
            "`with backend.gathered(model):`. For prefix tuning, use a plan without a pipeline."
        )
    if _setting(model, kwargs, "output_attentions"):
        raise EquishardError("output_attentions is not available in a pipeline. Use backend.gathered(model).")
    names = list(inspect.signature(type(model).forward).parameters)[1:]
    if hasattr(model.config.get_text_config(), "use_cache") or "use_cache" in names:
        kwargs |= {} if "use_cache" in names[: len(args)] else {"use_cache": False}
    return inner(*args, **kwargs)


@torch.compiler.disable(recursive=False)
def _without_router_logits(pipeline: Pipeline, model: Any, inner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A stage sees only its own routers. `Routers` adds them up, but only for a causal language model."""
    given = kwargs.get("output_router_logits")
    by_default = getattr(model.config, "output_router_logits", False)
    inside_lm = pipeline.world.in_stage and any(map(hf_compat.is_causal_lm, pipeline.entries.values()))
    if given or (given is None and by_default and not inside_lm):
        raise EquishardError(
            f"output_router_logits is not available for a {type(model).__name__} in a pipeline. Pass "
            "output_router_logits=False, or call the causal language model, whose loss has the balancing term."
        )
    return inner(*args, **kwargs)
