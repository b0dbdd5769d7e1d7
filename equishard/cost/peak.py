"""Device memory through a step. It rises in forward and changes evenly in backward, so a few moments bound it."""

from collections.abc import Iterator
from typing import NamedTuple

from equishard.cost.activations import Activations, Store
from equishard.cost.rank import Rank


class Moment(NamedTuple):
    """What a step has added to the parameters, masters and optimizer state that are always there.

    `buffers` are gathered weights and gradients on their way to being kept. `evicted` is negative: the 16-bit weights
    that a lone GPU at stage 3 has freed until their block's backward.
    """

    gradients: int
    activations: int
    buffers: int
    evicted: int = 0


def moments(rank: Rank, recompute: bool) -> Iterator[Moment]:
    plan, model, size, wide = rank.plan, rank.model, rank.itemsize, rank.gradient_itemsize
    root, block, live, trained = rank.root, rank.block, Activations(rank), not rank.workload.frozen

    # Gradients stay whole below stage 2. From it on they are reduced as backward goes, and then perhaps offloaded.
    reduces = plan.zero >= 2 and (rank.shards > 1 or plan.offload.optimizer is not None)
    kept = 0 if reduces and plan.offload.optimizer else wide / (rank.owners if reduces else 1)
    earlier = rank.passes > 1  # the gradients of earlier passes are all there

    def gradients(blocks: int, with_root: bool) -> int:
        if earlier:
            blocks, with_root = block.count, True
        return round(kept * (blocks * block.size + (with_root and (earlier or not reduces)) * root.size))

    def gathered(blocks: int) -> int:
        return 0 if rank.resident else size * (root.size + min(blocks, block.count) * block.size)

    def unreduced(blocks: int) -> int:
        """The root's and those of `blocks`. Gloo receives the other ranks' parts beside the last of them."""
        inbox = 0 if rank.on_gpu or blocks < 2 else block.size - block.width
        return wide * (root.size + blocks * block.size + inbox) if reduces else 0

    table = rank.slices.vocabulary * model.embedding * trained
    rounded = size * table if size < 4 and rank.on_gpu else 0
    head = 4 * table + rounded  # summed in fp32, then rounded
    if size < 4 and not rank.on_gpu:  # a CPU also widens the weight
        head = 4 * table + 4 * rank.slices.vocabulary * model.embedding
    waiting = size * table if model.tied and not rank.fpdt else 0  # for the embedding's part
    # A weight's own gradient exists just before a block's activations peak (the last layer's), or well after.
    last = size * model.hidden * rank.slices.width * max(model.experts, 1)
    largest = max(last - live.inner, size * max(rank.slices.block) - 4 * live.inner, 0) * trained

    def saved(layers: int, backward: bool = True) -> int:
        """With the lowest `layers` still to run backward; the highest of them is in its `backward`, or not yet."""
        if rank.fpdt:
            return _stored(rank, layers, recompute, backward) + live.working * backward
        if plan.checkpointing:
            return layers * live.checkpoint + live.working * backward
        return (layers - backward) * live.block + live.working * backward

    def evicted(blocks: int) -> int:
        casts = rank.on_gpu and rank.resident and plan.zero == 3 and size < 4 and not plan.offload.optimizer
        return -size * block.size * blocks if casts and trained and not rank.fpdt else 0

    every_block = evicted(model.layers)
    top = live.around + saved(model.layers, backward=False)
    if not (rank.fpdt or plan.checkpointing):
        yield Moment(gradients(0, False), top + live.forward_end, gathered(1), evicted(model.layers - 1))
    # Each chunk adds to the head's one sum of gradients. The last rounds it, when its logits are gone.
    yield Moment(gradients(0, False), top + live.tail + live.logits, gathered(1) + head - rounded, every_block)
    yield Moment(gradients(0, False), top + live.tail, gathered(1) + head, every_block)
    yield Moment(gradients(0, True), top + live.tail_backward, gathered(1) + unreduced(0) + size * table, every_block)
    on_their_way = 3 if plan.offload.optimizer else 2  # one is written, one is reduced, one leaves for the host
    leaving = wide * block.size if reduces and plan.offload.optimizer and model.layers > 1 else 0
    for done in {*range(min(on_their_way, model.layers)), model.layers - 1}:
        yield Moment(
            gradients(max(done - 1, 0) if reduces else done + 1, True),
            live.around + saved(model.layers - done),
            gathered(min(2, model.layers - done)) + unreduced(min(done + 1, on_their_way)) + waiting + largest,
            evicted(model.layers - done - 1),
        )
    yield Moment(
        gradients(block.count, True),
        live.around + (_stored(rank, 0, recompute, False) if rank.fpdt else 0) + live.hidden,
        gathered(0) + unreduced(1) + leaving + 2 * waiting + size * table,  # the two parts, and their sum
    )
    # Without the kernel, the update widens one bucket's 16-bit gradients.
    scaled = 4 * max(root.width, block.width) * trained * (wide < 4)
    scaled = 0 if rank.on_gpu and (rank.fused or plan.offload.optimizer) else scaled
    yield Moment(0 if plan.offload.optimizer else round(kept * (root.size + block.count * block.size)), 0, scaled)


def _stored(rank: Rank, layers: int, recompute: bool, backward: bool) -> int:
    """The part of FPDT's store that is on the device."""
    assert rank.fpdt is not None
    store = Store.of(rank)
    total = store.total(rank, layers, recompute, backward)
    if not rank.fpdt.offload:
        return total - backward * (store.output + 2 * store.hidden)  # the block that runs has taken these
    whole = store.hidden * (rank.mesh.tensor if rank.by_token else 1)  # before the first block, and after the last
    if backward:  # four entries are leaving; the next chunk's inputs, and two chunks of keys, have come back
        key_gradients = min(rank.chunks - 1, 5)
        travelling = key_gradients * store.key_gradients + (key_gradients < 5) * whole
        travelling += whole + store.hidden + store.output + min(rank.chunks, 2) * store.keys
    else:
        travelling = min(1 + 2 * (rank.chunks - 1), 5) * whole
    budget = rank.fpdt.device_budget
    return budget + travelling if 0 < budget < total else min(total, budget + travelling)


def host_chunks(rank: Rank, recompute: bool) -> int:
    """The most bytes that FPDT's store has in host memory."""
    if not (rank.fpdt and rank.fpdt.offload):
        return 0
    store = Store.of(rank, rank.on_gpu)
    passing = store.keys if recompute and rank.chunks == 1 else 0  # dropped, but still in flight
    return max(store.total(rank, rank.model.layers, recompute) + passing - rank.fpdt.device_budget, 0)


def host_demand(rank: Rank, recompute: bool) -> int:
    """The host memory without which the backend will not start a forward: its own bound, a little above the peak."""
    if not (rank.fpdt and rank.fpdt.offload):
        return 0
    store, layers = Store.of(rank, rank.on_gpu), rank.model.layers
    each = (layers + 2) * store.hidden + (1 if recompute else layers) * (store.keys + store.output) + 2 * store.keys
    return max(rank.chunks * each - rank.fpdt.device_budget, host_chunks(rank, recompute))
