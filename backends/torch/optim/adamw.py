"""AdamW on runs of neighbouring parameters. One operation for each run, and not for each parameter, spares the host."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.adamw import adamw

from equishard.backends.torch.optim.updates import Groups, ShardUpdate, Update
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.zero.bucket import Bucket
from equishard.backends.torch.zero.parameter import ShardedParam
from equishard.kernels.adamw import adamw_step_
from equishard.layout import ALIGNMENT

_SMALL = 2**20  # elements
_MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass
class _Run:
    """Neighbours in a bucket's shard, of one group, that have had the same number of steps.

    Each parameter's state is a view of `moments` and `steps`. The padding between them is zeros, and stays so.
    """

    params: list[ShardedParam]
    moments: list[Tensor]
    steps: Tensor

    def __post_init__(self) -> None:
        self.bucket = self.params[0].bucket
        self.span = _span(self.params)
        self.master = self.bucket.master[self.span]

    def split_by_use(self) -> list["_Run"]:
        if len({param.used for param in self.params}) == 1:
            return [self]
        runs = []
        first = 0
        for _, alike in itertools.groupby(self.params, lambda param: param.used):
            params = list(alike)
            span = _span(params)
            inside = slice(span.start - self.span.start, span.stop - self.span.start)
            moments = [moment[inside] for moment in self.moments]
            runs.append(_Run(params, moments, self.steps[first : first + len(params)]))
            first += len(params)
        return runs


class RunUpdate(ShardUpdate):
    """On a CPU, by torch's fused kernel."""

    def __init__(self, cls: type, groups: Groups, members: dict[ShardedParam, int], defaults: dict[str, Any]) -> None:
        super().__init__(cls, groups, members, defaults)
        self.state_replaced()

    @staticmethod
    def suits(cls: type, groups: Groups, bucket: Bucket) -> bool:
        chosen = any(group.get(key) is not None for group in groups for key in ("fused", "foreach"))
        fused = not chosen or all(group.get("fused") for group in groups)
        return _is_plain(cls, groups) and fused and bucket.master.is_cpu and bucket.context.state.kind != "disk"

    def state_replaced(self) -> None:
        self._runs: list[_Run] = []
        self._alone = list(self.tensors)  # in no run yet

    def step(self, groups: Groups, factor: Tensor, finite: Tensor) -> bool:
        grads = {bucket: bucket.gradients.scaled(factor) for bucket in self.used_buckets()}
        used = self._used_runs()
        for index, group in enumerate(groups):
            runs = [run for run in used if self.members[run.params[0]] == index]
            if not runs:
                continue
            adamw(
                [run.master for run in runs],
                [grads[run.bucket][run.span] for run in runs],
                [run.moments[0] for run in runs],
                [run.moments[1] for run in runs],
                [],
                [run.steps[0].clone() for run in runs],
                fused=True,
                amsgrad=False,
                maximize=False,
                beta1=group["betas"][0],
                beta2=group["betas"][1],
                lr=group["lr"],
                weight_decay=group["weight_decay"],
                eps=group["eps"],
            )
            torch_compat.add_to_each([run.steps for run in runs], runs[0].steps.new_ones(()))
        return True

    def _used_runs(self) -> list[_Run]:
        """Runs are made when their parameters first have gradients. They split once only some of those have any."""
        if any(param.used for param in self._alone):
            self._runs += map(self._join, self._neighbours([param for param in self._alone if param.used]))
            self._alone = [param for param in self._alone if not param.used]
        self._runs = [smaller for run in self._runs for smaller in run.split_by_use()]
        return [run for run in self._runs if run.params[0].used]

    def _neighbours(self, params: list[ShardedParam]) -> list[list[ShardedParam]]:
        runs: list[list[ShardedParam]] = []
        following = None
        for param in params:
            kind = param.bucket, self.members[param], float(self.state(param).get("step", 0))
            if following != (kind, param.start):
                runs.append([])
            runs[-1].append(param)
            following = kind, _span([param]).stop
        return runs

    def _join(self, params: list[ShardedParam]) -> _Run:
        span = _span(params)
        master = params[0].bucket.master[span]
        steps = master.new_full((len(params),), float(self.state(params[0]).get("step", 0)), dtype=torch.float32)
        run = _Run(params, [torch.zeros_like(master) for _ in _MOMENTS], steps)
        for param, step in zip(params, steps, strict=True):
            state = self.state(param)
            state["step"] = step
            for key, moment in zip(_MOMENTS, run.moments, strict=True):
                own = moment.narrow(0, param.start - span.start, len(param.run))
                state[key] = own.copy_(state[key]) if key in state else own
        return run


class KernelUpdate(RunUpdate):
    """On a GPU, in one pass that also unscales, clips, writes the 16-bit copy, and skips a bad step on the device."""

    @staticmethod
    def suits(cls: type, groups: Groups, bucket: Bucket) -> bool:
        on_gpu = bucket.master.is_cuda and bucket.shard.is_cuda and bucket.master.dtype == torch.float32
        return _is_plain(cls, groups) and on_gpu and bucket.context.plan.kernels

    def step(self, groups: Groups, factor: Tensor, finite: Tensor) -> bool:
        (bucket,) = self.buckets
        reduced = bucket.gradients.ready()
        runs = self._used_runs()
        if runs:
            torch_compat.add_to_each([run.steps for run in runs], finite.to(torch.float32))
        factor = factor.to(bucket.master.dtype)
        skip = ~finite
        for run in runs:
            group = groups[self.members[run.params[0]]]
            adamw_step_(
                *(run.master, reduced[run.span], run.moments[0], run.moments[1], run.steps[0]),
                None if bucket.master is bucket.shard else bucket.shard[run.span],
                lr=float(group["lr"]),
                beta1=float(group["betas"][0]),
                beta2=float(group["betas"][1]),
                eps=group["eps"],
                weight_decay=group["weight_decay"],
                grad_scale=factor,
                skip=skip,
            )
        return False


def element_wise_updates(
    cls: type, groups: Groups, members: dict[ShardedParam, int], defaults: dict[str, Any], buckets: list[Bucket]
) -> list[Update]:
    """One for each bucket, except that small buckets share one, since each call of an optimizer costs the host time."""
    updates = list[Update]()
    waiting = dict[ShardedParam, int]()

    def of_waiting() -> Update:
        in_runs = all(RunUpdate.suits(cls, groups, param.bucket) for param in waiting)
        return (RunUpdate if in_runs else ShardUpdate)(cls, groups, waiting, defaults)

    for bucket in buckets:
        own = {param: members[param] for param in bucket.params if param in members}
        if own and KernelUpdate.suits(cls, groups, bucket):
            updates.append(KernelUpdate(cls, groups, own, defaults))
            continue
        waiting |= own
        # The sizes are the whole ones, so that all ranks publish their buckets in one order.
        if waiting and (bucket.context.state.kind == "disk" or sum(math.prod(p.shape) for p in waiting) >= _SMALL):
            updates.append(of_waiting())
            waiting = {}
    return [*updates, of_waiting()] if waiting else updates


def _is_plain(cls: type, groups: Groups) -> bool:
    variants = ("amsgrad", "maximize", "differentiable", "foreach")
    return cls is optim.AdamW and not any(group.get(key) for group in groups for key in variants)


def _span(params: list[ShardedParam]) -> slice:
    """With the last one's padding, so that an element is rounded alike in whichever run it is."""
    stop = params[-1].start + len(params[-1].run)
    return slice(params[0].start, stop + -stop % ALIGNMENT)
