"""What TRL's trainers need besides: their reference model, and GRPO's rewards. TRL itself is not imported here."""

import contextlib
from typing import Any

from equishard.backends.torch.api.access import gathered
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.runtime.whole_model import whole_model
from equishard.backends.torch.utils.patches import temporarily
from equishard.errors import EquishardError
from equishard.integrations.ranks import share_generators
from equishard.integrations.transformers import versions

_SUPPORTED = ("SFTTrainer", "DPOTrainer", "GRPOTrainer", "RewardTrainer")


def mixins(cls: type) -> list[type]:
    """The classes that go before `cls`."""
    theirs = [base for base in cls.__mro__ if base.__module__.startswith("trl.") and not base.__name__.startswith("_")]
    if not theirs:
        return []
    if theirs[0].__name__ not in _SUPPORTED:
        raise EquishardError(
            f"TRL's {theirs[0].__name__} is not supported, because it may exchange data between processes behind the "
            f"plan's back. with_plan takes {', '.join(_SUPPORTED)}."
        )
    versions.check_trl(theirs[0])
    own_loss = cls.compute_loss is theirs[0].compute_loss  # type: ignore[attr-defined]
    found: dict[str, list[type]] = {
        "SFTTrainer": [PlainSum] if own_loss else [],
        "DPOTrainer": [PrecomputedReference, SyncedReference],
        "GRPOTrainer": [SharedRewards, SyncedReference, EntropyState],
    }
    return found.get(theirs[0].__name__, [])


class PlainSum:
    """SFT's own loss only sums the log-probabilities, so the head's gradients can be computed along with them."""

    def shard_model(self: Any, model: Any) -> None:
        self._sums_log_probs = self.args.loss_type == "nll"
        super().shard_model(model)  # type: ignore[misc]


class PrecomputedReference:
    def _precompute_ref_logps(self: Any, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        """TRL has its main process write a file for all. A data set in memory has a folder in each process."""
        world, files = self._ranks, getattr(dataset, "cache_files", None)
        with temporarily([(self.accelerator, "is_main_process", world.rank == 0 or not files)]):
            return super()._precompute_ref_logps(dataset, *args, **kwargs)  # type: ignore[misc]

    def compute_ref_log_probs(self: Any, model: Any, inputs: Any) -> Any:
        self.shard_model(model)
        with self.global_batch("reference", inputs):
            return super().compute_ref_log_probs(model, inputs)  # type: ignore[misc]


class SyncedReference:
    def add_callback(self: Any, callback: Any) -> None:
        if type(callback).__name__ == "SyncRefModelCallback":
            mix = callback.sync_target_model

            def on_whole_weights(model: Any, reference: Any, alpha: float) -> None:
                with whole_model(sharded(model), model), gathered(reference):
                    mix(model, reference, alpha)

            callback.sync_target_model = on_whole_weights
        super().add_callback(callback)  # type: ignore[misc]


class SharedRewards:
    def _calculate_rewards(self: Any, *columns: list[Any]) -> Any:
        """TRL gathers the rewards from all processes, so each scores its part. If they cannot, rank 0's count."""
        ranks, rows = self._ranks.all, len(columns[0])
        self._ranks.control.meet("the rewards")
        if rows % ranks.size == 0 and self.environments is None:
            size = rows // ranks.size
            columns = tuple(column[ranks.rank * size :][:size] for column in columns)
        rewards = super()._calculate_rewards(*columns)[:rows]  # type: ignore[misc]
        share_generators(self._ranks)  # a reward function may have drawn from them
        return rewards


class EntropyState:
    def _save_checkpoint(self: Any, model: Any, trial: Any) -> None:
        """GRPO adds its entropy controller's file after the trainer's save, and a resume needs it."""
        with self._drafting(trial) if getattr(self, "use_adaptive_entropy", False) else contextlib.nullcontext():
            super()._save_checkpoint(model, trial)  # type: ignore[misc]
