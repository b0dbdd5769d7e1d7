"""One rank's share of a step: its slices of the weights, its heads and its tokens."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from equishard import rules
from equishard.cost.architecture import Architecture
from equishard.cost.blocks import Block, Curve, Usage, Usages, Weight
from equishard.cost.inputs import Hardware, Workload
from equishard.errors import EquishardError
from equishard.layout import Heads, Placement, pack, split, split_heads
from equishard.plan import FPDT, Plan
from equishard.schedule import Schedule

ITEMSIZE = {"fp32": 4, "bf16": 2, "fp16": 2}

_split_heads = functools.lru_cache(256)(split_heads)


@dataclass(frozen=True, eq=False)
class Slices:
    """What one tensor rank has: the elements of each weight, and its heads, feed-forward width and vocabulary.

    `blocks` and `copied` have an entry for each of the model's `runs`. `copied` gives, for each trained weight that has
    some, the elements whose gradients the tensor ranks add up.
    """

    root: tuple[int, ...]
    blocks: tuple[tuple[int, ...], ...]
    copied: tuple[tuple[int, ...], ...]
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
        if ranks == 1:
            return None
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
        if placement is None or not weight.trained or weight.style not in (None, "partial", "key_value", "qkv"):
            return 0
        runs = {run for other in range(ranks) for _, run, holders in placement.segments(other) if holders[1:]}
        return sum(map(len, runs)) * math.prod(weight.shape) // weight.shape[placement.dim]

    return Slices(
        root=tuple(held(weight, False) for weight in model.root),
        blocks=tuple(tuple(held(weight, True) for weight in block.weights) for _, block in model.runs),
        copied=tuple(tuple(filter(None, map(copied, block.weights))) for _, block in model.runs),
        heads=heads[rank],
        width=len(split(model.width // grain, ranks)[rank]) * grain,
        vocabulary=len(split(model.vocabulary, ranks)[rank]),
    )


@dataclass(frozen=True)
class Bucket:
    """A flat buffer of `size` elements, cut over `owners`. This rank's shard has `width`; `runs` are not padding."""

    size: int
    width: int
    runs: tuple[int, ...]
    itemsize: int
    trained: bool
    owners: int


@dataclass(frozen=True)
class Unit:
    """`count` equal blocks, or the weights outside the blocks. The sums are for one of them.

    Attributes:
        calls: how often a forward pass runs it.
        whole, shard: the bytes of its weights, and of this rank's shard of them.
        trained, trained_shard: the elements that get gradients, and this rank's shard of them.
        castable: the bytes of its trained 16-bit weights, which can be cast from the master again.
    """

    count: int
    calls: int
    buckets: tuple[Bucket, ...]
    whole: int
    shard: int
    trained: int
    trained_shard: int
    castable: int


class _Sharding(NamedTuple):
    """This rank is number `shard` of `shards`. `frozen` freezes every weight."""

    zero: int
    shards: int
    shard: int
    itemsize: int
    frozen: bool

    def unit(self, count: int, calls: int, weights: Sequence[Weight], sizes: Sequence[int]) -> Unit:
        """The backend puts weights of one dtype that are all trained, or all frozen, into one bucket."""
        kinds: dict[tuple[int, bool], list[int]] = {}
        for weight, size in zip(weights, sizes, strict=True):
            kinds.setdefault((weight.itemsize or self.itemsize, weight.trained and not self.frozen), []).append(size)
        buckets = tuple(self._bucket(members, *kind) for kind, members in kinds.items())
        trained = [bucket for bucket in buckets if bucket.trained]
        return Unit(
            count,
            calls,
            buckets,
            whole=sum(bucket.size * bucket.itemsize for bucket in buckets),
            shard=sum(bucket.width * bucket.itemsize for bucket in buckets),
            trained=sum(bucket.size for bucket in trained),
            trained_shard=sum(bucket.width for bucket in trained),
            castable=sum(bucket.size * bucket.itemsize for bucket in trained if bucket.itemsize < 4),
        )

    def _bucket(self, sizes: Sequence[int], itemsize: int, trained: bool) -> Bucket:
        owners = self.shards if self.zero >= (1 if trained else 3) else 1
        offsets, size = pack(sizes, owners)
        width = size // owners
        start = self.shard % owners * width
        runs = (min(at + n, start + width) - max(at, start) for at, n in zip(offsets, sizes, strict=True))
        return Bucket(size, width, tuple(run for run in runs if run > 0), itemsize, trained, owners)


@functools.lru_cache(1024)
def _units(model: Architecture, slices: Slices, sharding: _Sharding) -> tuple[Unit, ...]:
    runs = zip(model.runs, slices.blocks, strict=True)
    blocks = (sharding.unit(count, block.calls, block.weights, sizes) for (count, block), sizes in runs)
    return sharding.unit(1, 1, model.root, slices.root), *blocks


def _as_measured(model: Architecture, plan: Plan, hardware: Hardware) -> Architecture:
    """The measurement of `model` that holds for `plan`. Under tensor parallelism, it is of the first rank's slices."""
    if (measured := model.measured) is None:
        return model
    settings = plan.precision, plan.kernels and hardware.kind == "cuda", hardware.kind
    if settings != (measured.precision, measured.fused, measured.device):
        raise EquishardError(
            "This model was measured for another precision, kernels setting or kind of device. "
            "Pass this plan and device to measure_architecture."
        )
    if measured.unsplit and (plan.fpdt or plan.mesh.sequence > 1):
        raise EquishardError(measured.unsplit)
    if (ranks := plan.mesh.tensor) == 1:
        return model
    if plan.sequence_split:
        raise EquishardError("The cost model does not predict sequence_split for a measured model. Leave it out.")
    found = measured.tensor.get(ranks, f"Pass tensor=[{ranks}] to measure_architecture for {ranks} tensor ranks.")
    if isinstance(found, str):
        raise EquishardError(found)
    return found


class Rank:
    """`plan`'s mesh is resolved. Rank 0 has the longer part of every uneven split."""

    def __init__(self, model: Architecture, plan: Plan, workload: Workload, hardware: Hardware, rank: int = 0) -> None:
        if plan.tensor_rules:
            raise EquishardError("The cost model knows only the built-in tensor rules. Leave tensor_rules out.")
        if workload.seq_len > (model.positions or math.inf):
            raise EquishardError(f"This model has only {model.positions:,} positions, not {workload.seq_len:,}.")
        self.vocabulary, model = model.vocabulary, _as_measured(model, plan, hardware)
        self.model, self.plan, self.workload, self.hardware = model, plan, workload, hardware
        mesh = self.mesh = plan.mesh
        self.on_gpu = hardware.kind == "cuda"
        self.fused = self.on_gpu and plan.kernels
        self.precision = plan.precision or model.precision
        self.itemsize = ITEMSIZE[self.precision]
        self.gradient_itemsize = ITEMSIZE[plan.reduce_dtype or "fp32"]

        self.by_token = plan.sequence_split and mesh.tensor > 1
        cuts = 1 if model.measured else mesh.tensor
        self.slices = _slices(model, cuts, rank % cuts, self.by_token)
        self.shards = mesh.size("data", "sequence")
        self.data_ranks = mesh.size("replica", "data")
        self.resident = plan.zero < 3 or (self.shards == 1 and not plan.offload.parameters)
        sharding = _Sharding(plan.zero, self.shards, rank // mesh.tensor % self.shards, self.itemsize, workload.frozen)
        self.units = _units(model, self.slices, sharding)
        self.root, *self.blocks = self.units  # an entry for each of the model's `runs`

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

    def total(self, name: str) -> int:
        """The sum of one of `Unit`'s sums over the whole model."""
        return sum(unit.count * getattr(unit, name) for unit in self.units)

    @property
    def trains_tables(self) -> bool:
        """Whether the embedding and the head get gradients."""
        return self.root.trained >= self.slices.vocabulary * self.model.embedding

    @property
    def reruns(self) -> bool:
        """Whether backward runs each block's forward again."""
        return self.fpdt is not None or self.plan.checkpointing

    @property
    def masked_layers(self) -> int:
        """How many layers attend under a mask that is more than causal."""
        model, workload = self.model, self.workload
        return model.layers if workload.masked else model.windowed if workload.seq_len >= model.window else 0

    def usage(self, usages: Usages, block: Block | None = None) -> Usage:
        """The measurement that applies to `block`, or outside the blocks. A window needs a mask once a row fills it."""
        windowed = block.windowed if block else self.model.windowed
        masked = self.workload.masked or (windowed and self.workload.seq_len >= self.model.window)
        return usages.masked if masked and not self.splits_tokens else usages.plain

    def count(self, curve: Curve, tokens: int) -> int:
        """A measured count, for a piece of `tokens` over all the rows of a pass."""
        multiple = self.model.measured.multiple if self.model.measured else 1
        return curve.at(self.rows, -(-tokens // (self.rows * multiple)) * multiple, not self.splits_tokens)

    def loss_tile(self, tokens: int) -> int:
        """The tokens whose logits exist at one time."""
        budget, step, itemsize = (2**28, 256, self.itemsize) if self.on_gpu else (2**24, 64, 4)
        tile = max(budget // (self.vocabulary * itemsize) // step, 1) * step
        return min(tile, max(-(-tokens // 4), self.model.embedding // 2), tokens) if tokens > 16 else tokens
