"""Completes a LoRA checkpoint with the frozen weights that it leaves out, so that it can be merged."""

import dataclasses

from equishard.checkpoint import Contents, Lazy, read_pretrained
from equishard.checkpoint.hub import locate
from equishard.checkpoint.lora import plain
from equishard.errors import EquishardError
from equishard.research.train.identity import check_same_weights, weights_digest


def with_base_weights(contents: Contents[Lazy], model: str | None) -> Contents[Lazy]:
    """Read the omitted weights from `model`, by default the one that the adapter was trained on."""
    import torch
    import transformers

    from equishard.backends.torch.checkpoint.pickles import read_weights
    from equishard.backends.torch.hf.weight_names import rename

    adapter, settings = contents.model.adapter or {}, dict(contents.model.config or {})
    name = model or adapter["config"].get("base_model_name_or_path")
    remedy = "This checkpoint holds only an adapter. To merge it, name its base model with --model NAME|DIR."
    kind = getattr(transformers, next(iter(settings.get("architectures") or ()), ""), None)
    if not name or not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise EquishardError(remedy if not name else "The checkpoint does not name its class. Export without --merge.")
    try:
        stored = read_pretrained(name, read_weights).weights
    except EquishardError as error:
        raise EquishardError(f"{error} {remedy}") from None
    saved = contents.extra.get("model") if isinstance(contents.extra, dict) else None
    if isinstance(saved, dict) and "weights" in saved:  # `equishard train` wrote it
        check_same_weights(name, weights_digest(locate(name, ["config.json"])), saved)
    with torch.device("meta"):
        empty = kind(transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings))
    tensors, shapes = rename(empty, stored)[0], {key: tuple(value.shape) for key, value in empty.state_dict().items()}
    weights = dict(contents.weights)
    for omitted in contents.omitted:
        tied = [omitted, *(alias for alias, own in contents.aliases.items() if own == omitted)]
        found = next((tensors[key] for key in map(plain, tied) if key in tensors), None)
        if found is None or found.shape != shapes.get(plain(omitted)):
            raise EquishardError(f"{name} has no {plain(omitted)} of the right shape. {remedy}")
        weights[omitted] = found
    return dataclasses.replace(contents, weights=weights, omitted=[])
