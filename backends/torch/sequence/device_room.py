"""How much of a GPU's free memory a forward may spend on keeping activations, rather than computing them again."""

import contextlib
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import nn

from equishard.backends.torch.parts.edges import UNDER_ZERO
from equishard.keeping import SPENDABLE

_WORKING_SETS = 2  # a block's activations, and as much again for their gradients
_TO_BE_SAFE = 2  # the factor on an estimate


class DeviceRoom:
    """For one model.

    Attributes:
        promised: gives the bytes that the model's state will take later, such as gradients and an optimizer's moments.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.promised: Callable[[], int] = lambda: 0
        self._seen: dict[Hashable, float] = {}
        self._kinds: dict[nn.Module, tuple[torch.Size, ...]] = {}

    def spare(self, working: int) -> int:
        """`working` is the bytes of the largest activations that one call of a block holds."""
        if self.device.type != "cuda":  # its memory is the host's
            return 0
        free, total = torch.cuda.mem_get_info(self.device)
        free += torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return max(int(free - (1 - SPENDABLE) * total) - self.promised() - _WORKING_SETS * working, 0)

    def activations(self, block: nn.Module, tokens: int, itemsize: int) -> int:
        """The bytes of the graph of `block`: as seen in a block like it, or else estimated from its matrices."""
        shapes = self._kind(block)
        widths = sum(sum(shape[-2:]) * min(shape[:-2].numel(), 8) for shape in shapes if len(shape) > 1)
        return int(tokens * self._seen.get(shapes, _TO_BE_SAFE * widths * itemsize))

    @contextlib.contextmanager
    def watching(self, block: nn.Module, tokens: int) -> Iterator[None]:
        """Around a call of `block` that keeps its graph."""
        before = self._allocated()
        yield
        if (added := self._allocated() - before) > 0:
            self._seen[self._kind(block)] = max(added / tokens, self._seen.get(self._kind(block), 0))

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self.device) if self.device.type == "cuda" else 0

    def _kind(self, block: nn.Module) -> tuple[torch.Size, ...]:
        if block not in self._kinds:
            self._kinds[block] = tuple(map(local_shape, block.parameters()))
        return self._kinds[block]


def local_shape(parameter: nn.Parameter) -> torch.Size:
    """That of this rank's slice."""
    param = vars(parameter).get(UNDER_ZERO)
    return parameter.shape if param is None else torch.Size(param.local_shape)
