"""The strategy. See `backends/torch/runtime/global_batches.py` for the method."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.plugins.precision import Precision
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.strategies.launchers import _SubprocessScriptLauncher
from lightning.pytorch.utilities import rank_zero_only
from torch import Tensor, nn, optim
from torchmetrics import Metric

from equishard.backends.torch.api.access import load_whole_state_dict, whole_state_dict
from equishard.backends.torch.api.sharding import shard
from equishard.backends.torch.checkpoint.transfer import readable
from equishard.backends.torch.comm.launch import Launch, find_launch, join, launched
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.optim.adopt import adopt
from equishard.backends.torch.runtime.global_batches import GlobalBatches
from equishard.backends.torch.runtime.state import is_sharded, sharded
from equishard.backends.torch.runtime.state_dicts import StateDicts
from equishard.backends.torch.utils.blocks import callable_children
from equishard.backends.torch.utils.patches import Patches
from equishard.errors import EquishardError
from equishard.integrations import ranks
from equishard.integrations.assumptions import check_assumptions
from equishard.integrations.lightning import files
from equishard.integrations.lightning.stopping import Stopping
from equishard.plan import Plan

_PRECISIONS = {"32-true": None, "64-true": None, "bf16-mixed": "bf16", "bf16-true": "bf16", "16-mixed": "fp16"}


class Strategy(ParallelStrategy):
    """Trains a LightningModule under `plan`, with the results of the same script on one device.

    Every rank loads the same batches, so a DataLoader's `batch_size` is the global batch. Each call of one of the
    module's children is divided over the data ranks.

    Args:
        plan: the same on every rank.
    """

    strategy_name = "equishard"

    def __init__(self, plan: Plan) -> None:
        ranks.check_plan(plan)
        run = "setup_environment", "restore_checkpoint_after_setup", "_restore_modules_and_callbacks"
        check_assumptions("lightning", pl.Trainer, {"_run": run})
        check_assumptions("lightning", ParallelStrategy, {"teardown": (), "setup_optimizers": ("optimizers",)})
        super().__init__()
        self.plan, self.num_nodes = plan, 1
        self._ranks: World | None = None
        self._stopping: Stopping | None = None
        self._patches = Patches()
        self._saves_alone = False
        self._last_loss: Tensor | None = None

    @property
    def ranks(self) -> World:
        self._ranks = self._ranks or ranks.start_ranks(self.plan)
        return self._ranks

    @property
    def root_device(self) -> torch.device:
        assert self.parallel_devices
        return (
            self._ranks.device if self._ranks else self.parallel_devices[self.local_rank % len(self.parallel_devices)]
        )

    @property
    def global_rank(self) -> int:
        return (
            dist.get_rank()
            if dist.is_initialized()
            else launch.rank
            if (launch := find_launch())
            else super().global_rank
        )

    @property
    def world_size(self) -> int:
        if dist.is_initialized():
            return dist.get_world_size()
        return launch.ranks if (launch := find_launch()) else self.num_nodes * len(self.parallel_devices or [None])

    @property
    def precision_plugin(self) -> Precision:
        return self._precision_plugin or Precision()

    @precision_plugin.setter
    def precision_plugin(self, plugin: Precision | None) -> None:
        if plugin is not None and not isinstance(plugin, _PlanPrecision):
            plugin = _PlanPrecision(self, plugin)
        self._precision_plugin = plugin

    def set_world_ranks(self) -> None:
        environment = self.cluster_environment
        if environment is not None and not launched():
            environment.set_global_rank(self.node_rank * len(self.parallel_devices or [None]) + self.local_rank)
            environment.set_world_size(self.world_size)

    def _configure_launcher(self) -> None:
        """Without torchrun or srun, `devices=n` starts the script n times, as it does for Lightning's DDP."""
        if not dist.is_initialized() and not launched() and self.world_size > 1:
            self._launcher = _SubprocessScriptLauncher(
                self.cluster_environment, len(self.parallel_devices), self.num_nodes
            )

    def setup_environment(self) -> None:
        if self.root_device.type == "cuda":
            torch.cuda.set_device(self.root_device)
        asked = self.root_device.type
        if not dist.is_initialized() and not launched() and self.world_size > 1:
            environment = self.cluster_environment
            own = Launch(self.global_rank, self.world_size, self.local_rank, len(self.parallel_devices))
            join(own, environment.main_address, environment.main_port, asked == "cuda", self.plan.timeout)
        if self.ranks.device.type != asked:
            raise EquishardError(
                f"The Trainer asks for {asked}, and the plan would run on {self.ranks.device.type}. Use "
                'accelerator="auto". To stay off the GPU, set CUDA_VISIBLE_DEVICES="".'
            )
        rank_zero_only.rank = self.global_rank
        super().setup_environment()
        connector = self.lightning_module.trainer._checkpoint_connector
        self._patches.wrap(connector, self._restore_as_first_rank, "_restore_modules_and_callbacks")
        ranks.share_generators(self.ranks)

    def setup(self, trainer: pl.Trainer) -> None:
        module = self.lightning_module
        self.accelerator.setup(trainer)
        if not is_sharded(module):
            shard(self.precision_plugin.convert_module(module), self.plan)
        state = sharded(module)
        if state.plan != self.plan:
            raise EquishardError(
                "The module is already sharded under another plan than the strategy's. Give both the same."
            )
        state.libraries.trainer_knows = True
        self._batches = GlobalBatches.of(state, [child for _, child in callable_children(module)])
        self.model_to_device()
        if trainer.state.fn == "fit":
            self.setup_optimizers(trainer)
        StateDicts.of(state)
        self._stopping = Stopping(trainer, state, self.ranks)
        ranks.share_generators(self.ranks)

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        module_hooks = sharded(self.lightning_module).module_hooks
        given = list(trainer.optimizers)
        ours = {plain: adopt(module_hooks, plain) for plain in given if plain.param_groups}
        self.optimizers = [ours.get(plain, plain) for plain in given]
        for config in self.lr_scheduler_configs:
            config.scheduler.optimizer = ours.get(config.scheduler.optimizer, config.scheduler.optimizer)

    def model_to_device(self) -> None:
        """Sharding has moved the weights and buffers. Metrics see the global batch, so they must not add up ranks."""
        self.lightning_module.to(self.root_device)
        for metric in self.lightning_module.modules():
            if isinstance(metric, Metric):
                metric.to(self.root_device).distributed_available_fn = bool

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        automatic = self.lightning_module.automatic_optimization  # otherwise the script may call backward itself
        with self._batches.training() if automatic else contextlib.nullcontext():
            return self._step(super().training_step, args, kwargs)

    def post_backward(self, closure_loss: Tensor) -> None:
        self._last_loss = closure_loss.detach()

    def on_train_end(self) -> None:
        module = self.lightning_module
        steps = math.ceil(module.trainer.global_step / max(len(self.optimizers), 1))  # each optimizer counts its own
        ranks.refuse_untrained(sharded(module), self.optimizers, steps, self._last_loss)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step(super().test_step, args, kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_step(super().predict_step, args, kwargs)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Every rank already has the global batch's value."""
        return tensor

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        return tensor

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        votes = set(self.ranks.control.meet("a decision of the Trainer", str(bool(decision))))
        return votes == {"True"} if all else "True" in votes

    def barrier(self, name: str | None = None) -> None:
        if self._saves_alone:  # this is the barrier that ends the save
            self._saves_alone = False
        elif self._ranks is not None:
            self.ranks.control.meet("a barrier of the Trainer")

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        if self._ranks is None or self.ranks.all.size == 1:
            return obj
        self.ranks.control.meet("a broadcast of the Trainer")
        boxed = [obj]
        dist.broadcast_object_list(boxed, group=self.ranks.all.host, group_src=src)  # between our own ranks
        return boxed[0]

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Checkpoints are Lightning's own files, with whole tensors. Only rank 0 holds them."""
        state = sharded(self.lightning_module)
        self._saves_alone = ranks.saves_alone(self.ranks)
        if not self._saves_alone:
            return whole_state_dict(state, keep=self.is_global_zero)
        with StateDicts.of(state).saving():
            entries = self.lightning_module.state_dict()
        return {name: value.to("cpu", copy=True) for name, value in entries.items() if isinstance(value, Tensor)}

    def optimizer_state(self, optimizer: optim.Optimizer) -> dict[str, Any]:
        state = optimizer.state_dict() if self.is_global_zero else {}
        if not self._saves_alone:
            self.barrier()
        return state

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._stopping is not None and self._stopping.progress is not None:
            checkpoint["loops"]["fit_loop"] = self._stopping.progress
        with contextlib.nullcontext() if self._saves_alone else self.ranks.together():
            if type(self.checkpoint_io) is not TorchCheckpointIO or storage_options or not files.is_local(filepath):
                super().save_checkpoint(checkpoint, filepath, storage_options)
            elif self.is_global_zero:
                files.write_whole(checkpoint, filepath)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        with readable(checkpoint_path, self.ranks) as local, self.ranks.together():
            return super().load_checkpoint(local, weights_only is not False)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if is_sharded(self.lightning_module):
            load_whole_state_dict(sharded(self.lightning_module), checkpoint["state_dict"], strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=True):
            optimizer.load_state_dict(state)

    def teardown(self) -> None:
        """The module stays sharded, on its device."""
        if self._stopping is not None:
            self._stopping.close()
        self._stopping = None
        self._saves_alone = False
        self._patches.undo()
        self._patches = Patches()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def _restore_as_first_rank(self, restore: Callable[..., None], path: Any = None, *args: Any) -> None:
        """Each rank has looked for "last" on its own disk, and rank 0's is the one that was written to."""
        restore(self.broadcast(path), *args)

    def _evaluation_step(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        assert self._stopping is not None
        with self._stopping.step(training=False):
            return self._step(run, args, kwargs)

    def _step(self, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        trainer = self.lightning_module.trainer
        with self._batches.step((torch.initial_seed(), run.__name__, trainer.global_step), args[0] if args else None):
            return self._batches.run_loss(functools.partial(run, *args, **kwargs), self._undo_step)

    def _undo_step(self) -> bool:
        """Forget what a step has logged. Only an epoch's first step can be told apart in its sums."""
        module, trainer = self.lightning_module, self.lightning_module.trainer
        if trainer.training and not module.automatic_optimization:
            return False
        loop = trainer.fit_loop.epoch_loop if trainer.training else trainer._active_loop
        if not loop.batch_progress.current.processed and trainer._results is not None:
            trainer._results.reset()
            for metric in (inner for inner in module.modules() if isinstance(inner, Metric)):
                metric.reset()
        return True


class _PlanPrecision(Precision):
    """Hands the Trainer's `precision` to the plan, which keeps the master weights and the loss scale."""

    def __init__(self, strategy: Strategy, inner: Precision) -> None:
        self.strategy, self.inner, self.precision = strategy, inner, inner.precision
        if inner.precision not in _PRECISIONS:
            raise EquishardError(
                f"precision={inner.precision!r} is not supported. Use one of {', '.join(_PRECISIONS)}."
            )
        asked, planned = _PRECISIONS[inner.precision], strategy.plan.precision
        if inner.precision != "32-true" and planned not in (None, asked):
            raise EquishardError(
                f"The Trainer has precision={inner.precision!r}, and the plan {planned!r}. Give only one."
            )
        strategy.plan = dataclasses.replace(strategy.plan, precision=planned or asked)

    def convert_module(self, module: nn.Module) -> nn.Module:
        return module.double() if self.precision == "64-true" else module

    def convert_input(self, data: Any) -> Any:
        return self.inner.convert_input(data)

    def forward_context(self) -> contextlib.AbstractContextManager[Any]:
        return self.inner.forward_context()

    def backward(self, tensor: Tensor, model: Any, *args: Any, **kwargs: Any) -> None:
        sharded(model).global_batches.backward(functools.partial(super().backward, tensor, model, *args, **kwargs))

    def optimizer_step(self, optimizer: Any, model: Any, closure: Callable[[], Any], **kwargs: Any) -> Any:
        result = self._wrap_closure(model, optimizer, closure)
        optimizer.step(**kwargs)
        return result

    def clip_grad_by_norm(self, optimizer: Any, clip_val: float) -> None:
        optimizer = getattr(optimizer, "optimizer", optimizer)
        if optimizer.clip(self.main_params(optimizer), clip_val) is None:
            super().clip_grad_by_norm(optimizer, clip_val)

    def state_dict(self) -> dict[str, Any]:
        scaler = sharded(self.strategy.lightning_module).engine.scaler
        return dataclasses.asdict(scaler) if scaler.dynamic or scaler.skips else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        engine = sharded(self.strategy.lightning_module).engine
        if state_dict.get("dynamic", False) == engine.scaler.dynamic:
            engine.scaler = dataclasses.replace(engine.scaler, **state_dict)
