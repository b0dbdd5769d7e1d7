"""One rank's share of a step: its stages, its slices of their weights, its heads and its tokens."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from equishard import rates, rules
from equishard.cost.architecture import Architecture
from equishard.cost.blocks import Block, Curve, Usage, Usages, Weight
from equishard.cost.inputs import Hardware, Workload
from equishard.cost.stages import Order, cut_model, part_of
from equishard.errors import EquishardError
from equishard.layout import Heads, Placement, halves_of_heads, pack, split, split_heads
from equishard.pipeline import MICROBATCHES_PER_RANK
from equishard.plan import FPDT, Plan
from equishard.quantization import DECODED_AT_ONCE
from equishard.schedule import Schedule

ITEMSIZE = {"fp32": 4, "bf16": 2, "fp16": 2}
_MICROBATCH_TOKENS = 16384  # the most that the backend puts in one by default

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
    """A flat buffer of `size` elements, cut over `owners`. This rank's shard has `width`; `runs` are not padding.

    `copies` ranks of the replica need its weights. They are fewer than the shard group if it has only some `experts`.
    A `tied` one has the embedding that both ends of a pipeline hold. A `table` is sent on its own.
    """

    size: int
    width: int
    runs: tuple[int, ...]
    itemsize: int
    trained: bool
    owners: int
    copies: int
    experts: bool
    tied: bool
    table: str | None
    resident: bool


@dataclass(frozen=True)
class Unit:
    """`count` equal blocks, or the weights outside the blocks. The sums are for one of them.

    Attributes:
        calls: how often a forward pass runs it.
        whole, shard: the bytes of its weights, and of this rank's shard of them.
        trained, trained_shard: the elements that get gradients, and this rank's shard of them.
        gathered: the bytes of its weights that are whole only while it runs.
        castable: the bytes of its resident, trained 16-bit weights, which can be cast from the master again.
        decoded: the most bytes of its quantised weights that are decoded at once.
    """

    count: int
    calls: int
    buckets: tuple[Bucket, ...]
    whole: int
    shard: int
    trained: int
    trained_shard: int
    gathered: int
    castable: int
    decoded: int

    def table(self, name: str) -> "Table":
        """Of the "embedding" or the "head". Nothing, unless it is sent on its own."""
        buckets = [bucket for bucket in self.buckets if bucket.table == name]
        return Table(
            gathered=sum(bucket.size * bucket.itemsize for bucket in buckets if not bucket.resident),
            trained=sum(bucket.size for bucket in buckets if bucket.trained),
            trained_shard=sum(bucket.width for bucket in buckets if bucket.trained),
        )


class Table(NamedTuple):
    """Its share of a `Unit`'s sums."""

    gathered: int
    trained: int
    trained_shard: int


class _Sharding(NamedTuple):
    """This rank is number `shard` of `shards`. `frozen` freezes every weight, and `offloaded` is of the parameters."""

    zero: int
    shards: int
    shard: int
    itemsize: int
    frozen: bool
    expert: int
    offloaded: bool
    pipelined: bool
    separate_tables: bool

    def unit(self, count: int, calls: int, weights: Sequence[Weight], sizes: Sequence[int]) -> Unit:
        """A bucket has the weights of one dtype that are all trained or all frozen, and all divided experts or none."""
        kinds: dict[tuple[int, bool, bool, bool, str | None], list[int]] = {}
        decoded = 0
        for weight, size in zip(weights, sizes, strict=True):
            if experts := weight.expert and self.expert > 1:
                size = size // weight.shape[0] * len(split(weight.shape[0], self.expert)[self.shard % self.expert])
            tied = self.pipelined and weight.end == "both"
            itemsize = 1 if weight.packing else weight.itemsize or self.itemsize
            table = weight.table if self.separate_tables else None
            kind = itemsize, weight.trained and not self.frozen, experts, tied, table
            kinds.setdefault(kind, []).extend(weight.stored(size))
            if weight.packing:
                one_expert = math.prod(weight.shape[-2:]) if weight.expert else size
                decoded = max(decoded, self.itemsize * min(size, max(one_expert, DECODED_AT_ONCE)))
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
            gathered=sum(bucket.size * bucket.itemsize for bucket in buckets if not bucket.resident),
            castable=sum(b.size * b.itemsize for b in trained if b.itemsize < 4 and b.resident),
            decoded=decoded,
        )

    def _bucket(
        self, sizes: Sequence[int], itemsize: int, trained: bool, experts: bool, tied: bool, table: str | None
    ) -> Bucket:
        divided = self.expert if experts else 1
        copies = self.shards // divided
        owners = copies if self.zero >= (1 if trained else 3) else 1
        offsets, size = pack(sizes, owners)
        width = size // owners
        start = self.shard // divided % owners * width
        runs = (min(at + n, start + width) - max(at, start) for at, n in zip(offsets, sizes, strict=True))
        resident = self.zero < 3 or (owners == 1 and not self.offloaded)
        kind = itemsize, trained, owners, copies, experts, tied, table, resident
        return Bucket(size, width, tuple(run for run in runs if run > 0), *kind)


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


def _microbatches(plan: Plan, workload: Workload, rows: int | None) -> int:
    """Into how many parts a data rank's `rows` are cut, if it has that many."""
    if plan.mesh.pipeline == 1 or workload.accumulate > 1:
        return workload.accumulate
    by_tokens = -(-(rows or 1) // max(_MICROBATCH_TOKENS // workload.seq_len, 1))
    return plan.microbatches or max(by_tokens, MICROBATCHES_PER_RANK * plan.mesh.pipeline)


class Rank:
    """`plan`'s mesh is resolved. The first rank of a stage has the longer part of every uneven split.

    `model` becomes the part that the rank holds: that of all its stages, or of the one `stage`.
    """

    def __init__(
        self,
        model: Architecture,
        plan: Plan,
        workload: Workload,
        hardware: Hardware,
        rank: int = 0,
        stage: int | None = None,
    ) -> None:
        if plan.tensor_rules:
            raise EquishardError("The cost model knows only the built-in tensor rules. Leave tensor_rules out.")
        if workload.seq_len > (model.positions or math.inf):
            raise EquishardError(f"This model has only {model.positions:,} positions, not {workload.seq_len:,}.")
        if plan.mesh.expert > max(most := model.experts * model.divisible_experts, 1):
            raise EquishardError(
                f"This model has {most or 'no'} experts in a layer that ranks can divide, too few for "
                f"expert={plan.mesh.expert}. Use {plan.mesh.with_experts_up_to(max(most, 1))}."
            )
        mesh = self.mesh = plan.mesh
        self._whole, self._sliced, self.vocabulary = model, _as_measured(model, plan, hardware), model.vocabulary
        cut = self.cut = cut_model(model, plan.schedule, mesh.pipeline, plan.fpdt.chunk if plan.fpdt else 0)
        self.pipeline_rank = mesh.coordinate(rank, "pipeline")
        self.stages = range(self.pipeline_rank, len(cut), mesh.pipeline) if stage is None else range(stage, stage + 1)
        self.first, self.last = 0 in self.stages, len(cut) - 1 in self.stages
        model = part_of(self._sliced, cut, self.stages)
        self.model, self.plan, self.workload, self.hardware = model, plan, workload, hardware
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
        sharding = _Sharding(
            plan.zero,
            self.shards,
            rank // mesh.tensor % self.shards,
            self.itemsize,
            workload.frozen,
            mesh.expert,
            bool(plan.offload.parameters),
            mesh.pipeline > 1,
            mesh.pipeline == 1 and mesh.size("replica", "data", "sequence") > 1,
        )
        self.own_experts = len(split(model.experts, mesh.expert)[sharding.shard % mesh.expert])
        self.units = _units(model, self.slices, sharding)
        self.root, *self.blocks = self.units  # an entry for each of the model's `runs`

        own = self.slices.heads
        self.sequence_heads = _split_heads(len(own.query), len(own.expand), mesh.sequence)
        self.attended = self.sequence_heads[rank // mesh.tensor % mesh.sequence]
        rows = -(-workload.batch // self.data_ranks) if workload.batch else None
        parts = _microbatches(plan, workload, rows)
        self.step_rows = rows or parts
        self.passes = min(parts, self.step_rows)
        self.rows = -(-self.step_rows // self.passes)
        self.order = Order(plan.schedule, mesh.pipeline, self.passes, cut)

        self.splits_tokens = plan.fpdt is not None or mesh.sequence > 1 or self.by_token
        self.fpdt = plan.fpdt
        self.device_budget = (plan.fpdt and plan.fpdt.device_budget) or 0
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

    def along_pipeline(self) -> list["Rank"]:
        """The first rank of each pipeline rank. Those with equal stages share the earliest, which holds the most."""
        ranks, known = self.mesh.pipeline, dict[object, Rank]()
        found = []
        for index in range(ranks):
            stages = range(index, len(self.cut), ranks)
            kind = part_of(self._sliced, self.cut, stages), len(self.cut[index])
            if kind not in known:
                known[kind] = self._other(index)
            found.append(known[kind])
        return found

    def each_stage(self) -> list["Rank"]:
        """For each stage of the model, a rank that has only that one. Equal stages share it."""
        parts = [part_of(self._sliced, self.cut, range(stage, stage + 1)) for stage in range(len(self.cut))]
        ranks = {part: self._other(0, parts.index(part)) for part in dict.fromkeys(parts)}
        return [ranks[part] for part in parts]

    def _other(self, pipeline_rank: int, stage: int | None = None) -> "Rank":
        rank = pipeline_rank * self.shards * self.mesh.tensor
        return Rank(self._whole, self.plan, self.workload, self.hardware, rank, stage)

    @property
    def boundary(self) -> int:
        """The bytes of this rank's hidden states of one micro-batch, as they pass between stages."""
        tokens = sum(count * tokens for count, _, tokens in self.pieces) // (self.mesh.tensor if self.by_token else 1)
        return tokens * self.model.hidden * self.itemsize

    @property
    def relays_chunks(self) -> bool:
        """Whether the stages of a pipeline work on successive chunks at the same time."""
        holds_all = (self.plan.zero < 2 or self.shards == 1) and not self.plan.offload.parameters
        return self.passes == 1 < self.chunks and len(self.cut) == self.mesh.pipeline > 1 and holds_all

    def total(self, name: str) -> int:
        """The sum of one of `Unit`'s sums over all that the rank holds."""
        return sum(unit.count * getattr(unit, name) for unit in self.units)

    def overlaps(self, elements: int) -> bool:
        """Whether an activation of so many elements is worth sending in slices."""
        return self.on_gpu and elements * self.itemsize >= rates.OVERLAP_BYTES

    def overlaps_tensor(self, tokens: int) -> bool:
        """Whether the blocks' all-reduces run in halves, beside compute. It takes a fused, gated feed-forward."""
        model = self.model
        is_gated = model.activation in ("gated", "silu") and not model.experts and not model.output_norms
        return self.fused and is_gated and not self.by_token and self.overlaps(tokens * model.hidden)

    def overlaps_sequence(self, tokens: int) -> bool:
        own = self.slices.heads
        halves = halves_of_heads(len(own.query), len(own.expand), self.mesh.sequence)
        return not self.fpdt and halves is not None and self.overlaps(tokens * len(own.query) * self.model.head_size)

    def expert_slices(self, tokens: int) -> int:
        return rates.EXPERT_SLICES if self.overlaps(tokens * self.model.hidden) else 1

    @property
    def trains_tables(self) -> bool:
        """Whether the rank has an embedding or a head that gets gradients."""
        return self.root.trained >= self.slices.vocabulary * self.model.embedding

    @property
    def reruns(self) -> bool:
        """Whether backward runs each block's forward again."""
        return self.fpdt is not None or bool(self.plan.checkpointing)

    @property
    def masked_layers(self) -> int:
        """How many layers attend under a mask that is more than causal."""
        model, workload = self.model, self.workload
        return model.layers if workload.masked else model.windowed if workload.seq_len >= model.window else 0

    @property
    def our_attention(self) -> bool:
        """Whether the backend's attention runs, which builds nothing of the size tokens × tokens."""
        model = self.model
        rows = model.measured.our_attention if model.measured else "all" if model.capped else "masked"
        return self.splits_tokens or rows == "all" or (rows == "masked" and self.masked_layers > 0)

    def runs_our_attention(self, block: Block) -> bool:
        """Of a measured model. Beside windowed blocks, the others' plain rows stay with the model's own."""
        assert self.model.measured is not None
        in_all = self.splits_tokens or self.workload.masked or self.model.measured.our_attention == "all"
        return self.our_attention and block.attends and (in_all or block.windowed)

    @property
    def tiled_loss(self) -> bool:
        measured = self.model.measured
        return measured is None or (measured.tiled_loss and (self.splits_tokens or measured.own_loss is None))

    @property
    def after_blocks(self) -> Usage:
        """Of a measured model."""
        measured = self.model.measured
        assert measured is not None
        return self.usage(measured.after if self.splits_tokens else measured.own_loss or measured.after)

    def usage(self, usages: Usages, block: Block | None = None) -> Usage:
        """The measurement that applies to `block`, or outside the blocks. A window needs a mask once a row fills it."""
        windowed = block.windowed if block else self.model.windowed
        masked = self.workload.masked or (windowed and self.workload.seq_len >= self.model.window)
        return usages.masked if masked and not self.our_attention else usages.plain

    def count(self, curve: Curve, tokens: int) -> int:
        """A measured count, for a piece of `tokens` over all the rows of a pass."""
        multiple = self.model.measured.multiple if self.model.measured else 1
        return curve.at(self.rows, -(-tokens // (self.rows * multiple)) * multiple, not self.our_attention)

    def loss_tile(self, tokens: int) -> int:
        """The tokens whose logits exist at one time."""
        budget, step, itemsize = (2**28, 256, self.itemsize) if self.on_gpu else (2**24, 64, 4)
        tile = max(budget // (self.vocabulary * itemsize) // step, 1) * step
        return min(tile, max(-(-tokens // 4), self.model.embedding // 2), tokens) if tokens > 16 else tokens
