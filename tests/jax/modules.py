"""Modules as flax users write them, and their training without equishard."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from flax.nnx.nn.attention import dot_product_attention_weights

from equishard.backends.jax.modules.graph import as_numbers, dotted

F64 = {"param_dtype": jnp.float64}
RULES = {"up": "column", "down": "row", "embed": "vocabulary"}


class ConvNet(nnx.Module):
    def __init__(self, rngs, dropout=0.0):
        self.first = nnx.Conv(2, 6, (3, 3), **F64, rngs=rngs)
        self.second = nnx.Conv(6, 9, (3, 3), use_bias=False, **F64, rngs=rngs)
        self.norms = nnx.List([nnx.BatchNorm(width, momentum=0.8, **F64, rngs=rngs) for width in (6, 9)])
        self.dropout, self.head = nnx.Dropout(dropout, rngs=rngs), nnx.Linear(9, 3, **F64, rngs=rngs)
        for norm in self.norms:  # flax keeps its statistics in float32
            norm.mean, norm.var = (nnx.BatchStat(x[...].astype(jnp.float64)) for x in (norm.mean, norm.var))

    def __call__(self, images, mask=None):
        x = nnx.relu(self.norms[0](self.first(images), mask=mask))
        x = jnp.tanh(self.norms[1](self.second(nnx.avg_pool(x, (2, 2), (2, 2)))))
        return self.head(self.dropout(x.mean((1, 2))))


def conv_loss(model, batch):
    logits = model(batch["images"], batch.get("mask"))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


def images(seed=0, rows=16):
    """The rows differ in scale, so that no device's statistics are the batch's, and the mask hides whole devices."""
    rng = np.random.default_rng(seed)
    pixels = rng.normal(size=(rows, 4, 4, 2)) * np.arange(1, rows + 1).reshape(-1, 1, 1, 1)
    return {"images": pixels, "labels": rng.integers(0, 3, rows), "mask": np.arange(rows).reshape(-1, 1, 1, 1) > 4}


def attend(q, k, v, *, mask, dropout_rng, dropout_rate, deterministic, **_):
    """flax's default rounds the softmax to float32, even in a float64 model."""
    dropout = {"dropout_rng": dropout_rng, "dropout_rate": dropout_rate, "deterministic": deterministic}
    return jnp.einsum("bhqk,bkhd->bqhd", dot_product_attention_weights(q, k, mask=mask, **dropout), v)


class Block(nnx.Module):
    def __init__(self, rngs, dropout=0.0, heads=3):
        self.norm = nnx.LayerNorm(12, **F64, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(
            heads, 12, dropout_rate=dropout, attention_fn=attend, deterministic=False, decode=False, **F64, rngs=rngs
        )
        self.up = nnx.Linear(12, 21, **F64, rngs=rngs)
        self.down = nnx.Linear(21, 12, bias_init=nnx.initializers.normal(1), **F64, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x):
        x += self.attention(self.norm(x), mask=nnx.make_causal_mask(x[..., 0]))
        return x + self.down(self.dropout(nnx.gelu(self.up(x))))


class Transformer(nnx.Module):
    """Its head is its embedding. `style` is how it runs its blocks: "loop", "remat", or "scan" over a stack."""

    def __init__(self, rngs, dropout=0.0, style="loop", layers=2):
        self.embed, self.style = nnx.Embed(13, 12, **F64, rngs=rngs), style
        if style == "scan":
            self.blocks = nnx.vmap(lambda rngs: Block(rngs, dropout))(rngs.split(layers))
        else:
            self.blocks = nnx.List([Block(rngs, dropout) for _ in range(layers)])

    def __call__(self, ids):
        x = self.embed(ids)
        if self.style == "scan":
            x = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.blocks)
        else:
            for block in self.blocks:
                x = nnx.remat(Block.__call__)(block, x) if self.style == "remat" else block(x)
        return self.embed.attend(x)


def text_loss(model, batch):
    """A mean over labels, of which the devices hold unequal numbers."""
    losses = optax.softmax_cross_entropy_with_integer_labels(model(batch["ids"][:, :-1]), batch["ids"][:, 1:])
    return jnp.where(batch["counts"], losses, 0).sum() / batch["counts"].sum()


def text(seed=0, rows=8):
    rng = np.random.default_rng(seed)
    return {"ids": rng.integers(0, 13, (rows, 6)), "counts": rng.random((rows, 5)) < np.linspace(0, 1, rows)[:, None]}


def arrays(state):
    return {dotted(path): np.asarray(as_numbers(jax.tree.leaves(x)[0])) for path, x in nnx.to_flat_state(state)}


def train_plainly(model, loss_fn, transform, batches):
    """flax's own training loop on one device. Returns each step's loss and gradients."""

    @nnx.jit
    def step(model, optimizer, batch):
        loss, gradients = nnx.value_and_grad(loss_fn)(model, batch)
        optimizer.update(model, gradients)
        return loss, gradients

    optimizer = nnx.Optimizer(model, transform, wrt=nnx.Param)
    return [(loss, arrays(gradients)) for loss, gradients in (step(model, optimizer, batch) for batch in batches)]
