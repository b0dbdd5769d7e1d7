"""The ways in which a trainer's run ends early or badly: a callback's wish, a signal, or gradients that are all NaN."""

import contextlib
import dataclasses
import inspect
from typing import Any

from torch import Tensor
from transformers import Trainer
from transformers.trainer_callback import CallbackHandler, TrainerControl

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.runtime.stopping import Stopper
from equishard.backends.torch.utils.patches import temporarily
from equishard.checkpoint.signals import Interrupted
from equishard.integrations import ranks

_FLAGS = [field.name for field in dataclasses.fields(TrainerControl)]
_FOLLOWED_BY_DECISIONS = ("on_substep_end", "on_step_end", "on_epoch_end", "on_evaluate", "on_save")


class SharedCallbacks(CallbackHandler):
    """What a callback asks for on any rank, such as a save or a stop, all ranks do.

    Attributes:
        all_log_next: True if every rank will reach the next `on_log`. A script may also log on one rank alone.
    """

    def __init__(self, plain: CallbackHandler, world: World) -> None:
        self.__dict__.update(plain.__dict__)
        self.world = world
        self.all_log_next = False

    def call_event(self, event: str, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        shared = event in _FOLLOWED_BY_DECISIONS or (event == "on_log" and self.all_log_next)
        self.all_log_next = False
        control = super().call_event(event, args, state, control, **kwargs)
        if shared:
            wishes = ranks.any_rank(self.world, f"the callbacks' {event}", [getattr(control, flag) for flag in _FLAGS])
            for flag, wish in zip(_FLAGS, wishes, strict=True):
                setattr(control, flag, wish)
        return control


@dataclasses.dataclass
class _Counts:
    """What the trainer adds up before a step has ended."""

    step: int
    tokens: int
    flos: float


class Stopping(Trainer):
    """With `enable_jit_checkpoint`, a signal gives up the running step, saves the last finished one and stops."""

    control: TrainerControl
    current_flos: float
    _ranks: World
    _stopper: Stopper | None = None
    _last_loss: Tensor | None = None
    _in_epoch = False
    _between_steps = False
    _interrupted = False
    _saved_step: int | None = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._interrupted = False
        self._saved_step = None
        if self._stopper is None:
            return super().train(*args, **kwargs)
        self._stopper.request.number = 0
        with self._stopper.request.listening():
            return super().train(*args, **kwargs)

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        with self._loading():
            return super().get_batch_samples(*args, **kwargs)

    def _loading(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self._stopper is None else self._stopper.loading()

    def _stoppable(self, training: bool) -> contextlib.AbstractContextManager[None]:
        """Around a batch. An evaluation is given up only between steps, where the trainer's state can be saved."""
        if self._stopper is not None and (self._in_epoch if training else self._between_steps):
            return self._stopper.step(training)
        return contextlib.nullcontext()

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self._stopper is None:
            super()._run_epoch(*args, **kwargs)
            return
        named = inspect.signature(super()._run_epoch).bind(*args, **kwargs).arguments
        if named["resume_from_checkpoint"] is not None and named["epoch"] == named["epochs_trained"]:
            self._saved_step = self.state.global_step
        self._mark()
        try:
            with temporarily([(self, "_in_epoch", True)]):
                super()._run_epoch(*args, **kwargs)
        except Interrupted:
            self._interrupted = True
        if self._interrupted:  # outside the handler, where the traceback no longer holds the step's activations
            self._save_last_step(named["model"], named["trial"])

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        logs = self.control.should_log and self.state.global_step > self._globalstep_last_logged
        self.callback_handler.all_log_next = logs
        with self._loading(), temporarily([(self, "_between_steps", True)]):
            super()._maybe_log_save_evaluate(*args, **kwargs)
        self._mark()

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self._saved_step = self.state.global_step

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if not self._interrupted:
            ranks.refuse_untrained(sharded(self.model), [self.optimizer], self.state.global_step, self._last_loss)
        # Else the trainer would go back to the best model, and might delete the checkpoint that was just saved.
        with temporarily([(self.state, "best_model_checkpoint", None)] if self._interrupted else []):
            return super()._finalize_training(*args, **kwargs)

    def _mark(self) -> None:
        if self._stopper is not None:
            self._stopper.mark()
            self._counts = _Counts(self.state.global_step, self.state.num_input_tokens_seen, self.current_flos)

    def _save_last_step(self, model: Any, trial: Any) -> None:
        assert self._stopper is not None
        if self._counts.step == self.state.global_step:  # else the step had ended, and its evaluation was given up
            self._stopper.rewind()
            self.state.num_input_tokens_seen = self._counts.tokens
            self.current_flos = self._counts.flos
        if self._saved_step != self.state.global_step:
            self._save_checkpoint(model, trial)
            self.control = self.callback_handler.on_save(self.args, self.state, self.control)
        self.control.should_training_stop = True
