"""The arithmetic of one pass on one rank: measured where the model was, and by formula otherwise."""

from collections import Counter
from typing import Any

from equishard.cost.blocks import Usage, Work
from equishard.cost.rank import Rank
from equishard.cost.traffic import logit_passes
from equishard.rates import H200

Counts = Any
"""A `Counter`, keyed by the fields of `Work`."""

_CALLS = {True: 30, False: 60}  # operators in a block's forward, with and without the fused kernels
_PASSES = {True: (12, 4), False: (56, 8)}
"""Reads and writes outside the matrix products, of the hidden and feed-forward widths, in a third of a block's pass."""
_OPERATIONS_THAT_HIDE_A_BYTE = round(H200.matmul.value / H200.memory.value)  # of a product's operands
_ROUTED_PASSES = 14  # of the hidden width, for each expert that a token goes to


def pass_work(rank: Rank, recompute: float, spared: float = 0) -> Counts:
    """Of one micro-batch's forward and backward, with any reruns. A share of the blocks is `spared` those."""
    forwards = 1 + rank.reruns + recompute - spared
    work: Counts = Counter()
    for count, _, tokens in rank.pieces:
        piece = _measured(rank, tokens, forwards) if rank.model.measured else _by_formula(rank, tokens, forwards)
        if rank.last and rank.tiled_loss:
            piece += _loss(rank, tokens)
        work.update({kind: count * amount for kind, amount in piece.items()})
    if rank.our_attention or not rank.model.measured:
        work["attention"] = _attention(rank, recompute)
    work["calls"] += 4 * rank.model.layers * rank.chunks * (rank.chunks - 1)  # FPDT's pairs of chunks
    return work


def _matmul(rank: Rank) -> str:
    return "matmul" if rank.itemsize < 4 else "matmul_fp32"


def _by_formula(rank: Rank, tokens: int, forwards: float) -> Counts:
    """Backward counts as two forwards, or as one if the weights get no gradients."""
    model, weights = rank.model, sum(rank.slices.blocks[0])
    idle = 3 * (model.experts - model.chosen) * rank.slices.width * model.hidden if model.experts else 0
    hidden, inner = _PASSES[rank.fused]
    outside = hidden * model.hidden // (rank.mesh.tensor if rank.by_token else 1)
    routed = _ROUTED_PASSES * model.hidden if model.experts else 0
    elements = tokens * (outside + model.chosen * (inner * rank.slices.width + routed))
    elements += max(weights - tokens * (weights - idle) // _OPERATIONS_THAT_HIDE_A_BYTE, 0)
    times = model.layers * (forwards + (1 if rank.workload.frozen else 2))
    one = {_matmul(rank): 2 * tokens * (weights - idle), "moved": elements * rank.itemsize, "calls": _CALLS[rank.fused]}
    return Counter({kind: times * amount for kind, amount in one.items()})


def _measured(rank: Rank, tokens: int, forwards: float) -> Counts:
    measured = rank.model.measured
    work: Counts = Counter()
    assert measured is not None

    def add(usage: Usage, times: int, forwards: float) -> None:
        for kind, forward, backward in zip(Work._fields, usage.forward_work, usage.backward_work, strict=True):
            runs = 1 if kind == "attention" else forwards  # checkpointing keeps attention's output
            work[kind] += times * (runs * rank.count(forward, tokens) + rank.count(backward, tokens))

    add(rank.usage(measured.before), rank.first, 1)
    add(rank.after_blocks, rank.last, 1)
    for block, count in Counter(rank.model.blocks).items():
        if block.usage:
            add(rank.usage(block.usage, block), count * block.calls, forwards)
    # A product reads and writes while it computes, so only the bytes that outlast its arithmetic add time.
    hidden = (work["matmul"] + work["matmul_fp32"]) / _OPERATIONS_THAT_HIDE_A_BYTE
    work["moved"] += max(work.pop("operands") - hidden, 0)
    return work


def _loss(rank: Rank, tokens: int) -> Counts:
    logits, products = tokens * rank.slices.vocabulary, logit_passes(rank) + 1 + rank.trains_tables
    moved = logits * (rank.itemsize * (products + 3) + 32 * (not rank.fused))
    return Counter({_matmul(rank): 2 * logits * rank.model.embedding * products, "moved": moved})


def _attention(rank: Rank, recompute: float) -> int:
    """Backward takes 2.5 times the forward's operations."""
    model, length = rank.model, rank.workload.seq_len
    layers = sum(count * block.calls for count, block in model.runs if block.attends)
    window = min(model.window, length)
    seen = length / 2 * (layers - model.windowed) + (window - window**2 / (2 * length)) * model.windowed
    return round(4 * rank.rows * length * seen * len(rank.attended.query) * model.head_size * (3.5 + recompute))
