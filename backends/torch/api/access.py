"""Whole tensors from a sharded model. Every rank makes these calls together."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor, nn

from equishard.backends.torch.api.sharding import shard, unshard_for_good
from equishard.backends.torch.runtime.state import Sharded, sharded
from equishard.backends.torch.runtime.whole_model import whole_model
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.zero.bucket import keep_precision
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param, whole_shape
from equishard.backends.torch.zero.whole import assemble
from equishard.errors import EquishardError


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """The plain model's `state_dict`, on the CPU of every rank, in master precision.

    Args:
        model: a sharded model.

    Example:
        plain.load_state_dict(backend.full_state_dict(model))
    """
    return whole_state_dict(sharded(model))


def whole_state_dict(
    state: Sharded, wanted: Callable[[ShardedParam], bool] = lambda _: True, keep: bool = True
) -> dict[str, Tensor]:
    """`full_state_dict` with only the `wanted` parameters. A rank that does not `keep` it only sends its shards."""
    state.world.control.meet("full_state_dict()")
    state.engine.absorb_edits()
    wholes: dict[ShardedParam, Tensor] = {}
    for param in filter(wanted, state.engine.params.values()):
        whole = assemble(param, param.piece(param.bucket.master))
        wholes |= {param: whole.cpu()} if keep else {}
    found = [(name, value, sharded_param(value)) for name, value in named_state(state).items() if keep]
    return {
        name: wholes[param] if param else value.detach().to("cpu", copy=True)
        for name, value, param in found
        if param is None or param in wholes
    }


def load_whole_state_dict(state: Sharded, tensors: Mapping[str, Tensor], strict: bool) -> None:
    """The plain model's `load_state_dict`, into the master weights. Every rank passes the same."""
    state.world.control.meet("load_state_dict()")
    own = named_state(state)
    if strict and (odd := sorted(own.keys() ^ tensors.keys())):
        raise EquishardError(f"The state dict and the model differ in {len(odd)} names, such as {odd[0]}.")
    for name in own.keys() & tensors.keys():
        if tuple(tensors[name].shape) != tuple(whole_shape(own[name])):
            raise EquishardError(
                f"{name} has the shape {list(tensors[name].shape)} in the state dict, not the model's."
            )
    for bucket in state.engine.buckets:
        bucket.absorb_edits()
        bucket.fill(lambda name, box: tensors[name][box.slices()], [p for p in bucket.params if p.name in tensors])
        bucket.publish().wait()
    for name, buffer in own.items():
        if name in tensors and sharded_param(buffer) is None:
            buffer.detach().copy_(tensors[name])


def named_state(state: Sharded) -> dict[str, Tensor]:
    """The parameters and persistent buffers themselves, under their `state_dict` names."""
    with state.patches.suspended():
        entries = state.module_hooks.model.state_dict(keep_vars=True)
    return {name: value for name, value in entries.items() if isinstance(value, Tensor)}


def full_gradients(model: nn.Module) -> dict[str, Tensor]:
    """The gradients so far, before clipping, on the CPU of every rank, named as in `named_parameters()`.

    Parameters whose `.grad` would be None in plain torch are left out.

    Args:
        model: a sharded model.

    Example:
        gradient = backend.full_gradients(model)["lm_head.weight"]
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


def gathered(model: nn.Module) -> contextlib.AbstractContextManager[nn.Module]:
    """Inside, `model` is the plain model on every rank: whole, with no collectives and no gradients.

    Each rank can `generate()` on its own, with LoRA fused into the weights for each such call. On leaving, rank 0's
    edits to the parameters are written back; elements that it did not change keep their master precision. If modules
    or shapes were changed, as by `merge_and_unload`, the model is sharded anew and needs a new optimizer.

    Args:
        model: a sharded model.

    Example:
        with backend.gathered(model):
            answer = model.generate(**prompt)
    """
    return _gathered(sharded(model), model)


@contextlib.contextmanager
def _gathered(state: Sharded, model: nn.Module) -> Iterator[nn.Module]:
    rebuilt = False

    def keep_edits() -> bool:
        nonlocal rebuilt
        params = state.engine.params.values()
        changed = state.tree.changed() or any(param.parameter.shape != param.shape for param in params)
        rebuilt = "changed" in state.world.control.meet("the end of gathered()", "changed" * changed)
        if not rebuilt:
            _write_back(state)
        return rebuilt

    with whole_model(state, model, keep_edits):
        yield model
    if rebuilt:
        _shard_anew(state)
    for bucket in () if rebuilt else state.engine.buckets:
        bucket.publish().wait()


@torch.no_grad()
def _write_back(state: Sharded) -> None:
    for param in state.engine.params.values():
        whole = param.parameter.detach().contiguous()
        if whole.numel():
            state.world.all.broadcast(whole).wait()
        for box, master in param.boxes(param.piece(param.bucket.master)):
            keep_precision(master, whole[box.slices()])


def _shard_anew(old: Sharded) -> None:
    """For a model whose modules or shapes have changed. Unchanged elements keep their master precision."""
    params = [param for param in old.engine.params.values() if param.bucket.master.dtype != param.dtype]
    masters = {id(param.parameter): assemble(param, param.piece(param.bucket.master)).cpu() for param in params}
    unshard_for_good(old)
    # After `merge_and_unload`, users go on with the model inside peft's wrapper.
    unloaded = not any("base_layer" in torch_compat.children(module) for module in old.model.modules())
    own = dataclasses.replace(old.world.extensions, transform=None)  # its changes have stayed
    engine = sharded(shard(hf_compat.unwrap_adapters(old.model) if unloaded else old.model, old.plan, own)).engine
    engine.scaler = old.engine.scaler if engine.scaler.dynamic == old.engine.scaler.dynamic else engine.scaler
    for param in engine.params.values():
        before = masters.get(id(param.parameter))
        for box, master in param.boxes(param.piece(param.bucket.master)) if before is not None else ():
            if before is not None and before.shape == param.shape:
                precise = before[box.slices()].to(master.device)
                keep_precision(precise, master.to(param.dtype))
                master.copy_(precise)
