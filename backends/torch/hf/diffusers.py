"""What is particular to diffusers' models. The package itself is imported only to open one of its folders."""

from torch import nn

_USED_AFTER_THE_BLOCKS = {"DiTTransformer2DModel": "transformer_blocks.0.norm1.emb"}


def used_after_blocks(model: nn.Module) -> list[str]:
    """The parameters of a block that the model's head uses too. A probe would need the model's inputs to find them."""
    layers = [module.get_submodule(path) for module in model.modules() if (path := _path_in(module))]
    used = {id(parameter) for layer in layers for parameter in layer.parameters()}
    return [name for name, parameter in model.named_parameters() if id(parameter) in used]


def _path_in(module: nn.Module) -> str | None:
    is_theirs = type(module).__module__.startswith("diffusers.")
    return _USED_AFTER_THE_BLOCKS.get(type(module).__name__) if is_theirs else None
