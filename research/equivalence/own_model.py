"""A user's model, ready for a check: a float64 copy on the CPU, without dropout."""

import os
import re
from typing import Any

import psutil
import torch
from torch import nn

from equishard.checkpoint.files import read_json
from equishard.checkpoint.hub import locate
from equishard.errors import EquishardError
from equishard.quantization import format_of
from equishard.research.equivalence import quantized
from equishard.research.equivalence.exact import Float64
from equishard.research.equivalence.heads import auto_class, heads_for
from equishard.research.equivalence.models import from_config, randomise
from equishard.research.equivalence.scaling import small_config

_RANDOM = re.compile("dropout|pdrop|layerdrop|jitter|drop_path|drop_prob")


def load(name: str | os.PathLike[str], full: bool, ranks: int, head: str | None = None, layers: int = 2) -> nn.Module:
    """The architecture of a Hugging Face name or folder, with random weights. The config names the default head."""
    import transformers

    path = locate(name, ["config.json"]) / "config.json"
    if not path.is_file():
        raise EquishardError(f"{name} has no config.json. Give a Hugging Face model's folder, or its name on the hub.")
    settings = read_json(path)
    for key in ("quantization_config", "auto_map", "dtype", "torch_dtype"):
        settings.pop(key, None)
    try:
        config = transformers.AutoConfig.for_model(**settings)
    except Exception as error:  # configs validate themselves, each with errors of its own
        raise EquishardError(f"transformers cannot read the config of {name}: {_first_line(error)}") from error
    head = _choose_head(config, head)
    auto = auto_class(head)
    if head == "sequence-classification" and getattr(config.get_text_config(), "pad_token_id", 0) is None:
        config.get_text_config().pad_token_id = 0  # without one, a decoder takes only one row at a time
    try:
        config = config if full else type(config).from_dict(small_config(config.to_dict(), layers))
        with torch.device("meta"):
            meta_model = from_config(config, auto)
    except Exception as error:
        raise EquishardError(
            f"{name} cannot be built{' scaled down' * (not full)}: {_first_line(error)} "
            "Give a folder with a small config.json of this architecture, and pass --full."
        ) from error
    _check_memory(meta_model, ranks, "Leave out --full" if full else "Give a folder with a smaller config.json")
    model = from_config(config, auto)
    randomise(model, seed=0)
    return without_dropout(model)


@torch.no_grad()
def from_module(given: nn.Module, ranks: int) -> tuple[nn.Module, dict[str, quantized.Stored]]:
    """A copy, and its quantised weights. The others get a little noise: zero biases and adapters hide faults."""
    if any(parameter.is_meta for parameter in given.parameters()):
        raise EquishardError("This model is on the meta device. Build a small one on the CPU, or give verify its name.")
    _check_memory(given, ranks, "Give a narrower or shallower model")
    model, stored = quantized.take_apart(given)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.double().train().named_parameters():
        parameter.grad = None
        if parameter.is_floating_point() and name not in stored:
            parameter.add_(torch.randn(parameter.shape, generator=generator, dtype=torch.float64), alpha=0.02)
    for module in model.modules():
        # transformers adds these hooks at the first call that needs them, and they cannot be sent to the ranks.
        vars(module).pop("_output_capturing_hooks_installed", None)
        for key, hook in list(module._forward_hooks.items()):
            if getattr(hook, "__name__", None) == "output_capturing_hook":
                del module._forward_hooks[key]
        config = vars(module).get("config")
        if hasattr(config, "_experts_implementation"):
            config._experts_implementation = "eager"  # type: ignore[union-attr]
        if re.fullmatch(r"transformers\..*\.(Llama|Mistral|Qwen2|Qwen3)RotaryEmbedding", _path(type(module))):
            with Float64():  # JAX works the frequencies out in float64
                module._buffers.update(type(module)(config)._buffers)
    return without_dropout(model), stored


def stored_format(name: str | os.PathLike[str]) -> str | None:
    """The format of a model whose config says that it is quantised."""
    settings = read_json(locate(name, ["config.json"]) / "config.json").get("quantization_config")
    return format_of(settings) if settings else None


def stock_copy(model: Any) -> nn.Module:
    """What `model`'s config describes, with `model`'s parameters."""
    stock = from_config(model.config, auto_class("causal-lm"))
    stock.load_state_dict(model.state_dict(), strict=False)
    for name, parameter in stock.named_parameters():
        parameter.requires_grad_(model.get_parameter(name).requires_grad)
    return stock


def _choose_head(config: Any, head: str | None) -> str:
    possible = heads_for(config)
    if not possible:
        raise EquishardError(
            f"{config.model_type} is not a language model, so its inputs are unknown. "
            "In Python, pass equishard.research.equivalence.verify the model and a `batch`."
        )
    if head is not None and head not in possible:
        raise EquishardError(f"{config.model_type} has no {head} head. It has: {', '.join(possible)}.")
    return head or possible[0]


def without_dropout(model: nn.Module) -> nn.Module:
    """Dropout's masks depend on the plan."""
    for module in model.modules():
        if isinstance(module, nn.modules.dropout._DropoutNd):
            module.p = 0.0
        for settings in (vars(module), getattr(vars(module).get("config"), "__dict__", {})):
            settings.update(
                {key: 0.0 for key, value in settings.items() if _RANDOM.search(key) and type(value) is float}
            )
            if settings.get("apply_spec_augment"):
                settings["apply_spec_augment"] = False
    return model


def _check_memory(model: nn.Module, ranks: int, remedy: str) -> None:
    """The oracle, JAX and each rank hold about twelve float64 copies: weights, moments and each step's gradients."""
    size = sum(parameter.numel() for parameter in model.parameters())
    needed, free = 12 * 8 * size * (ranks + 2), psutil.virtual_memory().available
    if needed > free:
        raise EquishardError(
            f"Checking {size:,} parameters on {ranks} ranks takes about {needed / 2**30:,.0f} GiB, and "
            f"{free / 2**30:.0f} GiB are free. {remedy}."
        )


def _path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _first_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
