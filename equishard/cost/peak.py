"""Device memory through a step. It rises in forward and changes evenly in backward, so a few moments bound it."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from equishard.cost.activations import Activations, Formulas, Store
from equishard.cost.measured import measured_activations
from equishard.cost.rank import Rank, Table, Unit

Item = TypeVar("Item")
_SMALL_UPDATE = 2**20  # elements


class Moment(NamedTuple):
    """What a step has added to the parameters, masters and optimizer state that are always there.

    `buffers` are gathered weights and gradients on their way to being kept. `evicted` is negative: the 16-bit weights
    that a lone GPU at stage 3 has freed until their block's backward.
    """

    gradients: int
    activations: int
    buffers: int
    evicted: int = 0


def activations_of(rank: Rank) -> Activations:
    return measured_activations(rank) if rank.model.measured else Formulas(rank).activations()


def moments(rank: Rank, recompute: float) -> Iterator[Moment]:
    live = activations_of(rank)
    if rank.mesh.pipeline == 1:
        yield from _pass(rank, live, recompute, rank.passes > 1)
    else:
        yield from _pipelined(rank, live, recompute)
    # Without the kernel, an update widens the 16-bit gradients of its buckets.
    plan, wide = rank.plan, rank.gradient_itemsize
    widens = wide < 4 and not (rank.on_gpu and (rank.fused or plan.offload.optimizer))
    gradients = 0 if plan.offload.optimizer else wide * rank.total("trained_shard" if plan.zero >= 2 else "trained")
    yield Moment(gradients, 0, 4 * _largest_update(rank) if widens else 0)


def _pipelined(rank: Rank, live: Activations, recompute: float) -> Iterator[Moment]:
    """A pass, beside the other micro-batches that wait: at the first backward, and later with all gradients there."""
    blocks = sum(unit.count * held.waiting for unit, held in zip(rank.blocks, live.blocks, strict=True))
    head = rank.itemsize * rank.slices.vocabulary * rank.model.embedding * rank.trains_tables
    for accumulated, backlog in zip((False, rank.passes > 1), rank.order.backlogs(rank.pipeline_rank), strict=True):
        losses = max(backlog.losses - 1, 0)  # the loss computes its gradients in forward, and keeps them
        waiting = round((backlog.microbatches - 1) * blocks) * (not rank.fpdt) + losses * live.tail * rank.chunks
        waiting += (backlog.forwards - 1) * live.around
        # What a forward has sent is freed when a gradient comes back, so before the first all of it is there.
        sent = backlog.forwards - backlog.losses
        if not accumulated:
            yield Moment(0, waiting + blocks * (not rank.fpdt) + live.around + sent * rank.boundary, losses * head)
        waiting += (min(sent, 1) + 1) * rank.boundary  # one is on its way, and one is arriving
        for moment in _pass(rank, live, recompute, accumulated):
            yield moment._replace(activations=moment.activations + waiting, buffers=moment.buffers + losses * head)


def _pass(rank: Rank, live: Activations, recompute: float, accumulated: bool) -> Iterator[Moment]:
    """One forward and backward. If `accumulated`, the gradients of an earlier one are there."""
    plan, model, size, wide, root = rank.plan, rank.model, rank.itemsize, rank.gradient_itemsize, rank.root
    counts, layers = [unit.count for unit in rank.blocks], len(model.blocks)

    def each(runs: Iterable[Item]) -> list[Item]:
        """One entry for each block, from one for each run of equal blocks."""
        return list(itertools.chain.from_iterable(map(itertools.repeat, runs, counts)))

    def below(runs: Iterable[int]) -> list[int]:
        """Entry i is the sum over the lowest i blocks."""
        return [0, *itertools.accumulate(each(runs))]

    blocks, held = each(rank.blocks), each(live.blocks)
    waiting_below = below(block.waiting for block in live.blocks)

    # Gradients stay whole below stage 2. From it on they are reduced as backward goes, and then perhaps offloaded.
    reduces = plan.zero >= 2 and (rank.shards > 1 or plan.offload.optimizer is not None)

    embedding, head_table = root.table("embedding"), root.table("head")

    def kept(unit: Unit | Table) -> int:
        return 0 if reduces and plan.offload.optimizer else wide * (unit.trained_shard if reduces else unit.trained)

    kept_below = below(map(kept, rank.blocks))
    all_gradients = kept_below[-1] + kept(root)

    def gradients(lowest: int, with_root: bool) -> int:
        """Of the blocks from `lowest` up. Those of earlier passes are all there."""
        if accumulated:
            return all_gradients
        if reduces:
            outside = kept(head_table) * (lowest < layers)
        else:
            outside = kept(root) - kept(embedding) * (lowest > 0) if with_root else 0
        return kept_below[-1] - kept_below[min(lowest, layers)] + outside

    def gathered(units: Sequence[Unit]) -> int:
        always = root.gathered - embedding.gathered - head_table.gathered
        return always + sum(unit.gathered for unit in units) + max((unit.decoded for unit in units), default=0)

    def unreduced(units: Sequence[Unit]) -> int:
        """The root's and those of `units`. Gloo receives the other ranks' parts beside the one that is reduced."""
        inbox = 0 if rank.on_gpu or len(units) < 2 else units[1].trained - units[1].trained_shard
        always = root.trained - embedding.trained - head_table.trained
        return wide * (always + sum(unit.trained for unit in units) + inbox) if reduces else 0

    def in_reduction(table: Table) -> int:
        return wide * (table.trained + (0 if rank.on_gpu else table.trained - table.trained_shard)) * reduces

    casts = rank.on_gpu and plan.zero == 3 and not plan.offload.optimizer and not rank.fpdt
    evicted_below = below(-unit.castable * casts for unit in rank.blocks)

    table = rank.slices.vocabulary * model.embedding * rank.trains_tables
    # The head's part of a tied gradient waits for the embedding's.
    tied = size * table if model.tied and rank.first and rank.last and not rank.fpdt else 0
    last, every_block = gathered(blocks[-1:]) + head_table.gathered, evicted_below[-1]
    top = live.around + (_stored(rank, layers, recompute, False) if rank.fpdt else waiting_below[-1])
    if not rank.reruns:
        yield Moment(gradients(layers, False), top + live.forward_end, last, evicted_below[-2])
    if head_table.gathered:  # the last block is gathered again only in backward
        last = gathered([]) + head_table.gathered
    if not rank.tiled_loss:  # the tail has the whole logits and the head's gradient
        yield Moment(gradients(layers, False), top + live.tail, last, every_block)
        yield Moment(gradients(layers, False), top + live.tail_backward, last, every_block)
    elif rank.last:
        rounded = size * table if size < 4 and rank.on_gpu else 0
        widened = 4 * rank.slices.vocabulary * model.embedding if size < 4 and not rank.on_gpu else 0  # the weight
        head = 4 * table + widened
        # Each chunk adds to the head's one fp32 sum of gradients. The last rounds it, when its logits are gone.
        yield Moment(gradients(layers, False), top + live.tail + live.logits, last + head, every_block)
        yield Moment(gradients(layers, False), top + live.tail, last + head + rounded, every_block)
        if head_table.gathered and not rank.fpdt:
            last = gathered(blocks[-1:])
        buffers = last + unreduced([]) + wide * head_table.trained * reduces + size * table
        yield Moment(gradients(layers, True), top + live.tail_backward, buffers, every_block)

    on_their_way = 3 if plan.offload.optimizer else 2  # one is written, one is reduced, one leaves for the host
    # Within a run of equal blocks memory changes evenly, once the buffers of the run above are gone.
    for stop, count in zip(itertools.accumulate(counts), counts, strict=True):
        for index in {*range(max(stop - on_their_way, stop - count), stop), stop - count}:
            saved = _stored(rank, index + 1, recompute, True) if rank.fpdt else waiting_below[index]
            buffers = gathered(blocks[max(index - 1, 0) : index + 1]) + unreduced(blocks[index : index + on_their_way])
            buffers += in_reduction(head_table) * (index == layers - 1)
            yield Moment(
                gradients(index + 2 if reduces else index, True),
                live.around + saved + held[index].working,
                buffers + tied + held[index].gradient,
                evicted_below[index],
            )
    leaving = wide * blocks[1].trained if reduces and plan.offload.optimizer and layers > 1 else 0
    leaving += wide * embedding.trained * reduces + embedding.gathered * bool(rank.fpdt)
    yield Moment(
        gradients(0, True),
        live.around + (_stored(rank, 0, recompute, False) if rank.fpdt else 0) + live.embedding,
        gathered([]) + unreduced(blocks[:1]) + leaving + 2 * tied + size * table * rank.first,  # two parts, and a sum
    )


def _largest_update(rank: Rank) -> int:
    """The most elements that the optimizer steps at once. Small buckets share an update, unless they are on disk."""
    largest = whole = own = 0
    for unit in (run for run in rank.units for _ in range(run.count)):
        whole, own = whole + unit.trained * rank.mesh.tensor, own + unit.trained_shard
        largest = max(largest, own)
        if whole >= _SMALL_UPDATE or rank.plan.offload.optimizer == "disk":
            whole = own = 0
    return largest


def most_held(rank: Rank) -> float:
    """The micro-batches whose activations the rank holds at once."""
    return max(rank.order.backlogs(rank.pipeline_rank)).microbatches if rank.mesh.pipeline > 1 else 1


def _other_microbatches(rank: Rank, store: Store, recompute: float) -> int:
    """What FPDT's store has of those that wait in a pipeline."""
    others = most_held(rank) - 1
    return round(others * store.total(rank, rank.model.layers, recompute, False)) if others else 0


def _stored(rank: Rank, layers: int, recompute: float, backward: bool) -> int:
    """The part of FPDT's store that is on the device."""
    assert rank.fpdt is not None
    store = Store.of(rank)
    total = store.total(rank, layers, recompute, backward) + _other_microbatches(rank, store, recompute)
    whole = store.hidden * (rank.mesh.tensor if rank.by_token else 1)  # before the first block, and after the last
    # The block that runs has taken its input, its output's gradient and attention's output.
    ends = rank.first and layers == 1, rank.last and layers == rank.model.layers
    left = total - backward * (store.output + sum(whole if end else store.hidden for end in ends))
    if not rank.fpdt.offload:
        return left
    if backward:  # four entries are leaving; the next chunk's inputs, and two chunks of keys, have come back
        key_gradients = min(rank.chunks - 1, 5)
        travelling = key_gradients * store.key_gradients + (key_gradients < 5) * whole
        travelling += whole + store.hidden + store.output + min(rank.chunks, 2) * store.keys
    else:
        travelling = min(1 + 2 * (rank.chunks - 1), 5) * whole
    budget = rank.device_budget
    return budget + travelling if 0 < budget < total else min(left, budget + travelling)


def host_chunks(rank: Rank, recompute: float) -> int:
    """The most bytes that FPDT's store has away from the device."""
    if not (rank.fpdt and rank.fpdt.offload):
        return 0
    store = Store.of(rank)
    passing = store.keys if recompute and rank.chunks == 1 else 0  # dropped, but still in flight
    total = store.total(rank, rank.model.layers, recompute) + _other_microbatches(rank, store, recompute)
    return max(total + passing - rank.device_budget, 0)
