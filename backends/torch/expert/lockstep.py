"""Keeps the ranks in step for the experts' exchanges, in which no rank can stand in for another.

A rank that took another path would wait for ever, or pair its rows with another layer's. So the ranks meet before an
exchange. If all run library code alone, they take the same path from there on, and one meeting serves the whole pass.
"""

import functools
from collections.abc import Callable

from torch import nn

from equishard.backends.torch.checks import hooks
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils import hf_compat


class Lockstep:
    def __init__(self, model: nn.Module, world: World) -> None:
        self.model = model
        self.world = world
        self._is_stock = hf_compat.is_stock(model) and not any(
            getattr(module, "layerdrop", 0) for module in model.modules()
        )
        self._forward: int | None = None  # the pass whose forward exchanges need no more meetings
        self._all_large = False
        self._backward: tuple[int, int] | None = None  # likewise a backward pass, and the forward that it is of

    def meet(self, layer: str, is_large: bool) -> tuple[bool, Callable[[], None]]:
        """Call before a layer's exchange.

        Returns whether all ranks run library code on many tokens, and what to call before that exchange's backward.
        """
        now = self.world.passes
        if self._forward != now:
            is_plain = self._is_stock and not hooks.has_users_hook_anywhere(self.model)
            note = ("large" if is_large else "small") if is_plain else "own code"
            notes = set(self.world.control.meet(f"the experts of {layer}", note))
            self._forward = None if "own code" in notes else now
            self._all_large = notes == {"large"}
        return self._all_large, functools.partial(self._meet_in_backward, layer, self._forward)

    def _meet_in_backward(self, layer: str, forward: int | None) -> None:
        if forward is None or self._backward != (self.world.passes, forward):
            self.world.control.meet(f"the backward of {layer}")
            self._backward = None if forward is None else (self.world.passes, forward)
