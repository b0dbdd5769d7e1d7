"""The places in a block where its chunks need each other: attention, and a product with all tokens of a tensor.

Each chunk `give`s its inputs. When all have, the meeting `compute`s, and each chunk can take its `result`. Backward
goes the other way: the results' gradients add up in the store, `backward` runs, and `gradients` are the inputs'.
"""

from collections.abc import Hashable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from equishard.backends.torch.parts import AnyPart, Cut
from equishard.backends.torch.parts.turns import InTurns
from equishard.backends.torch.sequence.chunked import BlockPlan, ChunkedAttention, Options
from equishard.backends.torch.sequence.peers import Attention
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.sequence.ulysses import Exchange
from equishard.backends.torch.sequence.values import Values
from equishard.backends.torch.utils.randomness import mix
from equishard.schedule import UnevenSchedule, Visibility, visibility

_HIDDEN = -1e4  # an additive mask at or below this leaves a key no weight


class Meeting(Protocol):
    def inputs(self, peers: InTurns, operands: Any) -> list[Tensor]:
        """A chunk's, differentiably. Collective."""

    def give(self, peers: InTurns, inputs: list[Tensor]) -> None: ...

    def compute(self) -> None: ...

    def result(self, peers: InTurns, operands: Any) -> Tensor: ...

    def backward(self) -> None: ...

    def gradients(self, peers: InTurns, inputs: list[Tensor]) -> list[Tensor | None]: ...


class AttentionMeeting:
    """After the all-to-all, a rank has a chunk from each rank, of its own heads. `seed` is for dropout."""

    def __init__(self, call: Attention, seen: Visibility, store: Store, name: Hashable, seed: int, fused: bool) -> None:
        self.sizes = call.query.cut.sizes
        self.store = store
        self.values = Values(store)
        self.name = name
        self.seed = mix(seed, call.query.cut.peers.group.rank)
        self.width = call.value.shape[-1]
        filled = [piece for piece, size in enumerate(self.sizes) if size]
        self.chunk_of = {piece: chunk for chunk, piece in enumerate(filled)}
        schedule = UnevenSchedule.of([self.sizes[piece] for piece in filled])
        scale = call.query.shape[-1] ** -0.5 if call.scale is None else call.scale
        options = Options(scale, None, call.dropout_p, fused)
        self.attention = ChunkedAttention(BlockPlan(schedule, seen, call.query.device), options, store, name)

    def inputs(self, peers: InTurns, operands: Attention) -> list[Tensor]:
        q, k, v = operands.by_token()
        exchange = self._exchange(peers, q, k)
        return list(exchange.inputs(q, k, v))

    def give(self, peers: InTurns, inputs: list[Tensor]) -> None:
        for chunk, run in self._held(peers):
            q, k, v = (tensor.detach()[:, run].clone(memory_format=torch.contiguous_format) for tensor in inputs)
            self.store.put((self.name, "q", chunk), q)
            self.attention.keep(chunk, k, v)

    def compute(self) -> None:
        for chunk in self.chunk_of.values():
            (q,) = self.store.pop((self.name, "q", chunk))
            self.store.prefetch((self.name, "q", chunk + 1))
            self.attention.attend(chunk, q, self.width, self.seed)
            self.store.prefetch((self.name, "kv", chunk + 1))
        self._drop("kv")

    def result(self, peers: InTurns, operands: Attention) -> Tensor:
        q, k, v = operands.by_token()
        exchange = self._exchange(peers, q, k)
        differentiable = any(tensor.requires_grad for tensor in (q, k, v))
        outs = [self.values.read((self.name, "out", chunk), differentiable) for chunk, _ in self._held(peers)]
        for chunk, _ in self._held(peers, 1):
            self.store.prefetch((self.name, "out", chunk))
        heads = len(exchange.heads[peers.group.rank].query)
        out = torch.cat(outs or [q.new_empty(len(q), 0, heads, self.width)], 1)
        return AnyPart.around(exchange.output(out).transpose(1, 2), 2, operands.query.cut, None)

    def backward(self) -> None:
        for chunk in reversed(self.chunk_of.values()):
            grad = self.values.take_gradient((self.name, "out", chunk))
            (q,) = self.store.pop((self.name, "q", chunk))
            following = self.name, "out", chunk - 1
            for key in ((self.name, "q", chunk - 1), following, ("grad", following)):
                self.store.prefetch(key)
            if grad is not None:
                saved = self.store.get((self.name, "out", chunk))
                self.store.put((self.name, "dq", chunk), self.attention.backward(chunk, q, grad, saved, last=False)[0])
        self._drop("kv")

    def gradients(self, peers: InTurns, inputs: list[Tensor]) -> list[Tensor | None]:
        grads = list(map(torch.zeros_like, inputs))
        for chunk, run in self._held(peers):
            if (self.name, "dq", chunk) in self.store:
                grads[0][:, run] = self.store.pop((self.name, "dq", chunk))[0]
            for grad, values in zip(grads[1:], self.attention.key_gradients(chunk) or (), strict=False):
                grad[:, run] = values
        for chunk, _ in self._held(peers, 1):
            for kind in ("dq", "dkv"):
                self.store.prefetch((self.name, kind, chunk))
        return list(grads)

    def _exchange(self, peers: InTurns, q: Tensor, k: Tensor) -> Exchange:
        return Exchange(peers.group, q, k, None, peers.pieces_in_memory(self.sizes))

    def _held(self, peers: InTurns, later: int = 0) -> list[tuple[int, slice]]:
        """The attention's chunks that the ranks hold in this turn or a `later` one, and their places once exchanged."""
        found = []
        start = 0
        number = peers.number + later
        for piece in range(number, len(self.sizes), peers.each) if number < peers.each else ():
            if size := self.sizes[piece]:
                found.append((self.chunk_of[piece], slice(start, start + size)))
            start += size
        return found

    def _drop(self, kind: str) -> None:
        for chunk in self.chunk_of.values():
            self.store.drop((self.name, kind, chunk))


def as_intervals(call: Attention) -> Visibility | None:
    """The mask of self-attention, if it hides nothing but padding and, perhaps, later tokens."""
    mask, tokens = call.attn_mask, call.query.cut.total
    if call.query.cut != call.key.cut or call.dropout_p >= 1:
        return None
    if mask is None:
        return visibility(tokens, causal=call.is_causal)
    if type(mask) is not Tensor or mask.requires_grad or mask.ndim > 4 or mask.shape[-1] != tokens:
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask[tuple(slice(None if stride else 1) for stride in mask.stride()[:3])]  # without its repeats
    is_additive = mask.dtype != torch.bool
    if is_additive and not ((mask == 0) | (mask <= _HIDDEN)).all():
        return None
    seen = mask == 0 if is_additive else mask
    keys = seen[:, :1, -1:]
    causal = not (seen == keys).all()
    if causal and not (seen == keys.expand(-1, -1, tokens, -1).tril()).all():
        return None
    valid: Any = np.asarray(keys[:, 0, 0].cpu())
    found = visibility(tokens, causal=causal or call.is_causal, valid=None if valid.all() else valid)
    return None if is_additive and found.has_blind_query() else found  # that one averages the hidden keys


class GatherMeeting:
    """Every chunk gets all tokens of one part, as a plain tensor."""

    def __init__(self, part: AnyPart, store: Store, name: Hashable) -> None:
        self.sizes = part.cut.sizes
        self.axis = part.axis
        self.store = store
        self.values = Values(store)
        self.key = (name, "whole")
        self._whole: Tensor | None = None  # while the chunks give it, and its gradient while they take that

    def inputs(self, peers: InTurns, operands: AnyPart) -> list[Tensor]:
        return [operands.bare()]

    def give(self, peers: InTurns, inputs: list[Tensor]) -> None:
        if self.key not in self.store:
            term = peers.join_gradient(inputs[0].detach(), self.axis, self.sizes, "a product")
            self._whole = term if self._whole is None else self._whole.add_(term)

    def compute(self) -> None:
        assert self._whole is not None
        self.store.put(self.key, self._whole)
        self._whole = None

    def result(self, peers: InTurns, operands: AnyPart) -> Tensor:
        return self.values.read(self.key, operands.requires_grad and torch.is_grad_enabled())

    def backward(self) -> None:
        self._whole = self.values.take_gradient(self.key)

    def gradients(self, peers: InTurns, inputs: list[Tensor]) -> list[Tensor | None]:
        whole = self._whole
        if peers.number == peers.each - 1:
            self._whole = None
        return [None if whole is None else Cut(self.sizes, peers).own(whole, self.axis) * peers.group.size]
