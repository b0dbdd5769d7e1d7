"""The gradients of one bucket, from autograd's hands to the optimizer's.

    add → pending (whole, this rank's) → reduce → reduced (this rank's shard) → sum_replicas

Each arrow is linear, so they may run any number of times in any mix: when they run decides only memory and traffic.
All values are sums over ranks, still multiplied by the loss scale; `Engine.gradient_factor` undoes both.
"""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from equishard.backends.torch.comm.group import Pending
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.labels import labelled
from equishard.backends.torch.utils.streams import Event
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.tiers import on_huge_pages
from equishard.errors import EquishardError

if TYPE_CHECKING:
    from equishard.backends.torch.zero.bucket import Bucket


LARGE_BUCKET = 2**20  # elements
_NORM_RUN = 1 << 16  # a CPU adds up a longer run of fp32 squares with a visible error


def square_sum(runs: Sequence[Tensor]) -> Tensor:
    """Of flat tensors of one dtype and device, in float64."""
    precise = torch.promote_types(runs[0].dtype, torch.float32)
    if not runs[0].is_cpu:
        return torch.stack(list(torch_compat.norms(runs, precise))).double().square().sum()
    if len(runs) == 1 and len(runs[0]) <= _NORM_RUN:
        return torch.linalg.vector_norm(runs[0], dtype=precise).double().square()
    rows = []
    for run in runs:
        even = len(run) // _NORM_RUN * _NORM_RUN
        rows += [run[:even].view(-1, _NORM_RUN), run[None, even:]] if even else [run[None]]
    norms = [torch.linalg.vector_norm(row, dim=1, dtype=precise) for row in rows]
    return (torch.cat(norms) if len(norms) > 1 else norms[0]).double().square().sum()


class Gradients:
    def __init__(self, bucket: "Bucket", dtype: torch.dtype) -> None:
        self.bucket, self.dtype = bucket, dtype
        self.world, self.tier, self.ranks = bucket.context.world, bucket.context.state, bucket.replication
        self.pending: Tensor | None = None
        # Gloo sends from anywhere, so a large bucket's gradients skip the copy into `pending`, and wait here instead.
        self.unpacked: dict[ShardedParam, Tensor] = {}
        sends_apart = self.world.device.type == "cpu" and bucket.group.size > 1 and not bucket.group.fake
        sends_apart &= self.world.extensions.reduction is None
        self._packs = not (sends_apart and bucket.context.plan.zero >= 2 and bucket.size >= LARGE_BUCKET)
        self.reduced: Tensor | None = None
        self.replicas_summed = False
        self._offloaded = (
            self.tier.zeros(len(bucket.span), dtype, True)
            if self.tier.kind and bucket.trainable and bucket.held
            else None
        )
        self._travelling: tuple[Pending, Tensor] | None = None
        self._summing: tuple[Pending, Tensor] | None = None
        self._leaving: tuple[Event, Tensor] | None = None
        self._cleared: list[ShardedParam] = []
        self._scaled_by: Tensor | None = None  # an update's factor, which `reduced` still carries
        self._square: Tensor | None = None  # of all of `reduced`, taken before it left the GPU

    def add(self, param: ShardedParam, grad: Tensor) -> None:
        """`grad` may be kept and changed."""
        if grad.requires_grad:
            grad = grad.detach()
        if grad.is_sparse:
            grad = grad.to(self.dtype).to_dense()
        if self.pending is None and self._packs:
            self.pending = on_huge_pages(torch.empty(self.bucket.size, dtype=self.dtype, device=self.world.device))
        if self.pending is None and not param.written:
            total = self.unpacked[param] = grad.to(self.dtype).contiguous()
        else:
            total = self.unpacked[param] if self.pending is None else param.window(self.pending)
            if param.written:
                total.add_(grad)
            else:
                total.copy_(grad)
        param.written = param.used = param.holds = True

    def unreduced(self) -> list[Tensor]:
        return list(self.unpacked.values()) if self.pending is None else [self.pending]

    def reduce(self) -> None:
        """Start summing the pending gradients over the shard group; missing ones count as zeros."""
        self.finish()
        if not self._packs:
            return self._reduce_unpacked()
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
        shard = self.ranks.shard
        self.pending = None
        if (reduction := self.world.extensions.reduction) is not None and shard.size > 1:
            for param in bucket.params:
                total = reduction(param.name, gradient := param.window(whole), shard)
                if not isinstance(total, Tensor) or total.shape != gradient.shape:
                    found = list(total.shape) if isinstance(total, Tensor) else type(total).__name__
                    raise EquishardError(
                        f"The reduction must return the summed gradient of {param.name}, of the shape "
                        f"{list(gradient.shape)}, not {found}."
                    )
                gradient.copy_(total)
            self._travelling = Pending(), whole
            return None
        self._travelling = shard.reduce_scatter(whole) if bucket.group is shard else shard.all_reduce(whole), whole

    def _reduce_unpacked(self) -> None:
        bucket, runs = self.bucket, []
        for param in bucket.params:
            grad = self.unpacked[param] if param.written else torch.zeros(param.size, dtype=self.dtype, device="cpu")
            runs.append((param.offset, grad.view(-1)))
            param.written, param.holds = False, True
        self.unpacked = {}
        own = on_huge_pages(torch.empty(len(bucket.span), dtype=self.dtype, device="cpu"))
        self._travelling = bucket.group.reduce_scatter_runs(runs, own), own

    def finish(self) -> None:
        """Wait for the reduction under way, and add its result to `reduced`."""
        if self._summing is not None:
            (pending, total), self._summing = self._summing, None
            pending.wait()
            self._keep(total)
        if self._travelling is not None:
            (pending, whole), self._travelling = self._travelling, None
            pending.wait()
            own = self.bucket.own(whole) if self._packs else whole
            if self.reduced is not None:
                self._scrub()
                if not self.replicas_summed or self.ranks.replica.rank == 0:  # a sum is counted on one replica
                    own.add_(self._on_device())
            self.replicas_summed = False
            frees_whole = self._packs and self.bucket.context.plan.zero >= 2 and self.bucket.group.size > 1
            self._keep(own.clone() if frees_whole and self._offloaded is None else own)

    def sum_replicas(self) -> None:
        """Start MiCS's second hop, which an update needs once. `finish` waits for it."""
        self.finish()
        if self.ranks.replica.size > 1 and not self.replicas_summed:
            self._scrub()
            if self.reduced is None:  # this rank has cleared its gradients, and only serves the others
                total = torch.zeros(len(self.bucket.span), dtype=self.dtype, device=self.world.device)
            else:
                total = self._on_device()
            with labelled("reduce"):
                self._summing = self.ranks.replica.all_reduce(total), total
            self.replicas_summed = True

    def reopen_sum(self) -> None:
        """Have `sum_replicas` run again. A sum that it made before is counted on one replica."""
        if self.replicas_summed and self.ranks.replica.rank:
            self.ready().zero_()
            self.changed()
        self.replicas_summed = False

    def ready(self) -> Tensor:
        """`reduced`, safe to read where it lives."""
        if not self.bucket.held:
            return self.bucket.master
        self.finish()
        self._scrub()
        self.release_device_copy(host=True)
        assert self.reduced is not None
        return self.reduced

    def scaled(self, factor: Tensor) -> Tensor:
        """`reduced` × `factor`, in the master's dtype. It is scaled in place, and scaled back if it is used again."""
        reduced, master = self.ready(), self.bucket.master
        if reduced.dtype != master.dtype:
            return reduced.to(master.dtype).mul_(factor)
        if not factor.is_cpu or factor != 1:
            reduced.mul_(factor)
            self._scaled_by = factor
        return reduced

    def changed(self) -> None:
        """Call after writing into the tensor that `ready` returned."""
        self._square = None

    def release_device_copy(self, host: bool = False) -> None:
        """Free the device's copy of an offloaded gradient, once the stream (or the `host`) has waited for its copy."""
        if self._leaving is not None:
            self._leaving[0].wait()
            self._leaving = self._leaving[0], self._leaving[1].new_empty(0)
            if host:
                self._leaving[0].synchronize()
                self._leaving = None

    def clear(self, params: Iterable[ShardedParam], set_to_none: bool = True) -> None:
        self.finish()
        self.bucket.context.gradients_cleared = True
        for param in params:
            param.used &= not set_to_none
            if param.holds:
                param.holds = param.written = False
                self._cleared.append(param)
                self.unpacked.pop(param, None)
        if not any(other.holds for other in self.bucket.params):
            self.pending = self.reduced = self._scaled_by = self._square = None
            self._cleared.clear()

    def rescale(self, ratio: float) -> None:
        for tensor in self.unreduced():
            tensor.mul_(ratio)
        if self.reduced is not None:
            self.ready().mul_(ratio)
            self.changed()

    def _scrub(self) -> None:
        """Undo an update's scaling, and zero what was cleared. Both can wait: most often the bucket is just freed."""
        if self._scaled_by is not None and self.reduced is not None:
            self.reduced.div_(self._scaled_by)
            self._scaled_by = None
        if self._cleared and self.reduced is not None:
            self.changed()
            self.release_device_copy(host=True)
            for param in self._cleared:
                param.piece(self.reduced).zero_()
        self._cleared.clear()

    def _on_device(self) -> Tensor:
        assert self.reduced is not None
        self.release_device_copy()
        return self.reduced.to(self.world.device, non_blocking=True)

    def _keep(self, value: Tensor) -> None:
        self._cleared.clear()
        if self._offloaded is None:
            self.reduced = value
            return
        self.release_device_copy()
        with labelled("copy"), self.bucket.context.gradient_stream.running() as done:
            self.reduced = self._offloaded.copy_(value, non_blocking=True)
        self._leaving = done, value
        self._square = square_sum([value]) if value.is_cuda else None
        self.tier.evict(self._offloaded)

    def owned_square(self, params: Sequence[ShardedParam]) -> Tensor | None:
        """The sum of the squares of the elements of `params` that this rank alone counts; None if there are none."""
        bucket = self.bucket
        if len(params) == len(bucket.params) and self.world.tensor.size == 1:  # the padding is zeros
            if not bucket.first_copy:
                return None
            return square_sum([self.ready()]) if self._square is None or self._cleared else self._square
        reduced = self.ready()
        runs = [view.reshape(-1) for param in params for _, view in param.boxes(param.piece(reduced), owned=True)]
        return square_sum(runs) if runs else None
