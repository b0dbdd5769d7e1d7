"""The training loop's engine for the JAX backend: one process, which drives every device."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from equishard.backends import jax as backend
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.data import Batch
from equishard.research.train.job import Recipe
from equishard.research.train.local import count_ranks
from equishard.research.train.memory import peak_resident
from equishard.research.train.source import Source

_RANK_COUNTS = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


class _Rate(NamedTuple):
    """The learning rate as optimizer state. Checkpoints need not hold what lies under this name."""

    hyperparams: dict[str, jax.Array]


def _apply_rate(updates: Any, state: _Rate, params: Any = None) -> tuple[Any, _Rate]:
    return jax.tree.map(lambda update: -state.hyperparams["lr"] * update, updates), state


def _transform(recipe: Recipe) -> optax.GradientTransformation:
    """torch's optimizer of the same name and settings."""
    settings, decay = dict(recipe.optimizer_settings), optax.add_decayed_weights(recipe.weight_decay)
    if recipe.optimizer == "SGD":
        momentum, nesterov = settings.pop("momentum", 0), settings.pop("nesterov", False)
        steps = [decay, optax.trace(momentum, nesterov)] if momentum else [decay]
    elif recipe.optimizer in ("Adam", "AdamW"):
        first, second = settings.pop("betas", (0.9, 0.999))
        adam = optax.scale_by_adam(first, second, settings.pop("eps", 1e-8))
        steps = [adam, decay] if recipe.optimizer == "AdamW" else [decay, adam]
    else:
        raise EquishardError(f"--backend jax has AdamW, Adam and SGD, not {recipe.optimizer}. Use --backend torch.")
    if others := [name for name, value in settings.items() if value]:
        raise EquishardError(f"--backend jax has no {recipe.optimizer} with {others[0]}. Use --backend torch.")
    return optax.chain(*steps, optax.GradientTransformation(lambda _: _Rate({"lr": jnp.zeros(())}), _apply_rate))


class JaxEngine:
    """See `Engine`."""

    rank = 0

    def __init__(self, plan: Plan) -> None:
        if any(os.environ.get(name, "1") != "1" for name in _RANK_COUNTS):
            raise EquishardError("--backend jax drives all devices from one process. Run it without a launcher.")
        virtual = count_ranks(plan.mesh, 0)
        with contextlib.suppress(RuntimeError):  # JAX has started already, and keeps its devices
            jax.config.update("jax_num_cpu_devices", virtual)
        accelerators = 0 if jax.default_backend() == "cpu" else jax.device_count()
        self.mesh = plan.mesh.resolve(count_ranks(plan.mesh, accelerators))
        self.devices = jax.devices()[: self.mesh.size()]

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        return action()

    def max_over_ranks(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def build(self, source: Source, recipe: Recipe, plan: Plan) -> str:
        if recipe.lora or (recipe.dropout and source.has_dropout):
            raise EquishardError(f"--{'lora' if recipe.lora else 'dropout'} needs --backend torch.")
        transform = _transform(recipe)
        self.model = backend.from_pretrained(source.name, plan, seed=recipe.seed)
        self.optimizer = backend.optimizer(self.model, transform, recipe.max_grad_norm or None)
        self.train_step = backend.train_step()
        attention = f"FPDT in chunks of {plan.fpdt.chunk}" if plan.fpdt else "whole rows"
        return (
            f"devices: {len(self.devices)} × {self.devices[0].device_kind}, JAX {jax.__version__}\n"
            f"mesh: {self.mesh}, ZeRO stage {plan.zero}\n"
            f"attention: {attention}, compiled by XLA"
        )

    def step(self, batches: Sequence[Batch], lr: float) -> tuple[float, float]:
        labelled = {"num_items_in_batch": sum(batch.labelled for batch in batches)}
        losses = [self.train_step.backward(self.model, _inputs(batch) | labelled) for batch in batches]
        *others, rate = self.optimizer.state
        old = rate.hyperparams["lr"]
        self.optimizer.state = (*others, _Rate({"lr": jax.device_put(np.asarray(lr, old.dtype), old.sharding)}))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return sum(map(float, losses)), float(np.asarray(self.optimizer.grad_norm))

    def evaluate(self, batch: Batch) -> float:
        return float(self.model(**_inputs(batch)).loss)

    def hardware(self) -> None:
        """The cost model describes the torch backend."""

    def peak_memory(self) -> int:
        peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in self.devices]
        return max(peaks) or peak_resident()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    def set_tokenizer_source(self, path: Path) -> None:
        self.model.info.source = str(path)

    def save(self, path: Path, extra: dict[str, Any]) -> None:
        backend.save(path, self.model, self.optimizer, extra)

    def load(self, path: Path) -> dict[str, Any]:
        return backend.load(path, self.model, self.optimizer)

    def export(self, path: Path) -> None:
        backend.export(path, self.model)


def _inputs(batch: Batch) -> dict[str, Any]:
    """Always with positions, so that one compiled step serves every batch."""
    return batch.inputs() | {"position_ids": batch.rows[:, 2]}
