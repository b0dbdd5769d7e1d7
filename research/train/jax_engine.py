"""The training loop's engine for the JAX backend: one process, which drives every device."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from equishard.backends import jax as backend
from equishard.checkpoint.signals import Interrupted, StopRequest
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.data import Batch
from equishard.research.train.job import Recipe
from equishard.research.train.local import count_ranks, fit_mesh, under_launcher
from equishard.research.train.memory import peak_resident
from equishard.research.train.source import Source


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

    rank, cuts_batches = 0, False

    def __init__(self, plan: Plan, inherits_mesh: bool = False) -> None:
        if under_launcher():
            raise EquishardError("--backend jax drives all devices from one process. Run it without a launcher.")
        virtual = count_ranks(fit_mesh(plan.mesh, 0) if inherits_mesh else plan.mesh, 0)
        with contextlib.suppress(RuntimeError):  # JAX has started already, and keeps its devices
            jax.config.update("jax_num_cpu_devices", virtual)
        accelerators = 0 if jax.default_backend() == "cpu" else jax.device_count()
        self.asked_mesh = fit_mesh(plan.mesh, accelerators) if inherits_mesh else plan.mesh
        self.mesh = self.asked_mesh.resolve(count_ranks(self.asked_mesh, accelerators))
        self.stop = StopRequest()
        self.devices = jax.devices()[: self.mesh.size()]

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        return action()

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def gather_apart(self) -> Callable[[Any], list[Any]]:
        return self.gather

    def separates_documents(self, source: Source) -> bool:
        return True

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

    def step(self, batches: Sequence[Batch], lr: float) -> dict[str, float]:
        labelled = {"num_items_in_batch": sum(batch.labelled for batch in batches)}
        losses: list[Any] = []
        for batch in batches:
            jax.block_until_ready(losses[-2:-1])  # what is queued cannot be given up, and one keeps the devices busy
            self._check_stop()
            losses.append(self.train_step.backward(self.model, _inputs(batch) | labelled))
        *others, rate = self.optimizer.state
        old = rate.hyperparams["lr"]
        self.optimizer.state = (*others, _Rate({"lr": jax.device_put(np.asarray(lr, old.dtype), old.sharding)}))
        self.optimizer.step()
        self.optimizer.zero_grad()
        return {"loss": sum(map(float, losses)), "grad_norm": float(np.asarray(self.optimizer.grad_norm))}

    def _check_stop(self) -> None:
        if self.stop.number:
            self.optimizer.zero_grad()
            raise Interrupted(self.stop.number)

    def evaluate(self, batch: Batch, may_stop: bool) -> float:
        if may_stop:
            self._check_stop()
        return float(self.model(**_inputs(batch)).loss)

    def hardware(self) -> None:
        """The cost model describes the torch backend."""

    def peak_memory(self) -> int:
        peaks = [(device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in self.devices]
        return max(peaks) or peak_resident()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    def set_tokenizer_source(self, name: str) -> None:
        self.model.info.source = name

    def largest_weight(self) -> float:
        peaks = [jnp.abs(weight).max() for weight in (self.model.weights | self.model.masters).values() if weight.size]
        return float(np.nan_to_num(np.max([float(peak) for peak in peaks]), nan=np.inf, posinf=np.inf))

    def save(self, path: Path, extra: dict[str, Any], optimizer: bool, frozen: bool, background: bool) -> None:
        backend.save(path, self.model, self.optimizer if optimizer else None, extra, frozen=frozen)

    def load(self, path: Path, optimizer: bool) -> None:
        backend.load(path, self.model, self.optimizer if optimizer else None)


def _inputs(batch: Batch) -> dict[str, Any]:
    """Always with positions, so that one compiled step serves every batch."""
    return batch.inputs() | {"position_ids": batch.rows[:, 2]}
