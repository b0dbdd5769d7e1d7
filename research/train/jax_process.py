"""A run on the JAX backend: one process, which drives every device."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from equishard.backend import Backend
from equishard.backends import jax as backend
from equishard.checkpoint.signals import Interrupted, StopRequest
from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.data import Batch
from equishard.research.train.job import Recipe
from equishard.research.train.local import count_ranks, fit_mesh, under_launcher
from equishard.research.train.memory import peak_resident
from equishard.research.train.source import Source


class JaxProcess:
    """See `Process`."""

    backend = cast(Backend, backend)  # its `optimizer` takes more than names
    rank, fills_rows = 0, True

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
        self._stoppable = False

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        return action()

    def gather(self, value: Any) -> list[Any]:
        return [value]

    def gather_apart(self) -> Callable[[Any], list[Any]]:
        return self.gather

    def separates_documents(self, source: Source) -> bool:
        return True

    def load_model(self, source: Source, recipe: Recipe, plan: Plan) -> Any:
        if recipe.lora or (recipe.dropout and source.has_dropout):
            raise EquishardError(f"--{'lora' if recipe.lora else 'dropout'} needs --backend torch.")
        return backend.from_pretrained(source.name, plan, seed=recipe.seed)

    def watch(self, model: Any) -> None:
        def check() -> None:
            if self._stoppable and self.stop.number:
                model.gradients = {}
                raise Interrupted(self.stop.number)

        model.between_microbatches = check

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """Always with positions, so that one compiled step serves every batch."""
        return batch.inputs() | {"position_ids": batch.rows[:, 2]}

    @contextlib.contextmanager
    def stoppable(self, model: Any, training: bool) -> Iterator[dict[str, float]]:
        self._stoppable = True
        try:
            yield {}
        finally:
            self._stoppable = False

    def hardware(self) -> None:
        """The cost model describes the torch backend."""

    def peak_memory(self) -> int:
        peaks = [
            (device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in jax.devices()[: self.mesh.size()]
        ]
        return max(peaks) or peak_resident()

    def is_out_of_memory(self, error: Exception) -> bool:
        return "RESOURCE_EXHAUSTED" in str(error)

    def set_tokenizer_source(self, model: Any, name: str) -> None:
        model.info.source = name

    def largest_weight(self, optimizer: Any) -> float:
        model = optimizer.model
        peaks = [jnp.abs(weight).max() for weight in (model.weights | model.masters).values() if weight.size]
        return float(np.nan_to_num(np.max([float(peak) for peak in peaks]), nan=np.inf, posinf=np.inf))

    def in_background(self, model: Any, optimizer: Any) -> dict[str, Any]:
        return {}

    def keeping_settings(self, optimizer: Any, path: Path) -> contextlib.AbstractContextManager[None]:
        """They belong to its transform, which no load changes."""
        return contextlib.nullcontext()
