"""Quantised models of transformers, diffusers and peft: which weights are packed, and how adapters meet them."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equishard.backends.torch.checkpoint.arrays import numpy_dtype, to_tensor
from equishard.backends.torch.expert.layers import find_experts
from equishard.backends.torch.quantized import bitsandbytes
from equishard.backends.torch.quantized.modules import Packed, pack, packed_modules
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.checkpoint import Lazy
from equishard.checkpoint.quantized import Quantized, computed
from equishard.errors import EquishardError
from equishard.quantization import (
    CODES,
    FROM_BITSANDBYTES,
    MXFP4_BLOCK,
    SCALES,
    Packing,
    bitsandbytes_packing,
    format_of,
    swapped,
)


def choose_packings(model: Any, settings: Mapping[str, Any]) -> dict[str, Packing]:
    """The weights of a plain model that a `quantization_config` quantises, by name, as transformers chooses them."""
    from transformers.quantizers.base import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    format = format_of(settings)
    skipped = settings.get("llm_int8_skip_modules" if format in FROM_BITSANDBYTES else "modules_to_not_convert")
    if skipped is None and not hf_compat.is_pretrained_model(model):
        skipped = []
    skipped = HfQuantizer.get_modules_to_not_convert(model, skipped, hf_compat.fp32_modules(model))
    experts = {layer.module for layer in find_experts(model)}
    packings = {}
    for prefix, module in model.named_modules():
        if not should_convert_module(prefix, skipped):
            continue
        if format in FROM_BITSANDBYTES and (type(module) is nn.Linear or hf_compat.is_conv1d(module)):
            shape = swapped(module.weight.shape) if hf_compat.is_conv1d(module) else tuple(module.weight.shape)
            packing = bitsandbytes_packing(format, shape, bool(settings.get("bnb_4bit_use_double_quant")))
            packings[f"{prefix}.weight"] = packing.transpose() if hf_compat.is_conv1d(module) else packing
        for name, weight in module.named_parameters(prefix, recurse=False):
            is_stack = module in experts and weight.ndim == 3
            if format == "mxfp4" and is_stack:
                packings[name] = Packing(format, swapped(weight.shape), (1, MXFP4_BLOCK), transposed=True)
            elif format == "fp8" and (is_stack or (type(module) is nn.Linear and weight.ndim == 2)):
                rows, columns = settings.get("weight_block_size", (128, 128))
                packings[name] = Packing(format, tuple(weight.shape), (rows, columns))
    return packings


def as_in_model(model: nn.Module, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """bitsandbytes stores a `Conv1D`'s weight as a linear layer's."""
    turned = {f"{name}.weight" for name, module in model.named_modules() if hf_compat.is_conv1d(module)}
    return {
        name: tensor.transpose() if name in turned and isinstance(tensor, Quantized) else tensor
        for name, tensor in tensors.items()
    }


def quantize_when_read(
    tensors: Mapping[str, Lazy], packings: Mapping[str, Packing], dtype: torch.dtype, device: torch.device
) -> dict[str, Lazy]:
    """`tensors`, with those in `packings` rounded to `dtype` and quantised. One is whole at a time."""

    @functools.lru_cache(maxsize=1)
    def both(name: str) -> tuple[np.ndarray, np.ndarray]:
        whole = to_tensor(tensors[name].read(out=np.empty(tensors[name].shape, numpy_dtype(dtype))))
        quantized = bitsandbytes.quantize(whole.to(device), packings[name])
        return quantized.codes.read(), quantized.scales.read()

    def lazily(name: str, packing: Packing) -> Quantized:
        codes = computed(packing.codes_shape, lambda: both(name)[0])
        return Quantized.of(packing, codes, computed(packing.scales_shape, lambda: both(name)[1]))

    return {name: lazily(name, packings[name]) if name in packings else tensor for name, tensor in tensors.items()}


def stored_parts(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """The codes and scales among `tensors`, under the names of their parameters."""
    quantized = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, Quantized)}
    codes = {name + CODES: tensor.codes for name, tensor in quantized.items()}
    return codes | {name + SCALES: tensor.scales for name, tensor in quantized.items()}


def packer(model: nn.Module, packings: Mapping[str, Packing], settings: Mapping[str, Any]) -> Callable[[], None]:
    """A function that packs these weights of a model on the meta device. Adapters can be added in between."""
    places = [(model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in packings]
    compute = settings.get("bnb_4bit_compute_dtype")

    def pack_all() -> None:
        for (module, name), packing in zip(places, packings.values(), strict=True):
            pack(module, name, packing)
            vars(module)["compute_dtype"] = getattr(torch, compute) if isinstance(compute, str) else compute

    return pack_all


@contextlib.contextmanager
def packed(model: nn.Module, device: torch.device) -> Iterator[None]:
    """From here on, bitsandbytes' layers in `model` are packed modules, unless the body raises."""
    for name, module in model.named_modules():
        method = vars(module).get("quantization_method")
        if method is not None and (method := getattr(method, "value", method)) != "bitsandbytes":
            format_of(module.config.quantization_config.to_dict())
            raise EquishardError(
                f"{name or type(module).__name__} was loaded with transformers' {method} layers, which do not train. "
                "Load it with backend.from_pretrained, which keeps its weights packed."
            )
    with contextlib.ExitStack() as stack:
        for layer in bitsandbytes.find_layers(model):
            stack.enter_context(bitsandbytes.taken_over(layer, device))
        for layer in filter(_adapts_a_packed_module, list(model.modules())):
            stack.enter_context(_adapter_for_packed(layer))
        yield


def _adapts_a_packed_module(module: Any) -> bool:
    return hf_compat.is_lora_layer(module) and isinstance(module.get_base_layer(), Packed)


@contextlib.contextmanager
def _adapter_for_packed(layer: Any) -> Iterator[None]:
    from peft.tuners import lora

    kind, fan_in_fan_out = type(layer), getattr(layer, "fan_in_fan_out", False)
    if kind.__module__ == "peft.tuners.lora.bnb":  # it computes the same, but would merge into 4 bits
        layer.__class__ = lora.Linear
        layer.fan_in_fan_out = layer.is_target_conv_1d_layer = hf_compat.is_conv1d(layer.get_base_layer())
    elif kind is lora.ParamWrapper:
        layer.__class__ = _parameter_adapter(kind)
    try:
        yield
    except BaseException:
        layer.__class__, layer.fan_in_fan_out = kind, fan_in_fan_out
        raise


@functools.cache
def _parameter_adapter(kind: Any) -> type:
    """peft adapts stacked experts by a parametrization, which needs a parameter."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
        base, name = self.get_base_layer(), self.parameter_name
        is_active = not (self.disable_adapters or self.merged or kwargs.get("adapter_names"))
        if not (is_active and isinstance(base, Packed) and name in base.packings):
            return kind.forward(self, *args, **kwargs)
        deltas = [self.get_delta_weight(adapter) for adapter in self.active_adapters if adapter in self.lora_A]
        with temporarily([(base, name, sum(deltas, getattr(base, name)))]):
            return self.base_layer(*args, **kwargs)

    return type(kind.__name__, (kind,), {"forward": forward, "__module__": kind.__module__})


def decode_on_merge(model: nn.Module, patches: Patches) -> None:
    """For a whole model: merging an adapter first makes all its weights plain, and so does `dequantize()`."""

    def merge(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        decode_for_good(model)
        return inner(*args, **kwargs)

    for layer in filter(_adapts_a_packed_module, model.modules()):
        patches.wrap(layer, merge, "merge")
    for module in filter(hf_compat.is_pretrained_model, model.modules()):
        if any(packed_modules(module)):
            patches.set(module, "dequantize", functools.partial(decode_for_good, module))
    refuse_saving_packed(model, patches)


def decode_for_good(model: nn.Module) -> nn.Module:
    """Its quantised weights become frozen parameters, with the values that they decode to."""
    for _, module in list(packed_modules(model)):
        weights = {name: getattr(module, name).source.decode().contiguous() for name in module.packings}
        module.unpack({name: nn.Parameter(weight, False) for name, weight in weights.items()})
    for marked in model.modules():
        hf_compat.forget_quantization(marked)
    return model


def refuse_saving_packed(model: nn.Module, patches: Patches) -> None:
    """`save_pretrained` would write our codes and scales, which transformers does not read. An adapter's works."""

    def save(module: nn.Module, inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not any(packed_modules(module)):  # it has been merged
            return inner(*args, **kwargs)
        raise EquishardError(
            "save_pretrained cannot write this model's quantised weights. Use backend.export(path, model), which "
            "decodes them to 16 bits, or backend.save for a checkpoint."
        )

    for module in model.modules():
        saves_weights = hf_compat.is_pretrained_model(module) or hf_compat.is_diffusers_model(module)
        if saves_weights and not hf_compat.saves_only_adapters(module) and any(packed_modules(module)):
            patches.wrap(module, functools.partial(save, module), "save_pretrained")
