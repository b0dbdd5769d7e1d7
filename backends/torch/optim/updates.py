"""An optimizer inside ours, and the way to apply an element-wise one: on shards. `owners.py` has the other way."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor, optim

from equishard.backends.torch.zero.bucket import Bucket
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.layout import pack

ELEMENT_WISE = (
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax),
    *(optim.ASGD, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop),
)
"""Exactly these classes: a subclass may read whole tensors."""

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
        inner = [settings_of(group) | overrides | self._listed(index, group) for index, group in enumerate(groups)]
        self.inner = self.cls(inner, **(self.defaults | overrides))
        self.buckets[0].context.optimizers.add(self.inner)

    def state(self, param: ShardedParam) -> dict[str, Any]:
        """This rank's state for `param`, which the caller may change. A rank with no share of it has none."""
        return self.inner.state[self.tensors[param]] if param in self.tensors else {}

    def used_buckets(self) -> list[Bucket]:
        """Those in which one of the members has a gradient."""
        return [one for one in self.buckets if any(param.used and param in self.members for param in one.params)]

    def _listed(self, index: int, group: dict[str, Any]) -> dict[str, list[Any]]:
        """The entries of the inner group that list its tensors."""
        return {"params": [tensor for param, tensor in self.tensors.items() if self.members[param] == index]}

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
        """Start reading what the step needs from disk."""
        for bucket in self.buckets:
            self.tier.prefetch(bucket.master, bucket.gradients.reduced, *self._on_disk)

    def step(self, groups: Groups, factor: Tensor, finite: Tensor) -> bool:
        """Update the master with the gradients × `factor`. Returns whether the shard is still to be set from it."""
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
