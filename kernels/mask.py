"""The mask of one block of attention, its dropout pattern, and the tiles that it leaves to compute."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from equishard.kernels.runtime import cdiv, jit, tl

__all__ = ["BlockMask"]

PAD = 128
"""Every tile size divides this."""


@dataclass(frozen=True)
class BlockMask:
    """Query t of row b sees key s iff start[b, t] <= key_offset + s < stop[b, t] and valid[b, s].

    `start` and `stop` are int32 [batch or 1, queries], in positions of the whole sequence; `valid` is bool
    [batch or 1, keys]. With `softcap`, a scaled score x becomes softcap * tanh(x / softcap).

    Dropout acts on the probabilities and leaves the log-sum-exp alone. Its pattern is a hash of (seed, b,
    head_offset + h, query_offset + t, key_offset + s), so it does not depend on how the sequence is cut into blocks.
    """

    start: Tensor
    stop: Tensor
    valid: Tensor | None = None
    query_offset: int = 0
    key_offset: int = 0
    softcap: float | None = None
    dropout: float = 0.0
    seed: int = 0
    head_offset: int = 0

    @property
    def threshold(self) -> int:
        """A probability is dropped if its 24-bit hash is below this."""
        return round(self.dropout * 2**24)

    @property
    def boost(self) -> float:
        """The factor on the probabilities that dropout keeps."""
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0

    def intervals(self, keys: int) -> tuple[Tensor, Tensor]:
        """`start` and `stop` within a block of `keys` keys. A query that sees nothing gets (keys, 0)."""
        start = (self.start - self.key_offset).clamp_(min=0)
        stop = (self.stop - self.key_offset).clamp_(max=keys)
        blind = start >= stop
        return torch.where(blind, keys, start), torch.where(blind, 0, stop)

    def hashes(self, batch: int, heads: int, queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """One word per query [batch, heads, queries] and one per key; dropout mixes the two."""

        def count(start: int, stop: int, offset: int = 0) -> Tensor:
            return torch.arange(start + offset, stop + offset, dtype=torch.int32, device=self.start.device)

        state = _mix_reference(self.start.new_full((1,), self.seed ^ 0x3C6EF372, dtype=torch.int32))
        state = _mix_reference(state + count(0, batch))
        state = _mix_reference(state[:, None] + count(0, heads, self.head_offset))
        state = _mix_reference(state[..., None] + count(queries.start, queries.stop, self.query_offset))
        return state, _mix_reference(count(keys.start, keys.stop, self.key_offset))

    def kept(self, batch: int, heads: int, queries: slice, keys: slice) -> Tensor:
        """Which probabilities of a tile survive dropout: bool [batch, heads, queries, keys]."""
        query_hash, key_hash = self.hashes(batch, heads, queries, keys)
        return (_mix_reference(query_hash[..., None] ^ key_hash) & 0xFFFFFF) >= self.threshold


def _mix_reference(x: Tensor) -> Tensor:
    """A bijection of 32-bit words in which every input bit reaches every output bit. int32 stands in for uint32."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)


@jit()
def survives(query_hash: tl.tensor, key_hash: tl.tensor, threshold: int) -> tl.tensor:
    """`BlockMask.kept` within a kernel."""
    x = (query_hash ^ key_hash).to(tl.uint32, bitcast=True)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return ((x ^ (x >> 15)) & 0xFFFFFF).to(tl.int32) >= threshold


def padded(tensor: Tensor) -> Tensor:
    """A copy of `tensor` whose last entry repeats up to a multiple of `PAD`, so that kernels read it without a mask."""
    return torch.cat([tensor, tensor[..., -1:].expand(*tensor.shape[:-1], -tensor.shape[-1] % PAD)], -1).contiguous()


def key_spans(mask: BlockMask, keys: int, query_tile: int, key_tile: int) -> Tensor:
    """For each tile of queries, the tiles of keys to visit. See `_spans`."""
    start, stop = (_per_tile(bound, query_tile) for bound in mask.intervals(keys))
    first, last = start.amin(-1) // key_tile, -(-stop.amax(-1) // key_tile)
    return _spans(mask, first, last, -(-start.amax(-1) // key_tile), stop.amin(-1) // key_tile)


def query_spans(mask: BlockMask, keys: int, query_tile: int, key_tile: int) -> Tensor:
    """For each tile of keys, the tiles of queries to visit. See `_spans`.

    Running extremes make the bounds sorted, so a binary search finds the spans in linear memory. They are right for
    any mask, and tight if `start` and `stop` never fall, as with causality, windows, documents and padding.
    """

    def from_left(bound: Tensor) -> Tensor:
        return _per_tile(bound, query_tile).amax(-1).cummax(-1).values

    def from_right(bound: Tensor) -> Tensor:
        return _per_tile(bound, query_tile).amin(-1).flip(-1).cummin(-1).values.flip(-1)

    start, stop = mask.intervals(keys)
    low = torch.arange(0, keys, key_tile, dtype=start.dtype, device=start.device).repeat(len(start), 1)
    high = low + key_tile
    first = torch.searchsorted(from_left(stop), low, right=True)
    last = torch.searchsorted(from_right(start), high.clamp(max=keys))
    start, stop = torch.broadcast_tensors(mask.start - mask.key_offset, (mask.stop - mask.key_offset).clamp_(max=keys))
    whole_first = torch.searchsorted(from_right(stop), high)
    whole_last = torch.searchsorted(from_left(start), low, right=True).clamp_(max=start.shape[1] // query_tile)
    return _spans(mask, first, last, whole_first, whole_last)


def _per_tile(bound: Tensor, tile: int) -> Tensor:
    return padded(bound).unflatten(-1, (-1, tile))[:, : cdiv(bound.shape[1], tile)]


def _spans(mask: BlockMask, first: Tensor, last: Tensor, whole_first: Tensor, whole_last: Tensor) -> Tensor:
    """int32 [batch or 1, tiles, 4]: the numbers of whole and of cut tiles, then the first whole and the first of all.

    Whole tiles need no mask and form one run; cut tiles lie on either side of it. Nothing here waits for the device.
    """
    whole = (whole_last - whole_first).clamp_(min=0) if mask.valid is None else torch.zeros_like(first)
    return torch.stack([whole, (last - first).clamp_(min=0) - whole, whole_first, first], -1).int()
