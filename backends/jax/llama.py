"""The forward of a decoder as it runs on each device. The same code serves one device and many.

Hidden states are [chunks, rows, own tokens, hidden]: each sequence rank holds its piece of every chunk, so that the
all-to-all of a chunk yields a contiguous run of the sequence. Without FPDT there is one chunk. Padding tokens follow
the last real one; no query sees them and they have no label.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from equishard.backends.jax import blocks, tensor
from equishard.backends.jax.arrays import accumulation_dtype, from_chunks, pad_to, to_chunks
from equishard.backends.jax.attention import Scoring
from equishard.backends.jax.collectives import BATCH, all_reduce, axes, gather_from, local_slice, reduce_from
from equishard.backends.jax.config import HEAD, POSITIONS, Config
from equishard.backends.jax.experts import balancing_loss
from equishard.backends.jax.fpdt import Block, chunked_block, plain_block
from equishard.backends.jax.mask import Mask, make_mask
from equishard.backends.jax.tensor import IGNORE
from equishard.backends.jax.ulysses import UlyssesExchange
from equishard.errors import EquishardError, suggest
from equishard.plan import Plan

INPUTS = ("input_ids", "labels", "attention_mask", "position_ids", "num_items_in_batch")


class Output(NamedTuple):
    """With labels, the mean `loss` over the labelled tokens of all devices. Without, the `logits`."""

    loss: Array | None = None
    logits: Array | None = None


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

    @property
    def weights(self) -> NoReturn:
        raise EquishardError(
            "A loss cannot read the decoder's weights, of which each device has a part, nor pass the decoder to a "
            "JAX transform. For an L2 penalty, put optax.add_decayed_weights first in the transform."
        )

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
        for name in others:
            raise EquishardError(f"The decoder has no input {name!r}. {suggest(name, INPUTS)}")
        config, mesh, tokens = self.config, self.plan.mesh, input_ids.shape[1]
        sequence, split = axes(mesh, "sequence"), axes(mesh, "tensor")
        chunk = min(self.plan.fpdt.chunk, tokens) if self.plan.fpdt else tokens
        chunk += -chunk % mesh.sequence

        def local_chunks(rows: Array, fill: int = 0) -> Array:
            return local_slice(to_chunks(rows, chunk, fill), sequence, 2)

        documents = find_documents(position_ids) if position_ids is not None and attention_mask is None else None
        mask = make_mask(tokens, chunk, documents=documents, valid=attention_mask)
        positions = jnp.arange(tokens)[None] if position_ids is None else position_ids
        outer = {name: self.use(name, self.held[name]) for name in config.outer_shapes()}
        table = outer[config.embedding]
        # Traced code cannot raise, so a row with a bad id becomes NaN. Otherwise its loss would depend on the plan.
        known = rows_in_vocabulary(input_ids, labels, config.vocabulary)
        if config.positions:
            if position_ids is None and tokens > config.positions:
                raise EquishardError(f"The model has {config.positions} positions, not {tokens}. Use shorter rows.")
            known &= rows_in_vocabulary(positions, None, config.positions)

        def embed(ids: Array, positions: Array) -> Array:
            x = tensor.vocab_embedding(ids, table, axis=split, padding_idx=config.padding_idx).astype(self.dtype)
            if config.positions:
                x += jnp.take(outer[POSITIONS], positions, axis=0, mode="clip").astype(self.dtype)
            return x * jnp.asarray(config.hidden**0.5, self.dtype) if config.gemma else x

        def project(x: Array) -> Array:
            x = blocks.norm(config, outer, config.final_norm, x)
            logits, cap = tensor.column_linear(x, outer.get(HEAD, table), axis=split), config.logit_softcap
            return jnp.tanh(logits / cap) * cap if cap else logits

        def chunk_loss(pair: tuple[Array, Array]) -> Array:
            return tensor.vocab_cross_entropy(project(pair[0]), pair[1], axis=split, vocabulary=config.vocabulary).sum()

        x = embed(local_chunks(input_ids), local_chunks(positions))
        x *= jnp.where(known, 1, jnp.nan).astype(x.dtype)[:, None, None]
        balancing = config.experts.balancing if config.experts and labels is not None else None
        if config.experts and balancing is not None:
            x = pad_to(x.astype(accumulation_dtype(x.dtype)), 3, config.hidden + 2 * config.experts.count)
        x = self._blocks(x, local_chunks(positions), mask)
        x, routing = x[..., : config.hidden].astype(self.dtype), x[..., config.hidden :]
        if labels is None:
            logits = gather_from(gather_from(project(x), split, 3), sequence, 2)
            return Output(logits=from_chunks(logits, tokens)[..., : config.vocabulary])
        targets = shift_labels(labels.astype(jnp.int32))
        losses = lax.map(jax.checkpoint(chunk_loss) if len(x) > 1 else chunk_loss, (x, local_chunks(targets, IGNORE)))
        total = all_reduce(reduce_from(losses.sum(), sequence), axes(mesh, *BATCH))
        if num_items_in_batch is None:
            num_items_in_batch = all_reduce((targets != IGNORE).sum(), axes(mesh, *BATCH))
        count = jnp.asarray(num_items_in_batch).astype(total.dtype)
        loss = total / jnp.where(count == 0, 1, count)
        if balancing is not None:
            real = jnp.ones(input_ids.shape, bool) if attention_mask is None else attention_mask != 0
            own = jnp.where(local_chunks(real)[..., None], routing, 0).sum((0, 1, 2))
            sums = all_reduce(reduce_from(own, sequence), axes(mesh, *BATCH))
            rows = all_reduce(real.sum(), axes(mesh, *BATCH)).astype(sums.dtype) * len(config.windows)
            loss += balancing * balancing_loss(sums, rows)
        return Output(loss=loss)

    def _blocks(self, x: Array, positions: Array, mask: Mask) -> Array:
        """All layers, as one traced block scanned over their stacked weights."""
        config, plan, use = self.config, self.plan, self.use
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
            for layer in range(len(config.windows))
        ]
        slots = mask.start.shape[0] * mask.start.shape[2]
        windows = np.array([min(window or slots, slots) for window in config.windows], np.int32)

        ropes = list(dict.fromkeys(config.ropes))
        rotations = jnp.stack([rope.rotation(positions, self.dtype) for rope in ropes])
        kinds = np.array([ropes.index(rope) for rope in config.ropes], np.int32)

        def step(x: Array, layer: tuple[Any, Any, Any]) -> tuple[Array, None]:
            held, window, kind = layer
            rotation = rotations[kind if len(ropes) > 1 else 0]
            return run(block, held, x, rotation, mask.within(window) if any(config.windows) else mask), None

        return lax.scan(step, x, (jax.tree.map(lambda *each: jnp.stack(each), *layers), windows, kinds))[0]


# `nnx.state(model)` and `jax.tree.leaves(model)` flatten the decoder. They get the same error as `model.weights`.
jax.tree_util.register_pytree_node(LocalDecoder, lambda decoder: decoder.weights, lambda _, decoder: decoder)
