"""The training loop, which every rank runs."""

import collections
import contextlib
import dataclasses
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from equishard.errors import EquishardError
from equishard.research.data import Dataset, Position
from equishard.research.train import builtin, report
from equishard.research.train.engine import Engine
from equishard.research.train.folder import RunFolder, latest_folder, new_folder
from equishard.research.train.job import Job, Recipe
from equishard.research.train.local import on_sigterm
from equishard.research.train.memory import watch_memory
from equishard.research.train.source import open_source

T = TypeVar("T")


def train(job: Job, engine: Engine) -> int:
    """Returns the exit status: 0, or 143 if SIGTERM stopped the run."""
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(warnings.catch_warnings())
        warnings.showwarning = lambda message, *_, **__: (
            None if engine.rank else report.print_message(f"Warning: {message}")
        )
        warnings.filterwarnings("ignore", ".* has only a config")  # the run's first lines say so
        run = Run(job, engine, Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="equishard-"))))
        cleanup.enter_context(watch_memory(engine, run.source, run.recipe, run.plan, run.rows))
        run.start(cleanup)
        stop = threading.Event()
        cleanup.enter_context(on_sigterm(stop.set))
        return run.finish(run.steps(stop))


def _prefetch(items: Iterator[T]) -> Iterator[T]:
    """Compute the next item of an endless iterator in a thread while the current one is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items)
        while True:
            item, coming = coming.result(), pool.submit(next, items)
            yield item


class Run:
    """One training run. The constructor checks all that it can without weights, and writes only to `scratch`."""

    def __init__(self, job: Job, engine: Engine, scratch: Path) -> None:
        self.job, self.engine = job, engine
        self.plan = dataclasses.replace(job.plan, mesh=engine.mesh)
        self.data_ranks = engine.mesh.size("replica", "data")
        self.out = job.out
        if job.resume:
            self.out = job.out or Path(engine.on_rank_zero(latest_folder))
            record = engine.on_rank_zero(RunFolder(self.out).read_record)
            recipe = job.recipe(self.data_ranks, Recipe.from_dict(record.get("recipe", "none")))
            if self.plan.precision is None:
                self.plan = dataclasses.replace(self.plan, precision=record.get("plan", {}).get("precision"))
        else:
            if job.out:
                engine.on_rank_zero(RunFolder(job.out).check_unused)
            recipe = job.recipe(self.data_ranks)
        self.source = open_source(recipe.model or str(builtin.write_model(scratch, recipe.seed)), recipe.tokenizer)
        if not job.resume and "seq_len" not in job.given:
            recipe = dataclasses.replace(recipe, seq_len=min(recipe.seq_len, self.source.positions or recipe.seq_len))
        self.recipe = recipe
        self.micro_steps = job.micro_steps(recipe.batch, self.data_ranks)
        self.rows = -(-recipe.batch // (self.data_ranks * self.micro_steps))
        self.notes = [*self.source.notes, *self.source.check_length(recipe.seq_len)]
        self.data = self._dataset(recipe.data or builtin.write_text(scratch / "topics.txt"), training=True)
        self.eval_data = self._dataset(job.eval_data, training=False) if job.eval_data else None
        self._check_plan_independence()
        self.step, self.saved, self.position = 0, 0, Position()

    def _dataset(self, path: str | Path, training: bool) -> Dataset:
        seed = self.recipe.seed if training and self.recipe.shuffle else None
        data = Dataset(path, self.source.encoder, self.recipe.seq_len, seed)
        data.check(self.recipe.seq_len if training else 1)
        if not training:  # all of it, so that no evaluation can fail
            collections.deque(data.batches(1, repeat=False), maxlen=0)
        if data.left_out:
            self.notes.append(f"Left out {len(data.left_out)} other files in {path}, such as {data.left_out[0].name}.")
        return data

    def _check_plan_independence(self) -> None:
        """Refuse, or tell the user about, any setting under which the plan would change the result."""
        filler = -self.recipe.batch % self.data_ranks
        if getattr(self.source.config, "output_router_logits", False) and (filler or self.micro_steps > 1):
            raise EquishardError(
                "The router's balancing loss reads the whole batch, so padding or accumulation would change it. "
                f"Use a --batch that divides by {self.data_ranks}, without --accumulate."
            )
        if filler:
            self.notes.append(
                f"--batch {self.recipe.batch} does not divide by {self.data_ranks} data ranks, so {filler} unlabelled "
                "rows fill it: the result is the same, but their time is lost."
            )
        if self.source.has_dropout and self.recipe.dropout:
            self.notes.append("Dropout is on, and its masks differ from plan to plan.")
        elif self.source.has_dropout:
            self.notes.append("The model's dropout is off, so that every plan gives one result. --dropout keeps it.")

    def print_message(self, *lines: str) -> None:
        if not self.engine.rank:
            report.print_message("\n".join(lines))

    def start(self, cleanup: contextlib.ExitStack) -> None:
        """Load the model or the last checkpoint, and lock the run's folder."""
        job, engine, recipe = self.job, self.engine, self.recipe
        paths = engine.build(self.source, recipe, self.plan)
        folder = self.folder = RunFolder(self.out or Path(engine.on_rank_zero(new_folder)))
        cleanup.callback(folder.close)
        engine.on_rank_zero(lambda: folder.open(job.resume))
        if job.resume:
            self._resume()
        record = {"recipe": recipe.to_dict(), "plan": self.plan.to_dict(), "backend": job.backend}
        engine.on_rank_zero(lambda: folder.begin(record, self.step))
        if job.deepspeed and job.deepspeed.ignored:
            self.notes.append(
                f"DeepSpeed settings ignored, as they have no effect here: {', '.join(job.deepspeed.ignored)}"
            )
        warmup = f" after {recipe.warmup} warm-up steps" if recipe.warmup else ""
        decay = recipe.schedule["kind"] if recipe.schedule else recipe.decay + warmup
        self.print_message(
            paths,
            f"model: {recipe.model or 'a small built-in Llama over bytes'}"
            + (f", with LoRA of rank {recipe.lora}" if recipe.lora else ""),
            f"data: {recipe.data or 'the help topics of Python'}, {recipe.batch} × {recipe.seq_len} tokens a step"
            + (f" in {self.micro_steps} passes" if self.micro_steps > 1 else ""),
            f"optimizer: {recipe.optimizer}, lr {recipe.lr:g} ({decay}), weight decay {recipe.weight_decay:g}, "
            + (f"clipped at {recipe.max_grad_norm:g}" if recipe.max_grad_norm else "not clipped"),
            f"folder: {folder.path}",
            *self.notes,
        )

    def _resume(self) -> None:
        if not (saved := self.engine.on_rank_zero(self.folder.saved_steps)):
            self.notes.append("The run stopped before its first checkpoint, so it starts again from step 1.")
            return
        self.step = self.saved = saved[-1]
        if self.step > self.recipe.steps:
            raise EquishardError(f"{self.folder.path} is already at step {self.step}. Raise --steps to continue.")
        self.position = Position(**self.engine.load(self.folder.checkpoint(self.step))["position"])
        self.notes.append(f"Resumed from {self.folder.checkpoint(self.step)}.")

    def steps(self, stop: threading.Event) -> bool:
        """Train until the last step, or until any rank's `stop` is set. Returns whether the last was reached."""
        job, engine, recipe = self.job, self.engine, self.recipe
        batches = _prefetch(self.data.batches(recipe.batch, self.position))
        with report.progress_bar(self.step, recipe.steps, hidden=engine.rank > 0) as bar:
            while self.step < recipe.steps:
                began = time.perf_counter()
                batch, position = self._next(batches)
                lr = recipe.learning_rate(self.step + 1)
                loss, grad_norm = engine.step(batch.split(self.micro_steps, self.data_ranks), lr)
                self.step, self.position = self.step + 1, position
                memory, stopping = engine.max_over_ranks([engine.peak_memory(), stop.is_set()])
                speed = recipe.batch * recipe.seq_len / (time.perf_counter() - began)
                row = {"step": self.step, "loss": loss, "grad_norm": grad_norm, "tokens_per_second": speed}
                row |= {"peak_memory": int(memory), "lr": lr}
                if self.eval_data and self._due(job.eval_every) and (self.step == recipe.steps or not stopping):
                    row["eval_loss"] = self._evaluate(self.eval_data)
                if not engine.rank:
                    self.folder.log(row)
                    report.advance(bar, row)
                if stopping or ((job.save_every or self.saved) and self._due(job.save_every)):
                    self._save()
                if stopping:
                    break
        return self.step == recipe.steps

    def _due(self, every: int | None) -> bool:
        return self.step == self.recipe.steps or (every is not None and self.step % every == 0)

    def _next(self, batches: Iterator[T]) -> T:
        """Every rank reads the same records, so all meet a broken one at the same step, and can still save."""
        try:
            return next(batches)
        except EquishardError as error:
            if not self.step:
                raise
            self._save()
            raise EquishardError(f"{error} Step {self.step} is saved; continue with --resume.") from error

    def _evaluate(self, data: Dataset) -> float:
        total, count = 0.0, 0
        for batch, _ in data.batches(self.recipe.batch, repeat=False):
            total += sum(self.engine.evaluate(b) * b.labelled for b in batch.split(self.micro_steps, self.data_ranks))
            count += batch.labelled
        self.print_message(f"step {self.step}: evaluation loss {total / count:.4f}")
        return total / count

    def _keep_tokenizer(self) -> None:
        """Save the tokenizer in the run's folder if it differs from the model's, so that exports copy this one."""
        encoder = self.source.encoder
        changed = not (self.recipe.model and self.source.own_tokenizer) or encoder.has_plain_template
        if self.engine.on_rank_zero(lambda: changed and not encoder.fold):  # ranks read ahead at their own pace
            self.engine.on_rank_zero(lambda: self.folder.save_tokenizer(encoder.tokenizer))
            self.engine.set_tokenizer_source(self.folder.tokenizer.resolve())

    def _save(self) -> None:
        if self.saved != self.step:
            self._keep_tokenizer()
            extra = {"step": self.step, "position": dataclasses.asdict(self.position)}
            self.engine.save(self.folder.checkpoint(self.step), extra)
            self.saved = self.step
            self.engine.on_rank_zero(lambda: self.folder.prune(self.job.keep))

    def _plot(self) -> None:
        title = Path(self.recipe.model or "built-in Llama").name
        report.plot_loss(self.folder.plot, self.folder.read_metrics(), title)

    def finish(self, complete: bool) -> int:
        folder = self.folder
        written = [folder.metrics, folder.plot]
        if complete and self.job.export:
            self._keep_tokenizer()
            self.engine.export(folder.model)
            written.append(folder.model)
        self.engine.on_rank_zero(self._plot)
        if not complete:
            self.print_message(f"Stopped by SIGTERM and saved {folder.checkpoint(self.step)}. Continue with --resume.")
            return 128 + signal.SIGTERM
        self.print_message(f"Finished {self.step} steps. Wrote {', '.join(map(str, written))}.")
        return 0
