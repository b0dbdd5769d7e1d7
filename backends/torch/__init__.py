"""The torch backend: one process for each rank, NCCL on GPUs and gloo on CPUs."""

from equishard.backends.torch import collectives
from equishard.backends.torch.access import full_gradients, full_state_dict, gathered
from equishard.backends.torch.checkpoint.pretrained import from_pretrained
from equishard.backends.torch.checkpoint.saving import export, load, save
from equishard.backends.torch.fpdt.attention import fpdt_attention
from equishard.backends.torch.fpdt.ulysses import ulysses
from equishard.backends.torch.lm.loss import linear_cross_entropy, vocab_parallel_cross_entropy
from equishard.backends.torch.reports import describe, memory, traffic
from equishard.backends.torch.sharding import shard
from equishard.backends.torch.tensor.layers import (
    column_parallel_linear,
    row_parallel_linear,
    vocab_parallel_embedding,
)
from equishard.backends.torch.training import local_batch, optimizer, token_log_probs

__all__ = [
    "collectives",
    "column_parallel_linear",
    "describe",
    "export",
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
    "token_log_probs",
    "traffic",
    "ulysses",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_embedding",
]
