"""From a global batch to this rank's rows."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from equishard.backends.torch.api.sharding import Sharded, sharded
from equishard.backends.torch.hf.causal_lm import splits_tokens
from equishard.backends.torch.hf.rows import BatchRows
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError


def local_batch(model: nn.Module, batch: Any) -> Any:
    """This rank's rows of a global batch, on its device. Ranks that differ only in sequence or tensor get the same.

    The rows need not divide: gradients are then weighted by each rank's rows, and a rank with none gets the first row
    as a filler that counts for nothing. Images, videos and sounds go with the rows that hold their placeholder tokens.
    Lists and arrays with an entry for each row are cut too. Scalars, and tensors of one row beside longer ones, go to
    every rank. A causal language model's mask and positions stay where they are if its tokens are split, since the host
    plans the attention blocks from them.

    Args:
        model: a sharded model.
        batch: a dict, a tuple or a tensor. Every rank passes the same; a difference is an error.
    """
    state = sharded(model)
    state.same_batch.check(batch)
    return deal(state, batch)


def deal(state: Sharded, batch: Any) -> Any:
    """`local_batch`, without comparing the ranks."""
    world, whole = state.world, BatchRows(state.model, dict(batch) if isinstance(batch, Mapping) else batch)
    if not whole.count and any(tensor.ndim for tensor in tensors_in(batch)):
        raise EquishardError("The batch has no rows.")
    rows, share = world.rows.deal(whole.count or world.batch.size)
    own = whole.take(rows if whole.count else range(0))

    def place(value: Any, on_host: bool = False) -> Any:
        moved = value if on_host else map_tensors(lambda tensor: to_device(tensor, world.device), value)
        return map_tensors(lambda tensor: world.rows.mark(tensor, share) if tensor.ndim else tensor, moved)

    if not isinstance(own, dict):
        return place(own)
    on_host = ("attention_mask", "position_ids") if state.lm is not None and splits_tokens(state.plan) else ()
    return {key: place(value, key in on_host) for key, value in own.items()}
