"""Layouts of the modules that tensor parallelism splits as a whole: stacked experts, and recurrent mixers."""

import importlib.util
import itertools
import math
import operator
from typing import Any, NamedTuple

from torch import Tensor, nn

from equishard import rules
from equishard.backends.torch.quantized.modules import own_weights
from equishard.layout import split

Ranges = tuple[tuple[range, ...], ...]


class Experts(NamedTuple):
    """`up` is [experts, (2 ×) width, hidden] and `down` [experts, hidden, width], or both `transposed`."""

    up: Tensor
    down: Tensor
    up_bias: Tensor | None
    down_bias: Tensor | None
    transposed: bool
    halves: int  # 2 where gate and up are fused
    interleaved: bool

    @staticmethod
    def of(module: Any) -> "Experts | None":
        own = own_weights(module)
        name = "gate_up_proj" if "gate_up_proj" in own else "up_proj"
        up, down, halves = own.pop(name, None), own.pop("down_proj", None), 1 + (name != "up_proj")
        biases = own.pop(f"{name}_bias", None), own.pop("down_proj_bias", None)
        if own or up is None or down is None or not up.ndim == down.ndim == 3:
            return None
        plain = up.shape[1:] == (halves * down.shape[2], down.shape[1])
        transposed = getattr(module, "is_transposed", not plain)
        if not (up.shape[1:] == (down.shape[2], halves * down.shape[1]) if transposed else plain):
            return None
        return Experts(up, down, *biases, transposed, halves, getattr(module, "is_concatenated", True) is False)

    def placements(self, ranks: int) -> list[tuple[Tensor, int, Ranges]]:
        """Each parameter, with the dimension that is split and each rank's indices along it."""
        inputs, outputs = (1, 2) if self.transposed else (2, 1)
        width = self.down.shape[inputs]
        grain = 8 if width % 8 == 0 and width >= 8 * ranks else 1  # grouped matmuls need aligned rows
        parts = (1, self.halves * grain) if self.interleaved else (self.halves, grain)
        up = rules.even_ranges(self.halves * width, ranks, *parts)
        found = [(self.up, outputs, up), (self.down, inputs, rules.even_ranges(width, ranks, 1, grain))]
        return found + ([] if self.up_bias is None else [(self.up_bias, 1, up)])


class MixerSplit:
    """A module of one of the layouts in `rules.MIXERS`.

    The ranks divide its `units`, the fewest heads of any segment.
    """

    def __init__(self, module: nn.Module, layout: rules.Mixer, ranks: int) -> None:
        self.module, self.layout, self.ranks = module, layout, ranks
        segments = {segment for part in layout.parts.values() for segment in part}
        self._lengths = {name: operator.attrgetter(name)(module) for segment in segments for name in segment}
        self.units = min((heads for segment in segments if (heads := self._lengths[segment[0]]) > 1), default=1)

    @staticmethod
    def of(module: nn.Module, ranks: int) -> "MixerSplit | None":
        for layout in rules.MIXERS:
            if all(getattr(module, part, None) is not None for part in layout.parts):
                try:
                    return MixerSplit(module, layout, ranks)
                except AttributeError:
                    continue
        return None

    @property
    def obstacle(self) -> str | None:
        if self.layout.unless and importlib.util.find_spec(self.layout.unless):
            return f"{self.layout.unless}'s fused kernel needs its whole weights"
        return f"it has only {self.units} heads or groups" if self.units < self.ranks else None

    def ranges(self, segments: tuple[rules.Segment, ...], features: int = 0) -> Ranges:
        """Each rank's features. Without `segments`, the `features` are grouped by unit."""
        lengths = [math.prod(self._lengths[name] for name in segment) for segment in segments] or [features]
        shared = [self._lengths[segment[0]] == 1 for segment in segments] or [False]
        starts = [0, *itertools.accumulate(lengths)]
        return tuple(
            tuple(
                range(start, start + length)
                if whole
                else range(start + own.start * length // self.units, start + own.stop * length // self.units)
                for start, length, whole in zip(starts, lengths, shared, strict=False)
            )
            for own in split(self.units, self.ranks)
        )

    def attributes(self, rank: int) -> dict[str, int]:
        return {name: sum(map(len, self.ranges(segments)[rank])) for name, segments in self.layout.attributes.items()}
