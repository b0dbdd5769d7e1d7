"""Every rank has all buffers. When a stage changes one, such as a running mean, the other stages get a copy."""

import contextlib
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from equishard.backends.torch.checks import own_code
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.utils import torch_compat


def saved_buffers_of(module: nn.Module) -> list[Tensor]:
    """Its own, without those that a state dict leaves out."""
    buffers = torch_compat.own_buffers(module).items()
    return [buffer for key, buffer in buffers if buffer is not None and torch_compat.is_persistent(module, key)]


class Buffers:
    """`runs` has, for each module inside a block, the pipeline rank that runs it."""

    def __init__(self, model: nn.Module, runs: Mapping[nn.Module, int], ranks: Group) -> None:
        self.modules, self.ranks = list(filter(saved_buffers_of, model.modules())), ranks
        stateful = (module for module in runs if type(module).get_extra_state is not nn.Module.get_extra_state)
        self._with_extra_state = [(module, runs[module]) for module in stateful]

    @contextlib.contextmanager
    def sharing_changes(self) -> Iterator[None]:
        """Collective. All of a module's buffers travel if one has changed: batch norm changes some unseen."""
        before = list(map(_Snapshot, self.modules))
        yield
        changed = [index for index, snapshot in enumerate(before) if snapshot.has_changed()]
        said = self.ranks.exchange(changed) if self.modules else []
        for index in sorted({index for indices in said for index in indices}):
            source = next(rank for rank, indices in enumerate(said) if index in indices)
            for buffer in filter(Tensor.numel, saved_buffers_of(self.modules[index])):
                values = buffer.detach().contiguous()
                self.ranks.uncounted().broadcast(values, source).wait()
                buffer.data.copy_(values)
        if self._with_extra_state:
            self._share_extra_state()

    def _share_extra_state(self) -> None:
        states = list(self.ranks.exchange_tensors([module.get_extra_state() for module, _ in self._with_extra_state]))
        for index, (module, source) in enumerate(self._with_extra_state):
            if source != self.ranks.rank:
                module.set_extra_state(states[source][index])


class _Snapshot:
    """Of one module's buffers. The user's code may edit them through `.data`, which only their values show."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.buffers = saved_buffers_of(module)
        self.versions = torch_compat.versions(self.buffers)
        self.values = None if own_code.is_library_module(module) else [buffer.clone() for buffer in self.buffers]

    def has_changed(self) -> bool:
        now = saved_buffers_of(self.module)
        if list(map(id, now)) != list(map(id, self.buffers)) or torch_compat.versions(now) != self.versions:
            return True
        return self.values is not None and not all(map(Tensor.equal, now, self.values))
