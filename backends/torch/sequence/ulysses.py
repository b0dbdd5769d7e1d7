"""The Ulysses all-to-all (arXiv 2309.14509): some tokens of every head ⇄ every token of some heads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm.collectives import AnyGroup, linear_map
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.parts import by_rows
from equishard.layout import split_heads


@by_rows("q", "k", "v")
def ulysses(
    attention: Callable[[Tensor, Tensor, Tensor], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    group: AnyGroup = None,
    tokens: int | None = None,
) -> Tensor:
    """`attention(q, k, v)` on a sequence of which each rank of `group` holds an equally long run, in rank order.

    Args:
        attention: gets all tokens of this rank's heads.
        q, k, v: [batch, this rank's tokens, heads, dim], with any head counts.
        group: a process group; None is the default one.
        tokens: the length of the whole sequence. Later positions are padding: `attention` does not see them, and their
            output is zero.
    """
    exchange = Exchange(Group.of(group), q, k, tokens)
    return exchange.output(attention(exchange.queries(q), exchange.keys(k), exchange.keys(v)))


class _Layout(NamedTuple):
    """Each rank's heads after the exchange, and its number of tokens before."""

    heads: list[range]
    widths: list[int]


class Exchange:
    """Tensors are [batch, tokens, heads, dim].

    Args:
        group: the sequence ranks.
        q, k: this rank's. Only their shapes matter.
        tokens: the length of the whole sequence, if padding follows it.
        widths, key_widths: each rank's number of queries and of keys, if they differ.
    """

    def __init__(
        self,
        group: Group,
        q: Tensor,
        k: Tensor,
        tokens: int | None,
        widths: Sequence[int] = (),
        key_widths: Sequence[int] = (),
    ) -> None:
        self.group = group
        self.tokens = tokens
        self.heads = split_heads(q.shape[2], k.shape[2], group.size)
        widths = widths or [q.shape[1]] * group.size
        self._queries = _Layout([own.query for own in self.heads], list(widths))
        self._keys = _Layout([own.key_value for own in self.heads], list(key_widths or widths))

    def queries(self, q: Tensor) -> Tensor:
        return linear_map(q, lambda x: self._spread(x, self._queries), lambda x: self._collect(x, self._queries))

    def keys(self, k: Tensor, send: bool = True) -> Tensor:
        """Keys or values, repeated into even groups. Without `send` only the gradient travels."""
        own = self.heads[self.group.rank]

        def spread(x: Tensor) -> Tensor:
            if send:
                return self._spread(x, self._keys)
            tokens = sum(self._keys.widths) if self.tokens is None else self.tokens
            return x.new_zeros(()).expand(len(x), tokens, len(own.key_value), x.shape[3])

        held = linear_map(k, spread, lambda x: self._collect(x, self._keys))
        return held if len(own.expand) == held.shape[2] else torch.stack([held[:, :, h] for h in own.expand], 2)

    def sinks(self, sinks: Tensor | None) -> Tensor | None:
        """Of this rank's heads. Their gradient is a term of the sum over the ranks, like every parameter's."""
        own = self.heads[self.group.rank].query
        return None if sinks is None else sinks.flatten()[own.start : own.stop]

    def output(self, out: Tensor) -> Tensor:
        return linear_map(out, lambda x: self._collect(x, self._queries), lambda x: self._spread(x, self._queries))

    def _spread(self, x: Tensor, layout: "_Layout") -> Tensor:
        outgoing = [x[:, :, run.start : run.stop] for run in layout.heads]
        batch, _, heads, dim = outgoing[self.group.rank].shape
        parts = self.group.all_to_all(outgoing, [(batch, width, heads, dim) for width in layout.widths])
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 1))[:, : self.tokens]

    def _collect(self, x: Tensor, layout: "_Layout") -> Tensor:
        """The adjoint of `_spread`: a head that several ranks hold comes back as their sum."""
        heads, widths = layout
        if padding := sum(widths) - x.shape[1]:
            x = F.pad(x, (0, 0, 0, 0, 0, padding))
        if self.group.size == 1:
            return x
        batch, _, _, dim = x.shape
        width = widths[self.group.rank]
        parts = self.group.all_to_all(x.split(widths, 1), [(batch, width, len(run), dim) for run in heads])
        count = max(run.stop for run in heads)
        if sum(map(len, heads)) == count:
            return torch.cat(parts, 2)
        total = x.new_zeros(batch, width, count, dim, dtype=torch.promote_types(x.dtype, torch.float32))
        for run, part in zip(heads, parts, strict=True):
            total[:, :, run.start : run.stop] += part
        return total.to(x.dtype)
