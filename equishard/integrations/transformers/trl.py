"""What TRL's trainers need besides. Each addition goes with a method that a trainer has. TRL is not imported here."""

import contextlib
import functools
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import nn

from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.integrations.ranks import share_generators


def is_config(args: Any) -> bool:
    return any(kind.__module__.startswith("trl.") for kind in type(args).__mro__)


def mixins(cls: type) -> list[type]:
    """The classes that go before `cls`."""
    theirs = [base for base in cls.__mro__ if base.__module__.startswith("trl.")]
    by_method = {
        "_precompute_ref_logps": PrecomputedReference,
        "_calculate_rewards": SharedRewards,
        "_save_checkpoint": MoreFiles,
        "_get_last_hidden_state": OwnHead,
    }
    found: list[type] = [mixin for method, mixin in by_method.items() if any(method in vars(base) for base in theirs)]
    has_sft_loss = any(base.__name__ == "SFTTrainer" and cls.compute_loss is base.compute_loss for base in theirs)  # type: ignore[attr-defined]
    return [PlainSum, *found] if has_sft_loss else found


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


class SharedRewards:
    def _calculate_rewards(self: Any, *columns: list[Any]) -> Any:
        """Each rank scores its part of the completions. If they do not divide, rank 0's scores count."""
        ranks, rows = self._ranks.all, len(columns[0])
        self._ranks.control.meet("the rewards")
        divided = rows % ranks.size == 0 and getattr(self, "environments", None) is None
        size = rows // ranks.size if divided else rows
        logs = [vars(self).get(name, {}) for name in ("_pending_metrics", "_pending_extra_logs")]
        earlier = [dict(log) for log in logs]
        for log in logs:
            log.clear()
        own = super()._calculate_rewards(*(column[ranks.rank * size * divided :][:size] for column in columns))  # type: ignore[misc]
        shares: list[Any] = [(own.cpu(), *map(dict, logs))] * ranks.size
        if ranks.size > 1:
            dist.all_gather_object(shares, shares[0], group=ranks.host)  # between our own ranks
        rewards, *logged = zip(*(shares if divided else shares[:1]), strict=True)
        for log, before, by_rank, absent in zip(logs, earlier, logged, ([], [None] * size), strict=True):
            names = dict.fromkeys(name for share in (before, *by_rank) for name in share)
            log.clear()
            for name in names:
                log[name] = [*before.get(name, ()), *(value for one in by_rank for value in one.get(name, absent))]
        share_generators(self._ranks)  # a reward function may have drawn from them
        return torch.cat(rewards).to(own.device)


class MoreFiles:
    def _save_checkpoint(self: Any, model: Any, trial: Any) -> None:
        """GRPO adds its entropy controller's file after the trainer's save, and a resume needs it."""
        with self._drafting(trial) if getattr(self, "use_adaptive_entropy", False) else contextlib.nullcontext():
            super()._save_checkpoint(model, trial)  # type: ignore[misc]


class OwnHead:
    """Distillation calls each model's backbone, and multiplies by the head's weight itself, a chunk at a time."""

    def _entries(self: Any, state: Sharded) -> list[nn.Module]:
        return [state.model, cast(Any, hf_compat.unwrap_adapters(state.model)).base_model]

    def compute_loss(self: Any, *args: Any, **kwargs: Any) -> Any:
        models: list[Any] = [
            hf_compat.unwrap_adapters(batches.state.model) for batches in self._global_batches.values()
        ]
        heads = [functools.cache(functools.partial(_whole_head, model.get_output_embeddings())) for model in models]
        with temporarily([(model, "get_output_embeddings", head) for model, head in zip(models, heads, strict=True)]):
            return super().compute_loss(*args, **kwargs)  # type: ignore[misc]


def _whole_head(head: nn.Module) -> nn.Module:
    """Gathered once, rather than for each chunk."""
    whole = nn.Module()
    for name in ("weight", "bias"):
        value = getattr(head, name, None)
        setattr(whole, name, None if value is None else value.view_as(value))
    return whole
