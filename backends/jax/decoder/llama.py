"""The forward of a decoder as it runs on each device. The same code serves one device and many.

Hidden states are [chunks, rows, own tokens, hidden]: each sequence rank holds its piece of every chunk, so that the
all-to-all of a chunk yields a contiguous run of the sequence. Without FPDT there is one chunk. Padding tokens follow
the last real one; no query sees them and they have no label.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from equishard.backends.jax.arrays import accumulation_dtype, from_chunks, pad_to, to_chunks
from equishard.backends.jax.decoder import blocks
from equishard.backends.jax.decoder.config import HEAD, POSITIONS, Config
from equishard.backends.jax.decoder.experts import balancing_loss
from equishard.backends.jax.parallel import tensor
from equishard.backends.jax.parallel.attention import Scoring
from equishard.backends.jax.parallel.collectives import BATCH, all_reduce, axes, gather_from, local_slice, reduce_from
from equishard.backends.jax.parallel.fpdt import Block, chunked_block, plain_block
from equishard.backends.jax.parallel.mask import make_mask
from equishard.backends.jax.parallel.tensor import IGNORE
from equishard.backends.jax.parallel.ulysses import UlyssesExchange
from equishard.errors import EquishardError, suggest
from equishard.mesh import Mesh
from equishard.plan import Plan

INPUTS = ("input_ids", "labels", "attention_mask", "position_ids", "num_items_in_batch")


class Output(NamedTuple):
    """With labels, the mean `loss` over the labelled tokens of all devices. Without, the `logits`."""

    loss: Array | None = None
    logits: Array | None = None


class Rows(NamedTuple):
    """The inputs that have an entry for each token of one device's rows."""

    input_ids: Array
    labels: Array | None
    attention_mask: Array | None
    position_ids: Array | None

    @property
    def positions(self) -> Array:
        return jnp.arange(self.input_ids.shape[1])[None] if self.position_ids is None else self.position_ids

    @property
    def real(self) -> Array:
        """False for padding."""
        return jnp.ones(self.input_ids.shape, bool) if self.attention_mask is None else self.attention_mask != 0


class Result(NamedTuple):
    """What one device makes of some rows.

    Attributes:
        total: with labels, the sum of its tokens' losses.
        routing: for a balancing loss, the sum of its tokens' picks and probabilities.
        logits: without labels.
    """

    total: Array | None = None
    routing: Array | None = None
    logits: Array | None = None


def check_inputs(others: Mapping[str, Any]) -> None:
    for name in others:
        raise EquishardError(f"The decoder has no input {name!r}. {suggest(name, INPUTS)}")


def routing_width(config: Config, rows: Rows) -> int:
    """How many features follow the hidden ones, to add up each token's routing for a balancing loss."""
    balanced = config.experts and config.experts.balancing is not None and rows.labels is not None
    return 2 * config.experts.count if config.experts and balanced else 0


def finish(config: Config, mesh: Mesh, result: Result, rows: Rows, count: Array | int | None) -> Output:
    """The decoder's output, from each device's result for all its `rows`. `count` replaces the number of labels."""
    if rows.labels is None or result.total is None:
        return Output(logits=result.logits)
    sequence, batch = axes(mesh, "sequence"), axes(mesh, *BATCH)
    total = all_reduce(reduce_from(result.total, sequence), batch)
    if count is None:
        count = all_reduce((shift_labels(rows.labels.astype(jnp.int32)) != IGNORE).sum(), batch)
    count = jnp.asarray(count).astype(total.dtype)
    loss = total / jnp.where(count == 0, 1, count)
    if config.experts and config.experts.balancing is not None and result.routing is not None:
        sums = all_reduce(reduce_from(result.routing, sequence), batch)
        routed = all_reduce(rows.real.sum(), batch).astype(sums.dtype) * len(config.windows)
        loss += config.experts.balancing * balancing_loss(sums, routed)
    return Output(loss=loss)


def shift_labels(labels: Array) -> Array:
    """Each token's target: the label of the next one. This happens once, on whole rows."""
    return jnp.pad(labels[:, 1:], ((0, 0), (0, 1)), constant_values=IGNORE)


def find_documents(positions: Array) -> Array:
    """Document ids for packed rows. A document lasts as long as positions increase by one."""
    return positions - jnp.arange(positions.shape[1])


def rows_in_vocabulary(ids: Array, labels: Array | None, vocabulary: int) -> Array:
    """For each row, True if all its token ids and labels are inside the vocabulary."""
    both = ids if labels is None else jnp.concatenate([ids, jnp.where(labels == IGNORE, 0, labels)], 1)
    return ((both >= 0) & (both < vocabulary)).all(1)


@dataclass(frozen=True)
class LocalDecoder:
    """The decoder as one device sees it. `use(name, held[name])` is that device's tensor-parallel part of a weight."""

    config: Config
    plan: Plan
    dtype: np.dtype
    held: Mapping[str, Any]
    use: Callable[[str, Any], Array]

    def __call__(
        self,
        input_ids: Array,
        *,
        labels: Array | None = None,
        attention_mask: Array | None = None,
        position_ids: Array | None = None,
        num_items_in_batch: Array | int | None = None,
        **others: Any,
    ) -> Output:
        """All arrays are this device's whole rows, and mean what they do in transformers."""
        check_inputs(others)
        rows = Rows(input_ids, labels, attention_mask, position_ids)
        outer = {name: self.use(name, self.held[name]) for name in self.config.outer_shapes()}
        x = self.blocks(self.embed(outer, rows), rows, range(len(self.config.windows)))
        return finish(self.config, self.plan.mesh, self.head(outer, x, rows), rows, num_items_in_batch)

    def _chunk(self, rows: Rows) -> int:
        tokens = rows.input_ids.shape[1]
        chunk = min(self.plan.fpdt.chunk, tokens) if self.plan.fpdt else tokens
        return chunk + -chunk % self.plan.mesh.sequence

    def _local_chunks(self, rows: Rows, values: Array, fill: int = 0) -> Array:
        return local_slice(to_chunks(values, self._chunk(rows), fill), axes(self.plan.mesh, "sequence"), 2)

    def embed(self, outer: Mapping[str, Array], rows: Rows) -> Array:
        """The first block's input. `outer` holds the weights outside the blocks, ready for use."""
        config, tokens, split = self.config, rows.input_ids.shape[1], axes(self.plan.mesh, "tensor")
        # Traced code cannot raise, so a row with a bad id becomes NaN. Otherwise its loss would depend on the plan.
        known = rows_in_vocabulary(rows.input_ids, rows.labels, config.vocabulary)
        ids, table = self._local_chunks(rows, rows.input_ids), outer[config.embedding]
        x = tensor.vocab_embedding(ids, table, axis=split, padding_idx=config.padding_idx).astype(self.dtype)
        if config.positions:
            if rows.position_ids is None and tokens > config.positions:
                raise EquishardError(f"The model has {config.positions} positions, not {tokens}. Use shorter rows.")
            known &= rows_in_vocabulary(rows.positions, None, config.positions)
            positions = self._local_chunks(rows, rows.positions)
            x += jnp.take(outer[POSITIONS], positions, axis=0, mode="clip").astype(self.dtype)
        if config.gemma:
            x *= jnp.asarray(config.hidden**0.5, self.dtype)
        x *= jnp.where(known, 1, jnp.nan).astype(x.dtype)[:, None, None]
        if width := routing_width(config, rows):
            x = pad_to(x.astype(accumulation_dtype(x.dtype)), 3, config.hidden + width)
        return x

    def head(self, outer: Mapping[str, Array], x: Array, rows: Rows) -> Result:
        """What the last block's output `x` comes to on this device."""
        config, split = self.config, axes(self.plan.mesh, "tensor")

        def project(x: Array) -> Array:
            x = blocks.norm(config, outer, config.final_norm, x)
            logits = tensor.column_linear(x, outer[config.aliases.get(HEAD, HEAD)], axis=split)
            return jnp.tanh(logits / cap) * cap if (cap := config.logit_softcap) else logits

        def chunk_loss(pair: tuple[Array, Array]) -> Array:
            return tensor.vocab_cross_entropy(project(pair[0]), pair[1], axis=split, vocabulary=config.vocabulary).sum()

        x, routing = x[..., : config.hidden].astype(self.dtype), x[..., config.hidden :]
        if rows.labels is None:
            logits = gather_from(gather_from(project(x), split, 3), axes(self.plan.mesh, "sequence"), 2)
            return Result(logits=from_chunks(logits, rows.input_ids.shape[1])[..., : config.vocabulary])
        targets = self._local_chunks(rows, shift_labels(rows.labels.astype(jnp.int32)), IGNORE)
        total = lax.map(jax.checkpoint(chunk_loss) if len(x) > 1 else chunk_loss, (x, targets)).sum()
        if not routing.size:
            return Result(total=total)
        real = self._local_chunks(rows, rows.real)
        return Result(total=total, routing=jnp.where(real[..., None], routing, 0).sum((0, 1, 2)))

    def blocks(self, x: Array, rows: Rows, numbers: range) -> Array:
        """The layers of these `numbers`, as one traced block scanned over their stacked weights."""
        config, plan, use = self.config, self.plan, self.use
        packed = rows.position_ids is not None and rows.attention_mask is None
        documents = find_documents(rows.positions) if packed else None
        mask = make_mask(rows.input_ids.shape[1], self._chunk(rows), documents=documents, valid=rows.attention_mask)
        positions = self._local_chunks(rows, rows.positions)
        exchange = UlyssesExchange(
            config.heads, config.key_value_heads, axes(plan.mesh, "sequence"), axes(plan.mesh, "tensor")
        )
        before, after = (
            (blocks.gpt2_before, blocks.gpt2_after) if config.gpt2 else (blocks.llama_before, blocks.llama_after)
        )
        if config.experts:
            before, after = blocks.mixture_before, partial(blocks.mixture_after, plan.mesh)

        def gather(held: Mapping[str, Any]) -> dict[str, Array]:
            return dict(held) | {name: use(config.layer_name(0, name), held[name]) for name in config.block_shapes()}

        block = Block(
            gather=gather,
            before=partial(before, config, exchange),
            after=partial(after, config, exchange),
            scoring=Scoring(config.scale, config.attention_softcap),
            offload=bool(plan.fpdt and plan.fpdt.offload),
            recompute=bool(plan.fpdt and plan.fpdt.recompute),
        )
        # At stage 3, what JAX saves for its own backward would include every layer's gathered weights.
        run = chunked_block if plan.fpdt or plan.checkpointing or plan.zero == 3 else plain_block
        layers = [
            {name: self.held[config.layer_name(layer, name)] for name in config.block_shapes()}
            | ({blocks.LAYER_NUMBER: np.float32(layer + 1)} if config.scale_by_layer else {})
            | ({blocks.COMPUTE_DTYPE: np.zeros((), self.dtype)} if config.experts else {})
            for layer in numbers
        ]
        slots = mask.start.shape[0] * mask.start.shape[2]
        windows = np.array([min(config.windows[layer] or slots, slots) for layer in numbers], np.int32)

        ropes = list(dict.fromkeys(config.ropes))
        rotations = jnp.stack([rope.rotation(positions, self.dtype) for rope in ropes])
        kinds = np.array([ropes.index(config.ropes[layer]) for layer in numbers], np.int32)

        def step(x: Array, layer: tuple[Any, Any, Any]) -> tuple[Array, None]:
            held, window, kind = layer
            rotation = rotations[kind if len(ropes) > 1 else 0]
            return run(block, held, x, rotation, mask.within(window) if any(config.windows) else mask), None

        return lax.scan(step, x, (jax.tree.map(lambda *each: jnp.stack(each), *layers), windows, kinds))[0]
