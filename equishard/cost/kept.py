"""What the backend would choose to keep for backward, from predicted sizes."""

import math

from equishard.cost import speed
from equishard.cost.activations import Store
from equishard.cost.peak import activations_of, moments, most_held
from equishard.cost.rank import Rank
from equishard.keeping import SPENDABLE, Block, Keeping, Room, choose


def spends_free_memory(rank: Rank) -> bool:
    plan = rank.plan
    is_asked = plan.fpdt.device_budget is None if plan.fpdt else plan.checkpointing == "auto"
    return is_asked and rank.on_gpu and rank.hardware.memory is not None


def choose_keeping(rank: Rank, resting: int, host: float, disk: float) -> Keeping:
    """`resting` is the bytes of model state on the device. `host` and `disk` are free for chunks."""
    fpdt, layers = rank.fpdt, max(rank.model.layers, 1)
    recompute, offloads = fpdt.recompute if fpdt else None, bool(fpdt and fpdt.offload)
    if not (offloads or spends_free_memory(rank)):
        return Keeping(layers, layers * bool(recompute))
    spare = rank.device_budget
    if spends_free_memory(rank):
        peak = resting + max(map(sum, moments(rank, bool(recompute))))
        spare = max(int(SPENDABLE * (rank.hardware.memory or 0)) - peak, 0)
    store, held = Store.of(rank), max(activations_of(rank).blocks)
    chunks = most_held(rank) * rank.rows * rank.workload.seq_len / rank.pieces[0][1]
    graph = held.waiting if rank.fpdt and not rank.model.measured else held.working - held.waiting * (not rank.fpdt)
    everything = round(chunks * graph) if spends_free_memory(rank) and rank.mesh.expert == 1 else None
    if fpdt is None or not offloads:  # the peak has the chunks already
        return choose([Block(0, 0, everything, 1.0)] * layers, 0, Room(spare, 0), bool(recompute))
    inputs, attention = round(chunks * store.hidden), round(chunks * (store.keys + store.output))
    block = Block(inputs, attention, everything, speed.forward_time(rank) / layers)
    working = rank.chunks * (2 * store.hidden + store.key_gradients * (layers if rank.relays_chunks else 1))
    is_offered = fpdt.host_budget is not None or rank.plan.offload.path is not None
    host = max(min(host, math.inf if fpdt.host_budget is None else fpdt.host_budget), 0)
    return choose(
        [block] * layers, working, Room(spare, host, disk, rank.hardware.speed("disk"), is_offered), recompute
    )
