"""`prepare`, and the calls of a training loop."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from torch import Tensor, nn, optim
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, IterableDataset

from equishard.backends.torch.api.sharding import shard
from equishard.backends.torch.optim.adopt import adopt
from equishard.backends.torch.runtime.lazy_output import Later, stored_fields, with_later_fields
from equishard.backends.torch.runtime.state import Sharded, is_sharded, sharded
from equishard.backends.torch.runtime.state_dicts import StateDicts
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.zero.parameter import sharded_param
from equishard.errors import EquishardError
from equishard.integrations.accelerate import schedulers
from equishard.integrations.accelerate.checkpoints import Checkpoints


class ShardedAccelerator(Checkpoints):
    def prepare(self, *things: Any, device_placement: Any = None) -> Any:
        loaders = [thing for thing in things if isinstance(thing, DataLoader) and thing not in self._dataloaders]
        lengths = [len(loader) for loader in loaders if not isinstance(loader.dataset, IterableDataset)]
        models = [thing for thing in things if isinstance(thing, nn.Module)]
        for optimizer in (thing for thing in things if isinstance(thing, optim.Optimizer)):
            self._shard_together(optimizer, models)
        prepared = list(things)
        steps: list[tuple[type, Callable[[Any], Any]]] = [
            (nn.Module, self.prepare_model),
            (optim.Optimizer, self.prepare_optimizer),
            (DataLoader, self.prepare_data_loader),
            (LRScheduler, functools.partial(self.prepare_scheduler, batches=lengths[:1])),
        ]
        for kind, prepare in steps:
            prepared = [prepare(thing) if isinstance(thing, kind) else thing for thing in prepared]
        return tuple(prepared) if len(prepared) > 1 else prepared[0]

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        parameters = list(model.parameters())
        if not parameters:
            return model.to(self.device)
        state = self._state_of(parameters[0]) or self._take(model)
        if model not in self._models:
            self._models.append(model)
            if state.plan.precision in ("bf16", "fp16") and type(model).forward is not nn.Module.forward:
                state.patches.wrap(model, _with_wide_results)
        return model

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        if optimizer in self._optimizers:
            return optimizer
        state = self._shard_together(optimizer, [])
        self._optimizers.append(_Optimizer(adopt(state.module_hooks, optimizer), optimizer))
        return self._optimizers[-1]

    def prepare_data_loader(
        self, data_loader: Any, device_placement: Any = None, slice_fn_for_dispatch: Any = None
    ) -> Any:
        if data_loader in self._dataloaders:
            return data_loader
        shared, finish = self._loaders.split(data_loader, per_rank=not self.split_batches)
        prepared = prepare_data_loader(
            shared,
            device=self.device,
            num_processes=1,
            process_index=0,
            put_on_device=True,
            dispatch_batches=False,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            use_stateful_dataloader=self.use_stateful_dataloader,
        )
        prepared.device = finish  # see `Rows.to`
        self._rows_per_rank |= set() if self.split_batches else {data_loader.batch_size}
        self._dataloaders.append(prepared)
        return prepared

    def prepare_scheduler(self, scheduler: Any, batches: Sequence[int] = ()) -> Any:
        """`batches` has the length of the loader that is prepared with it, from before that."""
        stride = 1 if self.split_batches else self._loaders.data_ranks
        if not schedulers.counts_processes(scheduler):
            if not schedulers.counts_batches(scheduler, batches, self.gradient_accumulation_steps):
                stride = 1
            elif stride > 1 and self.is_main_process:
                warnings.warn(
                    f"The scheduler's length fits the loader's before prepare(), so it takes {stride} steps for each "
                    "update, as under accelerate. If it counts updates, prepare it in a call of its own.",
                    stacklevel=3,
                )
        own = [one for one in self._optimizers if scheduler.optimizer in (one, one.optimizer, one.plain)]
        prepared = schedulers.Scheduler(scheduler, own or self._optimizers, self.step_scheduler_with_optimizer, stride)
        self._schedulers.append(prepared)
        return prepared

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        with temporarily([(state.engine, "last_backward", self.sync_gradients) for state in self._states]):
            (loss / self.gradient_accumulation_steps).backward(**kwargs)

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        states = {id(self._state_of(parameter)) for parameter in parameters}
        for optimizer in self._optimizers if norm_type == 2 else ():
            is_its = states == {id(self._state_of(optimizer.param_groups[0]["params"][0]))}
            if is_its and (norm := optimizer.optimizer.clip(parameters, max_norm)) is not None:
                return norm
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def free_memory(self, *things: Any) -> Any:
        self._states, self._loaders.state = [], None
        return super().free_memory(*things)

    def _state_of(self, parameter: Tensor) -> Sharded | None:
        param = sharded_param(parameter)
        return next((state for state in self._states if param and state.engine.context is param.bucket.context), None)

    def _take(self, model: nn.Module) -> Sharded:
        state = sharded(model if is_sharded(model) else shard(model, self.plan))
        if state.plan.mesh != self.plan.mesh:
            raise EquishardError("The model is already sharded on another mesh than the accelerator's. Give both one.")
        StateDicts.of(state).from_masters = True
        self._states.append(state)
        self._loaders.state = self._states[0]
        return state

    def _shard_together(self, optimizer: optim.Optimizer, models: list[nn.Module]) -> Sharded:
        """An optimizer's models, and any parameters of its that are in none of them, become one sharded module."""
        parameters = {id(p): p for group in optimizer.param_groups for p in group["params"]}
        own = [model for model in dict.fromkeys(models) if any(id(p) in parameters for p in model.parameters())]
        states = [self._state_of(p) for p in parameters.values()]
        if states[0] is not None and all(state is states[0] for state in states):
            return states[0]
        if any(states):
            raise EquishardError(
                "This optimizer trains a model that is already prepared, and more besides. Pass the optimizer and all "
                "of its models to one prepare()."
            )
        inside = {id(p) for model in own for p in model.parameters()}
        loose = [p for key, p in parameters.items() if key not in inside]
        if len(own) == 1 and not loose:
            return self._take(own[0])
        holder = nn.Module()
        for index, model in enumerate(own):
            holder.add_module(f"model_{index}", model)
        for index, parameter in enumerate(loose):
            holder.register_parameter(f"parameter_{index}", parameter)
        return self._take(holder)


class _Optimizer(AcceleratedOptimizer):
    def __init__(self, optimizer: Any, plain: optim.Optimizer) -> None:
        super().__init__(optimizer, device_placement=False)
        self.plain = plain

    @property
    def skipped(self) -> bool:
        return self.optimizer.skipped

    @property
    def step_was_skipped(self) -> bool:
        """As in plain accelerate, only a step that the loss scale skips holds the scheduler back."""
        return self.optimizer.engine.scaler.dynamic and self.skipped


def _with_wide_results(inner: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under mixed precision, accelerate's models return fp32."""

    def widened(value: Any) -> Any:
        if isinstance(value, Later):
            return Later(lambda: widened(value.get()))
        return map_tensors(lambda x: x.float() if x.dtype in (torch.bfloat16, torch.float16) else x, value)

    result = inner(*args, **kwargs)
    if not isinstance(result, dict):
        return widened(result)
    return with_later_fields(result, {name: widened(value) for name, value in stored_fields(result).items()})
