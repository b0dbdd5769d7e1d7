"""A Hugging Face model straight from its files to shards."""

import os
import re
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equishard.backends.torch.api.sharding import shard_from
from equishard.backends.torch.checkpoint.arrays import numpy_dtype, to_tensor, torch_dtype
from equishard.backends.torch.checkpoint.model_state import check_shapes, fill_buffers, listed, saved_buffers
from equishard.backends.torch.checkpoint.pickles import read_weights
from equishard.backends.torch.comm.extensions import Extensions
from equishard.backends.torch.comm.launch import start
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.hf import diffusers, quantized
from equishard.backends.torch.quantized import bitsandbytes
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.randomness import draw_seed, seeded
from equishard.checkpoint import Contents, Lazy, read_pretrained
from equishard.checkpoint.hub import is_from_diffusers
from equishard.checkpoint.lora import plain
from equishard.checkpoint.quantized import Quantized, find_quantized
from equishard.errors import EquishardError
from equishard.layout import Box
from equishard.plan import Plan
from equishard.quantization import FROM_BITSANDBYTES, Packing, format_of

_ONCE_SAVED = r"rotary_emb\.inv_freq$|position_ids$|\.(masked_bias|attn\.bias)$"
"""Buffers that older files hold, and that models now compute."""


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    plan: Plan,
    *,
    model_class: Any = None,
    lora: Any = None,
    subfolder: str = "",
    quantization_config: Any = None,
    extensions: Extensions | None = None,
) -> Any:
    """`shard` for a folder or hub name of transformers or diffusers. Each rank reads only its own slices.

    The model is in evaluation mode, as in transformers. A folder with only a config gives random weights and a warning.

    Args:
        name_or_path: with safetensors or .bin files.
        plan, extensions: as for `shard`.
        model_class: such as `AutoModelForCausalLM`. By default the first of the config's `architectures`.
        lora: a `peft.LoraConfig`, to add a new adapter before the model is sharded.
        subfolder: the model's place in the folder, such as a diffusers pipeline's "transformer".
        quantization_config: a `BitsAndBytesConfig` with `load_in_4bit`, to quantise each weight as it is read. A folder
            in NF4, FP4, MXFP4 or fp8 with blocks needs none, and stays packed. With `dequantize=True`, it is decoded.

    Example:
        model = backend.from_pretrained("HuggingFaceTB/SmolLM2-135M", Plan(zero=3)).train()
    """
    if not isinstance(plan, Plan):
        raise EquishardError(f"from_pretrained takes an equishard.Plan, not {plan!r}.")
    world = World(find_process_groups(start(plan.timeout), plan.timeout), plan.mesh)
    seed = world.all.from_rank(0, draw_seed()) if lora is not None else 0
    with world.together():
        stored = read_pretrained(name_or_path, read_weights, subfolder)
        own_quantization = (stored.model.config or {}).pop("quantization_config", None)
        stored.weights = find_quantized(stored.weights, own_quantization)
        model = (diffusers.build if is_from_diffusers(stored.model.config) else _build)(
            name_or_path, stored, model_class
        )
        tensors, notes = _match(name_or_path, stored.weights, model)
        for name in (name for name, buffer in saved_buffers(model).items() if buffer.is_meta and name in tensors):
            owner, _, key = name.rpartition(".")  # the probes need them, and not all have an initialiser
            setattr(
                model.get_submodule(owner),
                key,
                to_tensor(tensors[name].read()).to(model.get_buffer(name).dtype, copy=True),
            )
        declared = {name: p.dtype for name, p in model.named_parameters(remove_duplicate=False)}
        settings = _quantization(name_or_path, own_quantization, quantization_config, notes)
        tensors, packings = _quantized(model, tensors, settings, bool(own_quantization), world.device)
        pack = quantized.packer(model, packings, settings)
        adapters: dict[str, Tensor] = {}
        if lora is not None:
            with seeded(seed, torch.device("cpu")):
                model, adapters = _adapt(model, lora)
        elif packings and own_quantization:
            notes.append(f"{len(packings)} weights of {name_or_path} are quantised, and stay frozen. Pass `lora`.")
        pack()
        parts = quantized.stored_parts(tensors)
    for note in notes if world.rank == 0 else ():
        warnings.warn(note, stacklevel=2)

    def read(name: str, box: Box) -> Tensor:
        if name in adapters:
            return adapters[name][box.slices()]
        name = name if lora is None else plain(name)
        if name in parts:
            return to_tensor(parts[name].read(box))
        return to_tensor(tensors[name].read(box, np.empty(box.shape, numpy_dtype(declared[name]))))

    shard_from(model.eval(), plan, read if tensors else None, extensions)
    fill_buffers(model if lora is None else model.get_base_model(), tensors)
    return model


def _quantization(where: object, own: Any, asked: Any, notes: list[str]) -> dict[str, Any]:
    """The `quantization_config` that holds. As in transformers, a folder's own comes first, unless it is decoded."""
    settings = asked.to_dict() if hasattr(asked, "to_dict") else asked
    if getattr(asked, "dequantize", False) or (isinstance(asked, dict) and asked.get("dequantize")):
        return {}
    if own or asked is None:
        notes += [f"{where} is quantised already, so quantization_config is not used."] if asked is not None else []
        return own or {}
    if (format := format_of(settings)) not in FROM_BITSANDBYTES:
        raise EquishardError(
            f"Weights can be read in {format}, but not quantised to it. Pass BitsAndBytesConfig(load_in_4bit=True)."
        )
    return dict(settings)


def _quantized(
    model: Any, tensors: dict[str, Lazy], settings: dict[str, Any], is_stored: bool, device: torch.device
) -> tuple[dict[str, Lazy], dict[str, Packing]]:
    """`tensors` as the model gets them, and the packing of each that is quantised."""
    if not settings:
        return tensors, {}
    if is_stored and tensors:
        return tensors, {name: tensor.packing for name, tensor in tensors.items() if isinstance(tensor, Quantized)}
    if format_of(settings) not in FROM_BITSANDBYTES:  # random weights cannot be put into this format
        return tensors, {}
    bitsandbytes.require()
    packings = quantized.choose_packings(model, settings)
    return quantized.quantize_when_read(tensors, packings, model.dtype, device), packings


def _build(where: object, stored: Contents[Lazy], model_class: Any) -> Any:
    """The model on the meta device, in the dtypes that transformers would load."""
    import transformers

    settings = dict(stored.model.config or {})
    if (kind := settings.get("model_type")) not in transformers.CONFIG_MAPPING:
        raise EquishardError(
            f"transformers does not know the model_type {kind!r} of {where}, and a model's own code is never run. "
            "Upgrade transformers, or load the model yourself and pass it to shard()."
        )
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(settings)
        config.name_or_path = stored.model.source
        dtypes = (torch_dtype(tensor.dtype) for tensor in stored.weights.values() if not isinstance(tensor, Quantized))
        dtype = config.dtype or next((dtype for dtype in dtypes if dtype.is_floating_point), torch.float32)
        model_class = model_class or _find_class(config)
        with torch.device("meta"):
            model = hf_compat.from_config(model_class, config, dtype)
        if stored.model.generation_config and model.can_generate():
            model.generation_config = transformers.GenerationConfig.from_dict(stored.model.generation_config)
    except Exception as error:  # configs and models check themselves, each with errors of its own
        raise EquishardError(f"transformers cannot build {where} from its config: {error}") from error
    precise = hf_compat.fp32_patterns(model, dtype == torch.float16) if dtype.itemsize == 2 else []
    for name, parameter in model.named_parameters():
        if any(re.search(pattern.replace("*", ".*"), name) for pattern in precise):
            parameter.data = parameter.data.float()
    return model


def _find_class(config: Any) -> Any:
    import transformers

    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and getattr(config, "is_decoder", True)
    return transformers.AutoModelForCausalLM if causal else transformers.AutoModel


def _match(where: object, stored: dict[str, Lazy], model: Any) -> tuple[dict[str, Lazy], list[str]]:
    """A tensor for every parameter, and what the user should know."""
    if not stored:
        return {}, [f"{where} has only a config: starting from random weights."]
    tensors, unused = _under_own_names(model, stored)
    tensors = quantized.as_in_model(model, tensors)
    notes = [
        f"{name} is tied in the config of {where}, but not in its files, so it is untied."
        for name in _tie(model, tensors)
    ]
    optional = [r"num_batches_tracked$", *hf_compat.may_be_missing(model)]
    shapes = {name: parameter.shape for name, parameter in model.named_parameters(remove_duplicate=False)}
    for name, buffer in saved_buffers(model).items():
        if name in tensors or not any(re.search(pattern, name) for pattern in optional):
            shapes[name] = buffer.shape
    check_shapes(where, tensors, shapes)
    expected = [_ONCE_SAVED, *hf_compat.may_be_unexpected(model)]
    if unused := [name for name in unused if not any(re.search(pattern, name) for pattern in expected)]:
        notes.append(f"{type(model).__name__} does not use these tensors of {where}: {listed(unused)}.")
    return tensors, notes


def _under_own_names(model: Any, stored: dict[str, Lazy]) -> tuple[dict[str, Lazy], list[str]]:
    """The stored tensors for which the model has a place, and the names of the others."""
    if hf_compat.is_diffusers_model(model):
        wanted = model.state_dict().keys()
        return {name: stored[name] for name in stored if name in wanted}, [n for n in stored if n not in wanted]
    from equishard.backends.torch.hf.weight_names import rename

    return rename(model, stored)


def _tie(model: Any, tensors: dict[str, Lazy]) -> list[str]:
    """Give tied names the tensor that any of them has. As in transformers, one with other values is untied."""
    groups: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        groups.setdefault(id(parameter), []).append(name)
    untied = []
    for names in groups.values():
        first = next((tensors[name] for name in names if name in tensors), None)
        for name in names if first is not None else ():
            assert first is not None
            if (own := tensors.setdefault(name, first)) is not first and not _equal(own, first):
                parent, _, key = name.rpartition(".")
                setattr(model.get_submodule(parent), key, nn.Parameter(torch.empty_like(model.get_parameter(name))))
                model.all_tied_weights_keys.pop(name, None)
                untied.append(name)
    return untied


def _equal(a: Lazy, b: Lazy) -> bool:
    same = (a.shape, a.dtype) == (b.shape, b.dtype)
    return same and all(np.array_equal(x, y) for x, y in zip(a.blocks(), b.blocks(), strict=True))


def _adapt(model: Any, config: Any) -> tuple[Any, dict[str, Tensor]]:
    """The model with a new adapter, and the adapter's first values, which are small enough to hold whole."""
    import peft

    if not isinstance(config, peft.LoraConfig):
        raise EquishardError(f"lora must be a peft.LoraConfig, not {config!r}.")
    if config.init_lora_weights not in (True, "gaussian") or config.use_dora or config.trainable_token_indices:
        raise EquishardError(
            "No rank holds the base weights whole, so from_pretrained takes neither DoRA, nor trainable tokens, nor "
            'another init_lora_weights than True or "gaussian". '
            "Load the model with transformers, add the adapter, and pass it to shard(). "
            "A folder in fp8 or MXFP4 needs `dequantize=True` there."
        )
    try:
        model = peft.get_peft_model(model, config)
    except ValueError as error:
        raise EquishardError(f"peft cannot add this adapter: {error}") from error
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            for name in ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B"):
                getattr(layer, name).to_empty(device="cpu")
            layer.reset_lora_parameters(model.active_adapter, config.init_lora_weights)
    return model, {name: p.detach() for name, p in model.named_parameters() if not p.is_meta}
