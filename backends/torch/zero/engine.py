"""The ZeRO engine (arXiv 1910.02054): when units are gathered, freed and reduced.

The stage decides two things. At stage 3 a unit's whole parameters are freed when its forward or backward ends. From
stage 2 its whole gradients are reduced and freed when its backward ends; below that, once per update.
"""

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator

import torch
import torch.distributed as dist

from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.labels import labelled
from equishard.backends.torch.zero.bucket import DTYPES, Bucket, ShardingContext
from equishard.backends.torch.zero.scaler import Scaler
from equishard.backends.torch.zero.unit import Unit
from equishard.kernels import selfcheck
from equishard.plan import Plan


class Engine:
    """With `known_order`, passes of one kind are expected to repeat their collectives, as a stock decoder's do.

    Attributes:
        last_backward: a caller's word on whether the next backward is its update's last. None is a guess from history.
        stage: of a pipeline, whose pass is running. Each has an order of units of its own.
    """

    def __init__(self, context: ShardingContext, units: list[Unit], known_order: bool = False) -> None:
        self.context, self.plan, self.world, self.units = context, context.plan, context.world, units
        self.known_order, self.params = known_order, {param.name: param for unit in units for param in unit.params}
        self.dtype = next((b.dtype for b in self.buckets if b.dtype.is_floating_point), torch.float32)
        self.dtype = DTYPES[self.plan.precision] if self.plan.precision else self.dtype
        half = any(bucket.trainable and bucket.dtype == torch.float16 for bucket in self.buckets)
        self.scaler = Scaler(dynamic=half, scale=2.0**16 if half else 1.0)
        self.loss_scale = self.scaler.scale  # of the gradients now held; the scaler's applies from the next backward
        self.last_backward: bool | None = None
        self.stage = 0
        self.updates = 0  # since the model was sharded
        self.resumed = False  # True once an optimizer has loaded its state
        self.backwards = 0  # since the model was sharded
        self.in_backward = False
        self.backward_since_update = False  # True if backward ran since the last loss-scale update
        self.gradients_complete = False  # True if no backward has begun since `complete_gradients`
        self.retired = False  # True once the model has been sharded anew, under another engine
        self._id = self.world.control.register(self)
        self._reducing: list[Unit] = []
        self._unsummed: Unit | None = None  # its last reduction is under way, and the replicas' sum is to follow
        self._gathered: set[Unit] = set()  # those whose `arriving` may be set
        self._next = _first_guess([unit for unit in units if unit.held], self.plan, half)
        self._previous: Unit | None = None

    @property
    def buckets(self) -> list[Bucket]:
        return [bucket for unit in self.units for bucket in unit.buckets]

    @property
    def gradient_factor(self) -> float:
        """Turns held sums into true gradients: the mean over the ranks that see other tokens, without loss scale."""
        return 1 / (self.context.divisor * self.loss_scale)

    def promised_host_bytes(self) -> int:
        """What Adam's two moments will take of host memory. An optimizer makes its state only in its first step."""
        return self._missing_moments() if self.plan.offload.optimizer == "cpu" else 0

    def promised_device_bytes(self) -> int:
        """The same for the device, with the gradients, and the weights and gradients of the blocks that are in use."""
        plan, buckets = self.plan, self.buckets
        in_use = sorted(sum(b.size * (b.dtype.itemsize + 4 * b.trainable) for b in u.buckets) for u in self.units)[-3:]
        trained = [b for b in buckets if b.trainable and b.gradients.reduced is None and not b.gradients.unreduced()]
        gradients = sum(4 * (b.size if plan.zero < 2 else len(b.span) * (not plan.offload.optimizer)) for b in trained)
        return sum(in_use) + gradients + (0 if plan.offload.optimizer else self._missing_moments())

    def _missing_moments(self) -> int:
        state = [value for one in self.context.optimizers for own in one.state.values() for value in own.values()]
        taken = sum(value.nbytes for value in state if isinstance(value, torch.Tensor))
        return max(2 * sum(bucket.master.nbytes for bucket in self.buckets if bucket.trainable) - taken, 0)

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

    def backward_ended(self, unit: Unit) -> None:
        """Reduce now if the stage frees whole gradients, or if this should be the update's last backward."""
        if not unit.fresh:
            return
        unit.fresh, unit.backwards = False, unit.backwards + 1
        if unit.local:
            return
        last = unit.history == (unit.backwards,) * 2 if self.last_backward is None else self.last_backward
        if self.plan.zero >= 2 or last:
            self._request("reduce", unit)
            self._sum_after(unit if last and self.world.replica.size > 1 else None)

    def _sum_after(self, unit: Unit | None) -> None:
        """The replicas' sum of a unit starts when its reduction has ended, which is one unit later."""
        earlier, self._unsummed = self._unsummed, unit
        if earlier is not None:
            self._request("sum", earlier)

    def begin_forward(self, entry: Hashable) -> None:
        """`entry` tells the modules that are called from outside apart."""
        self.world.passes += 1
        if self.plan.zero == 3:
            kind = self._id, self.stage, entry, torch.is_grad_enabled()
            self.world.control.begin_pass(kind if self.known_order else None)

    def begin_backward(self) -> None:
        self.in_backward = self.backward_since_update = True
        self.world.passes += 1
        self._unsummed = None
        self.backwards, self.gradients_complete = self.backwards + 1, False
        self.world.control.begin_pass((self._id, self.stage, "backward") if self.known_order else None)
        if self.scaler.scale != self.loss_scale:
            for bucket in self.buckets:
                bucket.gradients.rescale(self.scaler.scale / self.loss_scale)
            self.loss_scale = self.scaler.scale

    def end_forward(self) -> None:
        if self.plan.zero == 3:
            self.world.control.settle("The end of the forward pass")
        self._end_pass(backward=False)

    def end_backward(self) -> None:
        for unit in reversed(self.units):
            self.backward_ended(unit)
        self._sum_after(None)
        if selfcheck.verdicts().unshared:
            self.world.control.request(self._id, "verdicts", 0, "The exchange of the kernel checks")
        # `.grad` must be None on all ranks or on none, or they would clip by different norms.
        used = digest(bytes(param.used for param in self.params.values()))
        notes = self.world.control.settle("The end of the backward pass", f"{self._id} {used}")
        if len(set(notes)) > 1 and all(note.startswith(f"{self._id} ") for note in notes):
            self._agree_on_use([], self.world.all)
        self.in_backward = self.context.gradients_cleared = False
        self._end_pass(backward=True)

    def serve(self, action: str, index: int, asked: bool) -> None:
        """Do what some rank asked for."""
        if action == "gather":
            self.units[index].gather(keep=asked)
            self._gathered.add(self.units[index])
        elif action == "reduce":
            self._reduce(self.units[index])
        elif action == "sum":
            for bucket in self.units[index].trainable:
                if len(bucket.params[0].holders) == 1:  # the other stages are not here
                    bucket.gradients.sum_replicas()
        else:
            selfcheck.verdicts().share(self.world.all.exchange)

    def finish_gradients(self, operation: str) -> list[Bucket]:
        """`complete_gradients`, once all ranks have reached `operation`."""
        self.world.control.meet(operation)
        return self.complete_gradients()

    def complete_gradients(self) -> list[Bucket]:
        """Finish every reduction and agree on which parameters were used. Returns the buckets with gradients."""
        self._drain(keep=0)
        buckets = self.buckets
        for unit in self.units:
            for bucket in () if unit.holds or unit.arriving else unit.buckets:
                bucket.free()  # a view that kept it may be gone by now
        if self.world.pipeline.size > 1:  # a tied weight may have been used in another stage only
            self._agree_on_use([], self.world.all)
        unreduced = [
            any(b.gradients.unreduced() or (b.gradients.reduced is None and _used(b)) for b in unit.trainable)
            for unit in self.units
        ]
        aliased_here = [not bucket.resident and bucket.storage.aliased for bucket in buckets]
        agreed = self._agree_on_use([*unreduced, *aliased_here], self.world.stage)
        for unit, needed in zip(self.units, agreed, strict=False):
            if needed:
                self._reduce(unit)
        self._drain(keep=0)
        for bucket, aliased in zip(buckets, agreed[len(self.units) :], strict=True):
            bucket.aliased_anywhere = aliased
            if stale := [param for param in bucket.params if param.holds and not param.used]:
                cleared = self.context.gradients_cleared
                bucket.gradients.clear(stale)
                self.context.gradients_cleared = cleared
        buckets = [bucket for bucket in buckets if _used(bucket)]
        if tied := [bucket for bucket in buckets if len(bucket.params[0].holders) > 1]:
            new = [bucket.held and not bucket.gradients.replicas_summed for bucket in tied]
            for bucket, anywhere in zip(tied, self._agree_on_use(new, self.world.all), strict=True):
                if anywhere and bucket.held:  # one stage alone may have added to a sum
                    bucket.gradients.reopen_sum()
        for bucket in buckets:
            bucket.gradients.sum_replicas()
            bucket.gradients.finish()
            bucket.gradients.release_device_copy()
        self.gradients_complete = True
        return buckets

    def end_update(self) -> None:
        self.updates += 1
        for unit in self.units:
            if unit.backwards:
                unit.history, unit.backwards = (unit.history[1], unit.backwards), 0

    def absorb_edits(self) -> None:
        for bucket in self.buckets:
            bucket.absorb_edits()

    def drop_prefetched(self, keep: Iterable[Unit | None] = ()) -> None:
        for unit in self._gathered.difference(keep):
            if unit.arriving is not None and not unit.holds:
                unit.reshard()
        self._gathered = {unit for unit in self._gathered if unit.arriving is not None}

    @contextlib.contextmanager
    def holding(self, unit: Unit) -> Iterator[None]:
        self.hold(unit, prefetch=False)
        try:
            yield
        finally:
            self.release(unit)

    def _end_pass(self, backward: bool) -> None:
        if self._previous is not None:
            self._next[self.stage, backward, self._previous], self._previous = None, None
        self.drop_prefetched()
        self._drain(keep=0)

    def _agree_on_use(self, flags: list[bool], ranks: Group) -> list[bool]:
        """Mark as used what any rank has used. Also returns, for each of `flags`, whether any rank has set it."""
        if ranks.size == 1:
            return flags
        params = self.params.values()
        table = torch.tensor([*flags, *(param.used for param in params)], dtype=torch.uint8, device="cpu")
        ranks.uncounted().all_reduce(table, dist.ReduceOp.MAX).wait()
        agreed = list(map(bool, table.tolist()))
        for param, used in zip(params, agreed[len(flags) :], strict=True):
            param.used = used
        return agreed[: len(flags)]

    def _prefetch_after(self, unit: Unit) -> None:
        backward = torch_compat.backward_pass() is not None
        if self._previous is not None:
            self._next[self.stage, backward, self._previous] = unit
        self._previous, following = unit, self._next.get((self.stage, backward, unit))
        self.drop_prefetched(keep=(unit, following))
        if following is not None and following.arriving is None:
            self._request("gather", following)
            if (after := self._next.get((self.stage, backward, following))) is not None:
                self.context.parameters.prefetch(*(bucket.shard for bucket in after.buckets))

    def _request(self, action: str, unit: Unit) -> None:
        self.world.control.request(self._id, action, unit.index, f"The {action} of {unit.name}")

    def _reduce(self, unit: Unit) -> None:
        self._reducing = [earlier for earlier in self._reducing if earlier is not unit]
        for earlier in self._reducing[-1:]:
            for bucket in earlier.trainable:
                bucket.gradients.finish()
        with labelled("reduce"):
            for bucket in unit.trainable:
                bucket.gradients.reduce()
        self._reducing.append(unit)
        self._drain(keep=2)

    def _drain(self, keep: int) -> None:
        """At most one unit's whole gradients are in a reduction, and one unit's shards on their way to the host."""
        while len(self._reducing) > keep:
            for bucket in self._reducing.pop(0).trainable:
                bucket.gradients.finish()
                bucket.gradients.release_device_copy()


def _first_guess(units: list[Unit], plan: Plan, is_scaled: bool) -> dict[tuple[int, bool, Unit], Unit | None]:
    """Which unit follows which, by stage and by whether it is in backward. Each pass corrects it."""
    root, *others = units
    blocks = [unit for unit in reversed(others) if not unit.is_table]
    embedding, head = ([unit for unit in end if unit.is_table] for end in (others[:1], others[-1:]))
    # Backward reads the tables only where it runs them again.
    by_layers = plan.fpdt is not None or (plan.checkpointing and plan.mesh.sequence > 1)
    last = [unit for unit in embedding if by_layers and unit.trainable]
    orders = [(False, units), (True, [*head, *blocks[:1]])]
    orders.append((True, [root, *head * (by_layers or is_scaled), *blocks, *last]))
    return {(0, backward, first): second for backward, order in orders for first, second in itertools.pairwise(order)}


def _used(bucket: Bucket) -> bool:
    return any(param.used for param in bucket.params)
