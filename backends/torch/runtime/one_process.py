"""For a loss that gathers from all ranks whenever torch.distributed is up, as contrastive losses do.

Under a trainer every rank has the global batch already, so such a loss would see each row once for each rank. When a
step has used the default process group, it runs again, and from then on torch.distributed shows it one process.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts.part import OwnCollective
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.randomness import Generators, PythonGenerators
from equishard.errors import EquishardError

_REFUSAL = (
    "This step calls torch.distributed's collectives itself, {why}. Every rank already has the global batch and its "
    "results, so that would count each row several times. Turn its gathering off."
)


class OneProcess:
    """For one model.

    Attributes:
        needed: True once a step has used the default group.
        modules: the model, and any others in which the step's code may keep the number of ranks.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self.world = world
        self.needed = False
        self.modules = [model]
        self._group = dist.group.WORLD if world.all.size > 1 and not world.all.fake else None
        self._buffers = [
            buffer
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if torch_compat.is_persistent(module, name)
        ]

    def run(self, step: Callable[[], Any], undo: Callable[[], bool] = lambda: True) -> Any:
        """`step()`. Before a second run, `undo` takes back what else the first has done, and says whether it could."""
        if self._group is None:
            return step()
        started = torch_compat.collectives_started(self._group)
        if self.needed:
            with self.shown():
                result = step()
            if torch_compat.collectives_started(self._group) != started:
                raise EquishardError(_REFUSAL.format(why="in a process group that it has kept"))
            return result
        generators = Generators(self.world.device), PythonGenerators()
        buffers = [buffer.clone() for buffer in self._buffers]
        try:
            result = step()
        except Exception as error:  # rows that come several times may well break the step
            if not (isinstance(error, OwnCollective) or self._has_gathered(started)):
                raise
        else:
            if not self._has_gathered(started):
                return result
        if not undo():
            raise EquishardError(_REFUSAL.format(why="and has done too much by then to be run again"))
        self.needed = True
        for generator in generators:
            generator.put_back()
        for buffer, before in zip(self._buffers, buffers, strict=True):
            buffer.data.copy_(before)
        return self.run(step)

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """Around a step and around its backward."""
        if not self.needed or dist.group.WORLD is not self._group:
            yield
            return
        with temporarily(list(self._kept_ranks())), torch_compat.as_default_group(self.world.process_groups.lone_group):
            yield

    def _has_gathered(self, started: int) -> bool:
        """Unless an inner run has dealt with that."""
        return not self.needed and torch_compat.collectives_started(self._group) != started

    def _kept_ranks(self) -> Iterable[tuple[nn.Module, str, int]]:
        for module in (inner for outer in self.modules for inner in outer.modules()):
            if vars(module).get("world_size") == self.world.process_groups.size:
                yield module, "world_size", 1
                yield from ((module, name, 0) for name in ("rank", "process_rank") if name in vars(module))
