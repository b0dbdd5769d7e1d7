"""A rough time for a step. It only puts plans in order, so one set of round figures stands for all hardware."""

from equishard.cost.activations import Store
from equishard.cost.rank import Rank
from equishard.cost.traffic import Traffic, logit_passes

FLOPS = 500e12  # in 16 bits; fp32 is taken to be 8 times slower
WITHIN_NODE, ACROSS_NODES, HOST_LINK, DISK = 300e9, 40e9, 40e9, 3e9  # bytes a second
HOST_UPDATES = 1e9  # parameters a second
LATENCY = 10e-6  # for each doubling of a collective's ranks, and for each kernel
KERNELS = 40  # in a block's forward and backward
EXPOSED = 0.1  # of the shorter of two things that overlap


def host_link(rank: Rank, recompute: bool) -> int:
    """Bytes that cross between host and device in a step, both ways together."""
    offload, model = rank.plan.offload, rank.model
    shard = rank.root.width + model.layers * rank.block.width
    crossing = 2 * rank.passes * shard * rank.itemsize if offload.parameters else 0
    if not rank.workload.frozen:
        if offload.optimizer:  # a later pass fetches the sum so far
            crossing += (2 * rank.passes - 1 if rank.plan.zero >= 2 else 1) * shard * rank.gradient_itemsize
        if bool(offload.optimizer) != bool(offload.parameters):
            crossing += shard * rank.itemsize
    if rank.fpdt and rank.fpdt.offload:
        store, pairs = Store.of(rank), rank.chunks * (rank.chunks - 1) // 2
        each = (5 + recompute) * store.hidden + 2 * store.output + (2 + recompute) * store.keys
        layer = rank.chunks * each + pairs * ((2 + recompute) * store.keys + 2 * store.key_gradients)
        away = max(1 - rank.fpdt.device_budget / store.total(rank, model.layers, recompute), 0)
        crossing += round(rank.passes * model.layers * layer * away)
    return crossing


def seconds(rank: Rank, traffic: Traffic, recompute: bool) -> float:
    model, mesh, offload, length = rank.model, rank.mesh, rank.plan.offload, rank.workload.seq_len
    tokens = sum(count * own for count, _, own in rank.pieces)
    idle = 3 * (model.experts - model.chosen) * rank.slices.width * model.hidden if model.experts else 0
    matmuls = 3 + (rank.fpdt is not None or rank.plan.checkpointing) + recompute
    flops = 2.0 * tokens * (sum(rank.slices.block) - idle) * model.layers * matmuls
    flops += 2 * tokens * rank.slices.vocabulary * model.embedding * (2 + logit_passes(rank))
    seen = length / 2 * (model.layers - model.windowed) + min(length / 2, model.window) * model.windowed
    flops += 4 * rank.rows * length * seen * len(rank.attended.query) * model.head_size * (3.5 + recompute)
    kernels = model.layers * rank.chunks * (KERNELS + 2 * rank.chunks)
    compute = rank.passes * (flops / FLOPS * (8 if rank.itemsize == 4 else 1) + kernels * LATENCY)

    spans = {"tensor": mesh.tensor, "sequence": mesh.tensor * mesh.sequence, "shard": mesh.tensor * rank.shards}
    spans["within node"] = min(rank.hardware.node, mesh.size())
    blocking, overlapped = 0.0, host_link(rank, recompute) / HOST_LINK
    for key, sent in traffic.bytes.items():
        span = spans.get(key[1], mesh.size())
        time = sent / (WITHIN_NODE if span <= rank.hardware.node else ACROSS_NODES)
        time += traffic.calls[key] * LATENCY * (span - 1).bit_length()
        if key[1] in ("shard", "across nodes", "within node"):
            overlapped += time
        else:
            blocking += time
    if offload.optimizer and not rank.workload.frozen:
        shard = rank.root.width + model.layers * rank.block.width
        blocking += shard * (1 / HOST_UPDATES + (32 / DISK if offload.optimizer == "disk" else 0))
    return max(compute, overlapped) + EXPOSED * min(compute, overlapped) + blocking
