"""Deals a batch's rows, or a row's documents, to the data ranks by what they cost.

A step takes as long as its slowest rank. Padding is skipped, and attention grows with the square of a document's
length, so rows of one shape can differ several times over.
"""

import heapq
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from equishard.backends.torch.utils.devices import on_host, to_device

Costs = NDArray[np.float64]

_PER_TOKEN = ("input_ids", "labels", "shift_labels", "attention_mask", "position_ids")


def break_even(parameters: int, layers: int, hidden: int) -> float:
    """The length of a document whose attention costs as much as all else, forward and backward."""
    return 6 * parameters / (7 * layers * hidden)


def token_costs(inputs: Mapping[str, Any], even_at: float) -> Costs:
    """[rows, tokens]. A token costs 1, and more for each earlier one in its document; padding costs nothing."""
    shape = inputs["input_ids"].shape
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    real = np.ones(shape, bool) if mask is None else on_host(mask).numpy() != 0
    earlier = real.cumsum(1) - 1 if mask is not None or positions is None else on_host(positions).numpy()
    return real * (1 + 2 * earlier / even_at)


def can_reorder(inputs: Mapping[str, Any]) -> bool:
    """Whether these are plain rows of text whose costs may differ."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.ndim != 2 or not inputs.keys() & {"attention_mask", "position_ids"}:
        return False
    return all(
        type(value) is Tensor and value.shape == ids.shape and name in _PER_TOKEN
        for name, value in inputs.items()
        if getattr(value, "ndim", 0) or isinstance(value, list | tuple | Mapping)
    )


def deal(costs: Costs, rounds: Sequence[Sequence[int]]) -> list[int]:
    """An order of the rows. In each of the `rounds`, each rank takes the next so many, and waits for the others."""
    if all(size <= 1 for sizes in rounds for size in sizes):  # a round's rows can only be alike
        return np.argsort(-costs, kind="stable").tolist() if len(rounds) > 1 else list(range(len(costs)))
    edges = itertools.accumulate(map(sum, rounds), initial=0)
    order: list[int] = []
    for first, sizes in zip(edges, rounds, strict=False):
        hands: list[list[int]] = [[] for _ in sizes]
        loads = [(0.0, rank) for rank, size in enumerate(sizes) if size]
        for row in (first + np.argsort(-costs[first : first + sum(sizes)], kind="stable")).tolist():
            load, rank = heapq.heappop(loads)  # the dearest row that is left goes to the rank that has least
            hands[rank].append(row)
            if len(hands[rank]) < sizes[rank]:
                heapq.heappush(loads, (load + costs[row], rank))
        order += itertools.chain(*hands)
    return order


def reordered(inputs: Mapping[str, Any], order: list[int]) -> dict[str, Any]:
    return {name: in_order(value, order) if getattr(value, "ndim", 0) else value for name, value in inputs.items()}


def in_order(rows: Tensor, order: list[int]) -> Tensor:
    return rows.index_select(0, to_device(torch.tensor(order, device="cpu"), rows.device))


def document_runs(inputs: Mapping[str, Any], count: int, even_at: float) -> list[range]:
    """`count` runs of one packed row, as equal in cost as its documents allow. Some are empty if there are too few."""
    positions = on_host(inputs["position_ids"])[0].numpy()
    starts = np.flatnonzero(np.diff(positions, prepend=-2, append=-2) != 1)
    before = np.append(0, token_costs(inputs, even_at)[0].cumsum())[starts]
    targets = np.linspace(0, before[-1], count + 1)
    above = np.searchsorted(before, targets).clip(1, len(starts) - 1)
    nearest = np.where(targets - before[above - 1] <= before[above] - targets, above - 1, above)
    return list(itertools.starmap(range, itertools.pairwise(starts[nearest].tolist())))
