"""Ulysses for torch's `flex_attention`, which treats heads alone whatever its score and mask functions are.

It cannot be traced on parts. With compilation off it reaches its operator, whose rule is here, and compiles it again.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.parts import AnyPart, TokenPart, whole
from equishard.backends.torch.sequence.ulysses import Exchange
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors


def flex_attention(operator: Any, q: Any, k: Any, v: Any, score_mod: Any, block_mask: Any, *settings: Any) -> Any:
    """The output, the log-sum-exp and the largest scores."""
    settings = settings[:2]  # the scale and the kernel's options; the compiler fills in what follows
    peers = next(x.cut.peers for x in (q, k, v) if isinstance(x, AnyPart))
    peers.require_ranks("flex_attention")
    is_cut = all(type(x) is TokenPart and (x.axis, x.cut.repeats) == (2, 1) for x in (q, k, v)) and k.cut == v.cut
    if not is_cut or q.shape[1] < peers.count:
        return _compiled(operator, *whole((q, k, v), "flex_attention"), score_mod, block_mask, *settings)
    pieces = [x.bare().transpose(1, 2) for x in (q, k, v)]
    exchange = Exchange(peers.group, pieces[0], pieces[1], None, q.cut.sizes, k.cut.sizes)
    heads = exchange.heads[peers.index].query
    spread = exchange.inputs(*pieces[:3])
    *tables, mask_mod = map_tensors(lambda x: x[:, heads.start : heads.stop] if x.shape[1] > 1 else x, block_mask)

    def own_scores(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score_mod(score, row, head + heads.start, query, key)

    def own_mask(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return mask_mod(row, head + heads.start, query, key)

    def by_tokens(x: Tensor) -> Tensor:
        if not x.numel():  # it was not asked for
            return x
        wide = x if x.ndim == 4 else x[..., None]
        piece = exchange.output(wide.transpose(1, 2)).transpose(1, 2)
        return AnyPart.around(piece if x.ndim == 4 else piece[..., 0], 2, q.cut, None)

    results = _compiled(operator, *(x.transpose(1, 2) for x in spread), own_scores, (*tables, own_mask), *settings)
    return tuple(map(by_tokens, results))


def _compiled(operator: Any, q: Tensor, *arguments: Any) -> Any:
    def call(*given: Any) -> Any:
        return operator(*given)

    with torch.compiler.set_stance("default"), torch_compat.guarded():
        return torch.compile(call, backend="inductor" if q.is_cuda else "eager", fullgraph=True)(q, *arguments)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, in which compiled code runs as it is written. A compiler cannot trace parts."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("force_eager"):
            return function(*args, **kwargs)

    return run
