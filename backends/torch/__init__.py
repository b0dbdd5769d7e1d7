"""The torch backend: one process for each rank, NCCL on GPUs and gloo on CPUs.

Each public name is imported on first use, so that importing one technique does not import the others.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from equishard.backends.torch import attention, collectives
    from equishard.backends.torch.api.access import full_gradients, full_state_dict, gathered
    from equishard.backends.torch.api.batches import evaluate, forward_backward, global_batch, local, local_batch
    from equishard.backends.torch.api.expert_load import expert_load
    from equishard.backends.torch.api.pretrained import from_pretrained
    from equishard.backends.torch.api.reports import describe, groups, memory, traffic
    from equishard.backends.torch.api.saving import export, load, save
    from equishard.backends.torch.api.sharding import shard
    from equishard.backends.torch.api.training import optimizer, step, token_log_probs, token_statistics
    from equishard.backends.torch.comm.extensions import Extensions, Groups
    from equishard.backends.torch.loss.tiled import linear_cross_entropy, vocab_parallel_cross_entropy
    from equishard.backends.torch.sequence.attention import fpdt_attention
    from equishard.backends.torch.sequence.ulysses import ulysses
    from equishard.backends.torch.tensor.layers import (
        column_parallel_linear,
        row_parallel_linear,
        vocab_parallel_embedding,
    )

__all__ = [
    "Extensions",
    "Groups",
    "attention",
    "collectives",
    "column_parallel_linear",
    "describe",
    "evaluate",
    "expert_load",
    "export",
    "forward_backward",
    "fpdt_attention",
    "from_pretrained",
    "full_gradients",
    "full_state_dict",
    "gathered",
    "global_batch",
    "groups",
    "linear_cross_entropy",
    "load",
    "local",
    "local_batch",
    "memory",
    "optimizer",
    "row_parallel_linear",
    "save",
    "shard",
    "step",
    "token_log_probs",
    "token_statistics",
    "traffic",
    "ulysses",
    "vocab_parallel_cross_entropy",
    "vocab_parallel_embedding",
]

_NAMES_BY_MODULE = {
    "api.access": ("full_gradients", "full_state_dict", "gathered"),
    "api.batches": ("evaluate", "forward_backward", "global_batch", "local", "local_batch"),
    "api.expert_load": ("expert_load",),
    "api.pretrained": ("from_pretrained",),
    "api.reports": ("describe", "groups", "memory", "traffic"),
    "api.saving": ("export", "load", "save"),
    "api.sharding": ("shard",),
    "api.training": ("optimizer", "step", "token_log_probs", "token_statistics"),
    "comm.extensions": ("Extensions", "Groups"),
    "sequence.attention": ("fpdt_attention",),
    "sequence.ulysses": ("ulysses",),
    "tensor.layers": ("column_parallel_linear", "row_parallel_linear", "vocab_parallel_embedding"),
    "loss.tiled": ("linear_cross_entropy", "vocab_parallel_cross_entropy"),
}


def __getattr__(name: str) -> Any:
    if name in ("attention", "collectives"):
        return importlib.import_module(f"{__name__}.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
