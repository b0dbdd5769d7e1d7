"""The forward of a Llama-family decoder as it runs on each device. The same code serves one device and many.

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
from einops import rearrange
from jax import Array, lax

from equishard.backends.jax import tensor
from equishard.backends.jax.arrays import accumulation_dtype, from_chunks, to_chunks
from equishard.backends.jax.collectives import BATCH, all_reduce, axes, copy_to, gather_from, local_slice, reduce_from
from equishard.backends.jax.config import ACTIVATIONS, EMBEDDING, HEAD, NORM, Config, layer_name
from equishard.backends.jax.fpdt import Block, chunked_block, plain_block
from equishard.backends.jax.mask import Mask, make_mask
from equishard.backends.jax.rope import rotate
from equishard.backends.jax.tensor import IGNORE
from equishard.backends.jax.ulysses import UlyssesExchange
from equishard.errors import EquishardError, suggest
from equishard.plan import Plan

Weights = Mapping[str, Array]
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


def rms_norm(x: Array, weight: Array, epsilon: float) -> Array:
    y = x.astype(accumulation_dtype(x.dtype))
    y = (y * lax.rsqrt((y * y).mean(-1, keepdims=True) + epsilon)).astype(x.dtype)
    return (y * weight).astype(x.dtype)


def _layer(weights: Weights, name: str) -> tuple[Array, Array | None]:
    return weights[f"{name}.weight"], weights.get(f"{name}.bias")


def _before_attention(
    config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, rotation: Array
) -> tuple[Array, Array, Array]:
    x = copy_to(rms_norm(x, weights["input_layernorm.weight"], config.epsilon), exchange.tensor)
    q, k, v = (
        rearrange(
            tensor.linear(x, *_layer(weights, f"self_attn.{name}_proj")), "b t (h d) -> b t h d", d=config.head_dim
        )
        for name in "qkv"
    )
    if config.head_norms:
        q = rms_norm(q, weights["self_attn.q_norm.weight"], config.epsilon)
        k = rms_norm(k, weights["self_attn.k_norm.weight"], config.epsilon)
    return exchange.to_heads(rotate(q, rotation), rotate(k, rotation), v)


def _after_attention(config: Config, exchange: UlyssesExchange, weights: Weights, x: Array, out: Array) -> Array:
    out = rearrange(exchange.to_tokens(out), "b t h d -> b t (h d)")
    x += tensor.row_linear(out, *_layer(weights, "self_attn.o_proj"), axis=exchange.tensor)
    y = copy_to(rms_norm(x, weights["post_attention_layernorm.weight"], config.epsilon), exchange.tensor)
    gate, up = (tensor.linear(y, *_layer(weights, f"mlp.{name}_proj")) for name in ("gate", "up"))
    y = ACTIVATIONS[config.activation](gate) * up
    return x + tensor.row_linear(y, *_layer(weights, "mlp.down_proj"), axis=exchange.tensor)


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
            "A loss cannot read the decoder's weights, of which each device has a part. For an L2 penalty, put "
            "optax.add_decayed_weights first in the transform."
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
        table, norm = (self.use(name, self.held[name]) for name in (EMBEDDING, NORM))
        head = table if config.tied else self.use(HEAD, self.held[HEAD])

        def embed(ids: Array) -> Array:
            return tensor.vocab_embedding(ids, table, axis=split, padding_idx=config.padding_idx).astype(self.dtype)

        def project(x: Array) -> Array:
            return tensor.column_linear(rms_norm(x, norm, config.epsilon), head, axis=split)

        def chunk_loss(pair: tuple[Array, Array]) -> Array:
            return tensor.vocab_cross_entropy(project(pair[0]), pair[1], axis=split, vocabulary=config.vocabulary).sum()

        # Traced code cannot raise, so a row with a bad id becomes NaN. Otherwise its loss would depend on the plan.
        known = jnp.where(rows_in_vocabulary(input_ids, labels, config.vocabulary), 1, jnp.nan).astype(self.dtype)
        x = self._blocks(
            embed(local_chunks(input_ids)) * known[:, None, None],
            config.rope.rotation(local_chunks(positions), self.dtype),
            mask,
        )
        if labels is None:
            logits = gather_from(gather_from(project(x), split, 3), sequence, 2)
            return Output(logits=from_chunks(logits, tokens)[..., : config.vocabulary])
        targets = shift_labels(labels.astype(jnp.int32))
        losses = lax.map(jax.checkpoint(chunk_loss) if len(x) > 1 else chunk_loss, (x, local_chunks(targets, IGNORE)))
        total = all_reduce(reduce_from(losses.sum(), sequence), axes(mesh, *BATCH))
        if num_items_in_batch is None:
            num_items_in_batch = all_reduce((targets != IGNORE).sum(), axes(mesh, *BATCH))
        count = jnp.asarray(num_items_in_batch).astype(total.dtype)
        return Output(loss=total / jnp.where(count == 0, 1, count))

    def _blocks(self, x: Array, rotation: Array, mask: Mask) -> Array:
        """All layers, as one traced block scanned over their stacked weights."""
        config, plan, use = self.config, self.plan, self.use
        exchange = UlyssesExchange(
            config.heads, config.key_value_heads, axes(plan.mesh, "sequence"), axes(plan.mesh, "tensor")
        )
        block = Block(
            gather=lambda held: {name: use(layer_name(0, name), value) for name, value in held.items()},
            before=partial(_before_attention, config, exchange),
            after=partial(_after_attention, config, exchange),
            scale=config.head_dim**-0.5,
            offload=bool(plan.fpdt and plan.fpdt.offload),
            recompute=bool(plan.fpdt and plan.fpdt.recompute),
        )
        # At stage 3, what JAX saves for its own backward would include every layer's gathered weights.
        run = chunked_block if plan.fpdt or plan.checkpointing or plan.zero == 3 else plain_block
        layers = [
            {name: self.held[layer_name(layer, name)] for name in config.block_shapes()}
            for layer in range(len(config.windows))
        ]
        slots = mask.start.shape[0] * mask.start.shape[2]
        windows = np.array([min(window or slots, slots) for window in config.windows], np.int32)

        def step(x: Array, layer: tuple[Any, Any]) -> tuple[Array, None]:
            return run(block, layer[0], x, rotation, mask.within(layer[1]) if any(config.windows) else mask), None

        return lax.scan(step, x, (jax.tree.map(lambda *each: jnp.stack(each), *layers), windows))[0]
