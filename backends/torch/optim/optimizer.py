"""The optimizer that users hold: torch's interface outside, shards inside."""

import inspect
import math
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor, optim

from equishard.backends.torch.optim.updates import (
    ELEMENT_WISE,
    KernelUpdate,
    ShardUpdate,
    Update,
    WholeUpdate,
    settings_of,
)
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.streams import Event, SideStream
from equishard.backends.torch.zero.bucket import Bucket
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.errors import EquishardError

_NORM_RUN = 1 << 16  # a CPU adds up a longer run of fp32 squares with a visible error
_NO_STATE = (
    "This optimizer's state is sharded, so `.state` cannot show or change it. "
    "To reset it, make a new optimizer; to keep it, use backend.save."
)


class ShardedOptimizer(optim.Optimizer):
    """Steps `cls` on the master weights. `param_groups` hold the model's parameters, so schedulers work as usual.

    Attributes:
        grad_norm: after `step`, the norm of this optimizer's gradients over all ranks, before clipping.
    """

    def __init__(
        self,
        module_hooks: ModuleHooks,
        cls: type,
        params: Iterable[Any],
        max_grad_norm: float | None,
        settings: dict[str, Any],
    ) -> None:
        _check(cls, max_grad_norm)
        self.module_hooks, self.engine, self.cls, self.settings = module_hooks, module_hooks.engine, cls, settings
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self.updates: list[Update] = []
        self.update_of: dict[ShardedParam, Update] = {}
        self._built = False
        self._stream = SideStream(self.engine.world.device)
        self._verdict: tuple[Event, Tensor, Tensor, bool] | None = None
        self._skipped = False
        stand_in = torch.zeros(1, 1, requires_grad=True, device=self.engine.context.state.device)
        super().__init__(params, cls([stand_in], **settings).defaults)
        self._add_updates(range(len(self.param_groups)))
        self._built = True

    @property
    def skipped(self) -> bool:
        """Whether the last step was skipped because the gradients held inf or NaN."""
        self._judge()
        return self._skipped

    @property
    def state(self) -> Any:
        raise EquishardError(_NO_STATE)

    @state.setter
    def state(self, value: Any) -> None:
        if self._built:  # torch's constructor sets an empty one
            raise EquishardError(_NO_STATE)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._built and self.cls not in ELEMENT_WISE:
            raise EquishardError(f"{self.cls.__name__} needs all its groups at once. Pass them to backend.optimizer.")
        super().add_param_group(param_group)
        if self._built:
            self._add_updates([len(self.param_groups) - 1])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engine = self.engine
        self.module_hooks.recover()
        self._judge()
        buckets = engine.finish_gradients("optimizer.step()")
        engine.end_update()
        engine.absorb_edits()
        norm = self._norm(buckets) * engine.gradient_factor
        self.grad_norm = norm if any(b.dtype == torch.float64 for b in buckets) else norm.float()
        factor, finite = torch.full_like(norm, engine.gradient_factor), norm.isfinite()
        if self.max_grad_norm is not None:
            factor = factor * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)

        verdict = torch.empty((), dtype=torch.bool, device="cpu", pin_memory=finite.is_cuda)
        with self._stream.running() as done:
            verdict.copy_(finite, non_blocking=True)
        self._verdict, engine.unjudged = (done, verdict, finite, engine.unjudged), False
        # The kernel skips on the device, so the host need not wait for the verdict. The loss scale cannot wait.
        decides_late = all(isinstance(update, KernelUpdate) for update in self.updates) and not engine.scaler.dynamic
        if decides_late or not self.skipped:
            self._update(factor.cpu() if engine.plan.offload.optimizer else factor, finite)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module_hooks.recover()
        for param in self.update_of:
            param.bucket.gradients.clear(param, set_to_none)

    def state_dict(self) -> NoReturn:
        raise EquishardError("This optimizer's state is sharded. Use backend.save(path, model, optimizer).")

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise EquishardError("This optimizer's state is sharded. Use backend.load(path, model, optimizer).")

    def _add_updates(self, indices: Iterable[int]) -> None:
        members: dict[ShardedParam, int] = {}
        for index in indices:
            for parameter in self.param_groups[index]["params"]:
                param = sharded_param(parameter)
                if param is None or self.engine.params.get(param.name) is not param:
                    raise EquishardError(
                        f"A parameter of shape {tuple(parameter.shape)} in group {index} is not this sharded model's. "
                        "Take parameters from model.named_parameters() after shard(); shard a module that holds all."
                    )
                if param.bucket.trainable:
                    members[param] = index
        groups, new = self.param_groups, list[Update]()
        if self.cls in ELEMENT_WISE:
            for bucket in self.engine.buckets:
                if own := {param: members[param] for param in bucket.params if param in members}:
                    kind = KernelUpdate if KernelUpdate.suits(self.cls, groups, bucket) else ShardUpdate
                    new.append(kind(self.cls, groups, own, self.settings))
        elif members:
            if self.engine.plan.offload.optimizer == "disk":
                raise EquishardError(
                    f"{self.cls.__name__} steps on whole tensors, whose state cannot be kept on disk. "
                    'Use Offload(optimizer="cpu"), or an element-wise optimizer such as AdamW.'
                )
            with self.engine.world.together():
                new.append(WholeUpdate(self.cls, groups, members, self.settings))
                for inner, outer in zip(new[0].inner.param_groups, groups, strict=False):
                    outer.update(settings_of(inner))
        self.updates += new
        self.update_of |= {param: update for update in new for param in update.members}

    def _norm(self, buckets: list[Bucket]) -> Tensor:
        """Each element counts on the one rank that owns it."""
        world = self.engine.world
        total = torch.zeros((), dtype=torch.float64, device=world.device)
        for bucket in buckets:
            reduced = bucket.gradients.ready()
            params = [param for param in bucket.params if param.used and param in self.update_of]
            runs = [view.reshape(-1) for param in params for _, view in param.boxes(param.piece(reduced), owned=True)]
            if reduced.is_cpu:
                runs = [part for run in runs for part in run.split(_NORM_RUN)]
            if runs:
                norms = torch_compat.norms(runs, torch.promote_types(reduced.dtype, torch.float32))
                total += torch.stack(list(norms)).double().square().sum()
            bucket.context.state.evict(reduced)
        world.all.all_reduce(total).wait()
        return total.sqrt()

    def _update(self, factor: Tensor, finite: Tensor) -> None:
        """Bucket by bucket, so that reading the next and sending the last overlap with stepping this one."""
        updates = [update for update in self.updates if any(param.used for param in update.members)]
        sending: dict[Bucket, Any] = {}
        for index, update in enumerate(updates):
            for following in updates[index + 1 : index + 2]:
                following.prefetch()
            for bucket in set(update.buckets) & set(sending):
                sending[bucket].wait()
            cast = update.step(self.param_groups, factor, finite)
            sending |= {bucket: bucket.publish(cast) for bucket in update.buckets}
        for pending in sending.values():
            pending.wait()

    def _judge(self) -> None:
        if self._verdict is not None:
            (done, finite, _, first), self._verdict = self._verdict, None
            done.synchronize()
            self._skipped = not finite.item()
            scaler = self.engine.scaler
            if first or (self._skipped and not scaler.skips):  # several optimizers judge one backward once
                scaler.record(not self._skipped)


def _check(cls: Any, max_grad_norm: float | None) -> None:
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise EquishardError(f"backend.optimizer takes an optimizer class, such as torch.optim.AdamW, not {cls!r}.")
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise EquishardError(
            f"{cls.__name__} needs a closure, to run the model again in the middle of a step. "
            "That is not supported; use an optimizer that steps from the gradients alone."
        )
    if issubclass(cls, optim.SparseAdam):
        raise EquishardError("SparseAdam is not supported: sparse gradients are reduced as dense ones. Use Adam.")
    if max_grad_norm is not None and not 0 < max_grad_norm <= math.inf:
        raise EquishardError(f"max_grad_norm must be positive, or None for no clipping, not {max_grad_norm!r}.")
