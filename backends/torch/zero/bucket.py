"""Parameters of one dtype in one flat buffer, cut into equal shards.

Cutting the buffer rather than each parameter's rows lets every collective work in place, with no packing copy before
it or after it, and balances the ranks exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from equishard.backends.torch.comm.group import Group, Pending
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.streams import SideStream
from equishard.backends.torch.zero.gradients import Gradients
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.tiers import Tier, on_huge_pages
from equishard.layout import Box, pack
from equishard.plan import Plan

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Reader = Callable[[str, Box], Tensor]
"""Gives a box of the whole tensor of a name, in any dtype and on any device."""


@dataclass
class ShardingContext:
    """What all buckets of a model share."""

    plan: Plan
    world: World

    def __post_init__(self) -> None:
        offload, device = self.plan.offload, self.world.device
        self.parameters = Tier(offload.parameters, device, offload.path)
        self.state = Tier(offload.optimizer, device, offload.path)
        self.gather_stream, self.gradient_stream = SideStream(device), SideStream(device)
        self.node_groups = self.world.node_groups() if self.plan.hierarchical_gather else None


class Bucket:
    def __init__(self, params: list[ShardedParam], context: ShardingContext) -> None:
        plan, world = context.plan, context.world
        self.params, self.context = params, context
        self.dtype, self.trainable = params[0].dtype, params[0].parameter.requires_grad
        self.group = world.shard if plan.zero >= (1 if self.trainable else 3) else Group()
        self.resident = plan.zero < 3 or (self.group.size == 1 and not plan.offload.parameters)
        self.first_copy = world.replica.rank == 0 and (self.group is world.shard or world.shard.rank == 0)

        offsets, self.size = pack([param.size for param in params], self.group.size)
        width = self.size // self.group.size
        self.span = range(self.group.rank * width, (self.group.rank + 1) * width)
        self.whole = torch.empty(self.size, dtype=self.dtype, device=world.device)
        self.shard = (
            self.own(self.whole).zero_() if self.resident else context.parameters.zeros(width, self.dtype, True)
        )
        self.master = self.shard
        if self.trainable:
            precise = torch.promote_types(self.dtype, torch.float32)
            if precise != self.dtype or plan.offload.optimizer != plan.offload.parameters:
                self.master = context.state.zeros(width, precise)
        self.gradients = Gradients(self, DTYPES[plan.reduce_dtype] if plan.reduce_dtype else self.master.dtype)
        for param, offset in zip(params, offsets, strict=True):
            param.join(self, offset)
        self.free()

    def own(self, whole: Tensor) -> Tensor:
        return whole[self.span.start : self.span.stop]

    def gather(self, whole: Tensor | None = None) -> Pending:
        """Start filling `whole`, by default the bucket's own buffer, from the ranks' shards."""
        if whole is None:
            whole = self.whole
            if not self.resident:  # autograd's saved views of the weights come back to life with the storage
                whole.untyped_storage().resize_(whole.nbytes)
                on_huge_pages(whole)
        with torch.no_grad(), self.context.gather_stream.running() as done:
            if not self.resident:
                self.own(whole).copy_(self.shard, non_blocking=True)
                self.context.parameters.evict(self.shard)
            hierarchical = self.context.node_groups and self.group.size > 1
            pending = self._gather_by_node(whole) if hierarchical else self.group.all_gather(whole)
        pending.then = done.wait
        return pending

    def _gather_by_node(self, whole: Tensor) -> Pending:
        """MiCS, section 3.3: between nodes a rank fetches only the shards of its own place; its node shares them."""
        assert self.context.node_groups is not None
        across, within = self.context.node_groups
        grid = whole.view(across.size, within.size, -1)
        column = grid[:, within.rank].contiguous()
        across.all_gather(column).wait()
        grid[:, within.rank] = column
        started = [within.all_gather(node) for node in grid]
        return Pending([work for one in started for work in one.works], started[0].operation, within.explain)

    def free(self) -> None:
        if not self.resident:
            self.whole.untyped_storage().resize_(0)

    @torch.no_grad()
    def fill(self, read: Reader, params: list[ShardedParam] | None = None) -> None:
        """Set the master of `params`, by default all, reading only this rank's boxes. `publish` must follow."""
        if self.shard.is_cpu and self.whole.is_cuda:
            torch.cuda.synchronize(self.whole.device)  # an earlier gather may still be reading the shard
        for param in self.params if params is None else params:
            for box, view in param.boxes(param.piece(self.master)):
                view.copy_(read(param.name, box))

    @torch.no_grad()
    def publish(self, cast: bool = True) -> Pending:
        """Carry the master to the shard (unless an optimizer kernel did), and below stage 3 to the other ranks."""
        if cast and self.master is not self.shard:
            if self.master.is_cpu and self.shard.is_cuda:  # cast first: half the bytes cross the link
                staged = torch.empty_like(self.master, dtype=self.dtype, pin_memory=True).copy_(self.master)
                self.shard.copy_(staged, non_blocking=True)
            else:
                self.shard.copy_(self.master)
        self.context.state.evict(self.master)
        self.context.parameters.evict(self.shard)
        for param in self.params:
            param.updated()
        return self.gather() if self.resident and self.group.size > 1 else Pending()

    @torch.no_grad()
    def absorb_edits(self) -> None:
        """Take into the master what the user wrote into resident 16-bit or offloaded parameters."""
        for param in self.params:
            if param.touched or param.version != torch_compat.version(param.parameter):
                if self.master is not self.shard:
                    keep_precision(param.piece(self.master), param.piece(self.shard))
                param.version, param.touched = torch_compat.version(param.parameter), False


def keep_precision(master: Tensor, edited: Tensor) -> None:
    """Copy `edited` to `master` only where it is not `master` rounded, so that unedited elements lose nothing."""
    edited = edited.to(master.device)
    master.copy_(torch.where(master.to(edited.dtype) == edited, master, edited))
