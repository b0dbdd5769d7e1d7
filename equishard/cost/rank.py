"""One rank's share of a step: its slices of the weights, its heads and its tokens."""

import functools
import math
from dataclasses import dataclass

from equishard import rules
from equishard.cost.architecture import Architecture, Weight
from equishard.cost.inputs import Hardware, Workload
from equishard.errors import EquishardError
from equishard.layout import Heads, Placement, pack, split, split_heads
from equishard.plan import FPDT, Plan
from equishard.schedule import Schedule

ITEMSIZE = {"fp32": 4, "bf16": 2, "fp16": 2}

_split_heads = functools.lru_cache(256)(split_heads)


@dataclass(frozen=True)
class Slices:
    """What one tensor rank has: the elements of each weight, and its heads, feed-forward width and vocabulary.

    `copied` gives, for each weight of a block that has some, the elements whose gradients the tensor ranks add up.
    """

    root: tuple[int, ...]
    block: tuple[int, ...]
    copied: tuple[int, ...]
    heads: Heads
    width: int
    vocabulary: int


@functools.lru_cache(256)
def _slices(model: Architecture, ranks: int, rank: int, by_token: bool) -> Slices:
    if ranks > (most := min(model.heads, model.width, model.vocabulary)):
        raise EquishardError(f"This model's {model.heads} heads split over at most {most} tensor ranks, not {ranks}.")
    heads = _split_heads(model.heads, model.key_value_heads, ranks)
    grain = 8 if model.experts and model.width % 8 == 0 and model.width >= 8 * ranks else 1

    def place(weight: Weight, in_block: bool) -> Placement | None:
        features = weight.shape[weight.dim]
        if weight.style in rules.HEAD_STYLES:
            return Placement(weight.dim, rules.head_ranges(weight.style, heads, model.head_size))
        if weight.style == "partial" or (weight.style is None and in_block and by_token):
            return Placement(0, ((range(features),),) * ranks)
        if weight.style == "experts":
            return Placement(weight.dim, rules.even_ranges(features, ranks, features // model.width, grain))
        halves = 2 if weight.style == "gate_up" else 1
        return None if weight.style is None else Placement(weight.dim, rules.even_ranges(features, ranks, halves))

    def held(weight: Weight, in_block: bool) -> int:
        placement = place(weight, in_block)
        return math.prod(placement.local_shape(weight.shape, rank) if placement else weight.shape)

    def copied(weight: Weight) -> int:
        placement = place(weight, True)
        if placement is None or weight.style not in (None, "partial", "key_value", "qkv"):
            return 0
        runs = {run for other in range(ranks) for _, run, holders in placement.segments(other) if holders[1:]}
        return sum(map(len, runs)) * math.prod(weight.shape) // weight.shape[placement.dim]

    return Slices(
        root=tuple(held(weight, False) for weight in model.root),
        block=tuple(held(weight, True) for weight in model.block),
        copied=tuple(filter(None, map(copied, model.block))),
        heads=heads[rank],
        width=len(split(model.width // grain, ranks)[rank]) * grain,
        vocabulary=len(split(model.vocabulary, ranks)[rank]),
    )


@dataclass(frozen=True)
class Bucket:
    """`count` flat buffers of `size` elements. This rank's shard has `width`, of which `runs` are not padding."""

    count: int
    size: int
    width: int
    runs: tuple[int, ...]


@functools.lru_cache(1024)
def _bucket(count: int, sizes: tuple[int, ...], shards: int, shard: int) -> Bucket:
    offsets, size = pack(sizes, shards)
    width = size // shards
    runs = (min(at + n, (shard + 1) * width) - max(at, shard * width) for at, n in zip(offsets, sizes, strict=True))
    return Bucket(count, size, width, tuple(run for run in runs if run > 0))


class Rank:
    """`plan`'s mesh is resolved. Rank 0 has the longer part of every uneven split."""

    def __init__(self, model: Architecture, plan: Plan, workload: Workload, hardware: Hardware, rank: int = 0) -> None:
        if plan.tensor_rules:
            raise EquishardError("The cost model knows only the built-in tensor rules. Leave tensor_rules out.")
        if workload.seq_len > (model.positions or math.inf):
            raise EquishardError(f"This model has only {model.positions:,} positions, not {workload.seq_len:,}.")
        self.model, self.plan, self.workload, self.hardware = model, plan, workload, hardware
        mesh = self.mesh = plan.mesh
        self.on_gpu = hardware.kind == "cuda"
        self.fused = self.on_gpu and plan.kernels
        self.precision = plan.precision or model.precision
        self.itemsize = ITEMSIZE[self.precision]
        self.gradient_itemsize = 0 if workload.frozen else ITEMSIZE[plan.reduce_dtype or "fp32"]

        self.by_token = plan.sequence_split and mesh.tensor > 1
        self.slices = _slices(model, mesh.tensor, rank % mesh.tensor, self.by_token)
        self.shards = mesh.size("data", "sequence")
        self.data_ranks = mesh.size("replica", "data")
        self.owners = self.shards if plan.zero >= (3 if workload.frozen else 1) else 1
        self.resident = plan.zero < 3 or (self.owners == 1 and not plan.offload.parameters)
        shard = rank // mesh.tensor % self.owners
        self.root = _bucket(1, self.slices.root, self.owners, shard)
        self.block = _bucket(model.layers, self.slices.block, self.owners, shard)

        own = self.slices.heads
        self.sequence_heads = _split_heads(len(own.query), len(own.expand), mesh.sequence)
        self.attended = self.sequence_heads[rank // mesh.tensor % mesh.sequence]
        rows = -(-workload.batch // self.data_ranks) if workload.batch else workload.accumulate
        self.passes = min(workload.accumulate, rows)
        self.rows = -(-rows // self.passes)

        self.splits_tokens = plan.fpdt is not None or mesh.sequence > 1 or self.by_token
        self.fpdt = plan.fpdt
        if self.splits_tokens and plan.checkpointing and plan.fpdt is None:
            self.fpdt = FPDT(chunk=workload.seq_len, offload=False)
        chunk = min(self.fpdt.chunk, workload.seq_len) if self.fpdt else workload.seq_len
        schedule = Schedule(workload.seq_len, chunk, mesh.sequence, mesh.tensor if self.by_token else 1)
        self.chunk, self.chunks = chunk, len(schedule)
        # (how many, tokens of the whole chunk, tokens on this rank), over the rows of a pass
        self.pieces = [
            (count, self.rows * len(schedule.span(index)), self.rows * schedule.width(index))
            for count, index in ((self.chunks - 1, 0), (1, self.chunks - 1))
            if count
        ]

    def loss_tile(self, tokens: int) -> int:
        """The tokens whose logits exist at one time."""
        budget, step, itemsize = (2**28, 256, self.itemsize) if self.on_gpu else (2**24, 64, 4)
        tile = max(budget // (self.model.vocabulary * itemsize) // step, 1) * step
        return min(tile, max(-(-tokens // 4), self.model.embedding // 2), tokens) if tokens > 16 else tokens
