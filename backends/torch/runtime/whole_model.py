"""Makes a sharded model the plain one for a while, on every rank."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from equishard.backends.torch.hf import quantized
from equishard.backends.torch.quantized.modules import Packed
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.whole import assemble


@contextlib.contextmanager
def whole_model(state: Sharded, model: nn.Module, finish: Callable[[], bool] | None = None) -> Iterator[nn.Module]:
    """Edits are lost, unless `finish` keeps them. It runs last, and returns True if the model is to stay whole."""
    engine, world = state.engine, state.world
    world.control.meet("gathered()")
    state.module_hooks.recover()
    engine.absorb_edits()
    params, fusing = list(engine.params.values()), Patches()
    trainable = [param.parameter.requires_grad for param in params]
    for param in params:
        local = param.bucket.resident and not param.spread
        param.unshard(None if local else assemble(param, param.piece(param.bucket.shard)))
        param.parameter.requires_grad_(False)
    state.gathered, rebuilt = True, False
    try:
        with state.patches.suspended():
            for module in model.modules():
                if hasattr(type(module), "generate") and hf_compat.is_pretrained_model(module):
                    fusing.wrap(module, lambda inner, /, *a, **k: _generate_fused(model, inner, a, k), "generate")
            quantized.decode_on_merge(model, fusing)
            try:
                yield model
            finally:
                fusing.undo()
        if finish is None:
            world.control.meet("the end of gathered()")
        else:
            rebuilt = finish()
    finally:
        state.gathered = False
        for param, flag in zip(params, trainable, strict=True):
            param.forget_data()
            param.parameter.requires_grad_(flag)
            if not rebuilt:
                param.reshard()


def _generate_fused(model: nn.Module, generate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Merges LoRA into copies of the weights, so that undoing it is exact."""
    layers: list[Any] = [m for m in model.modules() if hf_compat.is_lora_layer(m)]
    layers = [m for m in layers if not (m.merged or m.disable_adapters or "adapter_names" in kwargs)]
    layers = [m for m in layers if not isinstance(m.get_base_layer(), Packed)]
    kept = [(m.base_layer, name, p) for m in layers for name, p in m.base_layer.named_parameters(recurse=False)]
    try:
        for base, name, parameter in kept:
            # A copy also leaves a tied weight alone.
            torch_compat.own_parameters(base)[name] = nn.Parameter(parameter.detach().clone(), False)
        for layer in layers:
            layer.merge()
        return generate(*args, **kwargs)
    finally:
        for base, name, parameter in kept:
            torch_compat.own_parameters(base)[name] = parameter
        for layer in layers:
            layer.merged_adapters.clear()
