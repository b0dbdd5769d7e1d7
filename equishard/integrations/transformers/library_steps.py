"""What is known beforehand of a training step that is the library's own."""

import contextlib
from contextlib import AbstractContextManager
from typing import Any

from equishard.backends.torch.runtime.global_batches import GlobalBatches


def training(
    trainer: Any, batches: GlobalBatches | None, num_items_in_batch: Any = None, *_: Any, **__: Any
) -> AbstractContextManager[None]:
    """The context for a step's forwards. A step of the user's own may run its backward in any way, and gets none."""
    if batches is None or not is_library_step(trainer):
        return contextlib.nullcontext()
    has_own_loss = trainer.compute_loss_func is not None or trainer.label_smoother is not None
    is_plain = _home(trainer, "compute_loss") == "transformers" and not has_own_loss
    is_sum = trainer._sums_log_probs and not has_own_loss and num_items_in_batch is not None
    if batches.state.pipeline is None or not (is_plain or is_sum):
        return batches.training(reads_only_loss=is_plain)
    counts_items = trainer.model_accepts_loss_kwargs and num_items_in_batch is not None
    gradient = 1 if counts_items else 1 / trainer.current_gradient_accumulation_steps
    return batches.training(is_plain, gradient / max(float(num_items_in_batch), 1) if is_sum else gradient)


def is_library_step(trainer: Any) -> bool:
    return _home(trainer, "training_step") in ("transformers", "trl")


def _home(trainer: Any, method: str) -> str:
    """The package whose version of the method comes first, ours aside."""
    homes = (kind.__module__.partition(".")[0] for kind in type(trainer).__mro__ if method in vars(kind))
    return "" if method in vars(trainer) else next(home for home in homes if home != "equishard")
