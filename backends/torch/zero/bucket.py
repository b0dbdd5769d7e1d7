"""Parameters of one dtype in one flat buffer, cut into equal shards.

Cutting the buffer rather than each parameter's rows lets every collective work in place, with no packing copy before
it or after it, and balances the ranks exactly.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from equishard.backends.torch.comm.group import Group, Pending
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.labels import labelled
from equishard.backends.torch.utils.streams import SideStream
from equishard.backends.torch.zero.gradients import Gradients
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.storage import Storage
from equishard.backends.torch.zero.tiers import Tier
from equishard.layout import Box, pack
from equishard.plan import Plan

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

Reader = Callable[[str, Box], Tensor]
"""Gives a box of the whole tensor of a name, in any dtype and on any device."""


@dataclass(frozen=True, eq=False)
class Replication:
    """The ranks that hold the same parameters.

    Attributes:
        shard: the group over which the parameters are sharded.
        replica: the ranks that hold the same shard, in other replicas and in other stages of a pipeline.
    """

    shard: Group
    replica: Group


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
        self.dense = Replication(self.world.shard, self.world.replica)
        self.divisor = self.world.tokens.size  # turns a sum of gradients over the ranks into that of the global loss
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()  # those that step the masters
        self.gradients_cleared = False  # True if any were cleared since the last backward


class Bucket:
    """One that is not `held` has the parameters of other stages of a pipeline, and no elements."""

    def __init__(self, params: list[ShardedParam], context: ShardingContext) -> None:
        plan, world = context.plan, context.world
        self.params, self.context = params, context
        self.dtype, self.trainable, self.held = params[0].dtype, params[0].trainable, params[0].held
        self.replication = ranks = params[0].replication or context.dense
        self.group = ranks.shard if plan.zero >= (1 if self.trainable else 3) else Group()
        self.resident = plan.zero < 3 or (self.group.size == 1 and not plan.offload.parameters) or not self.held
        self.first_copy = self.held and ranks.replica.rank == 0 and (self.group is ranks.shard or ranks.shard.rank == 0)
        self.aliased_anywhere = False  # at the last update, some rank's own code held a view of its whole buffer

        offsets, self.size = pack([param.size for param in params], self.group.size)
        self.size *= self.held
        width = self.size // self.group.size
        self.span = range(self.group.rank * width, (self.group.rank + 1) * width)
        self.whole = torch.empty(self.size, dtype=self.dtype, device=world.device)
        self.shard = (
            self.own(self.whole).zero_() if self.resident else context.parameters.zeros(width, self.dtype, True)
        )
        if not self.held:
            self.shard = self.shard.to(context.parameters.device)
        self.master = self.shard
        if self.trainable:
            precise = torch.promote_types(self.dtype, torch.float32)
            if not self.held:
                self.master = torch.empty(0, dtype=precise, device=context.state.device)
            elif precise != self.dtype or plan.offload.optimizer != plan.offload.parameters:
                self.master = context.state.zeros(width, precise)
        # A lone rank at stage 3 can cast a block's 16-bit weights from the master again, as FSDP does.
        cast_on_gpu = self.master is not self.shard and self.master.is_cuda
        self.evictable = self.resident and plan.zero == 3 and cast_on_gpu and self.held
        self.gradients = Gradients(self, DTYPES[plan.reduce_dtype] if plan.reduce_dtype else self.master.dtype)
        for param, offset in zip(params, offsets, strict=True):
            param.join(self, offset)
        self.storage = Storage(self.whole)
        self._has_views = False  # True if, at the last `publish`, other code could read the whole buffer
        self.published: Pending | None = None  # the gather of an update, for which nothing has waited yet
        self.free()

    def own(self, whole: Tensor) -> Tensor:
        return whole[self.span.start : self.span.stop]

    def gather(self, whole: Tensor | None = None) -> Pending:
        """Start filling `whole`, by default the bucket's own buffer, from the ranks' shards."""
        if whole is None:
            whole = self.whole
            if not self.resident:
                self.storage.allocate()
        with torch.no_grad(), labelled("gather"), self.context.gather_stream.running() as done:
            if not self.resident:
                self.own(whole).copy_(self.shard, non_blocking=True)
                self.context.parameters.evict(self.shard)
            hierarchical = self.context.node_groups and self.group is self.context.world.shard and self.group.size > 1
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
            self.storage.free()

    def evict(self) -> None:
        """Free resident weights until they are next used."""
        self.absorb_edits()
        for param in self.params:
            param.hide()
        if not self.storage.free():
            self._show()

    def await_on_use(self, published: Pending) -> None:
        """On a GPU, the gather after an update goes on behind the next forward. A parameter waits when it is used."""
        if not (published.works and self.whole.is_cuda) or self._has_views:
            published.wait()
            return
        self.published = published
        for param in self.params:
            param.parameter.__class__ = param.evicted_class

    @torch.no_grad()
    def restore(self) -> None:
        """Make resident weights ready for use."""
        if self.published is not None:
            published, self.published = self.published, None
            published.wait()
            self._show()
        if self.evictable and self.storage.freed:
            self.storage.allocate()
            self.whole.copy_(self.master)
            self._show()

    def _show(self) -> None:
        for param in self.params:
            param.unshard(param.view)
            param.reshard()

    @torch.no_grad()
    def keep_edits(self) -> None:
        """Take into the shard what a forward wrote into the gathered weights."""
        keep_precision(self.master, self.own(self.whole))
        if self.master is not self.shard:
            self.shard.copy_(self.own(self.whole))

    @torch.no_grad()
    def fill(self, read: Reader, params: list[ShardedParam] | None = None) -> None:
        """Set the master of `params`, by default all, reading only this rank's boxes. `publish` must follow."""
        if self.published is not None:
            self.restore()
        if self.shard.is_cpu and self.whole.is_cuda:
            torch.cuda.synchronize(self.whole.device)  # an earlier gather may still be reading the shard
        for param in self.params if params is None else params:
            for box, view in param.boxes(param.piece(self.master)):
                view.copy_(read(param.name, box))

    @torch.no_grad()
    def publish(self, cast: bool = True) -> Pending:
        """Carry the master to the shard (unless an optimizer kernel did), and below stage 3 to the other ranks."""
        if cast and self.master is not self.shard and self.held:
            if self.master.is_cpu and self.shard.is_cuda:  # cast first: half the bytes cross the link
                staged = torch.empty_like(self.master, dtype=self.dtype, pin_memory=True).copy_(self.master)
                self.shard.copy_(staged, non_blocking=True)
            else:
                self.shard.copy_(self.master)
        self.context.state.evict(self.master)
        self.context.parameters.evict(self.shard)
        # The values changed behind autograd's back: let it refuse a graph that saved the old ones.
        parameters = [param.parameter for param in self.params]
        torch.autograd.graph.increment_version(parameters)
        for param, version in zip(self.params, torch_compat.versions(parameters), strict=True):
            param.version, param.touched = version, False
        if self.aliased_anywhere:  # those views must show the new values
            self.gather(self.whole.new_empty(self.size) if self.storage.freed else None).wait()
        if not self.resident or self.group.size == 1:
            return Pending()
        self._has_views = self.storage.has_other_users(len(self.params))
        return self.gather()

    @torch.no_grad()
    def absorb_edits(self) -> None:
        """Take into the master what the user wrote into resident 16-bit or offloaded parameters."""
        self.restore()
        if self.master is self.shard:
            return
        versions = torch_compat.versions(param.parameter for param in self.params)
        for param, version in zip(self.params, versions, strict=True):
            if param.touched or param.version != version:
                keep_precision(param.piece(self.master), param.piece(self.shard))
                param.version, param.touched = version, False


def keep_precision(master: Tensor, edited: Tensor) -> None:
    """Copy `edited` to `master` only where it is not `master` rounded, so that unedited elements lose nothing."""
    edited = edited.to(master.device)
    master.copy_(torch.where(master.to(edited.dtype) == edited, master, edited))
