"""Batches as parts, and the loss of a batch of any size."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from equishard.backends.torch import parts
from equishard.backends.torch.hf.rows import join_own_rows, own_entries
from equishard.backends.torch.runtime.executor import Executor, LossFunction
from equishard.backends.torch.runtime.split import Split
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.errors import EquishardError


def local_batch(model: nn.Module, batch: Any) -> Any:
    """The global batch, of which each data rank holds only its own rows, on its device.

    Its tensors are parts: they have the whole batch's shape, and so have the model's outputs. Any loss or metric of
    them is that of the plain script. The rows need not divide. Images, videos and sounds go with the rows that hold
    their placeholder tokens. Lists, arrays, scalars, and tensors of one row beside longer ones, stay whole.

    Args:
        model: a sharded model.
        batch: a dict, a tuple or a tensor. Every rank passes the same; a difference is an error.

    Example:
        loss = model(**backend.local_batch(model, {"input_ids": ids, "labels": ids})).loss
    """
    state = sharded(model)
    split = Split.of(state, batch)
    state.same_batch.check(split.rows.batch)
    return split.at_once()


def global_batch(model: nn.Module, rows: Any) -> Any:
    """The same kind of batch as `local_batch` gives, from this data rank's own rows. The ranks' rows follow in order.

    Args:
        model: a sharded model.
        rows: a dict, a tuple or a tensor. The ranks may have different numbers of rows, but of one shape. Ranks that
            differ only in pipeline, sequence or tensor pass the same.

    Example:
        loss = model(**backend.global_batch(model, next(own_rows))).loss
    """
    state = sharded(model)
    rows = dict(rows) if isinstance(rows, Mapping) else rows
    rows = map_tensors(lambda tensor: to_device(tensor, state.world.device), rows)
    return rows if state.world.data_ranks.size == 1 else join_own_rows(state.model, rows, state.world)


def local(tree: Any) -> Any:
    """This rank's rows of any parts in `tree`, as plain tensors. It needs no other rank.

    In a dict, lists and arrays with an entry for each row are cut too. The result is differentiable: a loss of it is
    averaged over the data ranks, as under DDP.

    Args:
        tree: a tensor, or any nesting of dicts, tuples and lists, such as a batch or a model's output.

    Example:
        own_logits = backend.local(output.logits)
    """
    found = parts.parts_in(tree)
    bare = parts.local(tree)
    return own_entries(bare, found[0].cut) if found and type(tree) is dict else bare


def forward_backward(model: nn.Module, batch: Mapping[str, Any], loss_fn: LossFunction | None = None) -> Tensor:
    """Add the gradients of the loss of a global batch, and return that loss, detached, on every rank.

    The rows run in `Plan.microbatches` micro-batches, and the result is that of the plain model on all rows at once.
    For a causal language model the labels are counted first. A balancing loss, or any other loss, takes one more
    forward. In a pipeline, the micro-batches run in the order of `Plan.schedule`.

    Args:
        model: a sharded model.
        batch: as for `local_batch`: the same on every rank, with any number of rows. Its entries are the model's
            keyword arguments, as tensors or all as NumPy arrays.
        loss_fn: `loss_fn(the model's output, the batch)` gives the loss, written as for the whole batch at once. It may
            be called several times. The model then gets no `labels`, nor any entry that its `forward` does not name. By
            default the loss is the output's `loss`, the one number in a tuple, or the output itself.

    Example:
        loss = backend.forward_backward(model, {"input_ids": ids, "labels": ids})
    """
    with torch.enable_grad():
        return _execute(model, batch, loss_fn)


@torch.no_grad()
def evaluate(model: nn.Module, batch: Mapping[str, Any], loss_fn: LossFunction | None = None) -> Tensor:
    """`forward_backward` without gradients. The model stays in the mode that it is in, so call `model.eval()` first.

    Args:
        model, batch, loss_fn: as for `forward_backward`.

    Example:
        loss = backend.evaluate(model.eval(), batch)
    """
    return _execute(model, batch, loss_fn)


def _execute(model: nn.Module, batch: Mapping[str, Any], loss_fn: LossFunction | None) -> Tensor:
    if isinstance(batch, Mapping) and not tensors_in(dict(batch)):
        batch = map_tensors(functools.partial(_as_tensor, sharded(model).engine.dtype), dict(batch), np.ndarray)
    if not isinstance(batch, Mapping) or not any(tensor.ndim for tensor in tensors_in(dict(batch))):
        raise EquishardError('The batch must be a dict with tensors in it, such as {"input_ids": ids, ...}.')
    state = sharded(model)
    executor = Executor(state, model, batch, loss_fn)
    state.same_batch.check(executor.split.rows.batch)
    return executor.run()


def _as_tensor(dtype: torch.dtype, array: np.ndarray) -> Any:
    """With the widths that torch's layers take. Text stays as it is."""
    if array.dtype.kind not in "biuf":
        return array
    wanted = {"i": torch.long, "f": torch.promote_types(dtype, torch.float32)}.get(array.dtype.kind)
    return torch.tensor(np.ascontiguousarray(array).reshape(array.shape), dtype=wanted, device="cpu")
