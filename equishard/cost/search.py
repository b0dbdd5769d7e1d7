"""The plans that fit, and the longest context that does."""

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
from equishard.plan import FPDT, Offload, Plan

LONGEST = 2**31 - 1
"""Masks count tokens in 32 bits."""

_PIECES = {"cuda": (16384, 4096, 1024), "cpu": (1024, 256, 64)}  # a chunk's tokens on one rank
_SPARE = 0.8  # of the device memory that a plan leaves free, the share that may hold its chunks
_OFFLOADS = (Offload(), Offload(optimizer="cpu"), Offload(optimizer="cpu", parameters="cpu"))


def _meshes(model: Architecture, hardware: Hardware) -> Iterator[Mesh]:
    """Every rank gets heads. Tensor groups stay within a node, and so do the shard groups of MiCS."""
    devices, node = hardware.devices, hardware.node
    for tensor in range(1, min(node, model.heads, model.width, model.vocabulary) + 1):
        if devices % tensor or (devices > node and node % tensor):
            continue
        for sequence in range(1, model.heads // tensor + 1):
            if devices % (inner := tensor * sequence) == 0:
                yield Mesh(data=devices // inner, sequence=sequence, tensor=tensor)
                if devices > node > tensor and devices % node == 0 and node % inner == 0:
                    yield Mesh(replica=devices // node, data=node // inner, sequence=sequence, tensor=tensor)


def _chunks(model: Architecture, mesh: Mesh, hardware: Hardware) -> list[int]:
    """Pinned memory comes in powers of two, so a rank's block input is made to fall just short of one."""
    fill = (1 << model.hidden.bit_length() - 1) / model.hidden if hardware.kind == "cuda" else 1
    return [int(piece * fill) // 64 * 64 * mesh.sequence for piece in _PIECES[hardware.kind]]


def _with(layout: Plan, **saving: Any) -> Plan:
    """Once blocks run twice anyway, the sequence split shrinks what they keep."""
    return dataclasses.replace(layout, sequence_split=layout.mesh.tensor > 1, **saving)


def _frugal(model: Architecture, layout: Plan, hardware: Hardware) -> Iterator[Plan]:
    """FPDT with all the room there is for its chunks: the host's, and what is spare on the device."""
    for chunk in _chunks(model, layout.mesh, hardware):
        if hardware.kind == "cpu":  # the host is the device
            yield _with(layout, fpdt=FPDT(chunk=chunk, offload=False, recompute=True))
            continue
        step = Workload(seq_len=min(8 * chunk, model.positions or LONGEST))
        used = Prediction(Rank(model, _with(layout, fpdt=FPDT(chunk=chunk)), step, hardware)).peak
        if (spare := USABLE * (hardware.memory or math.inf) - used) >= 0:
            budget = int(_SPARE * spare) >> 30 << 30 if hardware.memory else 0
            yield _with(layout, fpdt=FPDT(chunk=chunk, device_budget=budget))


def _savings(model: Architecture, layout: Plan, seq_len: int, hardware: Hardware) -> Iterator[Plan]:
    """Ways to hold fewer activations, roughly from the quickest to the smallest."""
    yield layout
    yield _with(layout, checkpointing=True)
    for chunk in dict.fromkeys(min(chunk, seq_len) for chunk in _chunks(model, layout.mesh, hardware)):
        if chunk < seq_len:
            yield _with(layout, fpdt=FPDT(chunk=chunk, offload=False))
        if hardware.kind == "cuda":
            yield _with(layout, fpdt=FPDT(chunk=chunk))
    yield from _frugal(model, layout, hardware)


def _layouts(model: Architecture, hardware: Hardware, base: Plan) -> Iterator[Plan]:
    """Plans that differ from `base` only in where the state lives, so its precision is kept."""
    offloads = _OFFLOADS if hardware.kind == "cuda" else _OFFLOADS[:1]
    for mesh, offload, zero in itertools.product(_meshes(model, hardware), offloads, range(4)):
        least = 3 if offload.parameters else 2 if offload.optimizer else int(mesh.size("data", "sequence") > 1)
        if zero == least or (zero > least and mesh.size("data", "sequence") > 1):
            yield dataclasses.replace(
                base,
                mesh=mesh,
                zero=zero,
                offload=offload,
                fpdt=None,
                checkpointing=False,
                sequence_split=False,
                tensor_rules=None,
                hierarchical_gather=False,
            )


def _quickest(model: Architecture, layout: Plan, workload: Workload, hardware: Hardware) -> Prediction | None:
    """The quickest way to fit the activations, with any number of passes if the batch is given."""
    tiny = dataclasses.replace(workload, seq_len=1, batch=None, accumulate=1)
    if not Prediction(Rank(model, layout, tiny, hardware)).fits:
        return None
    rows = -(-(workload.batch or 1) // layout.mesh.size("replica", "data"))
    counts = sorted({min(workload.accumulate << power, max(rows, workload.accumulate)) for power in range(32)})
    found = []
    for plan in _savings(model, layout, workload.seq_len, hardware):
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
    """The quickest plan that fits for each mesh and stage, the quickest first. They keep `base`'s precision."""
    found = (_quickest(model, layout, workload, hardware) for layout in _layouts(model, hardware, base or Plan()))
    best: dict[tuple[Mesh, int], Prediction] = {}
    for cost in sorted(filter(None, found), key=lambda cost: cost.effort):
        best.setdefault((cost.plan.mesh, cost.plan.zero), cost)
    return list(best.values())


def longest_context(
    model: Architecture, plans: Iterable[Plan], workload: Workload, hardware: Hardware
) -> Prediction | None:
    """The longest rows that fit, to within 1%, under the first of `plans` that reaches them. None if no token fits."""
    limit = model.positions or LONGEST
    steps = {step << power for power in range(25) for step in range(128, 256)}
    lengths = sorted({length for length in (*range(1, 128), *steps) if length < limit} | {limit})
    best, known = None, 0

    def cost(plan: Plan, index: int) -> Prediction:
        return predict(model, plan, dataclasses.replace(workload, seq_len=lengths[index]), hardware)

    for plan in plans:
        if known < len(lengths) and cost(plan, known).fits:
            known = bisect.bisect(range(len(lengths)), False, known + 1, key=lambda i: not cost(plan, i).fits)
            best = cost(plan, known - 1)
    return best


def frugal_plans(model: Architecture, hardware: Hardware, base: Plan | None = None) -> Iterator[Plan]:
    """The plans among which the longest context lies: FPDT at the highest stage."""
    for layout in _layouts(model, hardware, base or Plan()):
        if layout.mesh.replica == 1 and (layout.zero == 3 or layout.mesh.size("data", "sequence") == 1):
            yield from _frugal(model, layout, hardware)
