"""The engine that `initialize` returns."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from equishard.backends.torch.api.batches import evaluate, forward_backward, global_batch
from equishard.backends.torch.api.sharding import shard
from equishard.backends.torch.parts import parts_in, whole
from equishard.backends.torch.runtime.state import is_sharded, sharded
from equishard.backends.torch.runtime.state_dicts import StateDicts
from equishard.backends.torch.utils.patches import temporarily
from equishard.deepspeed import DeepSpeedConfig
from equishard.errors import EquishardError
from equishard.integrations import ranks
from equishard.integrations.deepspeed.checkpoints import Checkpoints
from equishard.integrations.deepspeed.optimizers import build_optimizer, build_scheduler
from equishard.integrations.part_loaders import PartLoaders


class Engine(Checkpoints, nn.Module):
    """Call it as the model. Then `backward(loss)` and `step()` follow each micro-batch, as in DeepSpeed.

    Attributes:
        module: the sharded model. The engine passes on the attributes that it lacks.
        dp_world_size, dp_rank: the data ranks, and this one's number among them, for a sampler of the script's own.
    """

    def __init__(
        self, model: nn.Module, config: DeepSpeedConfig, optimizer: Any, parameters: Any, scheduler: Any, collate: Any
    ) -> None:
        super().__init__()
        everyone = ranks.start_ranks(config.plan)
        self._loaders = PartLoaders(everyone, config.plan)
        if config.global_batch is None and config.micro_batch is None:
            raise EquishardError("The config needs a number as its train_batch_size or train_micro_batch_size_per_gpu.")
        self._global_batch, self._micro_batch = config.batches(self._loaders.data_ranks, 0)
        self.module = model if is_sharded(model) else shard(model, config.plan)
        self._state = self._loaders.state = state = sharded(model)
        StateDicts.of(state)
        self.optimizer = build_optimizer(state, config, optimizer, parameters)
        self.lr_scheduler = build_scheduler(self.optimizer, config, scheduler)
        if self.optimizer is not None:  # `step` clears them, and a script's own call would drop an update's first ones
            self._clear_gradients = self.optimizer.zero_grad
            vars(self.optimizer)["zero_grad"] = self.zero_grad
        self.collate_fn = collate
        self.training_dataloader: Any = None
        self.device, self.global_rank, self.world_size = everyone.device, everyone.rank, everyone.all.size
        self.local_rank = ranks.local_rank(everyone)
        self.dp_world_size, self.dp_rank = state.world.data_ranks.size, state.world.data_ranks.rank
        self.global_steps = self.global_samples = self.skipped_steps = self.micro_steps = 0
        self._boundary: bool | None = None
        self._step_applied = False
        self._batches: Iterator[Any] | None = None

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """`step` takes the mean over the micro-batches, so a plain `loss.backward()` does the same."""
        steps = self.gradient_accumulation_steps()
        with temporarily([(self._state.engine, "last_backward", self.is_gradient_accumulation_boundary())]):
            (loss if scale_wrt_gas else loss * steps).backward(retain_graph=retain_graph)
        return loss / steps if scale_wrt_gas else loss

    def step(self, lr_kwargs: Mapping[str, Any] | None = None) -> None:
        """After an update's last micro-batch: clip, step the optimizer and the scheduler, and clear the gradients."""
        if self.optimizer is None:
            raise EquishardError("The engine has no optimizer. Give one to initialize, or in the config.")
        self._step_applied = False
        if self.is_gradient_accumulation_boundary():
            context = self._state.engine.context
            with temporarily([(context, "divisor", context.divisor * self.gradient_accumulation_steps())]):
                self.optimizer.step()
            self._clear_gradients()
            self._step_applied = not (self.fp16_enabled() and self.optimizer.skipped)
            if self._step_applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs or {})
            self.skipped_steps += not self._step_applied
            self.global_steps += 1
            self.global_samples += self._global_batch
        self.micro_steps += 1

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Within an update it keeps what earlier micro-batches have added, as ZeRO does."""
        if self._boundary is None and self.micro_steps % self.gradient_accumulation_steps() == 0:
            self._clear_gradients()

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> Tensor:
        """One update, on the next micro-batches of `data_iter` or of the training data. Returns their mean loss."""
        self.train()
        with torch.enable_grad():
            loss = self._run(self._next_batches(data_iter), trains=True)
        with temporarily([(self, "_boundary", True)]):
            self.step()
        self.micro_steps += self.gradient_accumulation_steps() - 1
        return loss

    @torch.no_grad()
    def eval_batch(self, data_iter: Iterator[Any]) -> Tensor:
        """The mean loss of as many micro-batches as an update has."""
        self.eval()
        return self._run(self._next_batches(data_iter), trains=False)

    def deepspeed_io(self, dataset: Any, batch_size: int | None = None, collate_fn: Any = None) -> "Loader":
        """A loader in DeepSpeed's order, with `batch_size` rows for each data rank."""
        sampler: Any = None if isinstance(dataset, IterableDataset) else DistributedSampler(dataset, 1, 0)
        loader = DataLoader(
            dataset, batch_size or self._micro_batch, sampler=sampler, collate_fn=collate_fn or self.collate_fn
        )
        return Loader(*self._loaders.split(loader), sampler)

    def is_gradient_accumulation_boundary(self) -> bool:
        is_last = (self.micro_steps + 1) % self.gradient_accumulation_steps() == 0
        return is_last if self._boundary is None else self._boundary

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def train_batch_size(self) -> int:
        return self._global_batch

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._micro_batch

    def gradient_accumulation_steps(self) -> int:
        return self._global_batch // (self._micro_batch * self.dp_world_size)

    def get_lr(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def get_global_grad_norm(self) -> Tensor | None:
        return self.optimizer.grad_norm

    def was_step_applied(self) -> bool:
        return self._step_applied

    def zero_optimization_stage(self) -> int:
        return self._state.plan.zero

    def fp16_enabled(self) -> bool:
        return self._state.plan.precision == "fp16"

    def bfloat16_enabled(self) -> bool:
        return self._state.plan.precision == "bf16"

    def _next_batches(self, given: Iterator[Any] | None) -> list[Any]:
        if given is None and not self.training_dataloader:
            raise EquishardError("There is no data. Pass an iterator on every rank, or training_data to initialize.")
        if given is None:
            given = self._batches = self._batches or itertools.chain.from_iterable(
                itertools.repeat(self.training_dataloader)
            )
        batches = [next(given) for _ in range(self.gradient_accumulation_steps())]
        return [batch if parts_in(batch) else global_batch(self.module, batch) for batch in batches]

    def _run(self, batches: list[Any], trains: bool) -> Tensor:
        """A batch is a dict for a model that returns its loss, or `(inputs, labels)` for one that has a `loss_fn`."""
        loss_fn = getattr(self.module, "loss_fn", None)
        if self._state.pipeline is not None and loss_fn is not None and _can_be_joined(batches):
            return self._run_as_one(whole(batches), loss_fn, trains) / len(batches)
        losses = []
        for batch in batches:
            outputs = self.module(**batch) if isinstance(batch, Mapping) else self.module(batch[0])
            loss = getattr(outputs, "loss", outputs) if loss_fn is None else loss_fn(outputs, batch[1])
            if trains:
                with temporarily([(self._state.engine, "last_backward", batch is batches[-1])]):
                    loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).mean()

    def _run_as_one(self, batches: list[Any], loss_fn: Callable[[Any, Any], Tensor], trains: bool) -> Tensor:
        """So that the stages work on several micro-batches at once. Returns the sum of their losses."""
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        sizes = [len(batch[0]) for batch in batches]

        def total(outputs: Tensor, batch: Mapping[str, Tensor]) -> Any:
            return sum(map(loss_fn, outputs.split(sizes), batch["labels"].split(sizes)))

        return (forward_backward if trains else evaluate)(self.module, {"input": inputs, "labels": labels}, total)


class Loader:
    """`data_sampler.set_epoch(n)` shuffles it anew."""

    def __init__(self, loader: DataLoader[Any], finish: Callable[[Any], Any], sampler: Any) -> None:
        self._loader = loader
        self._finish = finish
        self.data_sampler = sampler

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return self.data_sampler is None or len(self) > 0

    def __iter__(self) -> Iterator[Any]:
        return map(self._finish, self._loader)


def _can_be_joined(batches: Iterable[Any]) -> bool:
    shapes = {tuple(x.shape[1:] if isinstance(x, Tensor) else None for x in batch) for batch in batches}
    return len(shapes) == 1 and len(first := shapes.pop()) == 2 and None not in first
