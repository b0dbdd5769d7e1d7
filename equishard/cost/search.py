"""Searches for the plans that fit in memory, and for the longest context that fits."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

from equishard.cost.architecture import Architecture
from equishard.cost.inputs import Hardware, Workload
from equishard.cost.prediction import Prediction, predict
from equishard.cost.rank import Rank
from equishard.mesh import Mesh
from equishard.pipeline import MICROBATCHES_PER_RANK
from equishard.plan import FPDT, Offload, Plan

LONGEST = 2**31 - 1
"""Masks count tokens in 32 bits."""

_CHUNK_TOKENS_PER_RANK = {"cuda": (16384, 4096, 1024), "cpu": (1024, 256, 64)}
_NEARLY_AS_LONG = 0.9  # a plan that reaches this share of the longest context competes for it by its speed
_MOST_PIPELINE_RANKS = 16
_MOST_PIPELINE_BLOCKS = 256  # cutting takes a time that grows with their square
_OFFLOADS = (Offload(), Offload(optimizer="cpu"), Offload(optimizer="cpu", parameters="cpu"))
_TO_DISK = (Offload(optimizer="disk"), Offload(optimizer="disk", parameters="cpu"))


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
    """Chunk sizes to try."""
    return [piece * mesh.sequence for piece in _CHUNK_TOKENS_PER_RANK[hardware.kind] if model.splits_tokens]


def _with_sequence_split(model: Architecture, layout: Plan, **saving: Any) -> Plan:
    """Apply the `saving` settings. With recomputation on, sequence parallelism also shrinks the saved inputs."""
    return dataclasses.replace(layout, sequence_split=layout.mesh.tensor > 1 and not model.measured, **saving)


def _lowest_memory_plans(model: Architecture, layout: Plan, hardware: Hardware) -> Iterator[Plan]:
    """FPDT plans that store chunks wherever there is room."""
    for chunk in _chunks(model, layout.mesh, hardware):
        if hardware.kind == "cuda":
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk))
        else:  # the host is the device
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk, offload=False, recompute=True))
        if hardware.disk:
            host = 0 if hardware.kind == "cpu" else hardware.host_memory or 0
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk, host_budget=host))


def _activation_options(model: Architecture, layout: Plan, seq_len: int, hardware: Hardware) -> Iterator[Plan]:
    """Ways to reduce activation memory, roughly from the fastest to the smallest."""
    yield layout
    yield _with_sequence_split(model, layout, checkpointing="auto" if hardware.kind == "cuda" else True)
    for chunk in dict.fromkeys(min(chunk, seq_len) for chunk in _chunks(model, layout.mesh, hardware)):
        if chunk < seq_len:
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk, offload=False))
        if hardware.kind == "cuda":
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk))
        if hardware.kind == "cuda" and hardware.disk:
            yield _with_sequence_split(model, layout, fpdt=FPDT(chunk=chunk, host_budget=hardware.host_memory))
    yield from _lowest_memory_plans(model, layout, hardware)


def _layouts(model: Architecture, hardware: Hardware, base: Plan) -> Iterator[Plan]:
    """Plans that differ from `base` only in where the state lives, so its precision is kept."""
    offloads = _OFFLOADS + _TO_DISK * bool(hardware.disk) if hardware.kind == "cuda" else _OFFLOADS[:1]
    meshes = [one for mesh in _meshes(model, hardware) for one in _with_experts(model, mesh, hardware)]
    for mesh, offload, zero in itertools.product(meshes, offloads, range(4)):
        least = 3 if offload.parameters else 2 if offload.optimizer else int(mesh.size("data", "sequence") > 1)
        if zero == least or (zero > least and mesh.size("data", "sequence") > 1):
            placed = dataclasses.replace(offload, path=base.offload.path)
            yield dataclasses.replace(_bare(base), mesh=mesh, zero=zero, offload=placed)


def _bare(base: Plan) -> Plan:
    """`base` without the settings that the search chooses."""
    kept = ("precision", "reduce_dtype", "kernels", "compile", "timeout")
    return Plan(**{name: getattr(base, name) for name in kept})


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
    if rows < ranks:  # the stages can share one row's chunks
        chunks = [chunk for chunk in _chunks(model, layout.mesh, hardware) if ranks * chunk <= workload.seq_len]
        plans = (dataclasses.replace(layout, fpdt=FPDT(chunk=chunk), microbatches=1) for chunk in chunks)
        costs = [Prediction(Rank(model, plan, workload, hardware)) for plan in plans if layout.schedule == "1f1b"]
        return min((cost for cost in costs if cost.fits), key=lambda cost: cost.effort, default=None)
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
        if found and found[-1].workload.accumulate == counts[0] and not found[-1].recompute:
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

    Example:
        best = cost.rank_plans(model, workload, hardware)[0].plan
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
        plans: the plans to try. Of those that come within a tenth of the longest length, the fastest wins.
        workload: the step to fit. Its `seq_len` is ignored.
        hardware: the devices and their memory.

    Returns:
        The prediction at that length, or None if not even one token fits.

    Example:
        longest = cost.longest_context(model, cost.frugal_plans(model, hardware), workload, hardware)
    """
    limit = model.positions or LONGEST
    steps = {step << power for power in range(25) for step in range(128, 256)}
    lengths = sorted({length for length in (*range(1, 128), *steps) if length < limit} | {limit})

    def cost(plan: Plan, index: int) -> Prediction:
        return predict(model, plan, dataclasses.replace(workload, seq_len=lengths[index]), hardware, rank=None)

    reached: dict[Plan, int] = {}
    bar = 0
    for plan in plans:
        if cost(plan, bar).fits:
            reached[plan] = bisect.bisect(range(len(lengths)), False, bar + 1, key=lambda i: not cost(plan, i).fits) - 1
            bar = max(bar, bisect.bisect_left(lengths, _NEARLY_AS_LONG * lengths[reached[plan]]))
    rivals = [plan for plan, index in reached.items() if index >= bar]
    best = min(rivals, key=lambda plan: (round(math.log(cost(plan, bar).effort, 1.02)), -reached[plan]), default=None)
    return None if best is None else cost(best, reached[best])


def frugal_plans(model: Architecture, hardware: Hardware, base: Plan | None = None) -> Iterator[Plan]:
    """Yield the plans that use the least memory, for `longest_context`.

    They have the highest ZeRO stage and FPDT, or checkpointing for a model whose tokens cannot be split.

    Args:
        model: the model's architecture.
        hardware: the devices and their memory.
        base: a plan whose precision the results keep.

    Example:
        plans = list(cost.frugal_plans(model, hardware))
    """
    for layout in _layouts(model, hardware, base or Plan()):
        if layout.mesh.replica == 1 and (layout.zero == 3 or layout.mesh.size("data", "sequence") == 1):
            yield from _lowest_memory_plans(model, layout, hardware)
            if not model.splits_tokens:
                yield dataclasses.replace(layout, checkpointing=True)
