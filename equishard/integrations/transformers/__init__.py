"""`transformers.Trainer` and its subclasses, TRL's among them, under a plan."""

from typing import Any, TypeVar

from transformers import Trainer

from equishard.errors import EquishardError
from equishard.integrations.ranks import check_plan
from equishard.integrations.transformers import trl, versions
from equishard.integrations.transformers.trainer import ShardedTrainer, Steps
from equishard.plan import Plan

__all__ = ["with_plan"]

Class = TypeVar("Class", bound=type)


def with_plan(cls: Class, plan: Plan) -> Class:
    """A subclass of `cls` that takes the same arguments and trains under `plan`.

    Its results are those of `cls` in one process with the global batch: `per_device_train_batch_size` rows for each
    data rank (replica × data), or under GRPO for each process.

    Args:
        cls: `transformers.Trainer` or any subclass, such as `Seq2SeqTrainer`, TRL's trainers, or your own.
        plan: the same on every rank.

    Example:
        trainer = with_plan(SFTTrainer, Plan(zero=3))(model, args, train_dataset=data)
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise EquishardError(
            f"with_plan takes a Trainer class, as in with_plan(Trainer, plan)(model, ...), not {cls!r}."
        )
    if issubclass(cls, ShardedTrainer):
        raise EquishardError(f"{cls.__name__} already has a plan. Pass the class that it was made from.")
    check_plan(plan)
    versions.check_transformers()
    # `Steps` comes before the user's overrides. `ShardedTrainer` comes after them, where their `super()` finds it.
    bases: tuple[Any, ...] = Steps, *trl.mixins(cls), *(() if cls is Trainer else (cls,)), ShardedTrainer
    return type(cls.__name__, bases, {"plan": plan, "__module__": __name__, "__doc__": cls.__doc__})  # type: ignore[return-value]
