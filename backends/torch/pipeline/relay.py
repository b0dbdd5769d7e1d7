"""Passes a row's chunks between stages one by one, so that the stages work on it at the same time.

A pass sends its chunks ahead of its usual message, on the same link. The neighbour begins its own pass when the first
arrives. In forward it starts from an empty hand-over, through which the two passes' backwards find each other.
"""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.pipeline import messages
from equishard.backends.torch.pipeline.links import Link, Links
from equishard.backends.torch.pipeline.messages import Header
from equishard.backends.torch.pipeline.stage import Handover
from equishard.errors import EquishardError

Message = tuple[Header, list[Tensor]]

_IN_FLIGHT = 2


def is_chunk(message: Message | None) -> bool:
    return message is not None and "differentiable" in message[0]


class Relay:
    """For one stage's forward and backward of the one micro-batch. `talking` goes around each use of a link.

    Attributes:
        receives: True if the stage before sends chunks.
    """

    def __init__(self, links: Links) -> None:
        self.links = links
        self.receives = False
        self.talking: Callable[[Link], AbstractContextManager[None]] = lambda _: contextlib.nullcontext()
        self._next: Message | None = None

    def begin(self, kind: str, first: Message) -> Message:
        """Returns what stands for the neighbour's usual message, which is still to come."""
        self._next = first
        link = torch.empty(0, device=self.links.incoming[kind].device, dtype=first[1][0].dtype if first[1] else None)
        if kind == "backward":
            return messages.encode([link])
        self.receives = True
        return messages.encode(Handover(pieces=[link.requires_grad_(first[0]["differentiable"])]))

    def send(self, kind: str, tensor: Tensor | None, differentiable: bool = False) -> None:
        header, tensors = messages.encode(tensor)
        link = self.links.outgoing[kind]
        with self.talking(link):
            self.links.send(kind, header | {"differentiable": differentiable}, tensors)
            link.release(link.count - _IN_FLIGHT)

    def receive(self, kind: str) -> tuple[Any, bool]:
        message = self._take(kind)
        if not is_chunk(message):
            self._next = message
            raise EquishardError(message[0].get("failure") or "A stage of the pipeline has sent too few chunks.")
        return messages.decode(*message), message[0]["differentiable"]

    def end(self, kind: str) -> Message:
        """The neighbour's usual message. Chunks that a failed pass has left are dropped."""
        while is_chunk(message := self._take(kind)):
            pass
        return message

    def _take(self, kind: str) -> Message:
        message, self._next = self._next, None
        with self.talking(self.links.incoming[kind]):
            return message or self.links.post_receive(kind).wait()
