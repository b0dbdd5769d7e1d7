"""Completes a LoRA checkpoint with the frozen weights that it leaves out, so that it can be merged."""

import dataclasses

from equishard.checkpoint import Contents, Lazy, read_pretrained
from equishard.checkpoint.hub import locate
from equishard.checkpoint.lora import plain
from equishard.checkpoint.quantized import Quantized, find_quantized
from equishard.errors import EquishardError
from equishard.quantization import CODES, SCALES, Packing
from equishard.research.train.identity import check_same_weights, weights_digest


def with_base_weights(contents: Contents[Lazy], model: str | None) -> Contents[Lazy]:
    """Read the omitted weights from `model`, by default the one that the adapter was trained on."""
    import torch
    import transformers

    from equishard.backends.torch.checkpoint.pickles import read_weights
    from equishard.backends.torch.hf import quantized
    from equishard.backends.torch.hf.weight_names import rename
    from equishard.backends.torch.quantized import bitsandbytes

    adapter, settings = contents.model.adapter or {}, dict(contents.model.config or {})
    name = model or adapter["config"].get("base_model_name_or_path")
    remedy = "This checkpoint holds only an adapter. To merge it, name its base model with --model NAME|DIR."
    kind = getattr(transformers, next(iter(settings.get("architectures") or ()), ""), None)
    if not name or not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise EquishardError(remedy if not name else "The checkpoint does not name its class. Export without --merge.")
    try:
        base = read_pretrained(name, read_weights)
        stored = find_quantized(base.weights, (base.model.config or {}).get("quantization_config"))
    except EquishardError as error:
        raise EquishardError(f"{error} {remedy}") from None
    saved = contents.extra.get("model") if isinstance(contents.extra, dict) else None
    if isinstance(saved, dict) and "weights" in saved:  # `equishard train` wrote it
        check_same_weights(name, weights_digest(locate(name, ["config.json"])), saved)
    with torch.device("meta"):
        empty = kind(transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings))
    tensors, shapes = rename(empty, stored)[0], {key: tuple(value.shape) for key, value in empty.state_dict().items()}
    tensors = quantized.as_in_model(empty, tensors)
    packings = {plain(key): Packing.from_dict(fields) for key, fields in contents.model.quantized.items()}
    # The adapter was trained on the quantised weights, so it is merged into those.
    again = {key: one for key, one in packings.items() if key in tensors and not isinstance(tensors[key], Quantized)}
    if again:
        bitsandbytes.require()
    dtype = getattr(torch, settings.get("dtype") or "float32")
    tensors |= quantized.stored_parts(quantized.quantize_when_read(tensors, again, dtype, torch.device("cpu")))
    for key, packing in packings.items():
        shapes |= {key + CODES: packing.codes_shape, key + SCALES: packing.scales_shape}
    weights = dict(contents.weights)
    for omitted in contents.omitted:
        tied = [omitted, *(alias for alias, own in contents.aliases.items() if own == omitted)]
        found = next((tensors[key] for key in map(plain, tied) if key in tensors), None)
        if found is None or found.shape != shapes.get(plain(omitted)):
            raise EquishardError(f"{name} has no {plain(omitted)} of the right shape. {remedy}")
        weights[omitted] = found
    return dataclasses.replace(contents, weights=weights, omitted=[])
