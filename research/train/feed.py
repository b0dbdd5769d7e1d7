"""A run's training and evaluation data."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from equishard.errors import EquishardError
from equishard.research.data import Batch, Dataset, Position, version_1
from equishard.research.data.dataset import VERSION
from equishard.research.data.position import ChangedData
from equishard.research.data.records import BrokenRecord
from equishard.research.data.shared_encoding import Sharing
from equishard.research.train import builtin, report
from equishard.research.train.engine import Engine
from equishard.research.train.folder import is_run_output
from equishard.research.train.job import Job, Recipe
from equishard.research.train.resume import Resumed
from equishard.research.train.source import Source

T = TypeVar("T")

SKIP_ADVICE = "Fix or remove the record, or add --skip-broken to pass over such records."


def _prefetch(items: Iterator[T]) -> Generator[T, None, None]:
    """Compute the next item in a thread while the current one is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item


class Feed:
    """Opens and checks the data, and finds where a resumed run left it. Every rank gets every batch.

    Attributes:
        recipe: with the steps that its epochs take.
        start: the position of the first batch.
        batches: from there on.
        notes: what the user should know.
    """

    def __init__(
        self, job: Job, engine: Engine, source: Source, recipe: Recipe, resumed: Resumed | None, scratch: Path
    ) -> None:
        self.job, self.engine, self.source, self.recipe = job, engine, source, recipe
        self.notes: list[str] = []
        self.start = resumed.position if resumed else Position()
        self.eval_data: Dataset | None = None
        self.sharing = Sharing(engine.rank, len(engine.gather(None)), engine.gather)
        try:
            self._open_training(recipe.data or builtin.write_text(scratch / "topics.txt"), resumed)
            if job.options.eval_data or job.options.eval_split:
                self._open_evaluation()
        except BrokenRecord as error:
            raise EquishardError(f"{error} {SKIP_ADVICE}") from error

    def describe(self) -> dict[str, Any]:
        """For run.json."""
        options, evaluation = self.job.options, None
        if self.eval_data:
            evaluation = {"data": str(self.eval_data.path), "split": options.eval_split, "every": options.eval_every}
            evaluation |= self.engine.on_rank_zero(self.eval_data.fingerprint)
        return {"data": {"name": self.recipe.data, **self.fingerprint}, "evaluation": evaluation}

    def _dataset(self, path: str | Path, **choices: Any) -> Dataset:
        recipe, skip = self.recipe, self.job.options.skip_broken
        choices |= {"columns": recipe.columns, "skip_broken": skip, "exclude": is_run_output}
        choices |= {"pack": self.source.packs}
        choices |= {"subset": recipe.subset} if path == recipe.data else {}
        data = Dataset(path, self.source.encoder, recipe.seq_len, **choices)
        self.notes += [note for note in data.notes() if note not in self.notes]
        return data

    def _open_training(self, path: str | Path, resumed: Resumed | None) -> None:
        recipe, job = self.recipe, self.job
        earlier: Mapping[str, Any] = resumed.extra.get("data", {}) if resumed else {}
        same_name = job.saved and job.saved.recipe.data == recipe.data and not job.allow_changed_data
        revision = earlier.get("revision") if same_name else None
        seed = recipe.seed if recipe.shuffle else None
        files_version = earlier.get("files_version", 1) if resumed and not job.allow_changed_data else VERSION
        try:
            self.data = self._dataset(
                path, seed=seed, split=recipe.split, revision=revision, files_version=files_version
            )
        except EquishardError as error:
            if job.saved and "data" not in job.given and not Path(path).exists():
                raise EquishardError(f"{error} If the data has moved, add --data and its new place.") from error
            raise
        if recipe.subset and not self.data.revision:
            raise EquishardError(f"--subset is for a data set on the hub, and {path} is local. Name a subfolder.")
        self.data.check(1 if recipe.epochs else recipe.seq_len)
        self.fingerprint = self.engine.on_rank_zero(self.data.fingerprint)
        self.fingerprint |= {"version": VERSION, "files_version": files_version}
        before = resumed.extra.get("recipe", {}) if resumed else {}
        choices = ("columns", "split", "subset")
        same = earlier == self.fingerprint and all(before.get(name) == getattr(recipe, name) for name in choices)
        counted = before["steps"] if same and recipe.epochs and before.get("epochs") == recipe.epochs else None
        step = resumed.step if resumed else 0
        try:
            if resumed and "version" not in earlier:
                self.notes.append(version_1.NOTE)
                self.start = self.data.upgrade(self.start)
            self._seek(step, counted, verified=same and "sampled_sha256" not in earlier)
        except ChangedData as error:
            if not job.allow_changed_data:
                raise EquishardError(
                    f"{error} Restore it, or add --allow-changed-data to go on from step {step} with the data as it "
                    "is now, read from its start."
                ) from error
            self.start = Position(self.start.epoch)
            self.notes.append(f"The data has changed, so epoch {self.start.epoch + 1} starts again from its beginning.")
            self._seek(step, None, verified=True)

    def _seek(self, step: int, counted: int | None, verified: bool) -> None:
        """Settle the number of steps, and read the first batch, which verifies the records before it."""
        if not verified:
            self.data.check_earlier_epochs(self.start)
        if self.recipe.epochs:
            steps = counted or step + -(-self._count_rows(self.recipe.epochs) // self.recipe.batch)
            self.recipe = dataclasses.replace(self.recipe, steps=steps)
        in_thread = dataclasses.replace(self.sharing, exchange=self.engine.process.gather_apart())
        stream = self.data.batches(self.recipe.batch, self.start, epochs=self.recipe.epochs, sharing=in_thread)
        first = list(itertools.islice(stream, 1)) if step < self.recipe.steps else []
        self.batches: Generator[tuple[Batch, Position], None, None] = _prefetch(itertools.chain(first, stream))

    def _count_rows(self, epochs: int) -> int:
        """The rows that are left. Shuffling changes how they pack, so the ranks then share out the epochs."""
        start, rank, ranks = self.start, self.sharing.rank, self.sharing.ranks
        if start.epoch >= epochs:
            return 0
        if not rank:
            report.print_message("Counting the data's rows for --epochs. That tokenises it; --steps does not need to.")
        starts = [start, *map(Position, range(start.epoch + 1, epochs))]
        if not self.recipe.shuffle:
            count = functools.partial(self.data.count_rows, sharing=self.sharing)
            whole = count(Position()) if len(starts) > 1 or not start.records else 0
            return (count(start) if start.records else whole) + whole * (len(starts) - 1)
        # A rank with no epoch left counts one again, so that it does not wait for the others beyond the timeout.
        turns = [turn % len(starts) for turn in range(rank, -(-len(starts) // ranks) * ranks, ranks)]
        if start.records:
            next(self.data.batches(1, start, repeat=False), None)  # every rank must notice changed data
        counts = [[turn, self.data.count_rows(starts[turn])] for turn in turns]
        return sum(dict(itertools.chain.from_iterable(self.engine.gather(counts))).values())

    def _open_evaluation(self) -> None:
        options, saved = self.job.options, self.job.saved
        if not (path := options.eval_data or self.recipe.data):
            raise EquishardError("--eval-split needs --data or --eval-data.")
        try:
            data = self.eval_data = self._dataset(path, split=options.eval_split, held_out=True)
            data.check(1)
            # All of it is read, so that no evaluation can fail.
            collections.deque(data.batches(1, repeat=False, sharing=self.sharing), maxlen=0)
        except EquishardError as error:
            if saved and options.eval_data == saved.options.eval_data and not isinstance(error, BrokenRecord):
                raise EquishardError(f"{error} Add --eval-data and its new place, or --no-eval.") from error
            raise
