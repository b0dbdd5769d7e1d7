"""Makes all ranks leave Lightning's loops together: on `trainer.should_stop`, on SIGTERM, and on SLURM's notice.

Lightning's own signal handlers run collectives, at whatever point each rank is in its step. Ours only take a note.
The loops have no hooks at the places where the ranks must agree, so this wraps methods of one Trainer's loop objects.
"""

import contextlib
import copy
import logging
import signal
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import lightning.pytorch as pl
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.exceptions import SIGTERMException

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.runtime.state import Sharded
from equishard.backends.torch.runtime.stopping import Stopper
from equishard.backends.torch.utils.patches import Patches, temporarily
from equishard.checkpoint.signals import Interrupted, StopRequest
from equishard.integrations import ranks
from equishard.integrations.assumptions import check_assumptions

_LOG = logging.getLogger("lightning.pytorch.equishard")


def check_loops(trainer: Any) -> None:
    fit_loop = trainer.fit_loop
    stages = "reset", "on_run_start", "on_advance_start", "on_advance_end"
    check_assumptions("lightning", type(fit_loop), {"run": stages})
    epoch_loop = {"run": ("advance", "on_advance_end"), "advance": ("_broadcast_sigterm_tensor", "manual_optimization")}
    check_assumptions("lightning", type(fit_loop.epoch_loop), epoch_loop)
    signals = {"register_signal_handlers": ("_sigterm_notifier_fn", "_slurm_sigusr_handler_fn"), "teardown": ()}
    check_assumptions("lightning", type(trainer._signal_connector), signals)


class Stopping:
    """Of one `fit`, `validate`, `test` or `predict`, until `close`.

    Attributes:
        progress: after an update was given up, the state that the fit loop had before it. It is what must be saved.
    """

    def __init__(self, trainer: pl.Trainer, state: Sharded, world: World) -> None:
        check_loops(trainer)
        self.trainer: Any = trainer
        self.stopper = Stopper(world, StopRequest())
        self.stopper.watch(state)
        self.progress: dict[str, Any] | None = None
        self._marked: dict[str, Any] | None = None
        self._marked_step = 0
        self._cleanup = contextlib.ExitStack()
        self._listen()
        if trainer.state.fn == "fit":
            self._wrap_loops()

    def close(self) -> None:
        self.trainer._signal_connector.teardown()  # first, as it puts back the handlers that it found, which are ours
        self._cleanup.close()

    @contextlib.contextmanager
    def step(self, training: bool) -> Iterator[None]:
        """Around a batch. On a signal, it raises what Lightning raises on SIGTERM, on every rank."""
        with self._stopping(), self.stopper.step(training):
            yield

    def _listen(self) -> None:
        environment = self.trainer.strategy.cluster_environment
        on_slurm = isinstance(environment, SLURMEnvironment)
        notice = environment.requeue_signal if on_slurm else signal.SIGUSR1
        self._requeues_on = notice if on_slurm and environment.auto_requeue else None
        self._cleanup.enter_context(self.stopper.request.listening(notice))
        # Lightning leaves the notice to a handler that it finds, and calls one for SIGTERM after its own.
        unneeded = [
            (self.trainer._signal_connector, "_sigterm_notifier_fn", lambda number, frame: None),
            (self.trainer.fit_loop.epoch_loop, "_broadcast_sigterm_tensor", lambda: None),
        ]
        self._cleanup.enter_context(temporarily(unneeded))

    def _wrap_loops(self) -> None:
        patches = Patches()
        self._cleanup.callback(patches.undo)
        fit_loop = self.trainer.fit_loop
        epoch_loop = fit_loop.epoch_loop
        patches.wrap(fit_loop, self._reset, "reset")
        patches.wrap(fit_loop, self._then_share_stop, "on_run_start")
        patches.wrap(fit_loop, self._then_share_stop, "on_advance_start")
        patches.wrap(fit_loop, self._after_epoch, "on_advance_end")
        patches.wrap(epoch_loop, self._batch, "advance")
        patches.wrap(epoch_loop, self._after_batch, "on_advance_end")
        for optimization in epoch_loop.automatic_optimization, epoch_loop.manual_optimization:
            patches.wrap(optimization, self._optimize, "run")
        for optimizer in self.trainer.optimizers:
            handle = optimizer.register_step_pre_hook(lambda *_: self.stopper.finish_step())
            self._cleanup.callback(handle.remove)

    def _then_share_stop(self, inner: Callable[..., None], /, *args: Any) -> None:
        inner(*args)
        (self.trainer.should_stop,) = ranks.any_rank(self.stopper.world, "a hook's end", [self.trainer.should_stop])

    def _reset(self, inner: Callable[[], None], /) -> None:
        self._mark()  # first, since `inner` adjusts the counts of a resumed run, and the next resume would do so again
        inner()

    def _after_epoch(self, inner: Callable[..., None], /) -> None:
        self._then_share_stop(inner)
        self._mark()
        with self._stopping():
            self.stopper.check()

    def _batch(self, inner: Callable[..., None], /, *args: Any) -> None:
        with self._stopping(), self.stopper.loading():
            self._then_share_stop(inner, *args)

    def _after_batch(self, inner: Callable[..., None], /, *args: Any) -> None:
        """`inner` validates, if that is due."""
        self._batch(inner, *args)
        if self.trainer.global_step != self._marked_step:
            self._mark()

    def _optimize(self, inner: Callable[..., Any], /, *args: Any) -> Any:
        with self.step(training=True):
            return inner(*args)

    def _mark(self) -> None:
        self.stopper.mark()
        self._marked = copy.deepcopy(self.trainer.fit_loop.state_dict())
        self._marked_step = self.trainer.global_step

    @contextlib.contextmanager
    def _stopping(self) -> Iterator[None]:
        try:
            yield
        except Interrupted as interruption:
            traceback.clear_frames(interruption.__traceback__)  # they hold the step's activations
            self._stop(interruption)

    def _stop(self, interruption: Interrupted) -> NoReturn:
        trainer = self.trainer
        exception = SIGTERMException()
        trainer._signal_connector.received_sigterm = True
        if self._marked is not None:
            if trainer.global_step == self._marked_step:  # else the update had ended, and its validation was given up
                self.stopper.rewind()
                self.progress = self._marked
            if trainer.is_global_zero:
                _LOG.info(f"{interruption} after step {trainer.global_step}.")
            self._save(interruption.number, exception)
        raise exception from None

    def _save(self, number: int, exception: BaseException) -> None:
        trainer = self.trainer
        if number == self._requeues_on:
            trainer._signal_connector._slurm_sigusr_handler_fn(number, None)  # it saves, and requeues the job
            return
        savers = [callback for callback in trainer.callbacks if isinstance(callback, ModelCheckpoint)]
        will_save = any(saver.save_on_exception for saver in savers)
        will_save |= any(isinstance(callback, OnExceptionCheckpoint) for callback in trainer.callbacks)
        if savers and not will_save:
            saver = max(savers, key=lambda one: (not one.save_weights_only, bool(one.save_last)))
            with temporarily([(saver, "save_on_exception", True)]):
                saver.on_exception(trainer, trainer.lightning_module, exception)
