"""The mask of one block of attention, and the dropout pattern that goes with it."""

from dataclasses import dataclass

import torch
from torch import Tensor

__all__ = ["BlockMask"]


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

    def kept(self, batch: int, heads: int, queries: slice, keys: slice) -> Tensor:
        """Which probabilities of a tile survive dropout: bool [batch, heads, queries, keys]."""

        def count(start: int, stop: int, offset: int = 0) -> Tensor:
            return torch.arange(start + offset, stop + offset, dtype=torch.int32, device=self.start.device)

        state = _mix_twin(
            _mix_twin(self.start.new_full((1,), self.seed ^ 0x3C6EF372, dtype=torch.int32)) + count(0, batch)
        )
        state = _mix_twin(state[:, None] + count(0, heads, self.head_offset))
        state = _mix_twin(state[..., None] + count(queries.start, queries.stop, self.query_offset))
        state = _mix_twin(state[..., None] ^ _mix_twin(count(keys.start, keys.stop, self.key_offset)))
        return (state & 0xFFFFFF) >= self.threshold


def _mix_twin(x: Tensor) -> Tensor:
    """A bijection of 32-bit words in which every input bit reaches every output bit. int32 stands in for uint32."""
    x = (x ^ ((x >> 16) & 0xFFFF)) * 0x21F0AAAD
    x = (x ^ ((x >> 15) & 0x1FFFF)) * 0x735A2D97
    return x ^ ((x >> 15) & 0x1FFFF)
