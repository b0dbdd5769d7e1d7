"""The interface that the training loop needs from a backend."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from equishard.checkpoint.signals import StopRequest
from equishard.cost import Hardware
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


class Engine(Protocol):
    """Every process makes the same calls, in the same order. Batches are global.

    Attributes:
        cuts_batches: it takes each batch whole, and cuts it into `Plan.microbatches` itself.
        stop: once any process has a signal in it, `step` and `evaluate` raise `Interrupted` and change nothing.
    """

    rank: int
    mesh: Mesh
    cuts_batches: bool
    stop: StopRequest

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0. Every rank gets its result, which is JSON data, or its `EquishardError`."""

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, which is JSON data."""

    def gather_apart(self) -> Callable[[Any], list[Any]]:
        """A `gather` for another thread. Collective."""

    def separates_documents(self, source: Source) -> bool:
        """Whether the model treats each document of a packed row as if it were alone."""

    def build(self, source: Source, recipe: Recipe, plan: Plan) -> str:
        """Load and shard the model, and create its optimizer. Returns a description of the setup for the user."""

    def step(self, batches: Sequence[Batch], lr: float) -> dict[str, float]:
        """One update from all of `batches`. Returns its metrics: `loss`, `grad_norm` before clipping, and any more."""

    def evaluate(self, batch: Batch, may_stop: bool) -> float:
        """The mean loss. Without `may_stop`, signals are ignored."""

    def hardware(self) -> Hardware | None:
        """The memory that this process may use. None if the cost model does not describe this backend."""

    def peak_memory(self) -> int:
        """The most bytes that this process has held on its device."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def set_tokenizer_source(self, name: str) -> None:
        """Set the folder or hub name from which exports copy the tokenizer. Checkpoints record it too."""

    def largest_weight(self) -> float:
        """The largest magnitude among this process's trained weights. Infinite if one is NaN."""

    def save(self, path: Path, extra: dict[str, Any], optimizer: bool, frozen: bool, background: bool) -> Saving | None:
        """Write a checkpoint, with or without the optimizer's state and the frozen weights.

        With `background`, it may return before the checkpoint is on disk, and then returns the save.
        """

    def load(self, path: Path, optimizer: bool) -> None:
        """Verify and restore a checkpoint."""
