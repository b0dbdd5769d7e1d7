"""Quantised weights in a check. The plain model has them decoded and frozen, and the ranks have them packed."""

import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from equishard.backends.torch.hf import quantized
from equishard.backends.torch.quantized import modules
from equishard.checkpoint.lazy import in_memory
from equishard.checkpoint.quantized import Quantized, code_values
from equishard.quantization import CODES, FROM_BITSANDBYTES, SCALES, Packing, bitsandbytes_settings

_SMALL_BLOCK = [4, 6]  # of fp8, so that a small weight has several


class Stored(NamedTuple):
    packing: Packing
    codes: np.ndarray
    scales: np.ndarray


def settings_for(format: str) -> dict[str, Any]:
    if format in FROM_BITSANDBYTES:
        return bitsandbytes_settings(format)
    return {"quant_method": format, "weight_block_size": _SMALL_BLOCK}


@torch.no_grad()
def draw(model: Any, format: str, seed: int) -> dict[str, Stored]:
    """Random codes and scales for the weights that `format` would quantise. `model` gets their values."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    generator, table, drawn = np.random.default_rng(seed), code_values(format), {}
    valid = np.flatnonzero(np.isfinite(table).all(1)).astype(np.uint8)
    for name, packing in quantized.choose_packings(base, settings_for(format)).items():
        if ".lora_" in name:
            continue
        size = 1 / math.sqrt(max(packing.shape[-2:])) / table[valid].std()
        scales = (size * generator.uniform(0.5, 1.5, packing.scales_shape[:-1])).astype(np.float32)[..., None]
        scales = (np.log2(scales).round() + 127).astype(np.uint8) if format == "mxfp4" else scales.view(np.uint8)
        codes, weight = generator.choice(valid, packing.codes_shape), base.get_parameter(name)
        values = Quantized.of(packing, in_memory(codes), in_memory(scales)).read()
        weight.requires_grad_(False).copy_(torch.from_numpy(values))
        drawn[names[id(weight)]] = Stored(packing, codes, scales)
    return drawn


def take_apart(given: nn.Module) -> tuple[nn.Module, dict[str, Stored]]:
    """A copy on the CPU with plain weights, and what was quantised in it."""
    model = copy.deepcopy(given).to("cpu")
    with quantized.packed(model, torch.device("cpu")):
        stored = {
            name: Stored(packing, *(model.get_parameter(name + ending).numpy() for ending in (CODES, SCALES)))
            for name, packing in modules.packings_of(model).items()
        }
    if stored:
        modules.set_precision(model, torch.float32, fused=False)
        quantized.decode_for_good(model)
    return model, stored


def pack(model: nn.Module, stored: Mapping[str, Stored]) -> nn.Module:
    for name, (packing, codes, scales) in stored.items():
        parent, _, key = name.rpartition(".")
        modules.pack(model.get_submodule(parent), key, packing, torch.tensor(codes), torch.tensor(scales))
    return model


def decoded(weights: dict[str, np.ndarray], stored: Mapping[str, Stored]) -> dict[str, np.ndarray]:
    """A rank's state dict, with the plain model's entries."""
    for name, one in stored.items():
        codes, scales = (in_memory(weights.pop(name + ending)) for ending in (CODES, SCALES))
        weights[name] = Quantized.of(one.packing, codes, scales).read()
    return weights
