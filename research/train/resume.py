"""Chooses the checkpoint that a resume starts from, and refuses one that does not belong to the run."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from equishard.checkpoint import is_checkpoint, read_checkpoint
from equishard.checkpoint.reader import peek_checkpoint
from equishard.errors import EquishardError
from equishard.research.data import Position
from equishard.research.train.engine import Engine
from equishard.research.train.folder import RunFolder
from equishard.research.train.job import MAY_CHANGE, MAY_CHANGE_ON_REWIND, Recipe, SavedRun, flag, show
from equishard.research.train.scratch import find_rescued


@dataclass(frozen=True)
class Resumed:
    """A checkpoint, before its tensors are read.

    Attributes:
        extra: what `Run` saved with it. Version 0.1 saved only "step" and "position".
        config: the model's config, as kept for export.
        has_frozen: whether it holds the frozen weights too.
    """

    path: Path
    extra: Mapping[str, Any]
    config: Mapping[str, Any] | None
    has_frozen: bool

    @property
    def step(self) -> int:
        return self.extra["step"]

    @property
    def position(self) -> Position:
        return Position(**self.extra["position"])

    @property
    def has_optimizer(self) -> bool:
        return not self.extra.get("weights_only")


def find_checkpoint(engine: Engine, folder: RunFolder, saved: SavedRun, wish: int | Path | None) -> Resumed | None:
    """The checkpoint that `wish` names, by default the newest. None to start from the first step."""
    if not (found := engine.on_rank_zero(lambda: _describe(folder, saved, wish))):
        return None
    resumed = Resumed(Path(found.pop("path")), **found)
    _check_recipe(folder, saved, resumed)
    return resumed


def load_checkpoint(engine: Engine, folder: RunFolder, resumed: Resumed) -> None:
    try:
        engine.load(resumed.path, resumed.has_optimizer)
    except EquishardError as error:
        advice = engine.on_rank_zero(lambda: earlier_checkpoint(folder, resumed.step))
        raise EquishardError(f"{error} {advice}") from error


def earlier_checkpoint(folder: RunFolder, before: int) -> str:
    """Advice that names the newest checkpoint before a step that passes every check."""
    for step in reversed([step for step in folder.saved_steps() if step < before]):
        try:
            read_checkpoint(folder.checkpoint(step))
        except EquishardError:
            continue
        return f"To go on from step {step}, add --resume-from {step}."
    return "No earlier checkpoint is whole. To start again from the first step, add --resume-from 0."


def _describe(folder: RunFolder, saved: SavedRun, wish: int | Path | None) -> dict[str, Any] | None:
    steps = folder.saved_steps()
    if wish is None and (rescued := find_rescued(saved.record)):
        wish = rescued
    if wish is None and not steps and folder.model.exists():
        raise EquishardError(_finished(folder, saved))
    if wish == 0 or (wish is None and not steps):
        return None
    if isinstance(wish, int) and wish not in steps:
        raise EquishardError(
            f"{folder.path} has no checkpoint of step {wish}. Choose from: {', '.join(map(str, [0, *steps][-20:]))}."
        )
    step = steps[-1] if wish is None else wish if isinstance(wish, int) else None
    path = folder.checkpoint(step) if step else Path(str(wish))
    try:
        contents = peek_checkpoint(path)
        try:
            found, _ = contents.extra["step"], Position(**contents.extra["position"])
        except (LookupError, TypeError):
            raise EquishardError(f"{path} was not saved by `equishard train`, or its manifest was altered.") from None
        if not isinstance(found, int) or found != (step or found):
            raise EquishardError(f"{path} holds step {found}. Undo the renaming, or the change to its manifest.")
    except EquishardError as error:
        raise EquishardError(f"{error} {earlier_checkpoint(folder, step or max(steps, default=0) + 1)}") from error
    own = folder.checkpoint(found)
    return {
        "path": str(own if own.resolve() == path.resolve() else path),
        "extra": contents.extra,
        "config": contents.model.config,
        "has_frozen": not contents.omitted,
    }


def _finished(folder: RunFolder, saved: SavedRun) -> str:
    """Why a run with a model folder and no checkpoint cannot be resumed, and what can be done instead."""
    model = shlex.quote(str(folder.model))
    if not any(folder.model.glob("*.safetensors")):  # version 0.1 exported in place, from shards in a hidden folder
        if shards := next(filter(is_checkpoint, folder.model.glob(".shards-*")), None):
            command = f"equishard export {shlex.quote(str(shards))} {model}"
            return f"The export of the run in {folder.path} did not finish. Finish it with: {command}"
        return f"{folder.model} holds no weights, and the run has no checkpoint. To run it again, add --resume-from 0."
    folder.remove_leftovers()  # a run that was killed after its export leaves a part of the weights
    start = "Start a new one" if saved.recipe.lora else f"Start a new one from its weights with --model {model}"
    return f"The run in {folder.path} finished without checkpoints. {start}, and add --save-every."


def _check_recipe(folder: RunFolder, saved: SavedRun, resumed: Resumed) -> None:
    """Refuse a run.json that was edited, and another run's checkpoint."""
    if "recipe" not in resumed.extra:
        return
    expected, found = Recipe.from_dict(resumed.extra["recipe"]).settings(), saved.recipe.settings()
    for launch in saved.record.get("launches", [])[-1:]:  # they may have changed since that checkpoint
        expected |= {name: launch[name] for name in MAY_CHANGE_ON_REWIND if name in launch}
    for name in dict.fromkeys((*expected, *found)):
        if name not in MAY_CHANGE and expected.get(name) != found.get(name):
            raise EquishardError(
                f"{resumed.path} was trained with {flag(name)} {show(expected.get(name))}, but {folder.record} says "
                f"{show(found.get(name))}. Undo the change to that file, or use this run's own checkpoint."
            )
