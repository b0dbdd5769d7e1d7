"""The accelerator that a trainer sees: one process, whose model and optimizer are sharded when they are prepared."""

import contextlib
import functools
from collections.abc import Iterable
from typing import Any

from accelerate.data_loader import prepare_data_loader
from accelerate.utils import DistributedType, recursively_apply
from torch import Tensor, nn, optim
from torch.utils.data import DataLoader

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.decoder import find_causal_lm
from equishard.backends.torch.optim.adopt import adopt
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.parts import whole
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.utils.patches import temporarily
from equishard.integrations.own_rows import OwnRows
from equishard.integrations.transformers import named_models


class LoneAccelerator:
    """Every rank holds the global batch and its results, so there is nothing to gather. The rest is `inner`'s."""

    num_processes, process_index, distributed_type, use_distributed = 1, 0, DistributedType.NO, False
    scaler = parallelism_config = None

    def __init__(self, inner: Any, trainer: Any, world: World) -> None:
        self.inner, self.trainer, self.world, self.device = inner, trainer, world, world.device
        self.is_main_process = trainer.args.distributed_state.is_main_process
        self.is_local_main_process = trainer.args.distributed_state.is_local_main_process
        self.own_rows = OwnRows(world, trainer.plan)
        self._models: list[nn.Module] = []
        self._optimizers: list[ShardedOptimizer] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("inner"), name)

    def prepare(self, *things: Any, device_placement: Any = None) -> Any:
        prepared = tuple(map(self._prepare, things))
        return prepared if len(prepared) > 1 else prepared[0]

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        """The trained model, the reference model and teachers are sharded. Reward models stay whole."""
        trainer = self.trainer
        is_teacher = evaluation_mode and not hasattr(trainer, "reward_funcs") and find_causal_lm(model) is not None
        if model is not trainer.model and model is not getattr(trainer, "ref_model", None) and not is_teacher:
            return named_models.on_every_rank(model, self.world).to(self.device)
        trainer.shard_model(model)
        self._models += [model] if model is trainer.model else []
        return model

    def prepare_optimizer(self, optimizer: optim.Optimizer, device_placement: Any = None) -> ShardedOptimizer:
        self.trainer.shard_model(self.trainer.model)
        self._optimizers = [adopt(sharded(self.trainer.model).module_hooks, optimizer)]
        return self._optimizers[0]

    def prepare_data_loader(self, loader: DataLoader[Any], device_placement: Any = None) -> Any:
        if hasattr(loader, "gradient_state"):  # it is prepared
            return loader
        seed_worker = loader.worker_init_fn
        if isinstance(seed_worker, functools.partial) and "rank" in seed_worker.keywords:
            loader.worker_init_fn = functools.partial(seed_worker, rank=0)
        config = self.inner.dataloader_config
        prepare = functools.partial(
            prepare_data_loader,
            device=self.device,
            num_processes=1,
            process_index=0,
            put_on_device=device_placement is not False,
            dispatch_batches=False,
            use_seedable_sampler=config.use_seedable_sampler,
            data_seed=config.data_seed,
            non_blocking=config.non_blocking,
        )
        return prepare(loader) if device_placement is False else self.own_rows.prepare(loader, prepare)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        state = sharded(self.trainer.model)
        with temporarily([(state.engine, "last_backward", self.inner.sync_gradients)]):
            state.global_batches.backward(lambda: loss.backward(**kwargs))

    def clip_grad_norm_(self, parameters: Iterable[Tensor], max_norm: float, norm_type: float = 2) -> Tensor:
        parameters = list(parameters)
        if self._optimizers and norm_type == 2 and (norm := self._optimizers[0].clip(parameters, max_norm)) is not None:
            return norm
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    @property
    def optimizer_step_was_skipped(self) -> bool:
        """As in the plain trainer, only a step that the loss scale skips holds the scheduler back."""
        return any(optimizer.engine.scaler.dynamic and optimizer.skipped for optimizer in self._optimizers)

    def gather(self, tensors: Any) -> Any:
        return whole(tensors)

    def gather_for_metrics(self, data: Any, use_gather_object: bool = False) -> Any:
        """The trainer repeats a batch's loss for a full batch's rows, and relies on this to cut the last."""
        state, data = self.inner.gradient_state, whole(data)
        if not state.end_of_dataloader or state.remainder <= 0:
            return data
        if isinstance(data, list) and use_gather_object:
            return data[: state.remainder]
        return recursively_apply(lambda tensor: tensor[: state.remainder] if tensor.ndim else tensor, data)

    def reduce(self, tensor: Tensor, reduction: str = "sum", scale: float = 1.0) -> Tensor:
        return tensor.clone()

    def pad_across_processes(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        return tensors

    def autocast(self, *args: Any) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def wait_for_everyone(self) -> None:
        self.world.control.meet("wait_for_everyone()")

    def free_memory(self, *things: Any) -> Any:
        self._models, self._optimizers = [], []
        return self.inner.free_memory(*things)

    def _prepare(self, thing: Any) -> Any:
        if isinstance(thing, DataLoader):
            return self.prepare_data_loader(thing)
        if isinstance(thing, optim.Optimizer):
            return self.prepare_optimizer(thing)
        return self.prepare_model(thing) if isinstance(thing, nn.Module) else thing
