"""The gradients of one bucket, from autograd's hands to the optimizer's.

    add → pending (whole, this rank's) → reduce → reduced (this rank's shard) → sum_replicas

Each arrow is linear, so they may run any number of times in any mix: when they run decides only memory and traffic.
All values are sums over ranks, still multiplied by the loss scale; `Engine.gradient_factor` undoes both.
"""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from equishard.backends.torch.comm.group import Pending
from equishard.backends.torch.utils.streams import Event
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.tiers import on_huge_pages

if TYPE_CHECKING:
    from equishard.backends.torch.zero.bucket import Bucket


class Gradients:
    def __init__(self, bucket: "Bucket", dtype: torch.dtype) -> None:
        self.bucket, self.dtype = bucket, dtype
        self.world, self.tier = bucket.context.world, bucket.context.state
        self.pending: Tensor | None = None
        self.reduced: Tensor | None = None
        self.replicas_summed = False
        self._offloaded = (
            self.tier.zeros(len(bucket.span), dtype, True) if self.tier.kind and bucket.trainable else None
        )
        self._travelling: tuple[Pending, Tensor] | None = None
        self._leaving: tuple[Event, Tensor] | None = None
        self._cleared: list[ShardedParam] = []

    def add(self, param: ShardedParam, grad: Tensor) -> None:
        if self.pending is None:
            self.pending = on_huge_pages(torch.empty(self.bucket.size, dtype=self.dtype, device=self.world.device))
        window, grad = param.window(self.pending), grad.detach()
        if grad.is_sparse:
            grad = grad.to(self.dtype).to_dense()
        if param.written:
            window.add_(grad)
        else:
            window.copy_(grad)
        param.written = param.used = param.holds = True

    def reduce(self) -> None:
        """Start summing the pending gradients over the shard group; missing ones count as zeros."""
        self.finish()
        bucket, whole = self.bucket, self.pending
        if whole is None:
            whole = torch.empty(bucket.size, dtype=self.dtype, device=self.world.device)
        filled = 0
        for start, stop in [*((s.offset, s.offset + s.size) for s in bucket.params if s.written), (bucket.size, 0)]:
            if filled < start:
                whole[filled:start].zero_()
            filled = stop
        for param in bucket.params:
            param.written, param.holds = False, True
        shard = self.world.shard
        self.pending = None
        self._travelling = shard.reduce_scatter(whole) if bucket.group is shard else shard.all_reduce(whole), whole

    def finish(self) -> None:
        """Wait for the reduction under way, and add its result to `reduced`."""
        if self._travelling is not None:
            (pending, whole), self._travelling = self._travelling, None
            pending.wait()
            own = self.bucket.own(whole)
            if self.reduced is not None:
                self._scrub()
                if not self.replicas_summed or self.world.replica.rank == 0:  # a sum is counted on one replica
                    own.add_(self._on_device())
            self.replicas_summed = False
            frees_whole = self.bucket.context.plan.zero >= 2 and self.bucket.group.size > 1
            self._keep(own.clone() if frees_whole and self._offloaded is None else own)

    def sum_replicas(self) -> None:
        """MiCS's second hop, once per update."""
        if self.world.replica.size > 1 and not self.replicas_summed:
            self._scrub()
            total = self._on_device()
            self.world.replica.all_reduce(total).wait()
            self._keep(total)
            self.replicas_summed = True

    def ready(self) -> Tensor:
        """`reduced`, safe to read where it lives."""
        self.finish()
        self._scrub()
        self.let_go(host=True)
        assert self.reduced is not None
        return self.reduced

    def let_go(self, host: bool = False) -> None:
        """Free the device's copy of an offloaded gradient, once the stream (or the `host`) has waited for its copy."""
        if self._leaving is not None:
            self._leaving[0].wait()
            self._leaving = self._leaving[0], self._leaving[1].new_empty(0)
            if host:
                self._leaving[0].synchronize()
                self._leaving = None

    def clear(self, param: ShardedParam, set_to_none: bool = True) -> None:
        self.finish()
        param.used &= not set_to_none
        if param.holds:
            param.holds = param.written = False
            self._cleared.append(param)
        if not any(other.holds for other in self.bucket.params):
            self.pending = self.reduced = None
            self._cleared.clear()

    def rescale(self, ratio: float) -> None:
        if self.pending is not None:
            self.pending.mul_(ratio)
        if self.reduced is not None:
            self.ready().mul_(ratio)

    def _scrub(self) -> None:
        """Zero what was cleared. That waits until now because clearing all of a bucket just frees it."""
        if self._cleared and self.reduced is not None:
            self.let_go(host=True)
            for param in self._cleared:
                param.piece(self.reduced).zero_()
        self._cleared.clear()

    def _on_device(self) -> Tensor:
        assert self.reduced is not None
        self.let_go()
        return self.reduced.to(self.world.device, non_blocking=True)

    def _keep(self, value: Tensor) -> None:
        self._cleared.clear()
        if self._offloaded is None:
            self.reduced = value
            return
        self.let_go()
        with self.bucket.context.gradient_stream.running() as done:
            self.reduced = self._offloaded.copy_(value, non_blocking=True)
        self._leaving = done, value
        self.tier.evict(self._offloaded)
