"""A trainer's saving and resuming.

A `checkpoint-N` folder holds what the plain trainer's does, except that our checkpoint, in `equishard/`, takes the
place of `optimizer.pt`. It has the master weights too. A plain trainer's folder resumes as well.

Only rank 0's disk counts: it decides which checkpoint is the last or the best, and the other ranks need not see it.
"""

import contextlib
import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer
from transformers.trainer import TRAINER_STATE_NAME, TRAINING_ARGS_NAME

from equishard.backends.torch.api import saving
from equishard.backends.torch.api.access import gathered, whole_state_dict
from equishard.backends.torch.checkpoint.transfer import readable
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.runtime.state import is_sharded, sharded
from equishard.backends.torch.runtime.state_dicts import StateDicts
from equishard.backends.torch.utils import hf_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.zero.bucket import DTYPES
from equishard.checkpoint.files import write_json
from equishard.errors import EquishardError
from equishard.integrations.ranks import saves_alone
from equishard.integrations.transformers.arguments import share_output_dir
from equishard.integrations.transformers.folders import CheckpointFolders
from equishard.integrations.transformers.frozen import restore_frozen
from equishard.plan import Plan

FOLDER, BATCH = "equishard", "equishard_batch.json"


class Checkpoints(Trainer):
    plan: Plan
    _ranks: World
    _saved_dtype: torch.dtype | None = None  # the model's own, before the plan's precision
    _per_device: int | None = None  # what the user asked for, if a resume has overridden it
    _is_drafting = False
    _saves_alone = False

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        share_output_dir(self.args, self._ranks)
        folders, wanted = CheckpointFolders(self.args.output_dir), None
        with self._on_first_rank():
            if self.args.should_save:
                folders.recover()
                if self.args.save_strategy != "no" or self.args.enable_jit_checkpoint:
                    folders.check_writable()
                wanted = folders.last() if resume_from_checkpoint is True else resume_from_checkpoint
        path, asked = self._ranks.all.exchange([os.fspath(wanted) if wanted else None, bool(resume_from_checkpoint)])[0]
        if asked and path is None:
            raise ValueError(f"No valid checkpoint found in output directory ({self.args.output_dir})")  # as Trainer's
        with readable(path, self._ranks) if path else contextlib.nullcontext() as local:
            return super().train(local, *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model, folder = self.model, Path(output_dir or self.args.output_dir)
        if state_dict is None and is_sharded(model) and not self._saves_alone:
            if isinstance(model, PreTrainedModel) and not getattr(model, "peft_config", None):
                names = {dtype: name for name, dtype in DTYPES.items()}
                saving.export(folder, model, dtype=names.get(self._saved_dtype))  # type: ignore[arg-type]
                with self._on_first_rank():
                    self._save_beside_weights(folder)
                return
            state_dict = self._state_to_save()
        with self._on_first_rank():
            super()._save(str(folder), state_dict)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        extra = {"scheduler": self.lr_scheduler.state_dict()}
        # A resume finds the frozen weights in the model's files, unless a subclass lays those out in its own way.
        own_layout = type(self)._save is not Checkpoints._save and not getattr(self.model, "peft_config", None)
        saving.save(Path(output_dir, FOLDER), self.model, self.optimizer, extra, frozen=own_layout)
        with self._on_first_rank():
            if self.args.should_save:
                write_json(Path(output_dir, BATCH), self._batch_sizes())

    def _save_rng_state(self, output_dir: str) -> None:
        """All ranks have the same generators."""
        with self._on_first_rank():
            if self.args.should_save:
                super()._save_rng_state(output_dir)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        with self._drafting(trial):
            super()._save_checkpoint(model, trial)

    @contextlib.contextmanager
    def _drafting(self, trial: Any) -> Iterator[None]:
        """Inside, the trainer writes its checkpoint to a draft. On leaving, that gets its name, and old ones go."""
        if self._is_drafting:
            yield
            return
        folders, first = CheckpointFolders(self._get_output_dir(trial)), self.args.should_save
        best = self.state.best_model_checkpoint
        diverted = [
            (self, "_is_drafting", True),
            (self, "_get_output_dir", lambda trial: str(folders.draft)),
            (self, "_push_from_checkpoint", lambda folder: None),
        ]
        try:
            with self._on_first_rank():
                if first:
                    folders.recover()
            with temporarily(diverted), self._on_first_rank():
                yield
        except Exception:
            self.state.best_model_checkpoint = best
            if first:
                folders.discard()
            raise
        with self._on_first_rank():
            if first:
                self._commit(folders)
        self._share_best()

    def _commit(self, folders: CheckpointFolders) -> None:
        state = self.state
        folder = folders.of_step(state.global_step)
        if state.best_global_step:
            best = folders.of_step(state.best_global_step)
            if best == folder or os.path.isdir(best):  # the trainer has looked for it in the draft
                state.best_model_checkpoint = best
                state.save_to_json(str(folders.draft / Path(folder).name / TRAINER_STATE_NAME))
        folders.commit()
        if self.args.push_to_hub:
            self._push_from_checkpoint(folder)
        folders.prune(self.args.save_total_limit, [folder, state.best_model_checkpoint])

    def _share_best(self) -> None:
        self.state.best_model_checkpoint = self._ranks.all.exchange(self.state.best_model_checkpoint)[0]

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._share_best()
        return super()._finalize_training(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if Path(resume_from_checkpoint, FOLDER).is_dir():  # it is read once there is an optimizer
            self._keep_global_batch(Path(resume_from_checkpoint, BATCH))
            return
        with self._plain_model():
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, FOLDER).is_dir():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        extra = saving.load(Path(checkpoint, FOLDER), self.model, self.optimizer)
        restore_frozen(Path(checkpoint), Path(checkpoint, FOLDER), sharded(self.model))
        self.lr_scheduler.load_state_dict(extra["scheduler"])

    def _load_best_model(self) -> None:
        with readable(self.state.best_model_checkpoint, self._ranks) as best:
            if Path(best, FOLDER).is_dir():
                saving.load(Path(best, FOLDER), self.model)
            else:
                with self._plain_model(), temporarily([(self.state, "best_model_checkpoint", best)]):
                    super()._load_best_model()
        self._ranks.control.meet("the load of the best model")  # before rank 0 deletes checkpoints

    def _batch_sizes(self) -> dict[str, int]:
        rows, scale = self.args.per_device_train_batch_size, self.args.distributed_state.scale
        return {
            "rows": rows,
            "per_device": self._per_device or rows // scale,
            "steps": self.args.gradient_accumulation_steps,
        }

    def _keep_global_batch(self, path: Path) -> None:
        """The data position is a count of updates, so it holds only if an update has as many rows as before."""
        try:
            saved = json.loads(path.read_bytes())
            rows, per_device, steps = (int(saved[name]) for name in ("rows", "per_device", "steps"))
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise EquishardError(f"{path} cannot be read ({error}). Resume from an earlier checkpoint.") from None
        now = self._batch_sizes()
        if rows * steps != now["rows"] * now["steps"] and (per_device, steps) == (now["per_device"], now["steps"]):
            if self.args.should_save:
                warnings.warn(
                    f"This mesh would make batches of {now['rows']} rows, and the saved run had {rows}. It goes on "
                    f"with {rows}. To need less memory, change per_device_train_batch_size and "
                    "gradient_accumulation_steps so "
                    f"that an update still has {rows * steps} rows.",
                    stacklevel=2,
                )
            self._per_device = per_device
            self.args.per_device_train_batch_size = self._train_batch_size = rows
            if hasattr(self.args, "generation_batch_size"):
                self.args.generation_batch_size = rows * self.args.steps_per_generation

    def _state_to_save(self) -> dict[str, torch.Tensor]:
        """On rank 0. Of a peft model: the adapters, and the embeddings, which peft saves if they were resized."""
        model, adapters = self.model, set(getattr(self.model, "peft_config", ()))
        tables = [model.get_input_embeddings(), model.get_output_embeddings()] if adapters else []
        kept = {id(p) for table in tables if table is not None for p in table.parameters()}

        def wanted(param: Any) -> bool:
            return (
                not adapters
                or param.trainable
                or id(param.parameter) in kept
                or bool(adapters & {*param.name.split(".")})
            )

        tensors = whole_state_dict(sharded(model), wanted, keep=self.args.should_save)
        if adapters or hf_compat.is_pretrained_model(model):
            return tensors
        return {name: tensor.clone() for name, tensor in tensors.items()}  # safetensors refuses tied tensors

    def _save_beside_weights(self, folder: Path) -> None:
        if self.args.should_save:
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
            torch.save(self.args, folder / TRAINING_ARGS_NAME)

    @contextlib.contextmanager
    def _saving_weights(self) -> Iterator[None]:
        """Around `save_model`, whose overrides may call `save_pretrained` themselves, on all ranks or on one."""
        weights = StateDicts.of(sharded(self.model)).saving() if is_sharded(self.model) else contextlib.nullcontext()
        with temporarily([(self, "_saves_alone", saves_alone(self._ranks))]), weights, self._on_first_rank():
            yield

    def _plain_model(self) -> contextlib.AbstractContextManager[Any]:
        return gathered(self.model) if is_sharded(self.model) else contextlib.nullcontext()

    @contextlib.contextmanager
    def _on_first_rank(self) -> Iterator[None]:
        """For code in which rank 0 writes. The others wait for it, and raise too if it fails."""
        if self._saves_alone:
            yield
            return
        with self._ranks.together():
            try:
                yield
            finally:
                self._ranks.control.meet("the end of a trainer's save")
