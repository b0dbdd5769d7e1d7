"""Sends between neighbouring ranks of a pipeline.

Each message starts with a header over the host, so shapes may change from one to the next. Activations and gradients
have a process group for each pair of neighbours. NCCL runs a group's sends and receives in order, so with one group for
both directions, two neighbours that send to each other would wait for ever.
"""

import json
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equishard.backends.torch.comm.group import Group, Pending
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.messages import Header


class Arriving(NamedTuple):
    """A message whose header is here, and whose tensors are on their way."""

    header: Header
    tensors: list[Tensor]
    receives: list[Pending]

    def wait(self) -> tuple[Header, list[Tensor]]:
        for pending in self.receives:
            pending.wait()
        return self.header, self.tensors


class Link:
    """One end of a one-way connection, on which messages arrive in the order in which they were sent.

    Attributes:
        peer: the other end's rank in the whole run.
        count: the messages that this end has sent or received.
    """

    def __init__(self, pair: Group, peer: int, device: torch.device) -> None:
        self.pair, self.peer, self.device, self.count = pair, peer, device, 0
        self._other = 1 - pair.rank
        self._sending: deque[list[Pending]] = deque()

    def send(self, header: Header, tensors: list[Tensor]) -> None:
        """It does not wait. The tensors stay alive until `release`."""
        text = torch.frombuffer(bytearray(json.dumps(header).encode()), dtype=torch.uint8)
        quiet, length = self.pair.uncounted(), torch.tensor([len(text)], device="cpu")
        started = [quiet.send(length, self._other), quiet.send(text, self._other)]
        started += [self.pair.send(t.detach().contiguous(), self._other) for t in tensors if t.numel()]
        self._sending.append(started)
        self.count += 1

    def release(self, count: int) -> None:
        """Wait until the first `count` messages have left."""
        while self._sending and self.count - len(self._sending) < count:
            for pending in self._sending.popleft():
                pending.wait()

    def post_receive(self) -> Arriving:
        """It waits for the header, so the other end has begun to send."""
        length = torch.empty(1, dtype=torch.long, device="cpu")
        self.pair.receive(length, self._other).wait()
        text = torch.empty(int(length), dtype=torch.uint8, device="cpu")
        self.pair.receive(text, self._other).wait()
        header = json.loads(text.numpy().tobytes())
        tensors = messages.allocate(header, self.device)
        self.count += 1
        return Arriving(header, tensors, [self.pair.receive(t, self._other) for t in tensors if t.numel()])


class Links:
    """This rank's links, by the kind of pass that uses them. In a `ring`, the last rank is followed by the first."""

    def __init__(self, world: World, ring: bool) -> None:
        self.outgoing, self.incoming = dict[str, Link](), dict[str, Link]()
        size = world.pipeline.size
        own = world.mesh.group(world.rank, ("pipeline",))
        for left, right in [(index, (index + 1) % size) for index in range(size if ring else size - 1)]:
            for kind, sender, receiver in (("forward", left, right), ("backward", right, left)):
                ranks = sorted((own[left], own[right])) if world.pipeline.rank in (left, right) else []
                pair = world.process_groups.group("pipeline", ranks, world.traffic, world.control, f"{kind} {sender}")
                if ranks:
                    sends = world.pipeline.rank == sender
                    link = Link(pair, own[receiver if sends else sender], world.device)
                    (self.outgoing if sends else self.incoming)[kind] = link
                    # NCCL connects on first use, and that waits for the other end.
                    first_use = pair.uncounted().send if sends else pair.receive
                    first_use(torch.zeros(1, device=world.device), 1 - pair.rank).wait()

    def send(self, kind: str, header: Header, tensors: list[Tensor]) -> None:
        """The header also tells the neighbour for how many of its own messages a receive is posted here."""
        self.outgoing[kind].send(header | {"arrived": self.incoming[_opposite(kind)].count}, tensors)

    def post_receive(self, kind: str) -> Arriving:
        arriving = self.incoming[kind].post_receive()
        self.outgoing[_opposite(kind)].release(arriving.header["arrived"])
        return arriving


def from_last_rank(value: Any, ranks: Group, device: torch.device) -> tuple[Header, list[Tensor]]:
    """The header and the tensors of the last rank's `value`, which is as `messages.encode` gives it. Collective."""
    last = ranks.size - 1
    header = ranks.from_rank(last, value and value[0])
    tensors = [t.detach().contiguous() for t in value[1]] if ranks.rank == last else messages.allocate(header, device)
    for pending in [ranks.broadcast(tensor, last) for tensor in tensors if tensor.numel()]:
        pending.wait()
    return header, tensors


def _opposite(kind: str) -> str:
    return "backward" if kind == "forward" else "forward"
