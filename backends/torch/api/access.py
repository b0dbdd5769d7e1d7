"""Whole tensors from a sharded model. Every rank makes these calls together."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.api.sharding import Sharded, sharded
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.bucket import keep_precision
from equishard.backends.torch.zero.parameter import sharded_param
from equishard.backends.torch.zero.whole import assemble
from equishard.errors import EquishardError


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The plain model's `state_dict`, on the CPU of every rank, in master precision."""
    state = sharded(model)
    state.world.control.meet("full_state_dict()")
    state.engine.absorb_edits()
    wholes = {param: assemble(param, param.piece(param.bucket.master)).cpu() for param in state.engine.params.values()}
    return {
        name: wholes[param] if (param := sharded_param(value)) else value.detach().to("cpu", copy=True)
        for name, value in named_state(state).items()
    }


def named_state(state: Sharded) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, under their `state_dict` names."""
    with state.patches.suspended():
        entries = state.module_hooks.model.state_dict(keep_vars=True)
    return {name: value for name, value in entries.items() if isinstance(value, Tensor)}


def full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """The gradients so far, before clipping, on the CPU of every rank, named as in `named_parameters()`.

    Parameters whose `.grad` would be None in plain torch are left out.
    """
    state = sharded(model)
    engine, found = state.engine, {}
    state.module_hooks.recover()
    for bucket in engine.finish_gradients("full_gradients()"):
        for param in bucket.params:
            if param.used:
                whole = assemble(param, param.piece(bucket.gradients.ready()))
                found[param.name] = whole.cpu().to(bucket.master.dtype) * engine.gradient_factor
    return {name: found[name] for name, _ in state.module_hooks.model.named_parameters() if name in found}


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[nn.Module]:
    """Inside, `model` is the plain model on every rank: whole, with no collectives and no gradients.

    Each rank can `generate()` on its own, with LoRA fused into the weights for each such call. On leaving, rank 0's
    edits to the parameters are written back; elements that it did not change keep their master precision.
    """
    state = sharded(model)
    engine, world = state.engine, state.world
    world.control.meet("gathered()")
    state.module_hooks.recover()
    engine.absorb_edits()
    params, fusing = list(engine.params.values()), Patches()
    trainable = [param.parameter.requires_grad for param in params]
    for param in params:
        local = param.bucket.resident and param.placement is None
        param.unshard(None if local else assemble(param, param.piece(param.bucket.shard)))
        param.parameter.requires_grad_(False)
    state.gathered = True
    try:
        with state.patches.suspended():
            for module in model.modules():
                if hasattr(type(module), "generate") and hf_compat.is_pretrained_model(module):
                    fusing.wrap(module, lambda inner, /, *a, **k: _generate_fused(model, inner, a, k), "generate")
            try:
                yield model
            finally:
                fusing.undo()
        world.control.meet("the end of gathered()")
        with torch.no_grad():
            for param in params:
                whole = param.parameter.detach().contiguous()
                if whole.shape != param.shape:
                    raise EquishardError(f"{param.name} cannot change its shape after shard(). Resize it before.")
                if whole.numel():
                    world.all.broadcast(whole).wait()
                for box, master in param.boxes(param.piece(param.bucket.master)):
                    keep_precision(master, whole[box.slices()])
    finally:
        state.gathered = False
        for param, flag in zip(params, trainable, strict=True):
            param.unshard()
            param.parameter.requires_grad_(flag)
            param.reshard()
    for bucket in engine.buckets:
        bucket.publish().wait()


def _generate_fused(model: nn.Module, generate: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Merges LoRA into copies of the weights, so that undoing it is exact."""
    layers: list[Any] = [m for m in model.modules() if hf_compat.is_lora_layer(m)]
    layers = [m for m in layers if not (m.merged or m.disable_adapters or "adapter_names" in kwargs)]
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
