"""The interface that the training loop needs from a backend."""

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

    def on_rank_zero(self, action: Callable[[], Any]) -> Any:
        """Run `action` on rank 0. Every rank gets its result, which is JSON data, or its `EquishardError`."""

    def max_over_ranks(self, values: Sequence[float]) -> list[float]:
        """The largest of each value over the ranks."""

    def build(self, source: Source, recipe: Recipe, plan: Plan) -> str:
        """Load and shard the model, and create its optimizer. Returns a description of the setup for the user."""

    def step(self, batches: Sequence[Batch], lr: float) -> tuple[float, float]:
        """One update from all of `batches`. Returns the mean loss, and the gradient norm before clipping."""

    def evaluate(self, batch: Batch) -> float:
        """The mean loss."""

    def hardware(self) -> Hardware | None:
        """The memory that this process may use. None if the cost model does not describe this backend."""

    def peak_memory(self) -> int:
        """The most bytes that this process has held on its device."""

    def is_out_of_memory(self, error: Exception) -> bool: ...

    def set_tokenizer_source(self, path: Path) -> None:
        """Set the folder from which exports copy the tokenizer. Checkpoints record it too."""

    def save(self, path: Path, extra: dict[str, Any]) -> None: ...

    def load(self, path: Path) -> dict[str, Any]:
        """Returns `extra`."""

    def export(self, path: Path) -> None: ...
