"""A sharded model's weights and buffers, to and from a checkpoint."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checkpoint.arrays import lazy, numpy_dtype, to_tensor
from equishard.backends.torch.quantized.modules import packings_of
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.zero.engine import Engine
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.checkpoint import Contents, Lazy, ModelInfo, Share
from equishard.checkpoint.hub import source_name
from equishard.errors import EquishardError
from equishard.quantization import CODES


def listed(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def share(param: ShardedParam, piece: Tensor) -> Share:
    """The boxes of `piece` that this rank alone saves."""
    return Share(param.shape, numpy_dtype(piece.dtype), [(box, lazy(view)) for box, view in param.boxes(piece, True)])


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers of the plain model's state dict."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False)
        if torch_compat.is_persistent(module, name)
    }


def stateful_modules(model: nn.Module) -> dict[str, nn.Module]:
    return {name: m for name, m in model.named_modules() if type(m).get_extra_state is not nn.Module.get_extra_state}


def pack_model(model: nn.Module, engine: Engine, frozen: bool) -> Contents[Share]:
    """This rank's part of the weights. Rank 0 adds all else."""
    contents, first = Contents[Share](), engine.world.rank == 0
    for param in engine.params.values():
        contents.aliases |= dict.fromkeys(param.names[1:], param.name)
        if not frozen and not param.bucket.trainable:
            contents.omitted.append(param.name)
        elif (own := share(param, param.piece(param.bucket.master))).boxes or first:
            contents.weights[param.name] = own
    if first:
        names: dict[int, str] = {}
        for name, buffer in saved_buffers(model).items():
            if names.setdefault(id(buffer), name) == name:
                contents.buffers[name] = Share.whole(lazy(buffer))
            else:
                contents.aliases[name] = names[id(buffer)]
        contents.module_state = {name: module.get_extra_state() for name, module in stateful_modules(model).items()}
        contents.model = _model_info(model)
        contents.model.quantized = {name: dataclasses.asdict(one) for name, one in packings_of(model).items()}
    return contents


def _model_info(model: Any) -> ModelInfo:
    adapted = bool(getattr(model, "peft_config", None))
    adapter = _adapter(model) if adapted else None
    base = model.get_base_model() if adapter and hasattr(model, "get_base_model") else model
    if hf_compat.is_diffusers_model(base) and not adapted:
        return ModelInfo(config=json.loads(base.to_json_string()), tied=[])
    if not hasattr(base, "all_tied_weights_keys") or (adapted and not adapter):  # transformers would not open it
        return ModelInfo(adapter=adapter)
    generation = getattr(base, "generation_config", None)
    return ModelInfo(
        config=json.loads(base.config.to_json_string()) | {"architectures": [type(base).__name__]},
        generation_config=json.loads(generation.to_json_string()) if generation is not None else None,
        source=source_name(base.name_or_path) if base.name_or_path else None,
        tied=sorted({name for pair in base.all_tied_weights_keys.items() for name in pair}),
        adapter=adapter,
    )


def _adapter(model: Any) -> dict[str, Any] | None:
    """The active adapter, if it is one LoRA adapter."""
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "lora_embedding_A")}
    active = {name for layer in layers.values() for name in layer.active_adapters}
    if len(active) != 1 or model.peft_config[own := active.pop()].peft_type != "LORA":
        return None
    plain = {name: m for name, m in layers.items() if own in m.scaling and own not in m.lora_variant and not m.merged}
    config = model.peft_config[own].to_dict() | {"inference_mode": True}
    return {
        "name": own,
        "config": json.loads(json.dumps(config, default=sorted)),
        "scales": {name: layer.scaling[own] for name, layer in plain.items()},
        "transposed": [name for name, layer in plain.items() if getattr(layer, "fan_in_fan_out", False)],
    }


def check_shapes(where: object, tensors: Mapping[str, Lazy], shapes: Mapping[str, Sequence[int]]) -> None:
    if missing := [name for name in shapes if name not in tensors]:
        raise EquishardError(f"{where} does not fit the model: it lacks {listed(missing)}.")
    if wrong := [name for name, shape in shapes.items() if tensors[name].shape != tuple(shape)]:
        raise EquishardError(
            f"{where} does not fit the model: {wrong[0]} has shape {tensors[wrong[0]].shape} there and "
            f"{tuple(shapes[wrong[0]])} in the model." + (f" Also misshapen: {listed(wrong[1:])}." if wrong[1:] else "")
        )


def _check_formats(where: object, saved: Contents[Lazy], model: nn.Module) -> None:
    """Codes mean other values in another format."""
    own = {name: packing.format for name, packing in packings_of(model).items()}
    theirs = {name: fields["format"] for name, fields in saved.model.quantized.items()}
    for name in own | theirs:
        if own.get(name) != theirs.get(name) and (name in saved.weights or name + CODES in saved.weights):
            raise EquishardError(
                f"{where} does not fit the model: {name} is {theirs.get(name, 'not quantised')} there, and "
                f"{own.get(name, 'not quantised')} in the model. Load the model as it was saved."
            )


def check_model(where: object, saved: Contents[Lazy], model: nn.Module, engine: Engine) -> None:
    tensors, omitted = saved.state_dict(), set(saved.omitted)
    shapes = {name: param.shape for param in engine.params.values() for name in param.names}
    shapes = {name: shape for name, shape in shapes.items() if saved.aliases.get(name, name) not in omitted}
    shapes |= {name: tuple(buffer.shape) for name, buffer in saved_buffers(model).items()}
    _check_formats(where, saved, model)
    check_shapes(where, tensors, shapes)
    if extra := [name for name in tensors if name not in shapes]:
        raise EquishardError(f"{where} does not fit the model, which has no {listed(extra)}.")
    if odd := saved.module_state.keys() ^ stateful_modules(model).keys():
        raise EquishardError(f"{where} does not fit the model: only one of them has extra state for {min(odd)!r}.")
    for param in engine.params.values():
        if len({saved.aliases.get(name, name) for name in param.names}) > 1:
            raise EquishardError(
                f"{where} does not fit the model, which ties {listed(param.names)}: there they differ."
            )


@torch.no_grad()
def fill_buffers(model: nn.Module, tensors: Mapping[str, Lazy]) -> None:
    for name, buffer in saved_buffers(model).items():
        if name in tensors:
            buffer.copy_(to_tensor(tensors[name].read()))


def fill_weights(tensors: Mapping[str, Lazy], engine: Engine) -> None:
    """Set the masters that `tensors` names, and their 16-bit copies. Collective."""
    with engine.world.together():
        for bucket in engine.buckets:
            params = [param for param in bucket.params if param.name in tensors]
            bucket.fill(lambda name, box: to_tensor(tensors[name].read(box)), params)
    for bucket in engine.buckets:
        bucket.publish().wait()


def unpack_model(saved: Contents[Lazy], model: nn.Module, engine: Engine) -> None:
    """Set weights, buffers and extra state. Collective."""
    tensors = saved.state_dict()
    fill_weights(tensors, engine)
    fill_buffers(model, tensors)
    for name, module in stateful_modules(model).items():
        module.set_extra_state(saved.module_state[name])
