"""Divides a recurrent layer over the sequence ranks. Each runs some of its heads on all tokens of a chunk."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.tensor.stacked import MixerSplit
from equishard.backends.torch.utils.patches import temporarily


class MixerHeads:
    """The module keeps its whole weights. The gradients of a rank's slices are its terms of theirs."""

    def __init__(self, split: MixerSplit, group: Group) -> None:
        self.split = split
        self.group = group

    @staticmethod
    def of(module: nn.Module, group: Group) -> "MixerHeads | None":
        """None if its layout is unknown, it has fewer heads than ranks, or one of its layers has an adapter."""
        split = MixerSplit.of(module, group.size) if group.size > 1 else None
        if split is None or split.obstacle:
            return None
        parts = [getattr(module, name) for name in split.layout.parts]
        is_plain = all(isinstance(part, Tensor | nn.Conv1d) or type(part) is nn.Linear for part in parts)
        return MixerHeads(split, group) if is_plain else None

    def own_heads(self) -> AbstractContextManager[None]:
        """Inside, the module has this rank's heads, and its result is this rank's term of the whole one."""
        split, rank = self.split, self.group.rank
        module: Any = split.module
        changes: list[Any] = [(module, name, length) for name, length in split.attributes(rank).items()]
        for name, segments in split.layout.parts.items():
            part = getattr(module, name)
            runs = split.ranges(segments, getattr(part, "out_features", 0))[rank]
            if isinstance(part, Tensor):
                changes.append((module, name, _taken(part, 0, runs)))
            elif name == "out_proj":
                changes.append((part, "weight", _taken(part.weight, 1, runs)))
                changes += [] if part.bias is None else [(part, "bias", part.bias / self.group.size)]
            else:
                changes += [(part, key, _taken(p, 0, runs)) for key, p in part.named_parameters()]
            if isinstance(part, nn.Conv1d):
                changes += [(part, key, sum(map(len, runs))) for key in ("groups", "in_channels", "out_channels")]
        if split.layout.norm == "across" and isinstance(getattr(module, "norm", None), nn.Module):
            changes.append((module.norm, "forward", self._on_all_features(module.norm.forward)))
        return temporarily(changes)

    def _on_all_features(self, norm: Callable[..., Tensor]) -> Callable[..., Tensor]:
        runs = [own[0] for own in self.split.ranges(self.split.layout.parts["out_proj"])]
        own = runs[self.group.rank]

        def forward(*tensors: Tensor) -> Tensor:
            joined = (collectives.all_gather(x, -1, self.group, list(map(len, runs))) for x in tensors)
            return norm(*joined)[..., own.start : own.stop]

        return forward


def _taken(tensor: Tensor, dim: int, runs: Sequence[range]) -> Tensor:
    return torch.cat([tensor.narrow(dim, run.start, len(run)) for run in runs], dim)
