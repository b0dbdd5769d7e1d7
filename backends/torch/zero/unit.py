"""Units: the parameters that are gathered and reduced together, one block at a time."""

from collections.abc import Iterator

import torch
from torch import nn

from equishard.backends.torch import compat
from equishard.backends.torch.group import Pending
from equishard.backends.torch.zero.bucket import Bucket, Setting
from equishard.backends.torch.zero.parameter import Slot
from equishard.errors import EquishardError

_LISTS = (nn.ModuleList, nn.ModuleDict)


def find_blocks(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of module lists and sequences that have parameters."""
    listed = isinstance(module, (*_LISTS, nn.Sequential))
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if next(child.parameters(), None) is None:
            continue
        if listed and not isinstance(child, _LISTS) and not _is_wrapper(module, child):
            yield path, child
        else:
            yield from find_blocks(child, path)


def _is_wrapper(parent: nn.Module, child: nn.Module) -> bool:
    """Whether `child` is a whole model in a sequence, such as a backbone before its head."""
    return not isinstance(parent, nn.ModuleList) and any(isinstance(m, nn.ModuleList) for m in child.modules())


class Unit:
    def __init__(self, index: int, name: str, slots: list[Slot], setting: Setting) -> None:
        self.index, self.name, self.slots = index, name, slots
        kinds: dict[tuple[torch.dtype, bool], list[Slot]] = {}
        for slot in slots:
            kinds.setdefault((slot.dtype, slot.parameter.requires_grad), []).append(slot)
        self.buckets = [Bucket(members, setting) for members in kinds.values()]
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

    def wake(self) -> None:
        for pending in self.arriving or ():
            pending.wait()
        for slot in self.slots:
            with compat.unguarded():
                thawed = slot.parameter.requires_grad and not slot.bucket.trainable
            if thawed:
                raise EquishardError(
                    f"{slot.name} was frozen when the model was sharded, so it has no master or gradient. "
                    "Leave it trainable for shard(), and freeze it afterwards for as long as you need."
                )
            slot.wake()

    def rest(self) -> None:
        for pending in self.arriving or ():
            pending.wait()
        self.arriving = None
        for slot in self.slots:
            slot.rest()
        for bucket in self.buckets:
            bucket.free()
