"""`accelerate.Accelerator` under a plan."""

from typing import TypeVar

from accelerate import Accelerator

from equishard.errors import EquishardError
from equishard.integrations.accelerate.accelerator import ShardedAccelerator
from equishard.integrations.ranks import check_plan
from equishard.plan import Plan

__all__ = ["with_plan"]

Class = TypeVar("Class", bound=type)


def with_plan(cls: Class, plan: Plan) -> Class:
    """A subclass of `cls` that takes the same arguments and trains under `plan`.

    The script gives what it gives in one process with the global batch: a loader's `batch_size` for each data rank.

    Args:
        cls: `accelerate.Accelerator`, or a subclass.
        plan: the same on every rank.

    Example:
        accelerator = with_plan(Accelerator, Plan(zero=3))(gradient_accumulation_steps=4)
    """
    if not (isinstance(cls, type) and issubclass(cls, Accelerator)) or issubclass(cls, ShardedAccelerator):
        raise EquishardError(
            f"with_plan takes the Accelerator class, as in with_plan(Accelerator, plan)(), not {cls!r}."
        )
    check_plan(plan)
    bases = (ShardedAccelerator,) if cls is Accelerator else (cls, ShardedAccelerator)
    return type(cls.__name__, bases, {"plan": plan, "__module__": __name__, "__doc__": cls.__doc__})  # type: ignore[return-value]
