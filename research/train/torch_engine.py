"""The training loop's engine for the torch backend."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import find_launch, start
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.probes.documents import why_documents_meet
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.runtime.stopping import Stopper
from equishard.backends.torch.sequence.host_memory import available
from equishard.checkpoint.signals import Interrupted, StopRequest
from equishard.cost import Hardware
from equishard.errors import EquishardError, suggest
from equishard.plan import Plan
from equishard.quantization import format_of
from equishard.research.data import Batch
from equishard.research.measuring import models
from equishard.research.train.engine import Saving
from equishard.research.train.job import Recipe, show
from equishard.research.train.memory import peak_resident
from equishard.research.train.source import Source


@contextlib.contextmanager
def started(plan: Plan) -> Iterator["TorchEngine"]:
    """This rank's engine, in the launcher's process group."""
    ours = not dist.is_initialized()
    yield TorchEngine(World(find_process_groups(start(plan.timeout), plan.timeout), plan.mesh))
    if ours and dist.is_initialized():  # not after an error: it would wait for ranks that never come
        dist.destroy_process_group()


def load_model(source: Source, recipe: Recipe, plan: Plan) -> Any:
    """The sharded model, with a new adapter if the recipe has LoRA."""
    if (stored := getattr(source.config, "quantization_config", None)) and not recipe.lora:
        raise EquishardError(f"{source.name} has weights in {format_of(stored)}, which cannot be trained. Add --lora.")
    torch.manual_seed(recipe.seed)
    lora = _lora_config(recipe) if recipe.lora else None
    model = backend.from_pretrained(
        source.name, plan, model_class=AutoModelForCausalLM, lora=lora, quantization_config=recipe.quantization_config
    )
    for target in recipe.lora_targets or ():  # peft objects only if none of them matches
        if not any(f".{name}".endswith(f".{target}") for name in model.targeted_module_names):
            layers = {name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")}
            known = sorted(name for name in layers - {"base_layer", "default"} if not name.isdigit())
            raise EquishardError(f"--lora-targets: the model has no layer named {target!r}. {suggest(target, known)}")
    return model


def _inputs(batch: Batch) -> dict[str, Any]:
    arrays = {key: torch.from_numpy(array) for key, array in batch.inputs().items()}
    return arrays | {"use_cache": False, "return_logits": False}


def _separates_documents(source: Source) -> bool:
    try:
        return why_documents_meet(models.build(source.config, "fp32")) is None
    except EquishardError:  # loading the model will say why
        return True


def _lora_config(recipe: Recipe) -> Any:
    import peft

    targets = list(recipe.lora_targets or ()) or "all-linear"
    alpha = recipe.settings()["lora_alpha"]
    alpha = int(alpha) if alpha == int(alpha) else alpha  # as other programs expect it in adapter_config.json
    return peft.LoraConfig(task_type="CAUSAL_LM", r=recipe.lora, lora_alpha=alpha, target_modules=targets)


class TorchEngine:
    """See `Engine`."""

    cuts_batches = True

    def __init__(self, world: World) -> None:
        self.world, self.rank, self.mesh = world, world.rank, world.mesh
        self.stop = StopRequest()
        self.stopper = Stopper(world, self.stop)

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        result = failure = None
        if self.rank == 0:
            try:
                result = action()
            except EquishardError as error:
                failure = str(error)
        result, failure = self.world.all.from_rank(0, [result, failure])
        if failure:
            raise EquishardError(failure)
        return result

    def gather(self, value: Any) -> list[Any]:
        return self.world.all.exchange(value)

    def gather_apart(self) -> Callable[[Any], list[Any]]:
        return self.world.all.apart("data", self.world.process_groups.timeout).exchange

    def separates_documents(self, source: Source) -> bool:
        return self.on_rank_zero(lambda: _separates_documents(source))

    def build(self, source: Source, recipe: Recipe, plan: Plan) -> str:
        model = load_model(source, recipe, plan)
        self.base = model.get_base_model() if recipe.lora else model
        settings = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, **recipe.optimizer_settings}
        kind, limit = getattr(torch.optim, recipe.optimizer), recipe.max_grad_norm or None
        optimizer = backend.optimizer(model, kind, max_grad_norm=limit, **settings)
        self.take(model, optimizer, training=recipe.dropout or not source.has_dropout)
        return backend.describe(model)

    def take(self, model: Any, optimizer: ShardedOptimizer, training: bool) -> None:
        """What `step` trains. `training` is the mode in which the model runs."""
        self.model = model
        self.optimizer = optimizer
        self.training = training
        self.stopper.watch(sharded(model))

    def step(self, batches: Sequence[Batch], lr: float) -> dict[str, float]:
        self.model.train(self.training)
        self.stopper.mark()
        try:
            with self.stopper.step(), backend.expert_load(self.model) as load:
                losses = [backend.forward_backward(self.model, _inputs(batch)) for batch in batches]
        except Interrupted:
            self.stopper.rewind()
            raise
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        try:
            self.optimizer.step()
        except RuntimeError as error:
            if "without overflow" not in str(error):
                raise
            raise EquishardError(f"A rate of {lr:g} overflows {self.optimizer.cls.__name__}. Lower --lr.") from error
        self.optimizer.zero_grad()
        if self.world.device.type == "cuda":
            torch.cuda.synchronize()  # so that the step's time includes its update
        assert self.optimizer.grad_norm is not None
        routing = {"balancing_loss": load.balancing_loss, "expert_imbalance": load.imbalance}
        metrics = {"loss": sum(loss.item() for loss in losses), "grad_norm": self.optimizer.grad_norm.item()}
        return metrics | {name: value for name, value in routing.items() if value is not None}

    @torch.no_grad()
    def evaluate(self, batch: Batch, may_stop: bool) -> float:
        self.model.eval()
        with self.stopper.step(training=False) if may_stop else contextlib.nullcontext():
            return backend.evaluate(self.model, _inputs(batch)).item()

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

    def set_tokenizer_source(self, name: str) -> None:
        self.base.name_or_path = name

    @torch.no_grad()
    def largest_weight(self) -> float:
        pieces = [param.piece(param.bucket.master) for param in self.optimizer.update_of]
        peaks = [torch.linalg.vector_norm(piece, math.inf).double() for piece in pieces if piece.numel()]
        return torch.stack(peaks).max().nan_to_num(math.inf, math.inf).item() if peaks else 0.0

    def save(self, path: Path, extra: dict[str, Any], optimizer: bool, frozen: bool, background: bool) -> Saving | None:
        background = background and all(self.gather(self._has_room_for_a_copy()))
        saved = self.optimizer if optimizer else None
        return backend.save(path, self.model, saved, extra, frozen=frozen, background=background)

    def _has_room_for_a_copy(self) -> bool:
        """Whether the host can spare the memory for a background save, besides what a step has ever needed."""
        size = sum(bucket.master.nbytes for bucket in sharded(self.model).engine.buckets)
        for update in self.optimizer.updates:
            states = (value for param in update.tensors for value in update.state(param).values())
            size += sum(value.nbytes for value in states if isinstance(value, torch.Tensor))
        step_needs = max(peak_resident() - psutil.Process().memory_info().rss, 0)
        return 2 * size + step_needs < (self.hardware().host_memory or 0)

    def load(self, path: Path, optimizer: bool) -> None:
        (group,) = self.optimizer.param_groups
        built = {name: value for name, value in group.items() if name not in ("params", "lr")}
        backend.load(path, self.model, self.optimizer if optimizer else None)
        for name, value in built.items():  # a load replaces the settings with the checkpoint's
            if show(group[name]) != show(value) and group[name] != value:
                raise EquishardError(
                    f"{path} was saved with the optimizer's {name} at {show(group[name])}, but run.json gives "
                    f"{show(value)}. Undo the change to its manifest or to run.json."
                )
