"""The time of a step, from its counted work and traffic and the hardware's speeds."""

from typing import NamedTuple

from equishard.cost.activations import Store
from equishard.cost.compute import Counts, pass_work
from equishard.cost.rank import Rank
from equishard.cost.traffic import Traffic, step_traffic
from equishard.keeping import Keeping
from equishard.rates import H200

_SHARDING = ("shard", "expert shard", "across nodes", "within node")  # the groups of ZeRO's collectives
_EACH_PASS = ("tensor", "sequence", "expert", "pipeline")  # the groups whose collectives a pass waits for
_BACKWARD = 2 / 3  # of a pass


class Copies(NamedTuple):
    """Bytes that cross between host and device, both ways together: beside compute, and while the device waits."""

    overlapped: int
    blocking: int


def host_link(rank: Rank, kept: Keeping) -> Copies:
    """The copies of one step."""
    offload, model, recompute = rank.plan.offload, rank.model, kept.input_only / kept.blocks
    overlapped = 2 * rank.passes * _read_in_forward(rank) if offload.parameters else 0
    blocking, gradients = 0, rank.total("trained_shard") * rank.gradient_itemsize
    if offload.optimizer and rank.plan.zero >= 2:  # each pass sends its sum, and a later one fetches the sum so far
        overlapped, blocking = overlapped + rank.passes * gradients, (rank.passes - 1) * gradients
    elif offload.optimizer:
        blocking = gradients
    if bool(offload.optimizer) != bool(offload.parameters):  # the new weights
        blocking += sum(u.count * b.width * b.itemsize for u in rank.units for b in u.buckets if b.trained)
    if rank.fpdt and rank.fpdt.offload:
        store, pairs = Store.of(rank), rank.chunks * (rank.chunks - 1) // 2
        each = (5 + recompute) * store.hidden + 2 * store.output + (2 + recompute) * store.keys
        layer = rank.chunks * each + pairs * ((2 + recompute) * store.keys + 2 * store.key_gradients)
        away = max(1 - kept.device / store.total(rank, model.layers, recompute), 0)
        overlapped += round(rank.passes * model.layers * layer * away)
    return Copies(overlapped, blocking)


class StepTime(NamedTuple):
    """Seconds by kind, and the share of a pipeline's schedule for which its ranks are idle, on average."""

    seconds: dict[str, float]
    bubble: float


def step_time(rank: Rank, traffic: Traffic, kept: Keeping) -> StepTime:
    """A pipeline's time is that of the rank that ends last, whichever `rank` is."""
    if (ranks := rank.mesh.pipeline) == 1:
        return StepTime(_own_time(rank, traffic, kept)[0], 0.0)
    stages, peers = rank.each_stage(), rank.along_pipeline()
    stages = peers if len(stages) == ranks else stages
    times = {
        each: _own_time(each, step_traffic(each, kept.input_only / kept.blocks), kept) for each in {*stages, *peers}
    }
    passes = [times[stage][1] / rank.passes for stage in stages]
    forward = 1 / ((2 if rank.workload.frozen else 3) + rank.reruns)
    length = rank.order.length([forward * time for time in passes], [(1 - forward) * time for time in passes])
    if rank.relays_chunks and not kept.input_only:  # the other stages add their time for the costliest chunk
        length = max(passes) + (sum(passes) - max(passes)) * _costliest_chunk(rank)
    idle = [max(length - rank.passes * sum(passes[index::ranks]), 0.0) for index in range(ranks)]
    seconds = (times[peer][0] | {"bubble": waits} for peer, waits in zip(peers, idle, strict=True))
    return StepTime(max(seconds, key=lambda kinds: sum(kinds.values())), sum(idle) / (ranks * length))


def _costliest_chunk(rank: Rank) -> float:
    """Its share of a pass. The last chunk attends to all the others."""
    attention = _attention_time(rank, pass_work(rank, 0)) / _pass_time(rank, Keeping(1))
    return (1 + attention * (1 - 1 / rank.chunks)) / rank.chunks


def _own_time(rank: Rank, traffic: Traffic, kept: Keeping) -> tuple[dict[str, float], float]:
    """Seconds by kind, and those within the passes. What compute hides of collectives and copies is left out."""
    speed, offload = rank.hardware.speed, rank.plan.offload
    compute, copies = rank.passes * _pass_time(rank, kept), host_link(rank, kept)
    sharding = blocking = in_passes = 0.0
    for (collective, group), sent in traffic.bytes.items():
        time = _collective_time(rank, group, sent, traffic.calls[collective, group])
        if group in _SHARDING and (rank.plan.zero == 3 or collective != "all_gather"):
            sharding += time
            continue
        available = compute if group in _EACH_PASS else compute / rank.passes
        time = _exposed(rank, time, min(time * _share_beside_compute(rank, group), available))
        blocking += time
        in_passes += time * (group in _EACH_PASS)
    # Below stage 2, gradients are reduced once, during the last backward.
    beside = compute * {3: 1, 2: _BACKWARD}.get(rank.plan.zero, _BACKWARD / rank.passes)
    collectives = _exposed(rank, sharding, beside)
    copying = copies.overlapped / speed("host_link")
    if offload.parameters == "disk":
        copying += 2 * rank.passes * _read_in_forward(rank) / speed("disk")
    copying = _exposed(rank, copying, compute + collectives)
    moving = rank.passes * kept.disk / speed("disk")  # written in forward, and read in backward
    waiting = sum(_exposed(rank, moving, share * compute) for share in (1 - _BACKWARD, _BACKWARD))
    seconds = {
        "compute": compute,
        "collectives": collectives + blocking,
        "host link": copying + copies.blocking / speed("host_link"),
        "optimizer": _update_time(rank),
    } | ({"disk": waiting} if kept.disk else {})
    return seconds, compute + in_passes + collectives * (rank.plan.zero >= 2) + copying + waiting


def _share_beside_compute(rank: Rank, group: str) -> float:
    """Of a group's collectives. Of each run of slices, the first to arrive and the last to leave are waited for."""
    tokens = rank.pieces[0][2]
    if group == "tensor":  # of two halves each way in forward; backward's run beside the weights' gradients
        return 3 / 4 * rank.overlaps_tensor(tokens)
    if group == "sequence":
        return 1 / 2 * rank.overlaps_sequence(tokens)
    if group == "expert":  # the last slice returns while the earlier ones are sorted back and summed
        return 0 if (slices := rank.expert_slices(tokens)) == 1 else 1 - 1 / (2 * slices)
    if group == "replica":  # behind the last backward
        return 1
    return float(group in _SHARDING and rank.on_gpu)  # the gather after an update, behind the next forward


def _read_in_forward(rank: Rank) -> int:
    return sum(unit.count * unit.calls * unit.shard for unit in rank.units)


def _exposed(rank: Rank, time: float, beside: float) -> float:
    """What `time` adds to something that runs `beside` it."""
    return time - rank.hardware.speed("overlap") * min(time, beside)


def _attention_time(rank: Rank, work: Counts) -> float:
    speed = rank.hardware.speed
    rate = speed("matmul" if rank.itemsize < 4 else "matmul_fp32") * speed("attention")
    return work["attention"] / (rate * H200.cudnn.at(rank.model.head_size) / H200.cudnn.wide.value)


def forward_time(rank: Rank) -> float:
    """Of one micro-batch."""
    return (1 - _BACKWARD) * _pass_time(rank, Keeping(1, everything=int(rank.reruns)))


def _pass_time(rank: Rank, kept: Keeping) -> float:
    speed, work = rank.hardware.speed, pass_work(rank, kept.input_only / kept.blocks, kept.everything / kept.blocks)
    # Each gradient is added to its flat buffer.
    moved = work["moved"] + rank.total("trained") * (rank.itemsize + 2 * rank.gradient_itemsize)
    if rank.plan.zero == 3:  # evicted weights are cast from the master again
        moved += 6 * rank.total("castable")
    device = work["matmul"] / speed("matmul") + work["matmul_fp32"] / speed("matmul_fp32")
    device += _attention_time(rank, work) + moved / speed("memory")
    return device + _exposed(rank, work["calls"] / speed("calls"), device)


def _collective_time(rank: Rank, group: str, sent: int, calls: int) -> float:
    """A ring enters and leaves each machine once, so it can use the network links of all its ranks there."""
    mesh, node, speed = rank.mesh, rank.hardware.node, rank.hardware.speed
    whole_shard_group = mesh.tensor * rank.shards
    whole_replica = whole_shard_group * mesh.pipeline
    if group in ("pipeline", "tied"):  # between two ranks; the slowest pair sets the pace
        return sent / speed("across_nodes" if whole_replica > node else "within_node") + calls / speed("hops")
    stride, span = {  # between the group's ranks, and from its first to past its last
        "tensor": (1, mesh.tensor),
        "sequence": (mesh.tensor, mesh.tensor * mesh.sequence),
        "shard": (mesh.tensor, whole_shard_group),
        "expert": (mesh.tensor, mesh.tensor * mesh.expert),
        "expert shard": (mesh.tensor * mesh.expert, whole_shard_group),
        "within node": (mesh.tensor, min(node, whole_shard_group)),
        "across nodes": (node, whole_shard_group),
        "replica": (whole_replica, mesh.size()),
    }.get(group, (1, mesh.size()))
    ranks, here = max(span // stride, 1), max(min(span, node) // stride, 1)
    time = sent / speed("within_node")
    if span > node:  # an all-to-all sends each part straight to its rank
        crossing = (ranks - here) / max(ranks - 1, 1) if group in ("sequence", "expert") else 1 / here
        time = max(time, sent * crossing / speed("across_nodes"))
    return time + calls * (ranks - 1).bit_length() / speed("hops")


def _update_time(rank: Rank) -> float:
    speed, place, elements = rank.hardware.speed, rank.plan.offload.optimizer, rank.total("trained_shard")
    # The master and the moments are read and written, the gradient is read twice, and the weight is written.
    moved = elements * (8 * (1 + rank.workload.moments) + 2 * rank.gradient_itemsize + rank.itemsize)
    if place is None:
        return moved / speed("memory")
    return elements / speed("host_update") + (moved / speed("disk") if place == "disk" else 0)
