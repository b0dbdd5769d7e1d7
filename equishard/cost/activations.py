"""The bytes that blocks, the loss and FPDT's store hold, from what each operator saves for backward."""

from dataclasses import dataclass
from typing import NamedTuple

from equishard.cost.rank import Rank

_FEED_FORWARD = {"relu": (1, 2), "gelu_new": (5, 2)}
"""Tensors of the feed-forward width that are saved, and how many more its backward adds. Others take (2, 1)."""


@dataclass(frozen=True)
class Store:
    """Bytes of FPDT's entries for one layer and one whole chunk."""

    hidden: int
    keys: int  # and values
    output: int  # and its log-sum-exp
    key_gradients: int

    @classmethod
    def of(cls, rank: Rank) -> "Store":
        (_, chunk, tokens), model = rank.pieces[0], rank.model
        queries, keys = chunk * len(rank.attended.query), chunk * len(rank.attended.expand)
        return cls(
            hidden=tokens * model.hidden * rank.itemsize // (rank.mesh.tensor if rank.by_token else 1),
            keys=2 * keys * model.head_size * rank.itemsize,
            output=queries * (model.head_size * rank.itemsize + 4),
            key_gradients=2 * keys * model.head_size * 4,
        )

    def total(self, rank: Rank, layers: int, recompute: float, backward: bool = True) -> int:
        """All chunks of the lowest `layers`, as the backward of the highest of them begins, or before `backward`.

        `recompute`, here and throughout, is the share of the layers that keep their input alone.
        """
        ends = rank.first + (rank.last and layers == rank.model.layers)
        whole_ends = ends * (rank.mesh.tensor - 1) if rank.by_token else 0
        chunks = rank.rows * rank.workload.seq_len / rank.pieces[0][1]
        attending = sum(block.attends for block in [b for b in rank.model.blocks if b.calls][:layers])
        kept_layers = max(attending - round(recompute * rank.model.layers), 0)
        attention = (kept_layers or (backward and recompute > 0)) * (self.keys + self.output)
        kept = chunks * ((layers + 1 + whole_ends) * self.hidden + attention)
        return round(kept + backward * (rank.chunks - 1) * self.key_gradients)


class _Layer(NamedTuple):
    """What a layer saves, what its backward adds at most, and the part of `saved` that checkpointing keeps."""

    saved: int
    backward: int
    output: int = 0


class Held(NamedTuple):
    """The bytes of one block under the plan.

    Attributes:
        waiting: what it holds between its forward and its backward, apart from FPDT's store.
        working: the most that it holds during its own backward, with all it saved.
        gradient: what the gradient of one of its weights adds to `working`.
    """

    waiting: int
    working: int
    gradient: int = 0


class Activations(NamedTuple):
    """Bytes for one forward pass, or under FPDT for one chunk of it.

    Attributes:
        blocks: an entry for each of the model's `runs`.
        around: what the embedding saves, and the ids, labels and position tables of all chunks.
        forward_end: what the last block's forward ends with, unsaved: the embeddings, and its result being summed.
        tail: what the last norm saves, the head's input and its gradient.
        tail_backward: the most that the last norm holds in its backward.
        logits: one tile of them.
        embedding: what the embedding's backward holds, apart from the gradient of its table.
    """

    blocks: list[Held]
    around: int
    forward_end: int
    tail: int
    tail_backward: int
    logits: int
    embedding: int


class Formulas:
    """The activations of the decoders in `FAMILIES`, operator by operator."""

    def __init__(self, rank: Rank) -> None:
        self.rank, self.tokens = rank, rank.pieces[0][2]
        self.hidden = self.tokens * rank.model.hidden * rank.itemsize
        self.inner = self.tokens * rank.model.chosen * rank.slices.width * rank.itemsize  # of the feed-forward width

    def activations(self) -> Activations:
        rank, model, size = self.rank, self.rank.model, self.rank.itemsize
        own = self.hidden // rank.mesh.tensor if rank.by_token else self.hidden  # outside the split layers
        norm, norm_backward = (round(own * share) for share in self._norm())
        # Each half of a block has its norms, and a column layer that saves its input whole even if tokens are split.
        norms = norm * (1 + model.output_norms) + self.hidden
        attention, feed_forward = self._attention(), self._feed_forward()

        waiting = 2 * norms + attention.saved + feed_forward.saved
        held = own  # the gradient of the block's output
        if rank.fpdt:  # also the output, and the input unless the norm saves just that; the last gradient is whole
            held += own * (1 + (size < 4)) + self.hidden * (rank.by_token and rank.last)
        # A norm after a layer has finished its backward, and freed what it saved, when the layer's begins.
        freed = norm * model.output_norms
        second_half = (
            norms + feed_forward.saved + max(feed_forward.backward - freed, norm_backward * model.output_norms)
        )
        first_half = norms + attention.saved
        working = held + first_half + max(second_half, norm + norm_backward, attention.backward - freed)

        if rank.plan.checkpointing and not rank.fpdt:
            waiting = own + attention.output
            working += waiting
        # A weight's own gradient exists just before a block's activations peak (the last layer's), or well after.
        last = size * model.hidden * rank.slices.width * max(rank.own_experts, 1)
        gradient = max(last - self.inner, size * max(rank.slices.blocks[0]) // rank.mesh.expert - 4 * self.inner, 0)

        length = rank.workload.seq_len
        rotations = 0 if model.positions else 2 * model.head_size * size * length // rank.mesh.sequence
        summing = 1.5 if rank.by_token else rank.mesh.tensor > 1
        return Activations(
            blocks=[Held(waiting, working, 0 if rank.workload.frozen else gradient)] * len(model.runs),
            around=16 * rank.rows * length + rotations,
            forward_end=round(self.hidden * (2 * bool(model.positions) + rank.by_token + 1 + summing)),
            tail=round(self.hidden * (self._norm()[0] + 2)),
            tail_backward=round(self.hidden * sum(self._norm())),
            logits=self.logits(),
            embedding=self.hidden,
        )

    def split_attention(self) -> tuple[int, int]:
        """What our attention adds to what fused attention saves, and to what its backward holds."""
        rank, heads, attention = self.rank, self.rank.slices.heads, self._attention(norms=False)
        head = self.tokens * rank.model.head_size * rank.itemsize
        whole = 2 * head * (len(heads.query) + len(heads.expand))  # queries, keys, values, output; or their gradients
        return attention.saved - whole, attention.backward - whole

    def _attention(self, norms: bool = True) -> _Layer:
        rank, model, size = self.rank, self.rank.model, self.rank.itemsize
        head, chunk = model.head_size * size, rank.pieces[0][1]
        # Before the all-to-all, and after it.
        query, keys = (self.tokens * len(heads) * head for heads in (rank.slices.heads.query, rank.slices.heads.expand))
        attended, attended_keys = (chunk * len(heads) * head for heads in (rank.attended.query, rank.attended.expand))
        output, travelled = attended + 4 * attended // head, query if rank.mesh.sequence > 1 else 0

        # FPDT's rerun saves no keys and values, unless its queries are a view of the tensor that holds them.
        with_keys = not rank.fpdt or (model.family == "gpt2" and not travelled)
        saved = attended + output + travelled + 2 * attended_keys * with_keys
        saved += round((query + keys) * self._norm()[0]) if model.head_norms and norms else 0
        backward = 2 * attended + 2 * attended_keys + travelled
        if rank.chunks > 1:  # the sum of dq so far, and dK and dV, in fp32
            backward += attended * 4 // size + (4 * attended_keys if size < 4 else 0)
            backward += attended * (min(rank.chunks, 5) - 2) * rank.fused  # blocks' dq that wait for one kernel
        if not rank.fused and (rank.masked_layers or model.capped):
            backward += self._score_tiles() + 4 * attended_keys * 4 // size
        return _Layer(saved, backward, output)

    def logits(self) -> int:
        rank, tile = self.rank, self.rank.loss_tile(self.tokens)
        if not rank.on_gpu:  # a CPU computes them in fp32, and so widens the head's input and its gradient
            widened = (self.tokens + tile) * rank.model.embedding if rank.itemsize < 4 else 0
            return 4 * (tile * rank.slices.vocabulary + widened)
        temporaries = 0 if rank.fused else 4 if rank.itemsize == 4 else 8
        return tile * rank.slices.vocabulary * (rank.itemsize + temporaries)

    def _norm(self) -> tuple[float, float]:
        """What a norm saves, and what its backward adds, in tensors of its input's size."""
        rank, wide = self.rank, 4 / self.rank.itemsize
        if rank.fused or rank.model.positions:  # one kernel, as LayerNorm always is
            return 1, 2
        saved = 2 * wide if rank.model.family.startswith("gemma") else wide + 1
        return saved, 5 * wide - saved  # backward ends with the input and four more tensors in fp32

    def _feed_forward(self) -> _Layer:
        rank, model, inner = self.rank, self.rank.model, self.inner
        if model.experts:  # each token is copied to its experts, and their results are weighted in fp32
            saved = 4 * inner + 2 * model.chosen * self.hidden
            backward = max(2 * inner, 3 * model.chosen * self.tokens * model.hidden * 4)
        elif model.activation == "gated":
            recomputed = inner * (rank.fused and not rank.reruns)  # the kernel's result
            saved = (3 if rank.fused else 4) * inner - recomputed
            backward = 2 * inner + recomputed
        else:
            saved, backward = (count * inner for count in _FEED_FORWARD.get(model.activation, (2, 1)))
        if rank.mesh.tensor > 1:  # a collective's input and result; or the last layer's two gradients, one gathered
            backward = max(backward, 2 * self.hidden, (inner + self.hidden) * rank.by_token)
        return _Layer(saved, backward)

    def _score_tiles(self) -> int:
        """Plain torch takes a masked or capped block in fp32 tiles of 128 queries × 256 keys."""
        rank, model = self.rank, self.rank.model
        queries = min(rank.chunk, 128)
        keys = min(rank.chunk, 256, 256 if rank.workload.masked or model.capped else 128 + model.window)
        first = queries * (keys if model.capped and rank.chunks > 1 else queries)
        second = min(rank.chunk - queries, 128) * keys
        earlier = second if rank.chunk > 256 else min(first, second)
        # A tile's scores, weights and their gradient join two of the tile before. The cap's derivative comes later.
        tile = max(first, second)
        tiles = max(3 * tile + 2 * earlier, (3 + model.capped) * tile)
        return rank.rows * (4 * len(rank.attended.query) * tiles + tile)  # with one mask for all heads
