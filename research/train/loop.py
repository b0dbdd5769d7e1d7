"""The training loop, which every rank runs."""

import contextlib
import csv
import dataclasses
import math
import time
import warnings
from pathlib import Path
from typing import Any, NoReturn

from equishard.checkpoint.signals import Interrupted
from equishard.errors import EquishardError
from equishard.research.data import Batch, Dataset, Position
from equishard.research.data.records import MAX_RECORD, BrokenRecord
from equishard.research.train import report
from equishard.research.train.checkpoints import Checkpoints
from equishard.research.train.engine import Engine
from equishard.research.train.folder import RunFolder, new_folder
from equishard.research.train.health import MAX_WEIGHT, Diverged, Health
from equishard.research.train.identity import check_same_weights, identify
from equishard.research.train.job import BUILTIN_LR, Job
from equishard.research.train.memory import watch_memory
from equishard.research.train.record import changes, run_record
from equishard.research.train.resume import load_checkpoint
from equishard.research.train.scratch import rescue_prefix, scratch_folder
from equishard.research.train.setup import Setup
from equishard.research.train.trackers import Trackers


def train(job: Job, engine: Engine) -> int:
    """Returns the exit status: 0, or 128 + the number of the signal that stopped the run."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: (
            None if engine.rank else report.print_message(f"Warning: {message}")
        )
        warnings.filterwarnings("ignore", ".* has only a config")  # the run's first lines say so
        warnings.filterwarnings("ignore", "The background save failed")  # the run says so when it hears of it
        cleanup.callback(csv.field_size_limit, csv.field_size_limit(MAX_RECORD))
        setup = Setup(job, engine, cleanup.enter_context(scratch_folder()), cleanup)
        cleanup.enter_context(watch_memory(engine, setup.source, setup.recipe, setup.plan, setup.rows))
        run = Run(setup, cleanup)
        cleanup.enter_context(engine.stop.listening())
        try:
            try:
                run.steps()
            except Interrupted as interruption:
                return run.pause(interruption)
            return run.finish()
        except Diverged as error:
            run.refuse_diverged(f"{error}. Nothing was exported")


class Run:
    """One start of a run. The constructor loads the model, and changes the folder only once nothing can be refused."""

    def __init__(self, setup: Setup, cleanup: contextlib.ExitStack) -> None:
        self.setup, self.engine, self.recipe, self.options = setup, setup.engine, setup.recipe, setup.options
        engine, resumed, source = setup.engine, setup.resumed, setup.source
        self.trackers = Trackers()
        cleanup.push(lambda kind, *_: self.trackers.close(failed=kind is not None))
        self.step, self.position = resumed.step if resumed else 0, setup.feed.start
        extra = resumed.extra if resumed else {}
        self.row: dict[str, float] | None = extra.get("row")
        self.health = Health(source.encoder.vocabulary, setup.plan.precision == "fp16", extra.get("first_loss"))
        self._last_batch: Batch | None = None
        self._log_failure: str | None = None
        self._doubt: str | None = None

        plan = dataclasses.replace(setup.plan, microbatches=setup.micro_steps)
        devices = engine.build(source, self.recipe, plan)
        self._limits_weights = self._largest_weight() <= MAX_WEIGHT  # unless the model has such weights by design
        self.identity = engine.on_rank_zero(lambda: identify(source))
        folder = self.folder = setup.folder or RunFolder(Path(engine.on_rank_zero(new_folder)))
        cleanup.callback(folder.close)
        self.checkpoints = Checkpoints(engine, folder, self.options, source, builtin=not self.recipe.model)
        cleanup.push(lambda kind, *_: None if kind is KeyboardInterrupt else self.checkpoints.close())
        if self.recipe.lora and self.recipe.model and self.identity["weights"]:  # else the base cannot be read again
            self.checkpoints.frozen = bool(resumed and resumed.has_frozen)
        if resumed:
            if not resumed.has_frozen and "model" in extra:
                check_same_weights(source.name, self.identity["weights"], extra["model"])
            load_checkpoint(engine, folder, resumed)
        self._begin(devices)

    def _begin(self, devices: str) -> None:
        setup, engine, folder, resumed = self.setup, self.engine, self.folder, self.setup.resumed
        job, notes = setup.job, list(setup.notes)
        model = {"name": self.recipe.model} | {key: self.identity[key] for key in ("revision", "weights", "tokenizer")}
        used = {"devices": devices.splitlines(), "model": model, **setup.feed.describe()}
        record = engine.on_rank_zero(lambda: run_record(job, self.recipe, setup.plan, self.options, self.step, used))
        self.checkpoints.rescue_prefix = rescue_prefix(record)
        in_folder = resumed is not None and resumed.path == folder.checkpoint(self.step)

        def write() -> str | None:
            folder.open(resume=job.saved is not None)
            if "wandb" in self.options.report_to:  # first, because it may refuse
                self.trackers.start("wandb", folder.path, record, self.step)
            folder.remove_leftovers()
            moved = None
            if job.resume_from is not None and (not in_folder or self.step < max(folder.saved_steps())):
                moved = folder.set_aside(self.step if in_folder else self.step - 1)
            folder.begin(record, self.step, self.row)
            if "tensorboard" in self.options.report_to:
                self.trackers.start("tensorboard", folder.path, record, self.step)
            return moved

        if moved := engine.on_rank_zero(write):
            notes.append(
                f"What came after step {self.step} was moved to {moved}. Delete it when you no longer need it."
            )
        if resumed:
            self.checkpoints.saved, self.checkpoints.good = self.step * in_folder, resumed.extra.get("good", 0)
            if not in_folder and resumed.has_optimizer:  # so that a plain --resume finds it
                self.checkpoints.save(self._extra())
        if job.saved:
            changed = changes(job.saved, record)
            notes.append(
                f"Changed since the last start: {'; '.join(changed)}." if changed else "No setting has changed."
            )
        self.print_message(devices, *setup.summary(folder), *notes)

    def print_message(self, *lines: str) -> None:
        if not self.engine.rank:
            report.print_message("\n".join(lines))

    def steps(self) -> None:
        """Train until the last step. If a signal raises `Interrupted`, the run is as after the last finished step."""
        engine, recipe, options = self.engine, self.recipe, self.options
        with report.progress_bar(self.step, recipe.steps, hidden=engine.rank > 0) as bar:
            while self.step < recipe.steps:
                began = time.perf_counter()
                batch, position = self._next_batch()
                lr = recipe.learning_rate(self.step + 1)
                metrics = engine.step([batch], lr)
                loss, grad_norm = metrics["loss"], metrics["grad_norm"]
                self.step, self.position = self.step + 1, position
                memory, has_news = map(
                    max, zip(*engine.gather([engine.process.peak_memory(), self.checkpoints.has_news()]), strict=True)
                )
                speed = len(batch.rows) * recipe.seq_len / (time.perf_counter() - began)
                self.row = {"step": self.step, **metrics, "tokens_per_second": speed}
                self.row |= {"peak_memory": int(memory), "lr": lr}
                if math.isfinite(loss):
                    self._last_batch = batch
                if self.health.observe(loss, grad_norm):
                    self.checkpoints.confirm()
                last = self.step == recipe.steps
                try:
                    if (data := self.setup.feed.eval_data) and (last or self._due(options.eval_every)):
                        self.row["eval_loss"] = (
                            self._evaluate_last(data) if last else self._evaluate(data, may_stop=True)
                        )
                finally:
                    if not engine.rank:
                        self._log(self.row)
                        report.advance(bar, self.row)
                self.health.check()
                due = self._due(options.save_every)
                if (has_news or due) and not self.checkpoints.settle():
                    self._save()  # in place of the step that failed, and in the foreground, where it can be rescued
                elif due and not last and (self.health.fp16 or not self.health.bad_steps):
                    self._save(background=True)

    def _due(self, every: int | None) -> bool:
        return every is not None and self.step % every == 0

    def _log(self, row: dict[str, float]) -> None:
        """On rank 0. The other ranks hear of a failure before the next step."""
        self.trackers.log(row)
        try:
            self.folder.log(row)
        except EquishardError as error:
            self._log_failure = str(error)

    def _next_batch(self) -> tuple[Batch, Position]:
        """If any rank cannot read it, or rank 0 could not write the metrics, all ranks save and stop."""
        found, problem = None, self._log_failure
        try:
            found = next(self.setup.feed.batches, None)
            if found is None:
                problem = "The data ended before the steps that were counted for it: it has changed during the run."
        except BrokenRecord as error:
            fix = "Fixing the record" if self.recipe.shuffle else "Fixing or removing the record"
            problem = f"{error} {fix} lets the run go on, and so does adding --skip-broken."
        except EquishardError as error:
            problem = str(error)
        if problem := next(filter(None, self.engine.gather(problem)), None):
            self._save_and_refuse(problem)
        assert found is not None
        return found

    def _save_and_refuse(self, problem: str) -> NoReturn:
        if not self.step:
            raise EquishardError(problem)
        try:
            self._save()
        except EquishardError as error:
            raise EquishardError(f"{problem} {error}") from error
        command = self.folder.resume_command()
        raise EquishardError(f"{problem} Step {self.step} is saved. Remove the cause, and continue with: {command}")

    def _evaluate_last(self, data: Dataset) -> float:
        """No resume would run it again, so on a signal the step is saved and the run tries to finish."""
        try:
            return self._evaluate(data, may_stop=True)
        except Interrupted:
            self._save()
            return self._evaluate(data, may_stop=False)

    def _evaluate(self, data: Dataset, may_stop: bool) -> float:
        """NaN, with a warning, if a rank can no longer read the data. That must not end the run."""
        total, count, batches = 0.0, 0, data.batches(self.recipe.batch, repeat=False, sharing=self.setup.feed.sharing)
        while True:
            found = problem = None
            try:
                found = next(batches, None)
            except EquishardError as error:
                problem = str(error)
            if problem := next(filter(None, self.engine.gather(problem)), None):
                warnings.warn(f"Step {self.step} is not evaluated. {problem}", stacklevel=1)
                return math.nan
            if found is None:
                break
            total += self.engine.evaluate(found[0], may_stop) * found[0].labelled
            count += found[0].labelled
        self.print_message(f"step {self.step}: evaluation loss {total / count:.4f}")
        return total / count

    def _largest_weight(self) -> float:
        return max(self.engine.gather(self.engine.process.largest_weight(self.engine.optimizer)))

    def _check_weights(self) -> None:
        if self._limits_weights and (largest := self._largest_weight()) > MAX_WEIGHT:
            raise Diverged(f"a weight has reached {largest:g}" if largest < math.inf else "a weight is not finite")

    def _extra(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "position": dataclasses.asdict(self.position),
            "row": self.row,
            "first_loss": self.health.first_loss,
            "doubt": self._doubt,
            "packs": self.setup.source.packs,
            "recipe": self.recipe.to_dict(),
            "model": self.identity,
            "data": self.setup.feed.fingerprint,
        }

    def _save(self, weights_only: bool = False, background: bool = False) -> None:
        self.checkpoints.settle()
        if self.checkpoints.saved != self.step:
            self._check_weights()
            patience = self.setup.plan.timeout if self.step == self.recipe.steps else 0
            self.checkpoints.save_or_rescue(self._extra() | {"weights_only": weights_only}, patience, background)

    def _plot(self) -> None:
        title = Path(self.recipe.model or "built-in Llama").name
        try:
            self.engine.on_rank_zero(lambda: report.plot_loss(self.folder.plot, self.folder.read_metrics(), title))
        except EquishardError as error:
            warnings.warn(str(error), stacklevel=1)

    def pause(self, interruption: Interrupted) -> int:
        self._save()
        self._plot()
        saved = f"and saved {self.folder.checkpoint(self.step)}" if self.step else "before the first step had ended"
        self.print_message(f"{interruption} {saved}. Continue with: {self.folder.resume_command()}")
        return 128 + interruption.number

    def _judge_last_weights(self) -> str | None:
        """No step follows to show whether they are good, so run a batch again. Returns the reason for any doubt."""
        self._check_weights()
        if self._last_batch is None:
            if self.health.bad_steps:
                raise Diverged("no step had a finite loss")
            if self.row and not self.health.is_sound(self.row["loss"]):  # a resume that had no step left to run
                return f"the last loss was {self.row['loss']:.4g}"
            return self.setup.resumed.extra.get("doubt") if self.setup.resumed else None
        if not math.isfinite(loss := self.engine.evaluate(self._last_batch, may_stop=False)):
            raise Diverged("the loss of the last weights is not finite")
        if not self.health.is_sound(loss):
            return f"the loss has risen from {self.health.first_loss:.4g} to {loss:.4g}"
        if self.health.bad_steps and not self.health.fp16:
            return f"the last {self.health.bad_steps} steps were skipped, as their loss or gradients were not finite"
        return None

    def finish(self) -> int:
        """Save the last step, and export from that checkpoint, so that a failed export loses nothing."""
        folder, checkpoints, resumed = self.folder, self.checkpoints, self.setup.resumed
        checkpoints.settle()
        self._doubt = self._judge_last_weights()
        if resumed and not resumed.has_optimizer:
            weights, temporary = resumed.path, resumed.path == folder.checkpoint(self.step)
        else:
            weights, temporary = folder.checkpoint(self.step), not (self.options.save_every or checkpoints.saved)
            if self.options.export or not temporary:
                self._save(weights_only=temporary)
        if not self._doubt and not temporary:
            checkpoints.confirm()
        written = [folder.metrics, folder.plot]
        if self.options.export:
            checkpoints.export(weights)
            written.append(folder.model)
            if temporary:
                self.engine.on_rank_zero(lambda: folder.remove_checkpoints([self.step]))
        if self._doubt:
            kept = f"The last weights are in {folder.model}" if self.options.export else "Nothing was exported"
            self.refuse_diverged(f"{self._doubt}. {kept}")
        self._plot()
        if failure := self.engine.gather(self._log_failure)[0]:
            warnings.warn(f"The metrics lack the last step. {failure}", stacklevel=1)
        self.print_message(f"Finished {self.step} steps. Wrote {', '.join(map(str, written))}.")
        return 0

    def refuse_diverged(self, cause: str) -> NoReturn:
        self.checkpoints.settle()
        self._plot()
        folder, good = self.folder, self.checkpoints.good
        good = good if good in self.engine.on_rank_zero(folder.saved_steps) else 0
        kept = (
            f"The last good checkpoint is {folder.checkpoint(good)}." if good else "No checkpoint is known to be good."
        )
        if self.recipe.follows_lr:
            lower = f"{min(self.recipe.lr / 10, BUILTIN_LR):g}"
            command = folder.resume_command("--resume-from", good, "--lr", lower)
            remedy = f"{'Go on from it' if good else 'Start again'} at a lower rate with: {command}"
        else:
            remedy = "Lower the rate in the DeepSpeed config's scheduler, and start a new run."
        raise EquishardError(f"The run has diverged by step {self.step}: {cause}. {kept} {remedy}")
