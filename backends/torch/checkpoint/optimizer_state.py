"""An optimizer's state by parameter name, to and from a checkpoint."""

import torch
from torch import Tensor

from equishard.backends.torch.checkpoint.arrays import lazy, to_tensor, torch_dtype
from equishard.backends.torch.checkpoint.model_state import listed, share
from equishard.backends.torch.optim import libraries
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.optim.updates import IMPLEMENTATION, ShardUpdate, settings_of
from equishard.backends.torch.optim.whole_state import OWN, load_shared_state, place_state
from equishard.checkpoint import Contents, Lazy, OptimizerState, Share
from equishard.errors import EquishardError

_SHARED = ""
"""In place of a parameter's name, for the state that some optimizers keep under keys of their own."""


def _members(optimizer: ShardedOptimizer) -> list[list[str]]:
    groups: list[list[str]] = [[] for _ in optimizer.param_groups]
    for param, update in optimizer.update_of.items():
        groups[update.members[param]].append(param.name)
    return groups


def pack_optimizer(optimizer: ShardedOptimizer) -> OptimizerState[Share]:
    """This rank's part. Of a parameter's other state, the rank that saves its first element saves the one copy."""
    groups = zip(optimizer.param_groups, _members(optimizer), strict=True)
    saved = OptimizerState[Share](optimizer.cls.__name__, [settings_of(g) | {"params": names} for g, names in groups])
    if optimizer.owners.has_own_state_dict:
        own = optimizer.owners.updates[0].own_state_dict(optimizer.param_groups)
        saved.whole = {} if own is None else {_SHARED: {OWN: own}}
        return saved
    for update in optimizer.updates:
        in_pieces = isinstance(update, ShardUpdate)
        for param, tensor in update.tensors.items():
            owned = [box for box, _ in param.boxes(tensor, owned=True)] if in_pieces else []
            for key, value in libraries.as_plain_tensors(update.state(param)).items():
                if isinstance(value, Tensor) and value.shape == tensor.shape and key != "step":
                    if owned or not in_pieces:
                        part = share(param, value) if in_pieces else Share.whole(lazy(value))
                        saved.sharded.setdefault(param.name, {})[key] = part
                elif not in_pieces or any(not any(box.offset) for box in owned):
                    saved.whole.setdefault(param.name, {})[key] = value
        if shared := {str(key): value for key, value in update.inner.state.items() if isinstance(key, str)}:
            saved.whole[_SHARED] = shared
    return saved


def _from_optax(saved: OptimizerState[Lazy]) -> bool:
    """optax has no groups, and its settings are not state."""
    return any("optax" in group for group in saved.groups)


def check_optimizer(where: object, saved: OptimizerState[Lazy], optimizer: ShardedOptimizer) -> None:
    remedy = "Build the optimizer as it was saved, or load without one."
    kind, ours = optimizer.cls.__name__, _members(optimizer)
    if _from_optax(saved):
        kind, ours = {"Adam": "AdamW"}.get(kind, kind), [[name for names in ours for name in names]]
    if saved.kind != kind:
        raise EquishardError(f"{where} holds the state of {saved.kind}, not {optimizer.cls.__name__}. {remedy}")
    if len(saved.groups) != len(ours):
        raise EquishardError(f"{where} has {len(saved.groups)} parameter groups, not {len(ours)}. {remedy}")
    for index, (group, names) in enumerate(zip(saved.groups, ours, strict=True)):
        if odd := sorted(set(group.get("params", ())) ^ set(names)):
            raise EquishardError(
                f"Of {where} and the optimizer, only one trains {listed(odd)} in group {index}. {remedy}"
            )
    for param in optimizer.update_of:
        for key, tensor in saved.sharded.get(param.name, {}).items():
            if tensor.shape != param.shape:
                raise EquishardError(f"{where} holds the {key} of {param.name} in shape {tensor.shape}. {remedy}")


@torch.no_grad()
def unpack_optimizer(saved: OptimizerState[Lazy], contents: Contents[Lazy], optimizer: ShardedOptimizer) -> None:
    if not _from_optax(saved):
        for group, settings in zip(optimizer.param_groups, saved.groups, strict=True):
            group.update({key: value for key, value in settings_of(settings).items() if key not in IMPLEMENTATION})
    if OWN in saved.whole.get(_SHARED, {}):
        optimizer.owners.updates[0].load_own_state_dict(saved.whole[_SHARED][OWN])
        optimizer.stepped = dict.fromkeys(optimizer.update_of)
        return
    with_state = {*saved.sharded, *saved.whole}
    optimizer.stepped = {param: None for param in optimizer.update_of if param.name in with_state}
    for update in optimizer.updates:
        for param, like in update.tensors.items():
            state = update.state(param)
            new = {
                key: place_state(update, param, key, value) for key, value in saved.whole.get(param.name, {}).items()
            }
            for key, stored in saved.sharded.get(param.name, {}).items():
                follows_master = stored.dtype == contents.weights.get(param.name, stored).dtype
                dtype = like.dtype if follows_master else torch_dtype(stored.dtype)
                if isinstance(update, ShardUpdate):  # an existing tensor may be a file's
                    new[key] = state[key] if isinstance(state.get(key), Tensor) else torch.empty_like(like)
                    for box, view in param.boxes(new[key]):
                        view.copy_(to_tensor(stored.read(box)))
                else:
                    new[key] = to_tensor(stored.read()).to(like.device, dtype)
            state.clear()
            state.update(libraries.from_plain_tensors(new, update.cls))
        load_shared_state(update, saved.whole.get(_SHARED, {}))
        if isinstance(update, ShardUpdate):
            update.state_replaced()
