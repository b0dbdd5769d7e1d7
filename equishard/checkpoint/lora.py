"""A LoRA model's tensors, which have PEFT's names, as an adapter or merged into the base weights."""

import dataclasses
import re
from typing import Any

import numpy as np

from equishard.checkpoint.contents import Contents
from equishard.checkpoint.lazy import Lazy
from equishard.errors import EquishardError
from equishard.layout import Box

_PREFIX = "base_model.model."
_ADAPTED = re.compile(r"(.*)\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.([^.]+)(\..*)?")


def plain(name: str) -> str:
    """The plain model's name for a base weight, or for a copy of one that is trained whole."""
    return re.sub(r"\.(base_layer|original_module|modules_to_save\.[^.]+)(?=\.)", "", name.removeprefix(_PREFIX))


def adapter_tensors(contents: Contents[Lazy], adapter: dict[str, Any]) -> dict[str, Lazy]:
    """What PEFT keeps in adapter_model.safetensors: the adapter, and whatever else its config says was trained."""
    tensors, bias, found = contents.state_dict(), adapter["config"].get("bias", "none"), {}
    for name, tensor in tensors.items():
        if match := _ADAPTED.fullmatch(name):
            module, kind, owner, rest = match.groups("")
            if owner == adapter["name"]:
                rest = "" if kind == "lora_magnitude_vector" else rest
                key = module + rest if kind == "modules_to_save" else f"{module}.{kind}{rest}"
                found[key if key.startswith(_PREFIX) else _PREFIX + key] = tensor
        elif name.endswith(".base_layer.bias" if bias == "lora_only" else ".bias") and bias != "none":
            found[name if name.startswith(_PREFIX) else _PREFIX + name] = tensor
    return found


def _plus_product(base: Lazy, a: Lazy, b: Lazy, scale: float, transposed: bool) -> Lazy:
    """base + scale × B A, in at least fp32."""
    dtype = np.dtype(np.float64 if base.dtype == np.float64 else np.float32)

    def fill(box: Box, out: np.ndarray) -> None:
        row, column = (1, 0) if transposed else (0, 1)
        left = b.read(Box.whole(b.shape).along(0, box.offset[row], box.shape[row])).astype(dtype)
        right = a.read(Box.whole(a.shape).along(1, box.offset[column], box.shape[column])).astype(dtype)
        delta = left @ right * dtype.type(scale)
        np.copyto(out, base.read(box).astype(dtype) + (delta.T if transposed else delta), casting="unsafe")

    return Lazy(base.shape, dtype, fill)


def merged(contents: Contents[Lazy], adapter: dict[str, Any]) -> Contents[Lazy]:
    """The plain model that computes what the adapted one does."""
    tensors, own = contents.state_dict(), adapter["name"]
    changed: dict[str, Lazy] = {}
    for name, tensor in tensors.items():
        match = _ADAPTED.fullmatch(name)
        if not match or match[3] != own:
            continue
        module, kind, _, rest = match.groups("")
        base = tensors.get(f"{module}.base_layer.weight")
        if kind == "modules_to_save":
            changed[f"{module}.original_module{rest}"] = tensor
        elif module not in adapter["scales"] or base is None or not len(base.shape) == len(tensor.shape) == 2:
            raise EquishardError(
                f"Only plain LoRA on a layer can be merged here, and that on {module} is not. Export the adapter "
                "instead, or call merge_and_unload() inside `with backend.gathered(model):`."
            )
        elif kind in ("lora_A", "lora_embedding_A"):
            b = tensors[f"{module}.{kind[:-1]}B.{own}{rest}"]
            transposed = kind == "lora_embedding_A" or module in adapter["transposed"]
            changed[f"{module}.base_layer.weight"] = _plus_product(
                base, tensor, b, adapter["scales"][module], transposed
            )

    def kept(stored: dict[str, Lazy]) -> dict[str, Lazy]:
        return {plain(name): changed.get(name, t) for name, t in stored.items() if not _ADAPTED.fullmatch(name)}

    aliases = {alias: name for alias, name in contents.aliases.items() if not _ADAPTED.fullmatch(alias)}
    model, weights = dataclasses.replace(contents.model, adapter=None), contents.weights
    if any(alias in changed or name in changed for alias, name in aliases.items()):  # the two no longer agree
        weights, aliases = weights | {alias: tensors[alias] for alias in aliases}, {}
        if model.config and model.config.get("is_encoder_decoder"):
            raise EquishardError(
                "Merging would untie the embeddings of an encoder-decoder. Export the adapter instead."
            )
        model.config = model.config and model.config | {"tie_word_embeddings": False}
    return Contents(
        kept(weights), kept(contents.buffers), {plain(a): plain(n) for a, n in aliases.items()}, model=model
    )
