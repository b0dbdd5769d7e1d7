"""Memory before and during a run."""

import contextlib
import resource
import sys
from collections.abc import Iterator

from equishard.errors import EquishardError
from equishard.plan import Plan
from equishard.research.train.engine import Engine
from equishard.research.train.job import Recipe
from equishard.research.train.source import Source


def peak_resident() -> int:
    """The most bytes of host memory that this process has held."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _remedies(recipe: Recipe, plan: Plan, rows: int) -> list[str]:
    """The flags that lower memory and keep the result."""
    options = {
        "a larger --accumulate": rows > 1,
        f"--chunk {max(min(plan.fpdt.chunk if plan.fpdt else recipe.seq_len, 32768) // 2, 1)}": True,
        "--zero 3": plan.zero < 3 and plan.mesh.size("data", "sequence") > 1,
        "--offload optimizer=cpu": not plan.offload.optimizer,
    }
    return [flag for flag, helps in options.items() if helps]


@contextlib.contextmanager
def watch_memory(engine: Engine, source: Source, recipe: Recipe, plan: Plan, rows: int) -> Iterator[None]:
    """Surrounds loading and training, with `rows` rows in each rank's forward pass. `plan`'s mesh is resolved."""
    try:
        yield
    except Exception as error:
        if not (isinstance(error, MemoryError) or engine.is_out_of_memory(error)):
            raise
        raise EquishardError(
            f"Out of memory with {rows} × {recipe.seq_len} tokens in a forward pass. "
            f"Try {' or '.join(_remedies(recipe, plan, rows))}; `equishard plan --model {source.name} "
            f"--seq-len {recipe.seq_len}` finds a plan that fits."
        ) from error
