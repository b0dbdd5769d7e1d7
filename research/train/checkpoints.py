"""Saves, prunes and exports. Nothing is removed until something that replaces it is on disk and known to be good."""

import errno
import os
import shlex
import shutil
import socket
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equishard.checkpoint import export_folder, read_checkpoint
from equishard.checkpoint.files import reporting, sync_folder
from equishard.checkpoint.hub import source_name
from equishard.errors import EquishardError
from equishard.research.train import report
from equishard.research.train.engine import Engine, Saving
from equishard.research.train.folder import RunFolder
from equishard.research.train.job import Options
from equishard.research.train.source import Source

MAX_WAIT = 600
"""Seconds for which the last step's weights stay in memory while there is no room for them anywhere."""
_RETRY = 5
_NO_ROOM = tuple(map(os.strerror, (errno.ENOSPC, errno.EDQUOT)))


@dataclass
class _Unfinished:
    """A save in the background. It is `good` once training has gone on well after its step."""

    saving: Saving
    step: int
    good: bool = False


class Checkpoints:
    """Every rank makes the same calls.

    Attributes:
        saved: the step of the newest checkpoint in the folder, or 0.
        good: the step of the newest one after which training went on well, or 0. It is never pruned.
        frozen: whether checkpoints hold the frozen weights.
        rescue_prefix: the start of the name of a folder for a checkpoint that does not fit in the run's.
    """

    def __init__(self, engine: Engine, folder: RunFolder, options: Options, source: Source, builtin: bool) -> None:
        self.engine, self.folder, self.options, self.source = engine, folder, options, source
        self.saved = self.good = 0
        self.frozen, self.rescue_prefix, self._builtin = True, "", builtin
        self._tokenizer_saved: tuple[Path, bool] | None = None
        self._unfinished: _Unfinished | None = None

    def save(self, extra: dict[str, Any], background: bool = False) -> None:
        """Write the checkpoint of `extra["step"]` into the run's folder. `settle` must follow a `background` save."""
        try:
            saving = self._write(self.folder, extra, background)
        except EquishardError as error:
            if _is_write_error(error):
                self.engine.on_rank_zero(self.folder.remove_leftovers)
            raise
        if saving is None:
            self.saved = extra["step"]
            self._prune()
        else:
            self._unfinished = _Unfinished(saving, extra["step"])

    def has_news(self) -> bool:
        """Whether a background save has ended on this rank, so that `settle` would not wait for long."""
        return self._unfinished is not None and self._unfinished.saving.done()

    def settle(self) -> bool:
        """Wait for the background save, if there is one. Returns False, with a warning, if it could not be written."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished is None:
            return True
        try:
            unfinished.saving.wait()
        except EquishardError as error:
            if not _is_write_error(error.__cause__):
                raise
            warnings.warn(f"Step {unfinished.step} was not saved. {error.__cause__}", stacklevel=1)
            self.engine.on_rank_zero(self.folder.remove_leftovers)
            return False
        self.saved = unfinished.step
        if unfinished.good:
            self.good = unfinished.step
        self._prune()
        return True

    def close(self) -> None:
        """On this rank alone, when an error ends the run: a save under way is still worth finishing."""
        if self._unfinished is not None:
            try:
                self._unfinished.saving.wait()
            except EquishardError as error:
                warnings.warn(str(error), stacklevel=1)

    def save_or_rescue(self, extra: dict[str, Any], patience: float, background: bool) -> None:
        """`save`. If that fails, save to the temporary folder and raise; if that fails too, try again for a while."""
        deadline, told = time.monotonic() + min(patience, MAX_WAIT), False
        while True:
            try:
                return self.save(extra, background)
            except EquishardError as error:
                if not _is_write_error(error):
                    raise
                failure = error
            if rescued := self._rescue(extra):
                raise EquishardError(
                    f"{failure} Step {extra['step']} is saved in {rescued} instead. Write its weights elsewhere with "
                    f"`{_export_command(rescued)}`, or free space and continue with: "
                    f"{self.folder.resume_command('--resume-from', rescued)}"
                )
            may_wait = any(text in str(failure) for text in _NO_ROOM) and time.monotonic() < deadline
            if not all(self.engine.gather(may_wait and not self.engine.stop.number)):
                earlier = f"step {self.saved}" if self.saved else "the first step"
                raise EquishardError(
                    f"{failure} Free space, and continue from {earlier} with: {self.folder.resume_command()}"
                )
            if not told and not self.engine.rank:
                report.print_message(
                    f"{failure} The weights are kept in memory. Free space in {self.folder.path} within "
                    f"{min(patience, MAX_WAIT):g} s, and they will be saved."
                )
            told = True
            time.sleep(min(_RETRY, patience))

    def confirm(self) -> None:
        """Training has gone on well since the newest checkpoint, so it can replace older ones."""
        if self._unfinished is not None:
            self._unfinished.good = True
        elif self.good != self.saved:
            self.good = self.saved
            self._prune()

    def export(self, checkpoint: Path) -> None:
        """Write the model's folder from a checkpoint, which stays whatever happens."""
        try:
            tokenizer = self._keep_tokenizer(self.folder)
            self.engine.on_rank_zero(lambda: self._export(checkpoint, tokenizer))
        except EquishardError as error:
            raise EquishardError(
                f"{error} The weights are safe in {checkpoint}. Write them elsewhere with "
                f"`{_export_command(checkpoint)}`, or free space and finish with: "
                f"{self.folder.resume_command(*(() if self.saved else ('--resume-from', checkpoint)))}"
            ) from error

    def _export(self, checkpoint: Path, tokenizer: str) -> None:
        folder, contents = self.folder, read_checkpoint(checkpoint, optimizers=False)
        contents.model.source = tokenizer
        if contents.model.adapter and not self._builtin:  # the base may have moved since that checkpoint
            contents.model.adapter["config"]["base_model_name_or_path"] = source_name(self.source.name)
        try:
            export_folder(folder.model if folder.model.exists() else folder.draft, contents)
            if not folder.model.exists():  # so that there is never a part of a model under that name
                with reporting(f"export to {folder.model}"):
                    folder.draft.rename(folder.model)
                sync_folder(folder.path)
        except EquishardError as error:
            raise EquishardError(str(error).replace(str(folder.draft), str(folder.model))) from error
        finally:
            folder.remove_leftovers()
        for shards in folder.model.glob(".shards-*"):  # from an export of version 0.1 that was killed
            shutil.rmtree(shards, ignore_errors=True)

    def _write(self, folder: RunFolder, extra: dict[str, Any], background: bool = False) -> Saving | None:
        self.engine.process.set_tokenizer_source(self.engine.model, self._keep_tokenizer(folder))
        folder.sync_metrics()
        extra = extra | {"good": self.good, "plain_template": self.source.encoder.has_plain_template}
        path = folder.checkpoint(extra["step"])
        return self.engine.save(path, extra, not extra.get("weights_only"), self.frozen, background)

    def _rescue(self, extra: dict[str, Any]) -> Path | None:
        """Save to the system's temporary folder, which is often on another disk. Machines do not share theirs."""
        if len(set(self.engine.gather(socket.gethostname()))) > 1:
            return None

        def make() -> str:
            with reporting("create a temporary folder"):
                return tempfile.mkdtemp(prefix=self.rescue_prefix)

        folder = None
        try:
            folder = RunFolder(Path(self.engine.on_rank_zero(make)))
            self._write(folder, extra)
        except EquishardError:
            if folder:
                self.engine.on_rank_zero(lambda: shutil.rmtree(folder.path, ignore_errors=True))
            return None
        return folder.checkpoint(extra["step"])

    def _keep_tokenizer(self, folder: RunFolder) -> str:
        """Returns where exports find the tokenizer: in `folder`, if it differs from the model's."""
        encoder = self.source.encoder
        plain = self.engine.gather(encoder.has_plain_template)[0]  # ranks read ahead at their own pace
        if encoder.fold or (self.source.own_tokenizer and not self._builtin and not plain):
            return source_name(self.source.name)
        if self._tokenizer_saved != (folder.path, plain):
            self.engine.on_rank_zero(lambda: folder.save_tokenizer(encoder.tokenizer))
            self._tokenizer_saved = folder.path, plain
        return str(folder.tokenizer.resolve())

    def _prune(self) -> None:
        def prune() -> None:
            older = self.folder.saved_steps()[: -self.options.keep]
            protected = self.options.keep_through or 0
            if self.good:  # until then, it is not known which of them is the last good one
                self.folder.remove_checkpoints([step for step in older if protected < step != self.good])

        self.engine.on_rank_zero(prune)


def _is_write_error(error: BaseException | None) -> bool:
    """As `reporting` words it. After any other failure the ranks may be out of step, and cannot save."""
    return str(error).startswith(("Cannot write", "Cannot commit"))


def _export_command(checkpoint: Path) -> str:
    return shlex.join(["equishard", "export", str(checkpoint), "DIR"])
