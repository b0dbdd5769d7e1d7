"""The JAX backend, built on `shard_map`, flax.nnx and optax. It takes the same `Plan` as the torch backend.

The two share no logic, so each is an independent check of the other.
"""

from equishard.backends.jax import collectives
from equishard.backends.jax.checkpoint import export, load, save
from equishard.backends.jax.compiled_step import train_step
from equishard.backends.jax.decoder.module import Decoder
from equishard.backends.jax.decoder.pretrained import from_pretrained
from equishard.backends.jax.layers import (
    column_parallel_linear,
    linear_cross_entropy,
    row_parallel_linear,
    vocab_parallel_cross_entropy,
    vocab_parallel_embedding,
)
from equishard.backends.jax.model import full_gradients, full_state_dict, gathered, local_batch, shard
from equishard.backends.jax.optim import optimizer, step
from equishard.backends.jax.parallel.attention import fpdt_attention
from equishard.backends.jax.reports import describe, memory, traffic
from equishard.backends.jax.training import evaluate, forward_backward

__all__ = [
    "Decoder",
    "collectives",
    "column_parallel_linear",
    "describe",
    "evaluate",
    "export",
    "forward_backward",
    "fpdt_attention",
    "from_pretrained",
    "full_gradients",
    "full_state_dict",
    "gathered",
    "linear_cross_entropy",
    "load",
    "local_batch",
    "memory",
    "optimizer",
    "row_parallel_linear",
    "save",
    "shard",
    "step",
    "traffic",
    "train_step",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_embedding",
]
