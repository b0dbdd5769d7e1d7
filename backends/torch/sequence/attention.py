"""Chunked attention over whole tensors, as one differentiable function."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from equishard.backends.torch.parts import by_rows
from equishard.backends.torch.sequence.chunked import BlockPlan, ChunkedAttention, Options, sink_gradient
from equishard.backends.torch.sequence.store import Store, Tiers
from equishard.backends.torch.utils.randomness import draw_seed
from equishard.errors import EquishardError
from equishard.kernels.first_order import first_order
from equishard.kernels.runtime import wide
from equishard.records import check_integer
from equishard.schedule import Schedule, visibility


@by_rows("q", "k", "v", "documents", "attention_mask")
def fpdt_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    chunk: int,
    causal: bool = True,
    offload: bool = False,
    scale: float | None = None,
    window: int | None = None,
    documents: Tensor | None = None,
    attention_mask: Tensor | None = None,
    pattern: Tensor | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """softmax(scale × q kᵀ) v, `chunk` tokens at a time. Blocks that a mask empties are neither fetched nor computed.

    The result is [batch, tokens, heads, dim]. It is differentiable in q, k, v and `sinks`.

    Args:
        q, k, v: [batch, tokens, heads, dim]; `k` and `v` may have fewer, grouped heads, and `v` another dim.
        chunk: the tokens of one chunk.
        causal: a query sees no later key.
        offload: keep what backward needs in pinned host memory.
        scale: 1 / √dim by default.
        window: a query sees the keys fewer than this many positions away.
        documents: [batch, tokens]; each run of equal ids attends only to itself.
        attention_mask: [batch, tokens]; keys at 0 are hidden. A query that sees no key gives zeros.
        pattern: [chunks, chunks]; query chunk i sees key chunk j only where it is true.
        softcap: scores become softcap × tanh(score / softcap).
        dropout: the probability of dropping an attention weight.
        sinks: [heads]; one more score in each head's softmax, of a key whose value is 0.

    Example:
        out = backend.fpdt_attention(q, k, v, chunk=16384, window=4096, offload=True)
    """
    check_integer("chunk", chunk, 1)
    if window is not None:
        check_integer("window", window, 1)
    fits = (
        q.ndim == k.ndim == 4
        and v.ndim == 4
        and k.shape[:3] == v.shape[:3]
        and (*q.shape[:2], q.shape[3]) == (*k.shape[:2], k.shape[3])
    )
    if not fits or not k.shape[1] * k.shape[2] or q.shape[2] % k.shape[2] or not q.dtype == k.dtype == v.dtype:
        raise EquishardError(
            "fpdt_attention takes q [batch, tokens, heads, dim] and k, v [batch, tokens, a divisor of heads, dim] "
            f"of one dtype, not {', '.join(f'{list(t.shape)} {t.dtype}' for t in (q, k, v))}."
        )
    if not 0 <= dropout < 1 or (softcap is not None and not softcap > 0):
        raise EquishardError(f"dropout must be in [0, 1) and softcap positive, not {dropout} and {softcap}.")
    if sinks is not None and sinks.shape != q.shape[2:3]:
        raise EquishardError(f"sinks must have the shape {[q.shape[2]]}, not {list(sinks.shape)}.")
    schedule = Schedule(q.shape[1], chunk)
    valid = _on_host("attention_mask", attention_mask, q.shape[:2])
    mask = visibility(
        q.shape[1],
        causal=causal,
        window=window,
        documents=_on_host("documents", documents, q.shape[:2]),
        valid=None if valid is None else valid != 0,
    )
    block_plan = BlockPlan(schedule, mask, q.device, _on_host("pattern", pattern, (len(schedule),) * 2))
    options = Options(q.shape[3] ** -0.5 if scale is None else scale, softcap, dropout)
    tiers = Tiers(q.device)
    tiers.buffers.expected = 2 * q.nbytes + 3 * (k.nbytes + v.nbytes)  # with the output, and dK and dV in fp32
    return attend(q, k, v, block_plan, options, Store(tiers, offload), sinks)


def _on_host(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> Any:
    if tensor is None:
        return None
    array = np.asarray(torch.as_tensor(tensor).cpu())
    if array.shape != tuple(shape):
        raise EquishardError(f"{name} must have the shape {list(shape)}, not {list(array.shape)}.")
    return array


def attend(
    q: Tensor, k: Tensor, v: Tensor, block_plan: BlockPlan, options: Options, store: Store, sinks: Tensor | None = None
) -> Tensor:
    if len(block_plan.schedule) == 1 and not store.offload:
        return attend_at_once(q, k, v, block_plan, options, sinks)
    save = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (q, k, v, sinks))
    return _Attention.apply(q, k, v, sinks, ChunkedAttention(block_plan, options, store), save)


def attend_at_once(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_plan: BlockPlan,
    options: Options,
    sinks: Tensor | None = None,
    kept: list[Tensor] | None = None,
) -> Tensor:
    """`attend` for a schedule of one chunk. An empty `kept` gets the results, and a later call takes them from it."""
    attention = ChunkedAttention(block_plan, options, Store(None, offload=False))
    dense = (tensor.contiguous() for tensor in (q, k, v))
    return _AtOnce.apply(*dense, sinks, attention, [] if kept is None else kept)


class _AtOnce(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Any, attention: ChunkedAttention, kept: list[Tensor]
    ) -> Tensor:
        seed = draw_seed() if attention.options.dropout else 0
        if kept:
            attention.seeds[0] = seed % 2**31
        else:
            attention.keep(0, k, v)
            kept += attention.attend(0, q, v.shape[-1], seed, save=False, sinks=sinks)
            attention.store.drop((None, "kv", 0))
        ctx.attention = attention
        ctx.save_for_backward(q, k, v, sinks, *kept)
        return kept[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, *saved = ctx.saved_tensors
        attention = ctx.attention
        if torch.is_grad_enabled():  # the gradients will be differentiated too
            wanted = [tensor for tensor, needed in zip((q, k, v, sinks), ctx.needs_input_grad, strict=False) if needed]
            out = _by_definition(q, k, v, sinks, attention)
            grads = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
            return tuple(next(grads) if needed else None for needed in ctx.needs_input_grad)
        attention.keep(0, k, v)
        dq, dkv = attention.backward(0, q, grad, tuple(saved), last=True)
        attention.store.drop((None, "kv", 0))
        return dq, *(dkv or map(torch.zeros_like, (k, v))), sink_gradient(sinks, grad, *saved), None, None


def _by_definition(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, attention: ChunkedAttention) -> Tensor:
    """One chunk's attention in plain torch, with all its scores in memory."""
    rows, tokens, heads, _ = q.shape
    mask = attention.mask(0, 0)
    keys = torch.arange(tokens, device=q.device)
    seen = (mask.start[..., None] <= keys) & (keys < mask.stop[..., None])
    seen = seen if mask.valid is None else seen & mask.valid[:, None]
    k, v = (tensor.repeat_interleave(heads // k.shape[2], 2) for tensor in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k).to(wide(q.dtype)) * attention.options.scale
    if mask.softcap:
        scores = mask.softcap * torch.tanh(scores / mask.softcap)
    scores = scores.masked_fill(~seen[:, None], torch.finfo(scores.dtype).min)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype)[:, None, None].expand(rows, -1, tokens, 1)], -1)
    weights = scores.softmax(-1)[..., :tokens] * seen[:, None]
    if mask.dropout:
        weights = weights * mask.kept(rows, heads, slice(0, tokens), slice(0, tokens)) * mask.boost
    return torch.einsum("bhqk,bkhd->bqhd", weights.to(v.dtype), v)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, attention: ChunkedAttention, save: bool
    ) -> Tensor:
        store, chunk = attention.store, attention.block_plan.schedule.chunk
        seed = draw_seed() if attention.options.dropout else 0
        for index, pair in enumerate(zip(k.split(chunk, 1), v.split(chunk, 1), strict=True)):
            attention.keep(index, *pair)
        outs = []
        for index, queries in enumerate(q.split(chunk, 1)):
            if save:
                store.put((None, "q", index), queries)
            outs.append(attention.attend(index, queries, v.shape[-1], seed, save, sinks)[0])
        store.flush()
        ctx.attention, ctx.shapes, ctx.held = attention, (q.shape, k.shape, v.shape), {}
        ctx.sinks = None if sinks is None else sinks.detach().clone()
        if not store.offload:  # autograd keeps them, so that it can free them and checkpointing can drop them
            held = {key: store.pop(key) for key in list(store.entries)}
            ctx.held = {key: len(tensors) for key, tensors in held.items()}
            ctx.save_for_backward(*(tensor for tensors in held.values() for tensor in tensors))
        return outs[0] if len(outs) == 1 else torch.cat(outs, 1)

    @staticmethod
    @first_order("Attention in chunks", "Use a plan with sequence=1 and no fpdt, or torch's own attention.")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        attention, saved = ctx.attention, iter(ctx.saved_tensors)
        store, schedule = attention.store, attention.block_plan.schedule
        for key, count in ctx.held.items():
            store.put(key, *(next(saved) for _ in range(count)))
        dq, dk, dv = grad.new_empty(ctx.shapes[0]), grad.new_zeros(ctx.shapes[1]), grad.new_zeros(ctx.shapes[2])
        grads, dqs, dks, dvs = (t.split(schedule.chunk, 1) for t in (grad, dq, dk, dv))

        def place(index: int, pair: tuple[Tensor, ...] | None) -> None:
            for target, value in zip((dks[index], dvs[index]), pair or (), strict=False):
                target.copy_(value)

        dsinks = []
        causal = all(key <= index for index, blocks in enumerate(attention.block_plan.blocks) for key, _ in blocks)
        for index in reversed(range(len(schedule))):
            (q,), out = store.get((None, "q", index)), store.get((None, "out", index))
            store.prefetch((None, "q", index - 1))
            store.prefetch((None, "out", index - 1))
            part, own = attention.backward(index, q, grads[index], out, last=causal)
            dqs[index].copy_(part)
            place(index, own)
            dsinks.append(sink_gradient(ctx.sinks, grads[index], *out))
        for index in range(len(schedule)):
            place(index, attention.key_gradients(index))
        store.flush()
        for key in ctx.held:
            store.drop(key)
        return (
            dq,
            dk,
            dv,
            None if ctx.sinks is None else torch.stack([d for d in dsinks if d is not None]).sum(0),
            None,
            None,
        )
