"""The ZeRO engine (arXiv 1910.02054): when units are gathered, freed and reduced.

The stage decides two things. At stage 3 a unit's whole parameters are freed when its forward or backward ends. From
stage 2 its whole gradients are reduced and freed when its backward ends; below that, once per update.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.zero.bucket import Bucket, ShardingContext
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.backends.torch.zero.scaler import Scaler
from equishard.backends.torch.zero.unit import Unit
from equishard.errors import EquishardError
from equishard.kernels import selfcheck


class Engine:
    def __init__(self, context: ShardingContext, units: list[Unit]) -> None:
        self.context, self.plan, self.world, self.units = context, context.plan, context.world, units
        self.buckets = [bucket for unit in units for bucket in unit.buckets]
        self.params = {param.name: param for unit in units for param in unit.params}
        half = any(bucket.trainable and bucket.dtype == torch.float16 for bucket in self.buckets)
        self.scaler = Scaler(dynamic=half, scale=2.0**16 if half else 1.0)
        self.loss_scale = self.scaler.scale  # of the gradients now held; the scaler's applies from the next backward
        self.unjudged = False  # a backward has run since the scaler last heard of one
        self._id = self.world.control.register(self)
        self._reducing: list[Unit] = []
        # Which unit followed which last time, in forward (False) and in backward (True). Unit 0 is the root.
        orders = {False: units, True: [*units[:1], *units[:0:-1]]}
        self._next: dict[tuple[bool, Unit], Unit | None] = {
            (back, a): b for back, order in orders.items() for a, b in itertools.pairwise(order)
        }
        self._previous: Unit | None = None

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the model computes."""
        return self.buckets[0].dtype if self.buckets else torch.float32

    @property
    def gradient_factor(self) -> float:
        """Turns held sums into true gradients: the mean over the ranks that see other tokens, without loss scale."""
        return 1 / (self.world.tokens.size * self.loss_scale)

    def hold(self, unit: Unit, prefetch: bool = True) -> None:
        """Make `unit` whole until the matching `release`, and start gathering the unit that is likely next."""
        if not unit.holds:
            if not unit.resident:
                if unit.arriving is None:
                    self._request("gather", unit)
                if prefetch:
                    self._prefetch_after(unit)
            unit.unshard()
        unit.holds += 1

    def release(self, unit: Unit) -> None:
        unit.holds -= 1
        if not unit.holds:
            unit.reshard()

    def add_gradient(self, param: ShardedParam, unit: Unit, grad: Tensor) -> None:
        param.bucket.gradients.add(param, grad)
        unit.fresh = True

    def backward_ended(self, unit: Unit) -> None:
        """Reduce now if the stage frees whole gradients, or if this should be the update's last backward."""
        if not unit.fresh:
            return
        unit.fresh, unit.rounds = False, unit.rounds + 1
        if self.world.shard.size == 1 and not self.plan.offload.optimizer:
            return
        if self.plan.zero >= 2 or unit.history == (unit.rounds, unit.rounds):
            self._request("reduce", unit)

    def begin_backward(self) -> None:
        self.unjudged = True
        if self.scaler.scale != self.loss_scale:
            for bucket in self.buckets:
                bucket.gradients.rescale(self.scaler.scale / self.loss_scale)
            self.loss_scale = self.scaler.scale

    def end_pass(self, backward: bool) -> None:
        if backward:
            for unit in reversed(self.units):
                self.backward_ended(unit)
            if selfcheck.verdicts().unshared:
                self.world.control.request(self._id, "verdicts", 0, "the kernel checks")
        if backward or self.plan.zero == 3:
            self.world.control.settle(f"The end of the {'backward' if backward else 'forward'} pass")
        if self._previous is not None:
            self._next[backward, self._previous], self._previous = None, None
        self.drop_prefetched()
        self._drain(keep=0)

    def serve(self, action: str, unit: int, asked: bool) -> None:
        """Do what some rank asked for."""
        with torch.no_grad(), torch.inference_mode(False):
            if action == "gather":
                self.units[unit].gather(keep=asked)
            elif action == "reduce":
                self._reduce(self.units[unit])
            else:
                selfcheck.verdicts().share(self.world.all.exchange)

    def finish_gradients(self, operation: str) -> list[Bucket]:
        """Complete every reduction and agree on which parameters were used. Returns the buckets with gradients."""
        self.world.control.meet(operation)
        self._drain(keep=0)
        params = list(self.params.values())
        unreduced = [
            any(b.gradients.pending is not None or (b.gradients.reduced is None and _used(b)) for b in unit.trainable)
            for unit in self.units
        ]
        flags = torch.tensor([*unreduced, *(param.used for param in params)], dtype=torch.uint8, device="cpu")
        self.world.all.uncounted().all_reduce(flags, dist.ReduceOp.MAX).wait()
        agreed = list(map(bool, flags.tolist()))
        for unit, needed in zip(self.units, agreed, strict=False):
            if needed:
                self._reduce(unit)
        self._drain(keep=0)
        for param, used in zip(params, agreed[len(self.units) :], strict=True):
            param.used = used
            if not used:
                param.bucket.gradients.clear(param)
        buckets = [bucket for bucket in self.buckets if _used(bucket)]
        for bucket in buckets:
            bucket.gradients.sum_replicas()
            bucket.gradients.let_go()
        return buckets

    def end_update(self) -> None:
        for unit in self.units:
            if unit.rounds:
                unit.history, unit.rounds = (unit.history[1], unit.rounds), 0

    def absorb_edits(self) -> None:
        for bucket in self.buckets:
            bucket.absorb_edits()

    def drop_prefetched(self, keep: Iterable[Unit | None] = ()) -> None:
        for unit in self.units:
            if unit.arriving is not None and not unit.holds and unit not in keep:
                unit.reshard()

    @contextlib.contextmanager
    def holding(self, unit: Unit) -> Iterator[None]:
        self.hold(unit, prefetch=False)
        try:
            yield
        finally:
            self.release(unit)

    def _prefetch_after(self, unit: Unit) -> None:
        backward = torch_compat.backward_pass() is not None
        if self._previous is not None:
            self._next[backward, self._previous] = unit
        self._previous, following = unit, self._next.get((backward, unit))
        self.drop_prefetched(keep=(unit, following))
        if following is not None and following.arriving is None:
            self._request("gather", following)
            if (after := self._next.get((backward, following))) is not None:
                self.context.parameters.prefetch(*(bucket.shard for bucket in after.buckets))

    def _request(self, action: str, unit: Unit) -> None:
        self.world.control.request(self._id, action, unit.index, unit.name)

    def _reduce(self, unit: Unit) -> None:
        for earlier in self._reducing[-1:]:
            for bucket in earlier.trainable:
                bucket.gradients.finish()
        self._drain(keep=1)
        for bucket in unit.trainable:
            bucket.gradients.reduce()
        self._reducing.append(unit)

    def _drain(self, keep: int) -> None:
        """At most one unit's whole gradients are in a reduction, and one unit's shards on their way to the host."""
        while len(self._reducing) > keep:
            for bucket in self._reducing.pop(0).trainable:
                bucket.gradients.finish()
                bucket.gradients.let_go()

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise EquishardError("A sharded model cannot be copied. Copy it before shard(), or use full_state_dict().")


def _used(bucket: Bucket) -> bool:
    return any(param.used for param in bucket.params)
