"""The JAX backend, built on `shard_map`, flax.nnx and optax. It takes the same `Plan` as the torch backend.

The two share no logic, so each is an independent check of the other.
"""

from equishard.backends.jax.checkpoint import export, load, save
from equishard.backends.jax.decoder.module import Decoder
from equishard.backends.jax.decoder.pretrained import from_pretrained
from equishard.backends.jax.model import full_gradients, full_state_dict, gathered, local_batch, shard
from equishard.backends.jax.optim import optimizer
from equishard.backends.jax.parallel.attention import fpdt_attention
from equishard.backends.jax.parallel.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    copy_to,
    gather_from,
    reduce_from,
    reduce_scatter,
)
from equishard.backends.jax.parallel.tensor import column_linear, row_linear, vocab_cross_entropy, vocab_embedding
from equishard.backends.jax.step import train_step

__all__ = [
    "Decoder",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "column_linear",
    "copy_to",
    "export",
    "fpdt_attention",
    "from_pretrained",
    "full_gradients",
    "full_state_dict",
    "gather_from",
    "gathered",
    "load",
    "local_batch",
    "optimizer",
    "reduce_from",
    "reduce_scatter",
    "row_linear",
    "save",
    "shard",
    "train_step",
    "vocab_cross_entropy",
    "vocab_embedding",
]
