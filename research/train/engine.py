"""Trains through `equishard.backend.Backend`. What lies outside that, such as ranks and signals, is a `Process`."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from equishard.backend import Backend
from equishard.checkpoint.signals import StopRequest
from equishard.cost import Hardware
from equishard.errors import EquishardError
from equishard.mesh import Mesh
from equishard.plan import Plan
from equishard.research.data import Batch
from equishard.research.train.job import Recipe
from equishard.research.train.source import Source


class Saving(Protocol):
    """A save that goes on in the background."""

    def done(self) -> bool: ...

    def wait(self) -> None:
        """If the save failed, raise an `EquishardError` whose cause is the failure."""


class Process(Protocol):
    """This process, among those of the run. All make the same calls, in the same order.

    Attributes:
        fills_rows: the backend adds unlabelled rows to a batch that does not divide over the data ranks.
        stop: once any process has a signal in it, a `stoppable` pass raises `Interrupted` and changes nothing.
    """

    backend: Backend
    rank: int
    mesh: Mesh
    fills_rows: bool
    stop: StopRequest

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0. Every rank gets its result, which is JSON data, or its `EquishardError`."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is JSON data."""

    def gather_apart(self) -> Callable[[Any], list[Any]]:
        """A `gather` for another thread. Collective."""

    def separates_documents(self, source: Source) -> bool:
        """Whether the model treats each document of a packed row as if it were alone."""

    def load_model(self, source: Source, recipe: Recipe, plan: Plan) -> Any:
        """`from_pretrained`, with the recipe's seed, adapter and quantisation."""

    def watch(self, model: Any) -> None:
        """Let signals end the model's `stoppable` passes."""

    def inputs(self, batch: Batch) -> dict[str, Any]:
        """The model's arguments, as NumPy arrays."""

    def stoppable(self, model: Any, training: bool) -> AbstractContextManager[dict[str, float]]:
        """Around the passes of one batch. Afterwards, the dict has any metrics of theirs."""

    def hardware(self) -> Hardware | None:
        """The memory that this process may use. None if the cost model does not describe this backend."""

    def peak_memory(self) -> int:
        """The most bytes that this process has held on its device."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def set_tokenizer_source(self, model: Any, name: str) -> None:
        """Set the folder or hub name from which exports copy the tokenizer. Checkpoints record it too."""

    def largest_weight(self, optimizer: Any) -> float:
        """The largest magnitude among this process's trained weights. Infinite if one is NaN."""

    def in_background(self, model: Any, optimizer: Any) -> dict[str, Any]:
        """The arguments with which `save` returns early, if there is room for that. Collective."""

    def keeping_settings(self, optimizer: Any, path: Path) -> AbstractContextManager[None]:
        """Around a load. It raises if that has changed the optimizer's settings."""


class Engine:
    """A model and its optimizer. Batches are global."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.backend, self.rank, self.mesh, self.stop = process.backend, process.rank, process.mesh, process.stop
        self.on_rank_zero, self.gather = process.on_rank_zero, process.gather

    def build(self, source: Source, recipe: Recipe, plan: Plan) -> str:
        """Load and shard the model, and create its optimizer. Returns a description of the setup for the user."""
        model = self.process.load_model(source, recipe, plan)
        settings = {"lr": recipe.lr, "weight_decay": recipe.weight_decay, **recipe.optimizer_settings}
        optimizer = self.backend.optimizer(
            model, recipe.optimizer, max_grad_norm=recipe.max_grad_norm or None, **settings
        )
        self.take(model, optimizer, training=recipe.dropout or not source.has_dropout)
        return self.backend.describe(model)

    def take(self, model: Any, optimizer: Any, training: bool) -> None:
        """What `step` trains. `training` is the mode in which the model runs."""
        self.model = model
        self.optimizer = optimizer
        self.training = training
        self.process.watch(model)

    def step(self, batches: list[Batch], lr: float) -> dict[str, float]:
        """One update from all of `batches`. Returns its metrics: `loss`, `grad_norm` before clipping, and any more."""
        self.model.train(self.training)
        with self.process.stoppable(self.model, training=True) as metrics:
            losses = [self.backend.forward_backward(self.model, self.process.inputs(batch)) for batch in batches]
        try:
            norm = self.backend.step(self.optimizer, lr)
        except RuntimeError as error:
            if "without overflow" not in str(error):
                raise
            raise EquishardError(f"A rate of {lr:g} overflows the optimizer. Lower --lr.") from error
        return {"loss": sum(map(float, losses)), "grad_norm": norm} | metrics

    def evaluate(self, batch: Batch, may_stop: bool) -> float:
        """The mean loss. Without `may_stop`, signals are ignored."""
        self.model.eval()
        with self.process.stoppable(self.model, training=False) if may_stop else contextlib.nullcontext():
            return float(self.backend.evaluate(self.model, self.process.inputs(batch)))

    def save(self, path: Path, extra: dict[str, Any], optimizer: bool, frozen: bool, background: bool) -> Saving | None:
        """Write a checkpoint, with or without the optimizer's state and the frozen weights.

        With `background`, it may return before the checkpoint is on disk, and then returns the save.
        """
        early = self.process.in_background(self.model, self.optimizer) if background else {}
        return self.backend.save(path, self.model, self.optimizer if optimizer else None, extra, frozen=frozen, **early)

    def load(self, path: Path, optimizer: bool) -> None:
        """Verify and restore a checkpoint."""
        with self.process.keeping_settings(self.optimizer, path):
            self.backend.load(path, self.model, self.optimizer if optimizer else None)
