"""The training loop's engine for the torch backend."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import find_launch, start
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.sequence.host_memory import available
from equishard.cost import Hardware
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.data import Batch
from equishard.research.train.job import Recipe
from equishard.research.train.memory import peak_resident
from equishard.research.train.source import Source


@contextlib.contextmanager
def started(plan: Plan) -> Iterator["TorchEngine"]:
    """This rank's engine, in the launcher's process group."""
    ours = not dist.is_initialized()
    yield TorchEngine(World(find_process_groups(start(plan.timeout), plan.timeout), plan.mesh))
    if ours and dist.is_initialized():  # not after an error: it would wait for ranks that never come
        dist.destroy_process_group()


def _lora(rank: int) -> Any:
    import peft

    return peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear")


class TorchEngine:
    """See `Engine`."""

    def __init__(self, world: World) -> None:
        self.world, self.rank, self.mesh = world, world.rank, world.mesh

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        result = failure = None
        if self.rank == 0:
            try:
                result = action()
            except EquishardError as error:
                failure = str(error)
        result, failure = self.world.all.exchange([result, failure])[0]
        if failure:
            raise EquishardError(failure)
        return result

    def max_over_ranks(self, values: Sequence[float]) -> list[float]:
        return [max(column) for column in zip(*self.world.all.exchange(list(values)), strict=True)]

    def build(self, source: Source, recipe: Recipe, plan: Plan) -> str:
        torch.manual_seed(recipe.seed)
        lora = _lora(recipe.lora) if recipe.lora else None
        self.model = backend.from_pretrained(source.name, plan, model_class=AutoModelForCausalLM, lora=lora)
        self.base = self.model.get_base_model() if lora else self.model
        self.training = recipe.dropout or not source.has_dropout
        settings = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, **recipe.optimizer_settings}
        kind, limit = getattr(torch.optim, recipe.optimizer), recipe.max_grad_norm or None
        self.optimizer = backend.optimizer(self.model, kind, max_grad_norm=limit, **settings)
        return backend.describe(self.model)

    def _loss(self, batch: Batch, labelled: int) -> torch.Tensor:
        inputs = backend.local_batch(self.model, {key: torch.from_numpy(x) for key, x in batch.inputs().items()})
        return self.model(**inputs, num_items_in_batch=labelled, use_cache=False).loss

    def step(self, batches: Sequence[Batch], lr: float) -> tuple[float, float]:
        self.model.train(self.training)
        labelled, losses = sum(batch.labelled for batch in batches), []
        for batch in batches:
            loss = self._loss(batch, labelled)
            loss.backward()
            losses.append(loss.detach())
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()  # so that the step's time includes its update
        assert self.optimizer.grad_norm is not None
        return sum(loss.item() for loss in losses), self.optimizer.grad_norm.item()

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> float:
        self.model.eval()
        return self._loss(batch, batch.labelled).item()

    def hardware(self) -> Hardware:
        device, launch = self.world.device, find_launch()
        node = launch.local_ranks if launch else self.mesh.size()
        memory = host = max(available() // node, 1)
        if device.type == "cuda":
            sharing = -(-node // torch.cuda.device_count())
            memory = torch.cuda.get_device_properties(device).total_memory // sharing
        return Hardware(devices=self.mesh.size(), memory=memory, host_memory=host, node=node, kind=device.type)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated() if self.world.device.type == "cuda" else peak_resident()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)

    def set_tokenizer_source(self, path: Path) -> None:
        self.base.name_or_path = str(path)

    def save(self, path: Path, extra: dict[str, Any]) -> None:
        backend.save(path, self.model, self.optimizer, extra)

    def load(self, path: Path) -> dict[str, Any]:
        return backend.load(path, self.model, self.optimizer)

    def export(self, path: Path) -> None:
        backend.export(path, self.model)
