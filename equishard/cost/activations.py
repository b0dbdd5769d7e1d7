"""The bytes that blocks, the loss and FPDT's store hold, from what each operator saves for backward."""

from dataclasses import dataclass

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
    def of(cls, rank: Rank, pinned: bool = False) -> "Store":
        """`pinned` rounds each tensor up to a power of two, as torch's allocator of pinned memory does."""
        (_, chunk, tokens), model = rank.pieces[0], rank.model
        queries, keys = chunk * len(rank.attended.query), chunk * len(rank.attended.expand)

        def size(count: int) -> int:
            return 1 << (count - 1).bit_length() if pinned and count else count

        return cls(
            hidden=size(tokens * model.hidden * rank.itemsize // (rank.mesh.tensor if rank.by_token else 1)),
            keys=2 * size(keys * model.head_size * rank.itemsize),
            output=size(queries * model.head_size * rank.itemsize) + size(4 * queries),
            key_gradients=2 * size(keys * model.head_size * 4),
        )

    def total(self, rank: Rank, layers: int, recompute: bool, backward: bool = True) -> int:
        """All chunks of the lowest `layers`, as the backward of the highest of them begins, or before `backward`."""
        whole_ends = (1 + (layers == rank.model.layers)) * (rank.mesh.tensor - 1) if rank.by_token else 0
        chunks = rank.rows * rank.workload.seq_len / rank.pieces[0][1]
        attention = (backward if recompute else layers) * (self.keys + self.output)
        kept = chunks * ((layers + 1 + whole_ends) * self.hidden + attention)
        return round(kept + backward * (rank.chunks - 1) * self.key_gradients)


class Activations:
    """Bytes for one forward pass, or under FPDT for one chunk of it.

    Attributes:
        block: what a block saves, on average over the layers.
        checkpoint: what a checkpointed block saves.
        working: the most that a block holds during its own backward, with all it saved.
        inner: one tensor of the feed-forward width.
        around: what the embedding saves, and the ids, labels and position tables of all chunks.
        tail: what the last norm saves, the head's input and its gradient.
        logits: one tile of them.
    """

    def __init__(self, rank: Rank) -> None:
        model, size, (_, chunk, tokens) = rank.model, rank.itemsize, rank.pieces[0]
        self.rank, self.hidden = rank, tokens * model.hidden * size
        own = self.hidden // rank.mesh.tensor if rank.by_token else self.hidden  # outside the split layers
        norm, norm_backward = self._norm()
        head = model.head_size * size
        query, keys = tokens * len(rank.slices.heads.query) * head, tokens * len(rank.slices.heads.expand) * head
        attended, attended_keys = chunk * len(rank.attended.query) * head, chunk * len(rank.attended.expand) * head
        # A column layer saves its input whole, also under the sequence split.
        norms = round(own * norm) * (1 + model.output_norms) + self.hidden

        output = attended + 4 * attended // head
        attention = norms + output + attended + (query if rank.mesh.sequence > 1 else 0)
        attention += round((query + keys) * norm) if model.head_norms else 0
        if not rank.fpdt:
            attention += 2 * attended_keys
        masked = 0 if rank.splits_tokens else self._masked_layers()
        mask = tokens * rank.workload.seq_len * size + 2 * (query - keys)  # with a mask, keys and values are repeated
        scores = 0
        if model.capped and not rank.splits_tokens:  # transformers then attends eagerly, under masks that layers share
            scores, masked, mask = tokens * len(rank.slices.heads.query) * rank.workload.seq_len, 0, 0
            attention += scores * (size + 4 + size % 4) + 2 * (query - keys)
        self.inner = tokens * model.chosen * rank.slices.width * size
        feed_forward, feed_forward_backward = self._feed_forward(tokens)
        if rank.mesh.tensor > 1:  # a collective's input and result
            feed_forward_backward = max(feed_forward_backward, 2 * self.hidden) + self.hidden * rank.by_token
        self.block = attention + norms + feed_forward + mask * masked // model.layers
        self.checkpoint = own + (0 if scores else output)

        attention_backward = 2 * attended + 2 * attended_keys + scores * (8 - size % 4)
        if rank.fpdt and rank.chunks > 1:  # the sum of dq so far, and dK and dV in fp32
            attention_backward += attended * 4 // size + 2 * attended_keys * (4 // size > 1) * 2
        if rank.mesh.sequence > 1:
            attention_backward += query
        if rank.splits_tokens and not rank.fused and (self._masked_layers() or model.capped):
            attention_backward += self._scores() + 4 * attended_keys * 4 // size
        held = own * (3 if rank.fpdt else 1)  # the gradient; FPDT also has the block's input and output in hand
        held -= own if rank.fpdt and size == 4 else 0
        held += 2 * (self.hidden - own) * (2 if model.layers == 1 else 1) if rank.fpdt else 0  # the ends are not split
        attention += mask if masked else 0
        self.working = held + max(
            attention
            + norms
            + feed_forward
            + max(feed_forward_backward, round(own * norm_backward) * model.output_norms),
            attention + round(own * (norm + norm_backward)),
            attention + attention_backward,
        )

        whole = rank.rows * rank.workload.seq_len
        positions = 0 if model.positions else 2 * head * whole // rank.mesh.sequence // rank.rows
        masks = tokens * rank.workload.seq_len * (2 * size if scores else bool(masked))  # as the blocks are given them
        self.around = 16 * whole + positions + masks * rank.plan.checkpointing
        self.tail = round(self.hidden * (norm + 2))
        self.tail_backward = round(self.hidden * (norm + norm_backward))
        self.logits = rank.loss_tile(tokens) * rank.slices.vocabulary * (size if rank.on_card else 4)
        self.logits *= 1 if rank.fused or not rank.on_card else {4: 2, 2: 5}[size]  # fp32 temporaries
        if size < 4 and not rank.on_card:  # a CPU widens the head's input and its gradient
            self.logits += 4 * (tokens + rank.loss_tile(tokens)) * model.embedding

    def _norm(self) -> tuple[float, float]:
        """What a norm saves, and what its backward adds, in tensors of its input's size."""
        rank, wide = self.rank, 4 / self.rank.itemsize
        if rank.fused or rank.model.positions:  # one kernel, as LayerNorm always is
            return 1, 2
        return (2 * wide if rank.model.family.startswith("gemma") else wide + 1), 4 * wide

    def _feed_forward(self, tokens: int) -> tuple[int, int]:
        rank, model, inner = self.rank, self.rank.model, self.inner
        if model.experts:  # each token is copied to its experts, and their results are weighted in fp32
            weighting = 3 * model.chosen * tokens * model.hidden * 4
            return 4 * inner + 2 * model.chosen * self.hidden, max(2 * inner, weighting)
        if model.activation == "gated":
            return (3 if rank.fused else 4) * inner, 2 * inner
        saved, added = _FEED_FORWARD.get(model.activation, (2, 1))
        return saved * inner, added * inner

    def _scores(self) -> int:
        """Plain torch takes a masked or capped block in fp32 tiles of 128 queries × 256 keys."""
        rank, model = self.rank, self.rank.model
        queries = min(rank.chunk, 128)
        keys = min(rank.chunk, 256, 256 if rank.workload.masked or model.capped else 128 + model.window)
        first = queries * (keys if model.capped and rank.chunks > 1 else queries)
        second = min(rank.chunk - queries, 128) * keys
        earlier = second if rank.chunk > 256 else min(first, second)  # the tile before is still held in part
        tiles = (3.5 + model.capped / 2) * max(first, second) + 1.5 * earlier
        return round(4 * rank.rows * len(rank.attended.query) * tiles)

    def _masked_layers(self) -> int:
        model, workload = self.rank.model, self.rank.workload
        return model.layers if workload.masked else model.windowed if workload.seq_len >= model.window else 0
