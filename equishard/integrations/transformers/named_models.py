"""A model that a trainer loads by its name. Only rank 0 reads the weights: sharding takes rank 0's anyway."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, TrainingArguments

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.backends.torch.zero.initial import from_first_rank
from equishard.errors import EquishardError
from equishard.integrations.ranks import share_generators, start_ranks
from equishard.plan import Plan

_WAITING = "_equishard_waiting"
_ON_FIRST_RANK = "_equishard_on_first_rank"


@contextlib.contextmanager
def loaded_by_first_rank(others: tuple[Any, ...], named: dict[str, Any], plan: Plan) -> Iterator[bool]:
    """Around a trainer's constructor, which gets these arguments. Yields whether the other ranks' models are empty."""
    name = named.get("model", others[0] if others else None)
    args = next((value for value in (*others, *named.values()) if isinstance(value, TrainingArguments)), None)
    if not isinstance(name, str) or not hasattr(args, "model_init_kwargs"):
        yield False
        return
    world, settings = start_ranks(plan), dict(getattr(args, "model_init_kwargs", None) or {})
    if world.all.size == 1 or settings.get("device_map") or _needs_its_weights(name, settings, args, named):
        yield False
        return
    settings["device_map"] = "meta" if world.rank else None
    settings["use_kernels"] = False  # they need a real device, and sharding turns them off anyway
    with temporarily([(args, "model_init_kwargs", settings), (args, _ON_FIRST_RANK, True)]):
        yield True
    share_generators(world)  # rank 0 alone has drawn the values of any new layer


def is_on_first_rank(args: Any) -> bool:
    return hasattr(args, _ON_FIRST_RANK)


def _needs_its_weights(name: str, settings: dict[str, Any], args: Any, named: dict[str, Any]) -> bool:
    """Whether the constructor computes with them: to quantise, start an adapter, add tokens or score data."""
    where = {key: settings[key] for key in ("revision", "token", "cache_dir", "subfolder") if key in settings}
    quantized = settings.get("quantization_config") or named.get("quantization_config")
    adapter = named.get("peft_config")
    starts_from_them = adapter is not None and (
        getattr(adapter, "init_lora_weights", None) not in (True, "gaussian")
        or adapter.use_dora
        or adapter.trainable_token_indices
    )
    options = [getattr(args, name, None) for name in ("chat_template_path", "precompute_ref_log_probs")]
    if quantized or starts_from_them or any(options):
        return True
    return "quantization_config" in PreTrainedConfig.get_config_dict(name, **where)[0]


def on_every_rank(model: nn.Module, world: World) -> nn.Module:
    """For a model that stays whole, such as a reward model. Collective."""
    tensors = [*model.parameters(), *model.buffers()]
    if any(world.all.exchange(any(tensor.is_meta for tensor in tensors))):
        for tensor in tensors:
            values = from_first_rank(tensor, world)
            if tensor.is_meta:
                is_parameter = isinstance(tensor, nn.Parameter)
                torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)
    return model


def shard_when_first_called(model: nn.Module, shard: Callable[[nn.Module], None], world: World) -> None:
    """A script may use the model before it trains. If only rank 0 does, that rank has all that it needs."""

    def first_call(method: str, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if set(world.control.settle("The first call of the model", "first call")) == {"first call"}:
            shard(model)
            return getattr(model, method)(*args, **kwargs)
        if world.rank:
            raise EquishardError(
                "The trainer has loaded its model on rank 0 alone. Call it on every rank, or on rank 0; or load the "
                "model yourself, and pass that to the trainer."
            )
        return inner(*args, **kwargs)

    patches = vars(model)[_WAITING] = Patches()
    for method in ("forward", "generate"):
        if hasattr(model, method):
            patches.wrap(model, functools.partial(first_call, method), method)


def stop_waiting(model: nn.Module) -> None:
    if (patches := vars(model).pop(_WAITING, None)) is not None:
        patches.undo()
