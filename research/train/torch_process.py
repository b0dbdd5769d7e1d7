"""One rank of a run on the torch backend."""

import contextlib
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import psutil
import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

from equishard.backend import Backend
from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import start
from equishard.backends.torch.comm.world import ProcessGroups, World, find_process_groups
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.probes.documents import why_documents_meet
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.runtime.stopping import Stopper
from equishard.backends.torch.utils import hf_compat
from equishard.checkpoint.signals import Interrupted, StopRequest
from equishard.cost import Hardware
from equishard.errors import EquishardError, suggest
from equishard.mesh import Mesh
from equishard.plan import Plan
from equishard.quantization import format_of
from equishard.research.data import Batch
from equishard.research.measuring import models
from equishard.research.planning import hardware_at_hand
from equishard.research.train.job import Recipe, show
from equishard.research.train.memory import peak_resident
from equishard.research.train.source import Source


@contextlib.contextmanager
def started(timeout: float) -> Iterator[ProcessGroups]:
    """Inside, this rank is in the launcher's process group."""
    ours = not dist.is_initialized()
    yield find_process_groups(start(timeout), timeout)
    if ours and dist.is_initialized():  # not after an error: it would wait for ranks that never come
        dist.destroy_process_group()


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


class TorchProcess:
    """See `Process`."""

    backend = cast(Backend, backend)  # its `optimizer` takes more than names
    fills_rows = False

    def __init__(self, process_groups: ProcessGroups, mesh: Mesh) -> None:
        self.world = World(process_groups, mesh)
        self.rank, self.mesh = self.world.rank, self.world.mesh
        self.stop = StopRequest()
        self.stopper = Stopper(self.world, self.stop)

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

    def load_model(self, source: Source, recipe: Recipe, plan: Plan) -> Any:
        if (stored := getattr(source.config, "quantization_config", None)) and not recipe.lora:
            raise EquishardError(
                f"{source.name} has weights in {format_of(stored)}, which cannot be trained. Add --lora."
            )
        torch.manual_seed(recipe.seed)
        lora = _lora_config(recipe) if recipe.lora else None
        model = backend.from_pretrained(
            source.name,
            plan,
            model_class=AutoModelForCausalLM,
            lora=lora,
            quantization_config=recipe.quantization_config,
        )
        for target in recipe.lora_targets or ():  # peft objects only if none of them matches
            if not any(f".{name}".endswith(f".{target}") for name in model.targeted_module_names):
                layers = {
                    name.rpartition(".")[2] for name, module in model.named_modules() if hasattr(module, "weight")
                }
                known = sorted(name for name in layers - {"base_layer", "default"} if not name.isdigit())
                raise EquishardError(
                    f"--lora-targets: the model has no layer named {target!r}. {suggest(target, known)}"
                )
        return model

    def watch(self, model: Any) -> None:
        self.stopper.watch(sharded(model))

    def inputs(self, batch: Batch) -> dict[str, Any]:
        return {**batch.inputs(), "use_cache": False, "return_logits": False}

    @contextlib.contextmanager
    def stoppable(self, model: Any, training: bool) -> Iterator[dict[str, float]]:
        metrics: dict[str, float] = {}
        if not training:
            with self.stopper.step(training=False):
                yield metrics
            return
        self.stopper.mark()
        try:
            with self.stopper.step(), backend.expert_load(model) as load:
                yield metrics
        except Interrupted:
            self.stopper.rewind()
            raise
        routing = {"balancing_loss": load.balancing_loss, "expert_imbalance": load.imbalance}
        metrics.update({name: value for name, value in routing.items() if value is not None})

    def hardware(self) -> Hardware:
        return hardware_at_hand(self.world)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated() if self.world.device.type == "cuda" else peak_resident()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)

    def set_tokenizer_source(self, model: Any, name: str) -> None:
        cast(Any, hf_compat.unwrap_adapters(model)).name_or_path = name

    @torch.no_grad()
    def largest_weight(self, optimizer: ShardedOptimizer) -> float:
        pieces = [param.piece(param.bucket.master) for param in optimizer.update_of]
        peaks = [torch.linalg.vector_norm(piece, math.inf).double() for piece in pieces if piece.numel()]
        return torch.stack(peaks).max().nan_to_num(math.inf, math.inf).item() if peaks else 0.0

    def in_background(self, model: Any, optimizer: ShardedOptimizer) -> dict[str, Any]:
        return {"background": all(self.gather(self._has_room_for_a_copy(model, optimizer)))}

    def _has_room_for_a_copy(self, model: Any, optimizer: ShardedOptimizer) -> bool:
        """Whether the host can spare the memory for a background save, besides what a step has ever needed."""
        size = sum(bucket.master.nbytes for bucket in sharded(model).engine.buckets)
        for update in optimizer.updates:
            states = (value for param in update.tensors for value in update.state(param).values())
            size += sum(value.nbytes for value in states if isinstance(value, torch.Tensor))
        step_needs = max(peak_resident() - psutil.Process().memory_info().rss, 0)
        return 2 * size + step_needs < (self.hardware().host_memory or 0)

    @contextlib.contextmanager
    def keeping_settings(self, optimizer: ShardedOptimizer, path: Path) -> Iterator[None]:
        (group,) = optimizer.param_groups
        built = {name: value for name, value in group.items() if name not in ("params", "lr")}
        yield
        for name, value in built.items():  # a load replaces the settings with the checkpoint's
            if show(group[name]) != show(value) and group[name] != value:
                raise EquishardError(
                    f"{path} was saved with the optimizer's {name} at {show(group[name])}, but run.json gives "
                    f"{show(value)}. Undo the change to its manifest or to run.json."
                )
