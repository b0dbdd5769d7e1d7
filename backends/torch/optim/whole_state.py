"""An optimizer's state as a plain torch optimizer has it: whole tensors, by parameter."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NoReturn

import torch
from torch import Tensor

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.optim import libraries
from equishard.backends.torch.optim.adamw import KernelUpdate
from equishard.backends.torch.optim.updates import ShardUpdate, Update
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.zero.copies import read_only
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.backends.torch.zero.whole import assemble, scatter
from equishard.errors import EquishardError

State = dict[Any, Any]

OWN = "own state dict"
"""The one key of the state of a class that has a state dict of its own."""

NO_EDITS = (
    "This optimizer's state is sharded, so `.state` cannot change it. To reset it, make a new optimizer; to edit it, "
    "edit state_dict() and pass that to load_state_dict()."
)


def gather_state(update_of: Mapping[ShardedParam, Update], params: Sequence[ShardedParam], ranks: Group) -> State:
    """On the CPU, by parameter; what an optimizer keeps under keys of its own is there too. Collective."""
    own: State = {}
    for index, param in enumerate(params):
        update = update_of[param]
        for key, value in libraries.as_plain_tensors(update.state(param)).items():
            own.setdefault(index, {})[key] = (None, True) if _is_piece(update, value) else (value, False)
        own |= {key: value for key, value in update.inner.state.items() if isinstance(key, str)}
    merged: State = {}
    for other in ranks.exchange_tensors(own):
        merged = other | merged
    found: State = {key: value for key, value in merged.items() if isinstance(key, str)}
    for index, param in enumerate(params):
        for key, (value, in_pieces) in merged.get(index, {}).items():
            if in_pieces:
                value = assemble(param, update_of[param].state(param).get(key, param.bucket.master[:0])).cpu()
            found.setdefault(param, {})[key] = value
        if param in found:
            found[param] = libraries.from_plain_tensors(found[param], update_of[param].cls)
    return found


def check_state(param: ShardedParam, update: Update, state: State) -> None:
    for key, value in state.items() if isinstance(update, ShardUpdate) else ():
        if isinstance(value, Tensor) and value.ndim and value.shape != param.shape:
            raise EquishardError(
                f"This state dict has the {key} of {param.name} in the shape {list(value.shape)}, not "
                f"{list(param.shape)}. Build the optimizer with the parameters in the order in which it was saved."
            )


@torch.no_grad()
def scatter_state(update: Update, states: State) -> None:
    """Replace the state of `update` by this rank's part of `states`, which is as `gather_state` returns it."""
    for param, like in update.tensors.items():
        old, new = update.state(param), {}
        for key, value in libraries.as_plain_tensors(states.get(param, {})).items():
            if isinstance(update, ShardUpdate) and _is_whole_tensor(param, key, value):
                new[key] = (
                    old[key] if isinstance(old.get(key), Tensor) else torch.empty_like(like)
                )  # it may be a file's
                scatter(param, value, new[key])
            else:
                # As in torch, but for quantised state.
                follows = (
                    key != "step"
                    and isinstance(value, Tensor)
                    and value.dtype.itemsize > 1
                    and value.is_floating_point()
                )
                new[key] = place_state(update, param, key, copy.deepcopy(value.to(like.dtype) if follows else value))
        old.clear()
        old.update(libraries.from_plain_tensors(new, update.cls))
    load_shared_state(update, {key: copy.deepcopy(value) for key, value in states.items() if isinstance(key, str)})
    if isinstance(update, ShardUpdate):
        update.state_replaced()


def load_shared_state(update: Update, state: State) -> None:
    """What an optimizer keeps under keys of its own, for the rank that has its tensors."""
    if update.tensors:
        device = update.buckets[0].context.state.device
        update.inner.state.update(map_tensors(lambda tensor: tensor.to(device) if tensor.ndim else tensor, state))


def place_state(update: Update, param: ShardedParam, key: str, value: Any) -> Any:
    """A value that is not cut into pieces, on its device. torch counts steps on the host, unless it fuses them."""
    group = update.inner.param_groups[update.members[param]]
    on_device = key != "step" or isinstance(update, KernelUpdate) or group.get("fused") or group.get("capturable")
    if key == "step" and isinstance(update, ShardUpdate) and not isinstance(value, Tensor):
        value = torch.tensor(float(value), dtype=torch.float32)
    return map_tensors(lambda tensor: tensor.to(update.tensors[param].device if on_device else "cpu"), value)


class StateView(Mapping[Tensor, Any]):
    """`optimizer.state`. Looking costs nothing; an entry is a whole copy, which `read` fetches from all ranks."""

    def __init__(self, stepped: Sequence[ShardedParam], read: Callable[[ShardedParam], State]) -> None:
        self._stepped, self._read = stepped, read

    def __getitem__(self, parameter: Tensor) -> Mapping[str, Any]:
        param = sharded_param(parameter) if isinstance(parameter, Tensor) else None
        state = self._read(param) if param is not None and param in self._stepped else {}
        return MappingProxyType(map_tensors(lambda tensor: read_only(tensor, tensor, NO_EDITS), state))

    def __contains__(self, parameter: object) -> bool:
        return isinstance(parameter, Tensor) and sharded_param(parameter) in self._stepped

    def __iter__(self) -> Iterator[Tensor]:
        return (param.parameter for param in self._stepped)

    def __len__(self) -> int:
        return len(self._stepped)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise EquishardError(NO_EDITS)

    __setitem__ = __delitem__ = clear = pop = setdefault = update = _refuse


def _is_piece(update: Update, value: Any) -> bool:
    return isinstance(update, ShardUpdate) and isinstance(value, Tensor) and value.ndim > 0


def _is_whole_tensor(param: ShardedParam, key: str, value: Any) -> bool:
    counters = ("step", "mu_product", "eta", "mu")  # of torch's element-wise optimizers
    return isinstance(value, Tensor) and value.shape == param.shape and key not in counters
