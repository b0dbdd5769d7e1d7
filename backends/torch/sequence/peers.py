"""Tokens as a cut: the sequence ranks, and the rules that only their parts have."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.loss import logits
from equishard.backends.torch.parts import AnyPart, Peers, TokenPart
from equishard.backends.torch.parts.edges import Rows, any_parts_in
from equishard.backends.torch.parts.functions import dropout_stream
from equishard.backends.torch.sequence.flex import flex_attention
from equishard.backends.torch.sequence.ulysses import Exchange
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors


class Attention(NamedTuple):
    """The arguments of `F.scaled_dot_product_attention`."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def has_cut_heads(self) -> bool:
        """Whether all three are [batch, heads, cut tokens, dim], with a KV head for each group of queries."""
        q, k, v = self[:3]
        if not all(type(x) is TokenPart and (x.ndim, x.axis, x.cut.repeats) == (4, 2, 1) for x in (q, k, v)):
            return False
        grouped = q.shape[1] == k.shape[1] or (self.enable_gqa and not q.shape[1] % k.shape[1])
        return grouped and k.cut == v.cut and k.shape[:2] == v.shape[:2] and len(q) == len(k)

    def by_token(self) -> list[Tensor]:
        """The bare pieces as [batch, tokens, heads, dim], in the dtype in which torch would attend."""
        pieces = [x.bare().transpose(1, 2) for x in self[:3]]
        device = self.query.device.type
        if torch.is_autocast_enabled(device) and self.query.dtype != torch.float64:
            return [piece.to(torch.get_autocast_dtype(device)) for piece in pieces]
        return pieces


def _attention(func: Any, *args: Any, **kwargs: Any) -> Any:
    call = Attention(*args, **kwargs)
    query = call.query
    if type(query) is not TokenPart or query.axis != query.ndim - 2 or query.cut.repeats > 1:
        return NotImplemented
    peers: Any = query.cut.peers
    result = peers.attend(call) if call.has_cut_heads else None
    return _with_whole_keys(call) if result is None else result


def _with_whole_keys(call: Attention) -> Tensor:
    """This piece's queries on all keys. That takes any mask, and keys that are not cut, as in cross-attention."""
    query, mask = call.query, call.attn_mask
    rows = Rows(query, ())
    q = rows.take(query, query.axis)
    if mask is not None and mask.ndim > 1 and mask.shape[-2] == query.cut.total:
        mask = rows.take(mask, mask.ndim - 2)
    else:
        mask = rows.share(mask)
    if call.is_causal:
        seen = q.new_ones(q.shape[-2], call.key.shape[-2], dtype=torch.bool).tril(query.cut.start)
        if mask is not None and mask.dtype != torch.bool:
            mask = mask.masked_fill(~seen, -torch.inf)
        else:
            mask = seen if mask is None else mask & seen
    own = call._replace(query=q, key=rows.share(call.key), value=rows.share(call.value), attn_mask=mask)
    with dropout_stream(query, call.dropout_p):
        return rows.give(F.scaled_dot_product_attention(**own._replace(is_causal=False)._asdict()), query.axis)


def _multi_head(func: Any, *args: Any, **kwargs: Any) -> Any:
    """torch's own code, whose products and attention then meet the rules."""
    with torch_compat.guarded():
        return torch_compat.past_its_check(func)(*args, **kwargs)


def _head(func: Any, *args: Any, **kwargs: Any) -> Any:
    """Outside the blocks, a product that widens the tokens is taken for a head. If it is none, that costs only time."""
    if func is F.linear:
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
        x, weight, bias = given["input"], given["weight"], given.get("bias")
    elif len(args) == 2 and not kwargs and args[1].ndim == 2:
        x, weight, bias = args[0], args[1].T, None
    else:
        return NotImplemented
    if not isinstance(x, AnyPart) or any_parts_in((weight, bias)) or x.axis == x.ndim - 1 or weight.ndim != 2:
        return NotImplemented
    peers: Any = x.cut.peers
    fits = x.dtype == weight.dtype or torch.is_autocast_enabled(x.device.type)
    if not (fits and x.is_floating_point()) or not len(weight) > weight.shape[1] == x.shape[-1]:
        return NotImplemented
    return logits.linear(x, weight, bias, peers.fused)


ATTENTION_RULES: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        F.scaled_dot_product_attention: _attention,
        F.multi_head_attention_forward: _multi_head,
        torch_compat.FLEX_ATTENTION: flex_attention,
    }
)


class SequenceRanks(Peers):
    """They run the same code on the same inputs, so inside a call they need not compare their operations.

    Attributes:
        fused: whether the Triton kernels may be used.
        in_call: True while the model runs.
        in_blocks: the same ranks, for the parts inside a block, where no product is a head.
    """

    by_tokens = True
    rules: Mapping[Any, Callable[..., Any]] = MappingProxyType(
        {**ATTENTION_RULES, **dict.fromkeys((F.linear, torch.matmul, Tensor.matmul, Tensor.__matmul__), _head)}
    )

    def __init__(self, world: World, fused: bool) -> None:
        super().__init__(world)
        self.fused = fused
        self.in_call = False
        self.outside = self
        self.in_blocks = copy.copy(self)
        self.in_blocks.rules = ATTENTION_RULES

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SequenceRanks) and other.outside is self.outside

    def __hash__(self) -> int:
        return id(self.outside)

    def adopt(self, tree: Any) -> Any:
        """`tree`, with views that have these peers' rules in the place of its parts of the tokens."""
        views: dict[int, Any] = {}

        def view(part: TokenPart) -> Tensor:
            if part.cut.peers is self or part.cut.peers != self:
                return part
            if id(part) not in views:
                with torch_compat.unguarded():
                    views[id(part)] = part[...]
                views[id(part)].cut = dataclasses.replace(part.cut, peers=self)
            return views[id(part)]

        return map_tensors(view, tree, TokenPart)

    def exchange(self, number: int, operation: str) -> tuple[int, ...]:
        self._meet(operation, (), torch.int64)
        return tuple(self.group.exchange(number))

    def attend(self, call: Attention) -> Tensor | None:
        """Ulysses, around torch's own attention. None if some rank would get no head."""
        if call.query.shape[1] < self.count:
            return None
        q, k, v = call.by_token()
        exchange = Exchange(self.group, q, k, None, call.query.cut.sizes, call.key.cut.sizes)
        q, k, v = (x.transpose(1, 2) for x in exchange.inputs(q, k, v))
        mask = Rows(call.query, ()).share(call.attn_mask)
        if mask is not None and mask.ndim > 2 and mask.shape[-3] > 1:
            heads = exchange.heads[self.group.rank].query
            mask = mask.narrow(-3, heads.start, len(heads))
        with dropout_stream(call.query, call.dropout_p):
            out = F.scaled_dot_product_attention(**call._replace(query=q, key=k, value=v, attn_mask=mask)._asdict())
        return AnyPart.around(exchange.output(out.transpose(1, 2)).transpose(1, 2), 2, call.query.cut, None)

    def _meet(self, operation: str, shape: object, dtype: torch.dtype) -> None:
        """A hook or an attribute may have kept a part beyond the call."""
        if self.count > 1 and not self.outside.in_call and torch_compat.backward_pass() is None:
            self.world.control.meet(f"{operation} on a tensor of which each sequence rank holds some tokens")
