"""Keeps the ranks' collectives in one order, whatever path each takes through the model.

Before a ZeRO collective, every rank says over the host what it needs next, in a message of a few bytes. All ranks
then do all that anyone asked for, in sorted order. A rank that skips a block, or has finished its pass, so serves
the others with its shard or with zeros, and a gather of one block can never pair with a gather of another.
"""

import time
import weakref
from collections.abc import Iterable
from typing import Protocol

import torch
import torch.distributed as dist

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.utils import torch_compat
from equishard.errors import EquishardError

_MESSAGE = 48  # bytes
_TAG = 1  # data travels under tag 0


class Server(Protocol):
    def serve(self, action: str, unit: int, asked: bool) -> None: ...


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}"


class Control:
    def __init__(self, world: Group, timeout: float) -> None:
        self.world, self.timeout = world, timeout
        self._servers: weakref.WeakValueDictionary[int, Server] = weakref.WeakValueDictionary()
        self._count = 0
        self._talks = world.size > 1 and dist.get_backend(world.host) != "fake"

    def register(self, server: Server) -> int:
        """A number for `server` that is the same on every rank."""
        self._count = max(self.world.exchange(self._count)) + 1
        self._servers[self._count] = server
        return self._count

    def request(self, server: int, action: str, unit: int, name: str) -> None:
        """Have every rank do `action` on a unit."""
        self._round(f"do {server} {action} {unit}", f"The {action} of {name}")

    def settle(self, operation: str) -> None:
        """Serve until no rank asks for anything. Ends a pass, so that the caller's own collectives are safe."""
        while any(message.startswith("do ") for message in self._round("settle", operation)):
            pass

    def meet(self, operation: str) -> None:
        """Serve until every rank has reached `operation`. Every collective call of the interface starts with it."""
        while True:
            messages = self._round(f"meet {operation}", operation)
            if all(message.startswith("meet ") for message in messages):
                break
        if len(set(messages)) > 1:
            places = [
                f"{name_ranks(r for r, m in enumerate(messages) if m == message)} reached {message[5:]}"
                for message in dict.fromkeys(messages)
            ]
            raise EquishardError(
                f"The ranks are out of step: {'; '.join(places)}. "
                "Every rank must make the same calls, with the same number of batches."
            )

    def explain(self, operation: str) -> str:
        """The message for a stalled `operation`. Ranks that got here sign in, so the rest are the absent ones."""
        absent = "A rank"
        try:
            store, deadline = torch_compat.default_store(), time.monotonic() + min(self.timeout, 3)
            store.set(f"equishard/stalled/{self.world.rank}", operation)
            missing = list(range(self.world.size))
            while missing and time.monotonic() < deadline:
                time.sleep(0.1)
                missing = [rank for rank in missing if not store.check([f"equishard/stalled/{rank}"])]
            if missing:
                absent = f"Absent: {name_ranks(missing)}. A rank"
        except RuntimeError:
            absent = "Absent: rank 0, or its launcher, which held the rendezvous. A rank"
        return (
            f"{operation} did not finish on rank {self.world.rank}. {absent} has died, has run out of batches, or did "
            f"not make this call within {self.timeout:g} s. If it is only slow, raise Plan.timeout."
        )

    def _round(self, own: str, operation: str) -> list[str]:
        messages = self._share(own, operation) if self._talks else [own]
        for message in sorted({message for message in messages if message.startswith("do ")}):
            _, server, action, unit = message.split()
            self._servers[int(server)].serve(action, int(unit), asked=message == own)
        return messages

    def _share(self, own: str, operation: str) -> list[str]:
        """Everyone's message in log₂ N hops: in hop k each rank passes all it knows 2ᵏ ranks on."""
        rank, size, pg = self.world.rank, self.world.size, self.world.host
        known = bytearray(size * _MESSAGE)
        known[rank * _MESSAGE : (rank + 1) * _MESSAGE] = own.encode()[:_MESSAGE].ljust(_MESSAGE)
        table = torch.frombuffer(known, dtype=torch.uint8)
        heard = torch.empty_like(table)
        try:
            for hop in (1 << k for k in range((size - 1).bit_length())):
                for work in (pg.recv([heard], (rank - hop) % size, _TAG), pg.send([table], (rank + hop) % size, _TAG)):
                    work.wait()
                table |= heard
        except RuntimeError as error:
            raise EquishardError(self.explain(operation)) from error
        return [known[at : at + _MESSAGE].decode().rstrip() for at in range(0, len(known), _MESSAGE)]
