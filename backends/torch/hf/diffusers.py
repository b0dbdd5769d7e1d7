"""What is particular to diffusers' models. The package itself is imported only to open one of its folders."""

from typing import Any

import numpy as np
from torch import nn

from equishard.checkpoint import Contents, Lazy
from equishard.errors import EquishardError

_USED_AFTER_THE_BLOCKS = {"DiTTransformer2DModel": "transformer_blocks.0.norm1.emb"}


def used_after_blocks(model: nn.Module) -> list[str]:
    """The parameters of a block that the model's head uses too. A probe would need the model's inputs to find them."""
    layers = [module.get_submodule(path) for module in model.modules() if (path := _path_in(module))]
    used = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in used]


def _path_in(module: nn.Module) -> str | None:
    is_theirs = type(module).__module__.startswith("diffusers.")
    return _USED_AFTER_THE_BLOCKS.get(type(module).__name__) if is_theirs else None


def build(where: object, stored: Contents[Lazy], model_class: Any) -> Any:
    """The model of a folder, in fp32 as diffusers loads it. Parameters that the files will fill get no memory."""
    import diffusers

    config = stored.model.config or {}
    model_class = model_class or getattr(diffusers, str(config["_class_name"]), None)
    if not (isinstance(model_class, type) and issubclass(model_class, diffusers.ModelMixin)):
        raise EquishardError(
            f"diffusers has no model {config['_class_name']!r}, which {where} names. Upgrade diffusers, or pass "
            "model_class."
        )

    def on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        """Buffers, such as rotary tables, must still be computed."""
        keeps = parameter.is_meta or not stored.weights
        return None if keeps else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    try:
        with nn.modules.module.register_module_parameter_registration_hook(on_meta):
            model = model_class.from_config(config)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise EquishardError(f"diffusers cannot build {where} from its config: {error}") from error
    return model.double() if any(tensor.dtype == np.float64 for tensor in stored.weights.values()) else model
