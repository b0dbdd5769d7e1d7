"""The two ways to apply an optimizer: on shards, and on whole tensors."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, optim

from equishard.backends.torch.zero.bucket import Bucket
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.whole import assemble, scatter
from equishard.layout import pack

ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
"""Exactly these classes: a subclass may read whole tensors."""

PER_TENSOR = (optim.Muon, optim.Adafactor)
"""Their update of one tensor reads no other. Another class can say so with `per_tensor = True`."""

IMPLEMENTATION = ("fused", "foreach", "capturable", "differentiable")
"""Settings that choose how an update is computed. Loading a state leaves them as they are."""

Groups = list[dict[str, Any]]


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class Update:
    """An inner optimizer over `tensors`, which stand for some of the model's parameters on this rank.

    `members` gives the index of each param's group. The inner optimizer has the same groups as the user's.
    """

    tensors: dict[ShardedParam, Tensor]
    inner: optim.Optimizer

    def __init__(self, cls: type, groups: Groups, members: dict[ShardedParam, int], defaults: dict[str, Any]) -> None:
        self.cls, self.members, self.defaults = cls, members, defaults
        self.buckets = list(dict.fromkeys(param.bucket for param in members))

    def build(self, groups: Groups, tensors: dict[ShardedParam, Tensor], **overrides: Any) -> None:
        self.tensors, self.overrides = tensors, overrides
        own = [[t for param, t in tensors.items() if self.members[param] == index] for index in range(len(groups))]
        inner = [settings_of(group) | overrides | {"params": params} for group, params in zip(groups, own, strict=True)]
        self.inner = self.cls(inner, **(self.defaults | overrides))
        self.buckets[0].context.optimizers.add(self.inner)

    def state(self, param: ShardedParam) -> dict[str, Any]:
        """This rank's state for `param`, which the caller may change. A rank with no share of it has none."""
        return self.inner.state[self.tensors[param]] if param in self.tensors else {}

    def used_buckets(self) -> list[Bucket]:
        """Those in which one of the members has a gradient."""
        return [one for one in self.buckets if any(param.used and param in self.members for param in one.params)]

    def prefetch(self) -> None:
        """Start reading what the step needs from disk."""

    def step(self, groups: Groups, factor: Tensor, finite: Tensor) -> bool:
        """Update the master with the gradients × `factor`. Returns whether the shard is still to be set from it."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _gradients_set(self, groups: Groups, grads: dict[ShardedParam, Tensor]) -> Iterator[None]:
        """Inside, the inner optimizer has the user's settings and these gradients."""
        for inner, outer in zip(self.inner.param_groups, groups, strict=False):
            inner.update(settings_of(outer) | self.overrides)
        for param, grad in grads.items():
            self.tensors[param].grad = grad
        try:
            yield
        finally:
            for param in grads:
                self.tensors[param].grad = None


class ShardUpdate(Update):
    """An element-wise optimizer on this rank's flat pieces of one bucket, or of a few small ones."""

    def __init__(self, cls: type, groups: Groups, members: dict[ShardedParam, int], defaults: dict[str, Any]) -> None:
        super().__init__(cls, groups, members, defaults)
        self.tier, master = self.buckets[0].context.state, self.buckets[0].master
        fusable = cls in (optim.Adam, optim.AdamW) or (cls is optim.Adagrad and master.is_cpu)
        chosen = any(g.get(key) is not None for g in groups for key in ("fused", "foreach"))
        fused = {"fused": True} if fusable and not chosen and not any(g.get("differentiable") for g in groups) else {}
        self.build(groups, {param: param.piece(param.bucket.master) for param in members if param.run}, **fused)
        self._on_disk: list[Tensor] = []
        self._spill()

    def state_replaced(self) -> None:
        """Call after loading."""
        self._spill()

    def prefetch(self) -> None:
        for bucket in self.buckets:
            self.tier.prefetch(bucket.master, bucket.gradients.reduced, *self._on_disk)

    def step(self, groups: Groups, factor: Tensor, finite: Tensor) -> bool:
        scaled = {bucket: bucket.gradients.scaled(factor) for bucket in self.used_buckets()}
        grads = {param: param.piece(scaled[param.bucket]) for param in self.tensors if param.used}
        with self._gradients_set(groups, grads):
            self.inner.step()
        self.tier.evict(*(bucket.gradients.reduced for bucket in scaled))
        self._spill()
        return True

    def _spill(self) -> None:
        """With disk offload, move new state into a file, and drop all state from memory."""
        if self.tier.kind != "disk":
            return
        files = {buffer.data_ptr() for buffer in self._on_disk}
        new = [
            (state, key)
            for state in self.inner.state.values()
            for key, value in state.items()
            if isinstance(value, Tensor) and value.ndim and value.untyped_storage().data_ptr() not in files
        ]
        if new:
            offsets, size = pack([state[key].numel() for state, key in new], 1)
            self._on_disk.append(self.tier.zeros(size, self.buckets[0].master.dtype))
            for (state, key), offset in zip(new, offsets, strict=True):
                state[key] = self._on_disk[-1][offset : offset + state[key].numel()].copy_(state[key])
        self.tier.evict(*self._on_disk)


class WholeUpdate(Update):
    """Any other optimizer: an owner rank steps whole tensors, keeps their state, and sends the result back.

    A class that is not known to treat each tensor alone gets all of them on rank 0, since it may couple them.
    """

    def __init__(self, cls: type, groups: Groups, members: dict[ShardedParam, int], defaults: dict[str, Any]) -> None:
        super().__init__(cls, groups, members, defaults)
        context = self.buckets[0].context
        self.world, self.device = context.world, context.state.device
        self.separate = cls in PER_TENSOR or getattr(cls, "per_tensor", False)
        self.owner: dict[ShardedParam, int] = {}
        self.build(groups, self._adopt(members))

    def add(self, members: dict[ShardedParam, int]) -> None:
        """Take on parameters that were frozen until now."""
        self.members = self.members | members
        self.buckets = list(dict.fromkeys(param.bucket for param in self.members))
        for param, whole in self._adopt(members).items():
            self.tensors[param] = whole
            self.inner.param_groups[members[param]]["params"].append(whole)

    def step(self, groups: Groups, factor: Tensor, finite: Tensor) -> bool:
        used = [param for param in self.members if param.used]
        self.run(groups, factor, lambda inner: inner.step(), used if self.separate else self.members)
        return True

    def run(
        self, groups: Groups, factor: Tensor, action: Callable[[Any], Any], changed: Iterable[ShardedParam]
    ) -> tuple[Any, bool]:
        """`action(the inner optimizer)` on the owners, with whole weights and gradients × `factor`. Collective.

        Then the master takes the `changed` weights. Returns the action's result, and whether it cleared the gradients.
        """
        for param, whole in self._collect({param: param.bucket.master for param in self.members}).items():
            self.tensors[param].copy_(whole)  # the user may have edited or loaded weights since the last step
        grads = self._collect({param: param.bucket.gradients.ready() for param in self.members if param.used})
        result, cleared = None, False
        with self.world.together():
            if self.tensors:
                scaled = {p: g.to(self.tensors[p].dtype).mul_(factor.to(g.device)) for p, g in grads.items()}
                with self._gradients_set(groups, scaled):
                    result = action(self.inner)
                    cleared = any(self.tensors[param].grad is None for param in grads)
                for inner, outer in zip(self.inner.param_groups, groups, strict=False):
                    outer.update(settings_of(inner))  # some keep state in their groups
        for param in changed:
            own = self.tensors.get(param)
            whole = param.bucket.master.new_empty(param.shape, device=self.world.device) if own is None else own
            whole = whole.to(self.world.device).contiguous()
            if whole.numel():
                self.world.all.broadcast(whole, self.owner[param]).wait()
            scatter(param, whole, param.piece(param.bucket.master))
        return result, cleared

    def _adopt(self, params: Iterable[ShardedParam]) -> dict[ShardedParam, Tensor]:
        """Give each parameter to the rank that has the least so far, and return this rank's."""
        load = [0] * (self.world.all.size if self.separate else 1)
        for param in [*self.owner, *sorted(params, key=lambda param: -math.prod(param.shape))]:
            load[self.owner.setdefault(param, load.index(min(load)))] += math.prod(param.shape)
        return self._collect({param: param.bucket.master for param in params})

    def _collect(self, shards: dict[ShardedParam, Tensor]) -> dict[ShardedParam, Tensor]:
        wholes = ((param, assemble(param, param.piece(shard))) for param, shard in shards.items())
        return {param: whole.to(self.device) for param, whole in wholes if self.owner[param] == self.world.rank}
