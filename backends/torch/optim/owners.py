"""Optimizers that read whole tensors: one rank owns each tensor, steps it, and keeps its state.

If the class treats each tensor alone, the tensors are dealt to all ranks, and stepped in rounds of a few buckets. A
round's weights and gradients are whole only while it runs, and travel while the round before it computes. Any other
class has all its tensors on rank 0, for good.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from equishard.backends.torch.optim import coupling
from equishard.backends.torch.optim.coupling import lists_parameters, own_attributes, saves_itself
from equishard.backends.torch.optim.transfer import Transfer
from equishard.backends.torch.optim.updates import Groups, settings_of
from equishard.backends.torch.optim.whole_update import Action, WholeUpdate, run_rounds
from equishard.backends.torch.zero.bucket import Bucket, ShardingContext
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.errors import EquishardError

SIMPLE = int | float | str | None
_SMALL_ROUND = 1 << 20  # elements for each rank


def _size(param: ShardedParam) -> int:
    return math.prod(param.shape)


def in_rounds(params: Sequence[ShardedParam], ranks: int) -> Iterator[list[ShardedParam]]:
    """Whole buckets of one dtype, and enough of them to give each rank about as much as the largest tensor."""
    by_dtype: dict[torch.dtype, dict[Bucket, list[ShardedParam]]] = {}
    for param in params:
        by_dtype.setdefault(param.bucket.master.dtype, {}).setdefault(param.bucket, []).append(param)
    for buckets in by_dtype.values():
        waiting: list[ShardedParam] = []
        for members in buckets.values():
            waiting += members
            if sum(map(_size, waiting)) >= ranks * max(_SMALL_ROUND, *map(_size, members)):
                yield waiting
                waiting = []
        if waiting:
            yield waiting


def deal(params: Sequence[ShardedParam], load: list[int]) -> dict[ShardedParam, int]:
    """The largest first, each to the rank that has the least so far. Their sizes are added to `load`."""
    owners = {}
    for param in sorted(params, key=_size, reverse=True):
        owners[param] = load.index(min(load))
        load[owners[param]] += _size(param)
    return {param: owners[param] for param in params}


class Owners:
    """All instances of `cls` that step one optimizer's tensors. Its methods are collective, but for `set_attribute`.

    Args:
        settings: the keyword arguments of `cls`.
        attributes: set on each instance.

    Attributes:
        shown: rank 0's numbers and words, such as a count of steps, for a script that reads them.
    """

    def __init__(
        self, cls: type, settings: dict[str, Any], attributes: dict[str, Any], context: ShardingContext
    ) -> None:
        self.cls = cls
        self.updates: list[WholeUpdate] = []
        self.shown: dict[str, Any] = {}
        self._settings, self._attributes = settings, attributes
        self._context, self._world = context, context.world
        self._load = [0] * context.world.all.size  # the elements that each rank owns
        self._found_coupled: str | None = None  # why, if that showed only during training

    @property
    def has_own_state_dict(self) -> bool:
        """Whether the class saves more than torch does, in a form that only it knows."""
        return bool(self.updates) and saves_itself(self.cls)

    def add(self, groups: Groups, members: dict[ShardedParam, int], defaults: dict[str, Any]) -> None:
        """Give owners to `members`, each of which has the index of its group."""
        if self._context.state.kind == "disk":
            raise EquishardError(
                f"{self.cls.__name__} steps on whole tensors, whose state cannot be kept on disk. "
                'Use Offload(optimizer="cpu"), or an element-wise optimizer such as AdamW.'
            )
        by_place = lists_parameters(groups, defaults)
        coupled = self.updates[0].coupled if self.updates else self._is_coupled(groups, by_place)
        rounds = in_rounds(list(members), 1 if coupled else self._world.all.size)
        transfers = [Transfer(deal(params, [0] if coupled else self._load), self._world) for params in rounds]
        if coupled and self.updates:
            self.updates[0].add(groups, members, transfers)
            return
        options = coupled, self._attributes, by_place or saves_itself(self.cls)
        for own in [transfers] if coupled else [[transfer] for transfer in transfers]:
            moved = {param: members[param] for transfer in own for param in transfer.owners}
            self.updates.append(WholeUpdate(self.cls, groups, moved, self._settings, own, *options))
        if coupled:
            for inner, outer in zip(self.updates[0].inner.param_groups, groups, strict=False):
                outer.update(settings_of(inner))
        self.share_attributes()

    def next_step_couples(self, groups: Groups, step: Action) -> bool:
        """Whether a class that is spread on the strength of a trial would now couple its tensors. It changes nothing.

        After True, call `forget`, and `add` the parameters again.
        """
        if self.updates[0].coupled or coupling.is_known(self.cls):
            return False
        held = {param: update for update in self.updates for param in update.tensors}
        samples = [sample for sample in coupling.one_of_each_shape(groups) if sample[1] in held]
        states = {sample: held[sample[1]].state(sample[1]) for sample in samples}
        why = coupling.why_next_step_couples(self._build, groups, states, self._context.state.device, step)
        self._found_coupled = next(filter(None, self._world.all.exchange(why)), None)
        return self._found_coupled is not None

    def forget(self) -> None:
        """Drop all instances, with their state."""
        self.updates = []

    def run(self, groups: Groups, factor: Tensor, action: Action, is_step: bool) -> tuple[Any, bool]:
        """See `run_rounds`."""
        outcome = run_rounds(self.updates, groups, factor, action, is_step)
        if self.updates and self.updates[0].coupled:
            self.share_attributes()
        return outcome

    def set_attribute(self, name: str, value: Any) -> None:
        for table in (self.shown, self._attributes, *(vars(update.inner) for update in self.updates)):
            table[name] = value

    def share_attributes(self) -> None:
        own = own_attributes(self.updates[0].inner) if self.updates else {}
        simple = {name: value for name, value in own.items() if isinstance(value, SIMPLE) and name[0] != "_"}
        self.shown = self._world.all.from_rank(0, simple)

    def own_state_dict(self, groups: Groups) -> dict[str, Any]:
        return self._world.all.from_first(self.updates[0].own_state_dict(groups))

    def load_own_state_dict(self, groups: Groups, state_dict: dict[str, Any]) -> None:
        with self._world.together():
            self.updates[0].load_own_state_dict(state_dict)
        loaded = self._world.all.from_first(list(map(settings_of, self.updates[0].inner.param_groups)))
        for group, settings in zip(groups, loaded, strict=False):
            group.update(settings)
        self.share_attributes()

    def _build(self, groups: Groups) -> optim.Optimizer:
        instance = self.cls(groups, **self._settings)
        vars(instance).update(self._attributes)
        return instance

    def _is_coupled(self, groups: Groups, by_place: bool) -> bool:
        world = self._world
        why = "its groups describe their parameters by place" if by_place else self._found_coupled
        why = why or coupling.why_coupled(self.cls, self._build, groups, self._context.state.device, world.all.size)
        why = next(filter(None, world.all.exchange(why)), None)
        if why is not None and world.all.size > 1 and world.rank == 0:
            may_say = not (by_place or saves_itself(self.cls) or hasattr(self.cls, "per_tensor"))
            remedy = " If it does treat each tensor alone, give the class `per_tensor = True`." * may_say
            warnings.warn(f"{self.cls.__name__} has all its state on rank 0, because {why}.{remedy}", stacklevel=2)
        return why is not None
