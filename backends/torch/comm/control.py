"""Keeps the ranks' collectives in one order, whatever path each takes through the model.

Before a ZeRO collective, every rank says over the host what it needs next, in a message of a few bytes. That is a
round. All ranks then do all that anyone asked for, in sorted order. A rank that skips a block, or has finished its
pass, so serves the others with its shard or with zeros, and a gather of one block can never pair with one of another.

A pass that repeats needs one round. Each rank offers the requests that it made last time, and if all offer the same,
all run that order to its end. A rank that needs something else after all first serves the rest of the order.
"""

import hashlib
import time
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Sequence
from typing import Protocol

import torch

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.messages import Runs, Wire, by_rank
from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError

_TAG = 1  # data travels under tag 0
_WORD = "equishard/ended"

Request = tuple[int, str, int]
"""The server's number, the action, and the index of what it acts on."""


class OutOfStep(EquishardError):
    """The ranks have reached different calls. All of them raise it, and can go on talking."""


class InsideStage(EquishardError):
    """Code in a stage of a pipeline needs the other stages, which may be waiting for it."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} needs the other stages of a pipeline, but was reached while a stage runs. Move it out of the "
            "model's forward: into the loss, or before the call."
        )


class Server(Protocol):
    def serve(self, action: str, index: int, asked: bool) -> None: ...


Servers = weakref.WeakValueDictionary[int, Server]
"""By number. All scopes of a run share them."""


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


def digest(value: object) -> str:
    """Sixteen characters that stand for `value` in a message."""
    return hashlib.blake2b(repr(value).encode(), digest_size=8).hexdigest()


def leave_word(message: str) -> str:
    """Say why the run must end, for the ranks that will stall. Returns the first such message of any rank."""
    try:
        return torch_compat.default_store().compare_set(_WORD, "", message).decode()
    except RuntimeError:  # the rank that held the store is gone
        return message


class Orders:
    """This rank's requests in each kind of pass. A pass is cut into stretches wherever the ranks meet."""

    def __init__(self) -> None:
        self._last: dict[Hashable, tuple[list[Request], bool]] = {}  # with whether it is likely to repeat
        self._stretch: tuple[Hashable, int] | None = None
        self._made: list[Request] = []

    def begin(self, kind: Hashable | None) -> None:
        """None for a pass whose order is unknown, and between passes."""
        self.cut()
        self._stretch = None if kind is None else (kind, 0)

    def cut(self) -> None:
        if self._stretch is not None:
            if self._made:
                before = self._last.get(self._stretch)
                self._last[self._stretch] = self._made, before is None or before[0] == self._made
            self._stretch, self._made = (self._stretch[0], self._stretch[1] + 1), []

    def note(self, request: Request) -> list[Request]:
        """Returns the requests that should follow, if this one starts a stretch that is likely to repeat."""
        if self._stretch is None:
            return []
        self._made.append(request)
        order, repeats = self._last.get(self._stretch, ([], False))
        return order[1:] if repeats and len(self._made) == 1 and order[0] == request else []


class Control:
    """Control messages among the ranks of `group`, whose numbers in the whole run are `ranks`.

    Attributes:
        rounds: how many this rank has taken part in.
        patience: if set, the seconds for which a round waits, instead of the plan's timeout.
        in_stage: True while this rank runs a stage of a pipeline, and some of these ranks are in other stages.
        ended: if set, why the ranks can no longer work together.
    """

    def __init__(self, group: Group, ranks: Sequence[int], timeout: float, servers: Servers) -> None:
        self.group, self.ranks, self.timeout, self.rounds, self._servers = group, ranks, timeout, 0, servers
        self.patience: float | None = None
        self.ended: str | None = None
        self.in_stage = False
        self._count = 0
        self._failure: str | None = None
        self._talks = group.talks
        self._orders, self._agreed = Orders(), deque[Request]()

    def register(self, server: Server) -> int:
        """A number for `server` that is the same on every rank. Collective."""
        self._count = max(self.group.exchange(max([self._count, *self._servers]))) + 1
        self._servers[self._count] = server
        return self._count

    def begin_pass(self, kind: Hashable | None) -> None:
        """Passes of one `kind` are expected to make the same requests. `settle` ends a pass."""
        self._orders.begin(kind)

    def forget_orders(self) -> None:
        """Call between passes, if the next ones will make other requests than the last."""
        self._orders = Orders()

    def request(self, server: int, action: str, index: int, operation: str) -> None:
        """Have every rank do `action`. `operation` names it in errors."""
        own = server, action, index
        expected = self._orders.note(own)
        if self._agreed and self._agreed[0] == own:
            self._serve(self._agreed.popleft(), asked=True)
        elif not self._talks:
            self._serve(own, asked=True)
        elif len(self._round(f"do {server} {action} {index} {digest(expected)}", operation)) == 1:
            self._agreed.extend(expected)

    def settle(self, operation: str, note: str = "") -> list[str]:
        """Serve until no rank asks for anything, so that the caller's own collectives are safe.

        Returns each rank's `note`, or nothing if some ranks are waiting in `meet`.
        """
        self._orders.begin(None)
        while True:
            messages = self._round(f"settle {note}", operation)
            if not any(message.startswith(("do ", "wait")) for message, _ in messages):
                break
        settled = all(message.startswith("settle") for message, _ in messages)
        return by_rank((message[len("settle ") :], count) for message, count in messages) if settled else []

    def meet(self, operation: str, note: str = "") -> list[str]:
        """Serve until every rank has reached `operation`, and return each rank's `note`.

        Every collective call of the interface starts with it.
        """
        self._orders.cut()
        place = f"meet {digest(operation)}"
        while True:
            messages = self._round(f"{place} {note}", operation)
            if all(message.startswith("meet ") for message, _ in messages):
                break
        if not all(message.startswith(place) for message, _ in messages):
            reached = self.group.exchange(operation)
            places = [
                f"{name_ranks(rank for rank, other in zip(self.ranks, reached, strict=True) if other == one)} "
                f"reached {one}"
                for one in dict.fromkeys(reached)
            ]
            raise OutOfStep(
                f"The ranks are out of step: {'; '.join(places)}. "
                "Every rank must make the same calls, with the same number of batches."
            )
        return by_rank((message[len(place) + 1 :], count) for message, count in messages)

    def wait_for(self, peers: Sequence[int], operation: str) -> None:
        """`meet`, for the ranks `peers` alone. The others may be anywhere, but must come to a round."""
        self._orders.cut()
        while True:
            messages = self._round("wait", operation)
            if len(messages) == 1:
                return
            said = dict(zip(self.ranks, by_rank(messages), strict=True))
            if any(said[peer].startswith("meet ") for peer in peers):
                self.meet(operation)  # raises, and names both calls
            if not any(said[peer].startswith("do ") for peer in peers):
                return

    def fail(self, message: str) -> None:
        """Raise `message` here, and on every other rank at its next round."""
        self._failure = message
        self._round("fail", "An error")

    def explain(self, operation: str) -> str:
        """The message for a stalled `operation`. Ranks that got here sign in, so the rest are the absent ones."""
        absent, own = "A rank", self.ranks[self.group.rank]
        try:
            store, deadline = torch_compat.default_store(), time.monotonic() + min(self.timeout, 3)
            if store.check([_WORD]):
                return store.get(_WORD).decode()
            store.set(f"equishard/stalled/{own}", operation)
            missing = list(self.ranks)
            while missing and time.monotonic() < deadline:
                time.sleep(0.1)
                missing = [rank for rank in missing if not store.check([f"equishard/stalled/{rank}"])]
            if missing:
                absent = f"Absent: {name_ranks(missing)}. A rank"
        except RuntimeError:
            absent = "Absent: rank 0, or its launcher, which held the rendezvous. A rank"
        return (
            f"{operation} did not finish on rank {own}. {absent} has died, has run out of batches, or did "
            f"not make this call within {self.timeout:g} s. If it is only slow, raise Plan.timeout."
        )

    def _round(self, own: str, operation: str) -> Runs:
        if self.ended is not None:
            raise EquishardError(self.ended)
        if self.in_stage:
            raise InsideStage("Another sharded model")
        while self._agreed:
            self._serve(self._agreed.popleft(), asked=False)
        messages = self._share(own, operation) if self._talks else [(own, len(self.ranks))]
        if any(message == "fail" for message, _ in messages):
            failure, self._failure = self._failure, None
            self.forget_orders()
            raise EquishardError(next(filter(None, self.group.exchange(failure))))
        wanted = [tuple(message.split()[1:4]) for message, _ in messages if message.startswith("do ")]
        for server, action, index in sorted(set(wanted)):
            self._serve((int(server), action, int(index)), asked=own.startswith(f"do {server} {action} {index} "))
        return messages

    def _serve(self, request: Request, asked: bool) -> None:
        server, action, index = request
        with torch.inference_mode(False), torch.no_grad():
            self._servers[server].serve(action, index, asked)

    @torch.compiler.disable
    def _share(self, own: str, operation: str) -> Runs:
        self.rounds += 1
        try:
            return Wire(self.group.host, _TAG, self.patience or self.timeout).share(own)
        except RuntimeError as error:
            raise EquishardError(self.explain(operation)) from error
