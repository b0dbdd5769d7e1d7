"""Searches for the plans that fit in memory, and for the longest context that fits."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from equishard.cost.architecture import Architecture
from equishard.cost.inputs import USABLE, Hardware, Workload
from equishard.cost.prediction import Prediction, predict
from equishard.cost.rank import Rank
from equishard.mesh import Mesh
from equishard.pipeline import MICROBATCHES_PER_RANK
from equishard.plan import FPDT, Offload, Plan

LONGEST = 2**31 - 1
"""Masks count tokens in 32 bits."""

_CHUNK_TOKENS_PER_RANK = {"cuda": (16384, 4096, 1024), "cpu": (1024, 256, 64)}
_DEVICE_BUDGET_FRACTION = 0.8  # of the device memory that a plan leaves free, the share that may hold its chunks
_MOST_PIPELINE_RANKS = 16
_MOST_PIPELINE_BLOCKS = 256  # cutting takes a time that grows with their square
_OFFLOADS = (Offload(), Offload(optimizer="cpu"), Offload(optimizer="cpu", parameters="cpu"))


def tensor_sizes(hardware: Hardware) -> list[int]:
    """The numbers of tensor ranks that the search tries: those whose groups stay within a node."""
    devices, node = hardware.devices, hardware.node
    sizes = range(1, min(node, devices) + 1)
    return [size for size in sizes if devices % size == 0 and (devices <= node or node % size == 0)]


def _heads_of_a_tensor_rank(model: Architecture, ranks: int) -> int:
    """0 if the model cannot be split so."""
    if model.measured and ranks > 1:
        first = model.measured.tensor.get(ranks)
        return min(first.heads, max(model.heads // ranks, 1)) if isinstance(first, Architecture) else 0
    return model.heads // ranks if ranks <= min(model.width, model.vocabulary) else 0


def _meshes(model: Architecture, hardware: Hardware) -> Iterator[Mesh]:
    """Every rank gets heads. The shard groups of MiCS stay within a node."""
    devices, node = hardware.devices, hardware.node
    for tensor in tensor_sizes(hardware):
        heads = _heads_of_a_tensor_rank(model, tensor)
        for sequence in range(1, (heads if model.splits_tokens else min(heads, 1)) + 1):
            if devices % (inner := tensor * sequence) == 0:
                yield Mesh(data=devices // inner, sequence=sequence, tensor=tensor)
                if devices > node > tensor and devices % node == 0 and node % inner == 0:
                    yield Mesh(replica=devices // node, data=node // inner, sequence=sequence, tensor=tensor)


def _with_experts(model: Architecture, mesh: Mesh, hardware: Hardware) -> Iterable[Mesh]:
    """`mesh` with its experts whole, divided within a node, and divided as far as they go."""
    most = max(model.experts * model.divisible_experts, 1)
    limits = 1, min(most, max(hardware.node // mesh.tensor, 1)), most
    return dict.fromkeys(map(mesh.with_experts_up_to, limits))


def _chunks(model: Architecture, mesh: Mesh, hardware: Hardware) -> list[int]:
    """Chunk sizes to try. Pinned memory is allocated in powers of two, so a rank's block input stays just below one."""
    if not model.splits_tokens:
        return []
    fill = (1 << model.hidden.bit_length() - 1) / model.hidden if hardware.kind == "cuda" else 1
    return [int(piece * fill) // 64 * 64 * mesh.sequence for piece in _CHUNK_TOKENS_PER_RANK[hardware.kind]]


def _with_sequence_split(model: Architecture, layout: Plan, **saving: Any) -> Plan:
    """Apply the `saving` settings. With recomputation on, sequence parallelism also shrinks the saved inputs."""
    return dataclasses.replace(layout, sequence_split=layout.mesh.tensor > 1 and not model.measured, **saving)


def _lowest_memory_plans(model: Architecture, layout: Plan, hardware: Hardware) -> Iterator[Plan]:
    """FPDT plans that store chunks in host memory and in whatever device memory is left."""
    for chunk in _chunks(model, layout.mesh, hardware):
        if hardware.kind == "cpu":  # the host is the device
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk, offload=False, recompute=True))
            continue
        step = Workload(seq_len=min(8 * chunk, model.positions or LONGEST))
        used = Prediction(Rank(model, _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk)), step, hardware)).peak
        if (spare := USABLE * (hardware.memory or math.inf) - used) >= 0:
            budget = int(_DEVICE_BUDGET_FRACTION * spare) >> 30 << 30 if hardware.memory else 0
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk, device_budget=budget))


def _activation_options(model: Architecture, layout: Plan, seq_len: int, hardware: Hardware) -> Iterator[Plan]:
    """Ways to reduce activation memory, roughly from the fastest to the smallest."""
    yield layout
    yield _with_sequence_split(model, layout, checkpointing=True)
    for chunk in dict.fromkeys(min(chunk, seq_len) for chunk in _chunks(model, layout.mesh, hardware)):
        if chunk < seq_len:
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk, offload=False))
        if hardware.kind == "cuda":
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk))
    yield from _lowest_memory_plans(model, layout, hardware)


def _layouts(model: Architecture, hardware: Hardware, base: Plan) -> Iterator[Plan]:
    """Plans that differ from `base` only in where the state lives, so its precision is kept."""
    offloads = _OFFLOADS if hardware.kind == "cuda" else _OFFLOADS[:1]
    meshes = [one for mesh in _meshes(model, hardware) for one in _with_experts(model, mesh, hardware)]
    for mesh, offload, zero in itertools.product(meshes, offloads, range(4)):
        least = 3 if offload.parameters else 2 if offload.optimizer else int(mesh.size("data", "sequence") > 1)
        if zero == least or (zero > least and mesh.size("data", "sequence") > 1):
            yield dataclasses.replace(_bare(base), mesh=mesh, zero=zero, offload=offload)


def _bare(base: Plan) -> Plan:
    """`base` without the settings that the search chooses."""
    return Plan(precision=base.precision, reduce_dtype=base.reduce_dtype, kernels=base.kernels, timeout=base.timeout)


def _pipelines(model: Architecture, hardware: Hardware, base: Plan) -> Iterator[Plan]:
    """Only at stage 1 and without offload: a pipeline gains by moving no state for each micro-batch."""
    blocks = len(model.blocks)
    if not model.is_chain or blocks > _MOST_PIPELINE_BLOCKS:
        return
    for tensor, ranks in itertools.product(tensor_sizes(hardware), range(2, min(_MOST_PIPELINE_RANKS, blocks) + 1)):
        data, left_over = divmod(hardware.devices, tensor * ranks)
        if left_over or not _heads_of_a_tensor_rank(model, tensor):
            continue
        for mesh in _with_experts(model, Mesh(pipeline=ranks, data=data, tensor=tensor), hardware):
            for schedule in ("1f1b", "interleaved") if blocks >= 2 * ranks else ("1f1b",):
                yield dataclasses.replace(_bare(base), mesh=mesh, zero=int(data > 1), schedule=schedule)


def _fastest_pipeline(model: Architecture, layout: Plan, workload: Workload, hardware: Hardware) -> Prediction | None:
    """More micro-batches shrink the bubble and the activations, until they are too small to keep a device busy.

    Without a batch size, it gets the rows that the mesh would have with data ranks in place of the pipeline's.
    """
    ranks = layout.mesh.pipeline
    rows = -(-workload.batch // layout.mesh.size("data")) if workload.batch else workload.accumulate * ranks
    if rows < ranks:
        return None
    least = max(workload.accumulate, MICROBATCHES_PER_RANK * ranks) if workload.batch else rows
    counts = sorted({-(-rows // (1 << power)) for power in range(32) if rows >> power >= least} | {rows}, reverse=True)
    for plan in (layout, _with_sequence_split(model, layout, checkpointing=True)):
        best = None
        for count in counts:
            cost = Prediction(Rank(model, plan, dataclasses.replace(workload, accumulate=count), hardware))
            if not cost.fits or (best and cost.effort >= best.effort):
                break
            best = cost
        if best:
            return best
    return None


def _fastest_fit(model: Architecture, layout: Plan, workload: Workload, hardware: Hardware) -> Prediction | None:
    """The fastest variant of `layout` that fits. If the batch size is given, it may add micro-batches."""
    tiny = dataclasses.replace(workload, seq_len=1, batch=None, accumulate=1)
    if not Prediction(Rank(model, layout, tiny, hardware)).fits:
        return None
    rows = -(-(workload.batch or 1) // layout.mesh.size("replica", "data"))
    counts = sorted({min(workload.accumulate << power, max(rows, workload.accumulate)) for power in range(32)})
    found = []
    for plan in _activation_options(model, layout, workload.seq_len, hardware):
        for count in counts:
            cost = Prediction(Rank(model, plan, dataclasses.replace(workload, accumulate=count), hardware))
            if cost.fits:
                found.append(cost)
                break
        if found and found[-1].workload.accumulate == counts[0]:
            break
    return min(found, key=lambda cost: cost.effort, default=None)


def rank_plans(
    model: Architecture, workload: Workload, hardware: Hardware, base: Plan | None = None
) -> list[Prediction]:
    """Return the fastest plan that fits for each mesh and ZeRO stage, best first: sorted by `effort`.

    Args:
        model: the model's architecture.
        workload: the batch and sequence length of one step.
        hardware: the devices and their memory.
        base: a plan whose precision the results keep.
    """
    base = base or Plan()
    found = [_fastest_fit(model, layout, workload, hardware) for layout in _layouts(model, hardware, base)]
    found += [_fastest_pipeline(model, layout, workload, hardware) for layout in _pipelines(model, hardware, base)]
    best: dict[tuple[Mesh, int], Prediction] = {}
    for cost in sorted(filter(None, found), key=lambda cost: cost.effort):
        best.setdefault((cost.plan.mesh, cost.plan.zero), cost)
    return [cost.fullest for cost in best.values()]


def longest_context(
    model: Architecture, plans: Iterable[Plan], workload: Workload, hardware: Hardware
) -> Prediction | None:
    """Find the longest sequence that fits, to within 1%.

    Args:
        model: the model's architecture.
        plans: the plans to try. Of those that reach the longest length, the first one wins.
        workload: the step to fit. Its `seq_len` is ignored.
        hardware: the devices and their memory.

    Returns:
        The prediction at that length, or None if not even one token fits.
    """
    limit = model.positions or LONGEST
    steps = {step << power for power in range(25) for step in range(128, 256)}
    lengths = sorted({length for length in (*range(1, 128), *steps) if length < limit} | {limit})
    best, known = None, 0

    def cost(plan: Plan, index: int) -> Prediction:
        return predict(model, plan, dataclasses.replace(workload, seq_len=lengths[index]), hardware, rank=None)

    for plan in plans:
        if known < len(lengths) and cost(plan, known).fits:
            known = bisect.bisect(range(len(lengths)), False, known + 1, key=lambda i: not cost(plan, i).fits)
            best = cost(plan, known - 1)
    return best


def frugal_plans(model: Architecture, hardware: Hardware, base: Plan | None = None) -> Iterator[Plan]:
    """Yield the plans that use the least memory, for `longest_context`.

    They have the highest ZeRO stage and FPDT, or checkpointing for a model whose tokens cannot be split.

    Args:
        model: the model's architecture.
        hardware: the devices and their memory.
        base: a plan whose precision the results keep.
    """
    for layout in _layouts(model, hardware, base or Plan()):
        if layout.mesh.replica == 1 and (layout.zero == 3 or layout.mesh.size("data", "sequence") == 1):
            yield from _lowest_memory_plans(model, layout, hardware)
            if not model.splits_tokens:
                yield dataclasses.replace(layout, checkpointing=True)
