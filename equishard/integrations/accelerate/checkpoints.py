"""`save_state` and `load_state`. The folder holds one of our checkpoints for each sharded module."""

import functools
import os
import re
import shutil
from collections import UserDict
from pathlib import Path
from typing import Any

from torch import nn

from equishard.backends.torch.api import saving
from equishard.backends.torch.checkpoint.transfer import readable
from equishard.backends.torch.runtime.state import Sharded
from equishard.checkpoint.contents import MANIFEST
from equishard.errors import EquishardError
from equishard.integrations import ranks
from equishard.integrations.accelerate.process import OneProcessAccelerator


class Checkpoints(OneProcessAccelerator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._states: list[Sharded] = []
        self._server = self.ranks.control.register(self)
        self._asked: list[Any] | None = None

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **_: Any) -> str:
        """All ranks may call it, or one alone, while the others go on to their next batch."""
        if not self._states:
            raise EquishardError("There is no state to save yet. Call prepare() with the model first.")
        naming = self.project_configuration
        if naming.automatic_checkpoint_naming:
            output_dir = self._numbered() / f"checkpoint_{naming.iteration}"
        alone = ranks.saves_alone(self.ranks)
        os.makedirs(output_dir, exist_ok=True)
        weights = [_Weights(model) for model in self._models]
        for hook in self._save_model_state_pre_hook.values():
            hook(self._models, weights, os.fspath(output_dir))
        # A hook that has taken the weights has written what it wants of them, so the frozen ones are left out.
        self._asked = [os.path.abspath(output_dir), bool(weights)]
        if alone:
            self.ranks.control.request(self._server, "save", 0, "save_state()")
        else:
            self.ranks.control.meet("save_state()")
            self.serve("save", 0, asked=True)
        return os.fspath(output_dir)

    def serve(self, action: str, index: int, asked: bool) -> None:
        folder, frozen = next(filter(None, self.ranks.all.exchange(self._asked if asked else None)))
        extra = {
            "step": self.step,
            "schedulers": [scheduler.saved() for scheduler in self._schedulers],
            "objects": [thing.state_dict() for thing in self._custom_objects],
            "loaders": [loader.state_dict() for loader in self._dataloaders if loader.use_stateful_dataloader],
        }
        for number, state in reversed(list(enumerate(self._states))):  # the first marks the folder as whole
            own = None if number else extra
            saving.save(_place(folder, number), state.model, self._optimizers_of(state), own, frozen=frozen)
        naming = self.project_configuration
        with self.ranks.together():
            if naming.automatic_checkpoint_naming and naming.total_limit and self.is_main_process:
                for old in self._numbered_folders()[: -naming.total_limit]:
                    shutil.rmtree(old)
        naming.iteration += 1

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """It also reads a folder that plain accelerate has written."""
        if input_dir is None and self.project_configuration.automatic_checkpoint_naming:
            whole = [folder for folder in self._numbered_folders() if _is_whole(folder)]
            input_dir = self.ranks.all.from_rank(0, str(whole[-1]) if whole else None)
        if input_dir is None:
            raise EquishardError("load_state() has found no checkpoint. Pass its folder.")
        with readable(os.path.expanduser(input_dir), self.ranks) as folder:
            if any(Path(folder).glob("equishard*")):
                self._load(folder)
            else:
                super().load_state(folder, *args, **kwargs)
        ranks.share_generators(self.ranks)

    def _load(self, folder: Any) -> None:
        models = list(self._models)
        for hook in self._load_model_state_pre_hook.values():
            hook(models, os.fspath(folder))
        extra, *_ = [
            saving.load_beside_gradients(_place(folder, number), state.model, self._optimizers_of(state))
            for number, state in enumerate(self._states)
        ]
        loaders = [loader for loader in self._dataloaders if loader.use_stateful_dataloader]
        for name, things in ("schedulers", self._schedulers), ("objects", self._custom_objects), ("loaders", loaders):
            if len(things) != len(extra[name]):
                raise EquishardError(
                    f"{folder} holds the state of {len(extra[name])} {name}, and the accelerator has {len(things)}. "
                    "Prepare and register the same as the run that saved it."
                )
            for thing, saved in zip(things, extra[name], strict=True):
                (thing.restore if name == "schedulers" else thing.load_state_dict)(saved)
        self.step = extra["step"]

    def _optimizers_of(self, state: Sharded) -> list[Any]:
        return [one.optimizer for one in self._optimizers if one.optimizer.engine is state.engine]

    def _numbered(self) -> Path:
        return Path(self.project_dir, "checkpoints")

    def _numbered_folders(self) -> list[Path]:
        found = [path for path in self._numbered().glob("*") if re.fullmatch(r"checkpoint_\d+", path.name)]
        return sorted(found, key=lambda path: int(path.name.removeprefix("checkpoint_")))


def _place(folder: Any, number: int) -> Path:
    return Path(folder, f"equishard_{number}" if number else "equishard")


def _is_whole(folder: Path) -> bool:
    return (_place(folder, 0) / MANIFEST).is_file() or any(folder.glob("random_states_*"))


class _Weights(UserDict[str, Any]):
    """A model's `state_dict` for a hook. Most hooks never read it."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @functools.cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self.model.state_dict()
