"""Units: the parameters that are gathered and reduced together, one block at a time."""

import inspect
from collections.abc import Hashable, Iterable

from torch import Tensor, nn

from equishard.backends.torch.comm.group import Pending
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.zero.bucket import Bucket, ShardingContext
from equishard.backends.torch.zero.parameter import ShardedParam


class Unit:
    """`uses_data` says that its modules may change their weights through `.data`, which no version counter sees."""

    def __init__(
        self, index: int, name: str, params: list[ShardedParam], context: ShardingContext, uses_data: bool = False
    ) -> None:
        self.index, self.name, self.params, self.context, self.uses_data = index, name, params, context, uses_data
        self.held = not index or any(param.held for param in params)  # False for a block of another stage
        self.is_table = False  # True for an embedding or a head that is a unit of its own
        self.buckets: list[Bucket] = []
        self.replace_buckets([], params)
        self.holds = 0  # the forward and backward calls that need it whole
        self.running = False  # True if one of them is a forward
        self.fresh = False  # True if it has new gradients since its backward last ended
        self.backwards = 0  # those that ended since the last update
        self.history = (0, 0)  # `backwards` at the last two updates
        self.arriving: list[Pending] | None = None  # gathers, from their start until the memory is freed
        self._versions: list[int] = []  # of the parameters, when they were last unsharded

    def replace_buckets(self, old: list[Bucket], params: list[ShardedParam]) -> list[Bucket]:
        """Put `params` into new, empty buckets, and return those."""
        kinds: dict[Hashable, list[ShardedParam]] = {}
        for param in params:
            kinds.setdefault((param.dtype, param.trainable, param.holders, param.experts is None), []).append(param)
        new = [Bucket(members, self.context) for members in kinds.values()]
        self.buckets = [*(bucket for bucket in self.buckets if bucket not in old), *new]
        self._parameters = [param.parameter for param in self.params]
        self._views = [param.view for param in self.params]
        self.trainable = [bucket for bucket in self.buckets if bucket.trainable and bucket.held]
        self.resident = all(bucket.resident for bucket in self.buckets)
        self.evictable = [bucket for bucket in self.buckets if bucket.evictable and self.index]
        self.storages = [b.storage for b in self.buckets if not b.resident or b in self.evictable]  # that get freed
        # True if its gradients stay where backward puts them until the update.
        is_sent = self.context.world.replica.size > 1 or any(b.replication.shard.size > 1 for b in self.buckets)
        self.local = not (self.context.plan.offload.optimizer or is_sent)
        return new

    def gather(self, keep: bool) -> None:
        """Take part in a gather. A rank that did not ask for it throws the result away."""
        if keep:
            self.arriving = [Pending() if bucket.resident else bucket.gather() for bucket in self.buckets]
        else:
            for bucket in (bucket for bucket in self.buckets if not bucket.resident):
                scratch = bucket.whole.new_empty(bucket.size)
                bucket.gather(scratch).wait()

    def unshard(self) -> None:
        self._wait()
        for bucket in self.buckets:
            bucket.restore()
        for param in self.params:
            param.unshard()
        if not self.resident:
            self._versions = torch_compat.versions(param.parameter for param in self.params)

    def keep_edits(self) -> None:
        """Call after a forward, in which a module may have changed its own weights."""
        moved = list(map(Tensor.data_ptr, self._parameters)) != list(map(Tensor.data_ptr, self._views))
        edited = [param for param in self.params if (moved and param.take_new_data()) or self.uses_data]
        for param in edited:
            param.touched = True
        if not self.resident and (edited or self._versions != torch_compat.versions(p.parameter for p in self.params)):
            for bucket in self.buckets:
                bucket.keep_edits()

    def reshard(self) -> None:
        if not self._versions:  # it was only prefetched
            self._wait()
        self.arriving, self._versions = None, []
        for param in self.params:
            param.reshard()
        for bucket in self.buckets:
            bucket.free()

    def _wait(self) -> None:
        for bucket, pending in zip(self.buckets, self.arriving or (), strict=False):
            pending.wait()
            bucket.storage.recount()


def mentions_data(modules: Iterable[nn.Module]) -> bool:
    """Whether a method of one of the user's own classes among `modules` reads an attribute named `data`."""
    kinds = {kind for module in modules for kind in type(module).__mro__}
    libraries = ("torch", "transformers", "peft", "diffusers")
    own = [kind for kind in kinds if kind.__module__.partition(".")[0] not in libraries]
    methods = [(name, method) for kind in own for name, method in vars(kind).items() if inspect.isfunction(method)]
    setup = ("__init__", *torch_compat.INITIALISERS)
    return any("data" in inspect.unwrap(method).__code__.co_names for name, method in methods if name not in setup)
