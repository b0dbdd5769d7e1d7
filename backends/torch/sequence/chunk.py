"""FPDT's chunks as a cut: the other pieces run earlier or later in the same sweep."""

import weakref
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from equishard.backends.torch.parts import AnyPart
from equishard.backends.torch.parts.turns import Coupled, InTurns, Waiting
from equishard.backends.torch.sequence.meetings import AttentionMeeting, GatherMeeting, Meeting, as_intervals
from equishard.backends.torch.sequence.peers import ATTENTION_RULES, Attention, SequenceRanks
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.randomness import draw_seed
from equishard.errors import EquishardError

NEEDS_ALL = "needs all tokens"
"""How the reason ends if an operation has crossed the chunks."""


class Sweeps(Protocol):
    """What the chunks of one call of a block share. See `sweeps.py`."""

    ranks: SequenceRanks
    store: Store
    meetings: list[Meeting]
    count: int
    tracks: bool
    rerunning: bool
    gives_again: bool


class Chunk(InTurns):
    """The sequence ranks, while each runs one chunk up to the meeting `stop`.

    Attributes:
        in_forward: False once the block's code has returned. What crosses the cut then is a gradient.
        given: the inputs of the meeting at which it has stopped.
        made: its parts.
    """

    by_tokens = True
    rules = ATTENTION_RULES

    def __init__(self, sweeps: Sweeps, number: int, stop: int) -> None:
        super().__init__(sweeps.ranks.world, sweeps.count, number)
        self.sweeps = weakref.proxy(sweeps)
        self.stop = stop
        self.in_forward = True
        self.in_backward = False
        self.given: list[Tensor] | None = None
        self.made: list[weakref.ref[Tensor]] = []
        self._met = 0
        self._packing_hook = torch_compat.packing_hook()

    def __eq__(self, other: object) -> bool:
        return other is self

    def __hash__(self) -> int:
        return id(self)

    def note_made(self, part: Tensor) -> None:
        if not self.number and self.in_forward:
            self.made.append(weakref.ref(part))

    def add_up(self, term: Tensor, operation: str) -> Tensor:
        self._require_backward(operation)
        return super().add_up(term, operation)

    def join(self, piece: Tensor, dim: int, sizes: tuple[int, ...], operation: str) -> Tensor:
        self._require_backward(operation)
        return self.join_gradient(piece, dim, sizes, operation)

    def exchange(self, number: int, operation: str) -> NoReturn:
        self.require_ranks(operation)

    def require_ranks(self, operation: str) -> NoReturn:
        if self.in_forward and not self.sweeps.rerunning:
            raise Coupled(f"{operation} {NEEDS_ALL}")
        raise EquishardError(
            f"{operation} needs all tokens of a tensor that holds one of FPDT's chunks, after its block's forward. "
            "Keep such a tensor as an attribute of a module, or take it with a forward hook, or use fpdt=None."
        )

    def attend(self, call: Attention) -> Tensor | None:
        sweeps = self.sweeps
        seed = draw_seed() if call.dropout_p else 0
        if self._met < len(sweeps.meetings):
            return self._meet_at(call) if isinstance(sweeps.meetings[self._met], AttentionMeeting) else None
        if (seen := as_intervals(call)) is None:
            return None
        sweeps.meetings.append(AttentionMeeting(call, seen, sweeps.store, self._met, seed, sweeps.ranks.fused))
        return self._meet_at(call)

    def for_product(self, part: AnyPart) -> Tensor | None:
        if part.cut.repeats > 1:
            return None
        if self._met == len(self.sweeps.meetings):
            self.sweeps.meetings.append(GatherMeeting(part, self.sweeps.store, self._met))
        return self._meet_at(part)

    def _meet_at(self, operands: Any) -> Tensor:
        sweeps = self.sweeps
        has_own_hooks = torch_compat.packing_hook() is not self._packing_hook
        if not self.in_forward or (sweeps.tracks and (has_own_hooks or torch_compat.in_autograd_function())):
            self.require_ranks("attention inside a checkpoint or an autograd function")
        meeting = sweeps.meetings[self._met]
        self._met += 1
        if self._met > self.stop:
            self.given = meeting.inputs(self, operands)
            raise Waiting
        if sweeps.gives_again:
            with torch.no_grad():
                meeting.give(self, meeting.inputs(self, operands))
        return meeting.result(self, operands)

    def _require_backward(self, operation: str) -> None:
        if not self.in_backward:
            self.require_ranks(operation)

    def _meet(self, operation: str, shape: object, dtype: torch.dtype) -> None:
        """All ranks run the same chunks."""
