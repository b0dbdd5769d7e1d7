"""The Ulysses all-to-all (arXiv 2309.14509): some tokens of every head ⇄ every token of some heads."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm.collectives import AnyGroup
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.in_flight import Finish, InFlight, is_worth_overlap
from equishard.backends.torch.parts import by_rows
from equishard.layout import halves_of_heads, split_heads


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

    The result is this rank's tokens. Each rank passes the gradient of its own, and gets those of its q, k and v.

    Args:
        attention: gets all tokens of this rank's heads.
        q, k, v: [batch, this rank's tokens, heads, dim], with any head counts.
        group: a process group; None is the default one.
        tokens: the length of the whole sequence. Later positions are padding: `attention` does not see them, and their
            output is zero.

    Example:
        out = backend.ulysses(attention, q, k, v, groups.sequence)
    """
    exchange = Exchange(Group.of(group), q, k, tokens)
    return exchange.output(attention(*exchange.inputs(q, k, v)))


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

    def inputs(self, q: Tensor, k: Tensor, v: Tensor, send_keys: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """All tokens of this rank's heads, by one all-to-all. Without `send_keys`, only their gradients travel."""
        return self.in_even_groups(*self.start_inputs(q, k, v, send_keys=send_keys).wait())

    def start_inputs(self, q: Tensor, *keys: Tensor, send_keys: bool = True) -> InFlight:
        layouts = [self._queries, *[self._keys] * len(keys)]

        def spread_queries(q: Tensor, *keys: Tensor) -> Finish:
            finish = self._spread(layouts[:1], q)
            tokens = sum(self._keys.widths) if self.tokens is None else self.tokens
            heads = len(self._keys.heads[self.group.rank])
            blanks = [x.new_zeros(()).expand(len(x), tokens, heads, x.shape[3]) for x in keys]
            return lambda: [*finish(), *blanks]

        spread = functools.partial(self._spread, layouts) if send_keys else spread_queries
        return InFlight(spread, functools.partial(self._collect, layouts), q, *keys)

    def in_even_groups(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """With keys and values repeated, if this rank has only part of a KV head's queries."""
        expand = self.heads[self.group.rank].expand
        if len(expand) != k.shape[2]:
            k, v = (torch.stack([x[:, :, head] for head in expand], 2) for x in (k, v))
        return q, k, v

    def sinks(self, sinks: Tensor | None) -> Tensor | None:
        """Of this rank's heads. Their gradient is a term of the sum over the ranks, like every parameter's."""
        own = self.heads[self.group.rank].query
        return None if sinks is None else sinks.flatten()[own.start : own.stop]

    def output(self, out: Tensor) -> Tensor:
        return self.start_output(out).wait()[0]

    def start_output(self, out: Tensor) -> InFlight:
        layouts = [self._queries]
        return InFlight(functools.partial(self._collect, layouts), functools.partial(self._spread, layouts), out)

    def _spread(self, layouts: list[_Layout], *tensors: Tensor) -> Finish:
        outgoing, shapes = [], []
        for x, (heads, widths) in zip(tensors, layouts, strict=True):
            outgoing.append([x[:, :, run.start : run.stop] for run in heads])
            shapes.append([(len(x), width, len(heads[self.group.rank]), x.shape[3]) for width in widths])
        pending, received = self.group.start_all_to_all_of(outgoing, shapes)
        return lambda: [_joined(parts, 1)[:, : self.tokens] for parts in pending.give(received)]

    def _collect(self, layouts: list[_Layout], *tensors: Tensor) -> Finish:
        """The adjoint of `_spread`."""
        outgoing, shapes = [], []
        for x, (heads, widths) in zip(tensors, layouts, strict=True):
            padding = sum(widths) - x.shape[1]
            outgoing.append((F.pad(x, (0, 0, 0, 0, 0, padding)) if padding else x).split(widths, 1))
            shapes.append([(len(x), widths[self.group.rank], len(run), x.shape[3]) for run in heads])
        pending, received = self.group.start_all_to_all_of(outgoing, shapes)
        return lambda: [
            _all_heads(parts, layout.heads) for parts, layout in zip(pending.give(received), layouts, strict=True)
        ]


def _joined(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _all_heads(parts: list[Tensor], heads: list[range]) -> Tensor:
    """A head that several ranks hold comes back as their sum."""
    count = max(run.stop for run in heads)
    if sum(map(len, heads)) == count:
        return _joined(parts, 2)
    batch, width, _, dim = parts[0].shape
    total = parts[0].new_zeros(batch, width, count, dim, dtype=torch.promote_types(parts[0].dtype, torch.float32))
    for run, part in zip(heads, parts, strict=True):
        total[:, :, run.start : run.stop] += part
    return total.to(parts[0].dtype)


def overlapped_ulysses(
    attention: Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    group: Group,
    tokens: int,
) -> Tensor:
    """`ulysses` for an `attention` that treats heads alone. Half of the heads travel while the others attend."""
    halves = halves_of_heads(q.shape[2], k.shape[2], group.size) if is_worth_overlap(q) else None
    if halves is None:
        exchange = Exchange(group, q, k, tokens)
        return exchange.output(attention(*exchange.inputs(q, k, v), exchange.sinks(sinks)))
    runs = 1 if halves == "keys too" else k.shape[2]

    def halve(x: Tensor, dim: int = 2) -> list[Tensor]:
        return [half.flatten(dim, dim + 1) for half in x.unflatten(dim, (runs, 2, -1)).unbind(dim + 1)]

    queries = halve(q)
    keys = list(zip(halve(k), halve(v), strict=True)) if halves == "keys too" else [(k, v), ()]
    own_sinks = [None, None] if sinks is None else halve(sinks.flatten(), 0)
    exchange = Exchange(group, queries[0], keys[0][0], tokens)
    arriving = [exchange.start_inputs(half, *pair) for half, pair in zip(queries, keys, strict=True)]
    leaving, held = [], list[Tensor]()
    for flight, half_of_sinks in zip(arriving, own_sinks, strict=True):
        half, *pair = flight.wait()
        held = pair or held
        out = attention(*exchange.in_even_groups(half, *held), exchange.sinks(half_of_sinks))
        leaving.append(exchange.start_output(out))
    return torch.stack([flight.wait()[0].unflatten(2, (runs, -1)) for flight in leaving], 3).flatten(2, 4)
