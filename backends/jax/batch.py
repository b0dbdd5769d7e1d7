"""Validates batches and losses. Without this, JAX would clamp an out-of-range token id and keep training."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.parallel.collectives import BATCH
from equishard.backends.jax.parallel.tensor import IGNORE
from equishard.errors import EquishardError


def as_array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def check_numbers(batch: Any) -> None:
    for path, value in jax.tree.leaves_with_path(batch):
        if isinstance(value, np.ndarray) and value.dtype.kind in "OSUMm":
            name = f"batch{jax.tree_util.keystr(path)}"
            raise EquishardError(f"{name} holds {value.dtype}, not numbers. Take it out of the batch.")


def row_specs(batch: Any, ranks: int = 1) -> Any:
    """Split each array by its rows. Scalars, and arrays whose rows do not divide by `ranks`, are replicated."""
    return jax.tree.map(lambda x: PartitionSpec(BATCH) if x.ndim and len(x) % ranks == 0 else PartitionSpec(), batch)


def check_loss(loss: Any) -> jax.Array:
    if loss is None:
        raise EquishardError("The loss is None. Does the batch have labels, and does loss_fn return the loss?")
    if getattr(loss, "shape", None) != ():
        got = f"an array of shape {list(loss.shape)}" if hasattr(loss, "shape") else f"a {type(loss).__name__}"
        raise EquishardError(f"loss_fn must return one scalar and nothing else, not {got}.")
    return loss


def check_rows(batch: Any, ranks: int) -> None:
    """Check that every non-scalar array in `batch` can be split over `ranks` along its first dimension."""
    rows: dict[int, str] = {}
    for path, value in jax.tree.leaves_with_path(batch):
        if value.ndim:
            rows.setdefault(len(value), f"batch{jax.tree_util.keystr(path)}")
    if len(rows) > 1 and ranks > 1:
        raise EquishardError(
            f"{' and '.join(f'{name} has {count} rows' for count, name in rows.items())}, and each would be split over "
            "the devices. Give them the same rows; pass any other array to loss_fn by closure."
        )
    for count, name in rows.items():
        if count % ranks:
            raise EquishardError(
                f"{name} has {count} rows, which do not divide over replica × data = {ranks} devices. "
                "Change the batch size, or add rows whose labels are all -100."
            )


def check_tokens(config: Config, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Validate a decoder's batch. Convert lists to arrays, drop None entries, and broadcast `position_ids`."""
    batch = {key: jax.tree.map(as_array, value, is_leaf=_is_list) for key, value in batch.items() if value is not None}
    if "input_ids" not in batch:
        return batch
    shape = batch["input_ids"].shape
    if len(shape) != 2 or 0 in shape:
        raise EquishardError(f"input_ids must be [rows, tokens] with at least one of each, not {list(shape)}.")
    if "position_ids" in batch and batch["position_ids"].shape == (1, shape[1]):
        batch["position_ids"] = batch["position_ids"].repeat(shape[0], 0)
    for key in ("labels", "attention_mask", "position_ids"):
        if key in batch and batch[key].shape != shape:
            raise EquishardError(f"{key} must be {list(shape)} like input_ids, not {list(batch[key].shape)}.")
    for key in ("input_ids", "labels"):
        if key in batch:
            _check_ids(key, batch[key], config.vocabulary, "the vocabulary of {}. Check the tokenizer.")
    if config.positions and "position_ids" in batch:
        _check_ids(
            "position_ids", batch["position_ids"], config.positions, "the model's {} positions. Use shorter rows."
        )
    return batch


def _is_list(value: Any) -> bool:
    return isinstance(value, list)


def _check_ids(key: str, ids: Any, count: int, outside: str) -> None:
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise EquishardError(f"{key} must hold integers, not {ids.dtype}.")
    if isinstance(ids, jax.core.Tracer):
        return
    ids = np.asarray(ids)
    wrong = ids[((ids < 0) | (ids >= count)) & ((ids != IGNORE) | (key != "labels"))]
    if wrong.size:
        raise EquishardError(f"{key} holds {wrong[0]}, outside {outside.format(count)}")
