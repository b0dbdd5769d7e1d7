"""What the training loop asks of a backend."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

from equishard.cost import Hardware
from equishard.mesh import Mesh
from equishard.plan import Plan
from equishard.research.data import Batch
from equishard.research.train.job import Recipe
from equishard.research.train.source import Source


class Engine(Protocol):
    """Every process makes the same calls, in the same order. Batches are global."""

    rank: int
    mesh: Mesh

    def on_first(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0. Every rank gets its result, which is JSON data, or its `EquishardError`."""

    def most(self, values: Sequence[float]) -> list[float]:
        """The largest of each value over the ranks."""

    def build(self, source: Source, recipe: Recipe, plan: Plan) -> str:
        """Load and shard the model, and make its optimizer. Returns the paths that were taken, in words."""

    def step(self, batches: Sequence[Batch], lr: float) -> tuple[float, float]:
        """One update from all of `batches`. Returns the mean loss, and the gradient norm before clipping."""

    def evaluate(self, batch: Batch) -> float:
        """The mean loss."""

    def hardware(self) -> Hardware | None:
        """The memory that this process may use. None if the cost model does not describe this backend."""

    def peak_memory(self) -> int:
        """The most bytes that this process has held on its device."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def take_tokenizer_from(self, path: Path) -> None:
        """Where exports, now or from a checkpoint, will find the tokenizer."""

    def save(self, path: Path, extra: dict[str, Any]) -> None: ...

    def load(self, path: Path) -> dict[str, Any]:
        """Returns `extra`."""

    def export(self, path: Path) -> None: ...
