"""The engine's checkpoints: one of ours for each tag, and the file `latest`, which names the last."""

import os
from pathlib import Path
from typing import Any

import torch

from equishard.backends.torch.api import saving
from equishard.backends.torch.api.access import whole_state_dict
from equishard.backends.torch.runtime.state import Sharded
from equishard.errors import EquishardError

_COUNTS = ("global_steps", "global_samples", "skipped_steps")


class Checkpoints:
    module: torch.nn.Module
    optimizer: Any
    lr_scheduler: Any
    global_steps: int
    _state: Sharded

    def save_checkpoint(
        self,
        save_dir: Any,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Every rank calls it. `client_state` holds plain data and tensors."""
        tag, world = f"global_step{self.global_steps}" if tag is None else str(tag), self._state.world
        extra = {name: getattr(self, name) for name in _COUNTS} | {"client_state": client_state or {}}
        extra["lr_scheduler"] = self.lr_scheduler and self.lr_scheduler.state_dict()
        saving.save(Path(save_dir, tag), self.module, self.optimizer, extra, frozen=not exclude_frozen_parameters)
        with world.together():
            if save_latest and world.rank == 0:
                Path(save_dir, ".latest").write_text(tag)
                os.replace(Path(save_dir, ".latest"), Path(save_dir, "latest"))
        return True

    def load_checkpoint(
        self,
        load_dir: Any,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """The checkpoint's folder and its client state, or two Nones if `load_dir` has no `latest`."""
        world, latest = self._state.world, Path(load_dir, "latest")
        world.control.meet("load_checkpoint()")
        with world.together():
            if tag is None and world.rank == 0 and latest.is_file():
                tag = latest.read_text().strip()
            if any(Path(load_dir, str(tag)).glob("*_model_states.pt")):
                raise EquishardError(
                    f"DeepSpeed itself wrote {Path(load_dir, str(tag))}. Turn its weights into a model with "
                    f"`equishard export {load_dir} OUT`, and start from that."
                )
        if (tag := world.all.from_rank(0, None if tag is None else str(tag))) is None:
            return None, None
        folder = os.path.join(load_dir, tag)
        extra = saving.load_beside_gradients(
            folder, self.module, self.optimizer if load_optimizer_states and not load_module_only else None
        )
        counts = {name: extra[name] for name in _COUNTS}
        if not load_module_only:
            vars(self).update(counts)
            if load_lr_scheduler_states and self.lr_scheduler is not None and extra["lr_scheduler"] is not None:
                self.lr_scheduler.load_state_dict(extra["lr_scheduler"])
        return folder, counts | extra["client_state"]

    def save_16bit_model(self, save_dir: Any, save_filename: str = "pytorch_model.bin") -> bool:
        """The model's `state_dict`, in the precision that it computes in. Every rank calls it."""
        state = self._state
        weights = whole_state_dict(state, keep=state.world.rank == 0)
        dtypes = {name: param.dtype for param in state.engine.params.values() for name in param.names}
        with state.world.together():
            if state.world.rank == 0:
                os.makedirs(save_dir, exist_ok=True)
                narrow = {name: tensor.to(dtypes.get(name, tensor.dtype)) for name, tensor in weights.items()}
                torch.save(narrow, os.path.join(save_dir, save_filename))
        return True
