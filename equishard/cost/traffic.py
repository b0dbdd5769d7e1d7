"""The collectives of one step on one rank, as `backend.traffic` counts them."""

from collections import Counter
from typing import Any

from equishard.cost.blocks import Work
from equishard.cost.rank import Rank
from equishard.errors import EquishardError


class Traffic:
    """Calls, and bytes that the rank sends in a ring, keyed by (collective, group)."""

    def __init__(self) -> None:
        self.calls: Any = Counter()
        self.bytes: Any = Counter()

    def _send(self, collective: str, group: str, ranks: int, sent: int, times: float) -> None:
        if ranks > 1 and times:
            self.calls[collective, group] += times
            self.bytes[collective, group] += times * sent

    def _ring(self, collective: str, group: str, ranks: int, whole: int, times: float) -> None:
        laps = 2 if collective == "all_reduce" else 1
        self._send(collective, group, ranks, laps * whole * (ranks - 1) // ranks, times)


def step_traffic(rank: Rank, recompute: float) -> Traffic:
    traffic, mesh = Traffic(), rank.mesh
    attending = sum(count * block.calls for count, block in rank.model.runs if block.attends)
    routing = sum(count * block.calls for count, block in rank.model.runs if block.experts)
    _zero(traffic, rank)
    _pipeline(traffic, rank)
    for count, _, tokens in rank.pieces:
        if mesh.tensor > 1:
            (_measured_tensor if rank.model.measured else _tensor)(
                traffic, rank, tokens, count * rank.passes, recompute
            )
            _loss(traffic, rank, tokens, count * rank.passes * rank.last)
        if mesh.sequence > 1:
            _sequence(traffic, rank, tokens, count * rank.passes * attending, recompute)
        _experts(traffic, rank, tokens, count * rank.passes * routing, recompute)
    losses = ("tokens", rank.data_ranks * mesh.sequence) if rank.splits_tokens else ("batch", rank.data_ranks)
    traffic._ring("all_reduce", *losses, 4, rank.passes * rank.last)
    traffic._ring("all_reduce", "world", mesh.size(), 8, 1)  # the gradient norm
    for counts in (traffic.calls, traffic.bytes):  # a share of the layers is a whole number of them
        for key, count in counts.items():
            counts[key] = round(count)
    return traffic


def _zero(traffic: Traffic, rank: Rank) -> None:
    stage = rank.plan.zero
    for unit, bucket in [(each, bucket) for each in rank.units for bucket in each.buckets]:
        turns = len(rank.stages) if unit is rank.units[0] else 1  # each stage runs the model from its start
        uses = 1 + (bucket.table is None or _reads_in_backward(rank, bucket.table))
        gathers = unit.count * (uses * rank.passes * unit.calls * turns if stage == 3 else bucket.trained)
        shard, group = bucket.width * bucket.itemsize, "expert shard" if bucket.experts else "shard"
        if rank.plan.hierarchical_gather and bucket.owners > 1 and not bucket.experts:
            within = _within_node(rank)
            nodes = bucket.owners // within
            traffic._ring("all_gather", "across nodes", nodes, shard * nodes, gathers)
            traffic._ring("all_gather", "within node", within, shard * within, gathers * nodes)
        else:
            traffic._ring("all_gather", group, bucket.owners, shard * bucket.owners, gathers)
        if bucket.trained and unit.calls:
            reductions = unit.count * (rank.passes if stage >= 2 else 1)
            whole = bucket.size * rank.gradient_itemsize
            traffic._ring("reduce_scatter" if stage else "all_reduce", group, bucket.copies, whole, reductions)
            traffic._ring("all_reduce", "replica", rank.mesh.replica, whole // bucket.owners, unit.count)
            traffic._ring("all_reduce", "tied", 2, whole // bucket.owners, bucket.tied)


def _reads_in_backward(rank: Rank, table: str) -> bool:
    """FPDT runs the embedding again, and holds the head while it goes through the chunks."""
    if table == "embedding":
        return rank.fpdt is not None and not rank.workload.frozen and rank.root.table(table).trained > 0
    return rank.fpdt is not None or logit_passes(rank) > 1


def _pipeline(traffic: Traffic, rank: Rank) -> None:
    """A stage sends its output to the next, and its input's gradient to the one before."""
    if sends := 2 * len(rank.stages) - rank.first - rank.last:
        traffic.calls["send", "pipeline"] += sends * rank.passes
        traffic.bytes["send", "pipeline"] += sends * rank.step_rows * rank.boundary // rank.rows


def _within_node(rank: Rank) -> int:
    """The ranks of a shard group that share a node."""
    node, tensor = min(rank.hardware.node, rank.mesh.size()), rank.mesh.tensor
    span = rank.shards * tensor
    if node % span and tensor < node and (span % node or node % tensor):
        raise EquishardError(
            f"hierarchical_gather needs shard groups that lie evenly on nodes of {node}, which those of {rank.mesh} "
            "do not. Change the mesh, or turn hierarchical_gather off."
        )
    return max(min(node, span) // tensor, 1)


def _tensor(traffic: Traffic, rank: Rank, tokens: int, times: int, recompute: float) -> None:
    """One forward and backward of `tokens`, `times` over. FPDT runs each block again, and twice with `recompute`."""
    model, ranks = rank.model, rank.mesh.tensor
    hidden, forwards = tokens * model.hidden * rank.itemsize, 1 + recompute
    # A block runs again only up to the last tensor that it saves: short of its last collective, unless a norm follows.
    again = rank.reruns
    exits_again = again * (1 + model.output_norms)
    routing = tokens * model.chosen * 4

    def ring(collective: str, whole: int, calls: float) -> None:
        traffic._ring(collective, "tensor", ranks, whole, calls * times)

    if rank.by_token:
        ring("all_gather", hidden, 2 * (forwards + again + 1) * model.layers)
        ring("reduce_scatter", hidden, (2 * (forwards + 1) + exits_again) * model.layers)
        ring("all_gather", hidden, forwards * rank.last)  # after the last block
        ring("all_gather", hidden, rank.first)  # in backward, before the first
        if model.experts:
            ring("all_gather", routing, (forwards + again) * model.layers)
            ring("all_gather", tokens * model.chosen * 8, (forwards + again) * model.layers)
            ring("reduce_scatter", routing, model.layers)
    else:
        ring("all_reduce", hidden, (2 * (forwards + 1) + exits_again) * model.layers)
        if rank.overlaps_tensor(tokens):  # all but one of backward's go in halves, and a rerun stops one half later
            traffic.calls["all_reduce", "tensor"] += (2 * forwards + 1 + again) * model.layers * times
            ring("all_reduce", hidden // 2, again * model.layers)
        ring("all_reduce", routing, model.layers if model.experts else 0)
    for (count, _), copied in zip(model.runs, rank.slices.copied, strict=True):
        for elements in () if rank.workload.frozen else copied:
            ring("all_reduce", 4 * elements, count)

    ring("all_reduce", tokens * model.embedding * rank.itemsize, (2 if rank.fpdt else 1) * rank.first)  # the embedding


def _measured_tensor(traffic: Traffic, rank: Rank, tokens: int, times: int, recompute: float) -> None:
    measured, ranks = rank.model.measured, rank.mesh.tensor
    assert measured is not None

    def add(work: Work, runs: float, left_out: int = 0) -> None:
        """`left_out` is the size of one all-reduce that does not happen."""
        if calls := rank.count(work.reductions, tokens):
            whole = rank.count(work.reduced, tokens) - left_out
            traffic.calls["all_reduce", "tensor"] += times * runs * (calls - bool(left_out))
            traffic.bytes["all_reduce", "tensor"] += times * runs * (2 * whole * (ranks - 1) // ranks)

    if rank.first:
        before = rank.usage(measured.before)
        add(before.forward_work, 2 if rank.fpdt else 1)
        add(before.backward_work, 1)
    for block, count in Counter(rank.model.blocks).items():
        if block.usage:
            usage, runs = rank.usage(block.usage, block), count * block.calls
            add(usage.forward_work, runs * (1 + recompute))
            add(usage.forward_work, runs * rank.reruns, rank.count(usage.given, tokens))  # it stops short of the last
            add(usage.backward_work, runs)


def _loss(traffic: Traffic, rank: Rank, tokens: int, times: int) -> None:
    """The gradient of the head's input, and two numbers for each token whenever logits are made."""
    ranks, tile = rank.mesh.tensor, rank.loss_tile(tokens)
    traffic._ring("all_reduce", "tensor", ranks, tokens * rank.model.embedding * rank.itemsize, times)
    for size, tiles in ((tile, tokens // tile), (tokens % tile, tokens % tile > 0)):
        traffic._ring("all_gather", "tensor", ranks, 2 * size * 4 * ranks, tiles * logit_passes(rank) * times)


def logit_passes(rank: Rank) -> int:
    """How often a forward and its backward compute the logits."""
    return 2 if rank.precision == "fp16" else 1


def _sequence(traffic: Traffic, rank: Rank, tokens: int, times: int, recompute: float) -> None:
    """Ulysses: a tensor is spread to the ranks that have its heads, and its result or gradient collected from them."""
    ranks, head = rank.mesh.sequence, tokens * rank.model.head_size * rank.itemsize
    reruns, forwards = rank.fpdt is not None, 1 + recompute
    # Queries or the output travel once each way in every pass; FPDT's rerun reads keys and values from its store.
    for kind, spreads, collects in (
        ("query", 1 + reruns + forwards, 1 + reruns + forwards),
        ("key_value", 2 * forwards, 2),
    ):
        own, everyone = len(getattr(rank.attended, kind)), sum(len(getattr(h, kind)) for h in rank.sequence_heads)
        sent = (everyone - own) * spreads + own * (ranks - 1) * collects
        traffic.bytes["all_to_all", "sequence"] += sent * head * times
    halves = 2 if rank.overlaps_sequence(tokens) else 1
    traffic.calls["all_to_all", "sequence"] += 2 * (1 + reruns + forwards) * halves * times  # keys go with the queries


def _experts(traffic: Traffic, rank: Rank, tokens: int, times: int, recompute: float) -> None:
    """A row goes to each of a token's experts and comes back, in every pass. The routing is taken to be even."""
    model, ranks, passes = rank.model, rank.mesh.expert, 2 + rank.reruns + recompute
    rows = tokens * model.chosen * model.hidden * rank.itemsize
    for experts in (model.experts - rank.own_experts, (ranks - 1) * rank.own_experts) if ranks > 1 else ():
        traffic.calls["all_to_all", "expert"] += passes * times * rank.expert_slices(tokens)
        traffic.bytes["all_to_all", "expert"] += passes * times * (rows * experts // model.experts)
