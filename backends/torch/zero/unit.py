"""Units: the parameters that are gathered and reduced together, one block at a time."""

import torch

from equishard.backends.torch.comm.group import Pending
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.zero.bucket import Bucket, ShardingContext
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.errors import EquishardError


class Unit:
    def __init__(self, index: int, name: str, params: list[ShardedParam], context: ShardingContext) -> None:
        self.index, self.name, self.params = index, name, params
        kinds: dict[tuple[torch.dtype, bool], list[ShardedParam]] = {}
        for param in params:
            kinds.setdefault((param.dtype, param.parameter.requires_grad), []).append(param)
        self.buckets = [Bucket(members, context) for members in kinds.values()]
        self.trainable = [bucket for bucket in self.buckets if bucket.trainable]
        self.resident = all(bucket.resident for bucket in self.buckets)
        self.holds = 0  # forward and backward calls that need it whole
        self.running = False  # one of them is a forward
        self.fresh = False  # it has new gradients since its backward last ended
        self.rounds = 0  # backwards that ended since the last update
        self.history = (0, 0)  # `rounds` at the last two updates
        self.arriving: list[Pending] | None = None  # gathers, from their start until the memory is freed

    def gather(self, keep: bool) -> None:
        """Take part in a gather. A rank that did not ask for it throws the result away."""
        if keep:
            self.arriving = [bucket.gather() for bucket in self.buckets]
        else:
            for bucket in self.buckets:
                scratch = bucket.whole.new_empty(bucket.size)
                bucket.gather(scratch).wait()

    def unshard(self) -> None:
        for pending in self.arriving or ():
            pending.wait()
        for param in self.params:
            with torch_compat.unguarded():
                thawed = param.parameter.requires_grad and not param.bucket.trainable
            if thawed:
                raise EquishardError(
                    f"{param.name} was frozen when the model was sharded, so it has no master or gradient. "
                    "Leave it trainable for shard(), and freeze it afterwards for as long as you need."
                )
            param.unshard()

    def reshard(self) -> None:
        for pending in self.arriving or ():
            pending.wait()
        self.arriving = None
        for param in self.params:
            param.reshard()
        for bucket in self.buckets:
            bucket.free()
