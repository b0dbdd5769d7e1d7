"""The loss and the gradients of a global batch, as the torch backend gives them."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from equishard.backends.jax.batch import check_loss, check_tokens
from equishard.backends.jax.compiled_step import TrainStep
from equishard.backends.jax.decoder.config import Config
from equishard.backends.jax.model import ShardedModel, check_model
from equishard.backends.jax.parallel.collectives import BATCH
from equishard.backends.jax.parallel.tensor import IGNORE
from equishard.errors import EquishardError
from equishard.layout import split

LossFunction = Callable[[Any, Any], Array]


def forward_backward(model: ShardedModel, batch: Mapping[str, Any], loss_fn: LossFunction | None = None) -> Array:
    """Add the gradients of the loss of a global batch, and return that loss.

    A decoder's own loss takes any number of rows, and runs them in `Plan.microbatches` parts.

    Args:
        model: a sharded model.
        batch: the model's keyword arguments. A decoder's are [rows, tokens].
        loss_fn: `loss_fn(the model's output, the batch)` gives the loss. The model then gets no `labels`. It is
            compiled once for each function, so pass the same one each time.

    Example:
        loss = backend.forward_backward(model, {"input_ids": ids, "labels": ids})
    """
    return _sum_over_parts(model, batch, loss_fn, functools.partial(_step(loss_fn).backward, model))


def evaluate(model: ShardedModel, batch: Mapping[str, Any], loss_fn: LossFunction | None = None) -> Array:
    """`forward_backward` without gradients.

    Args:
        model, batch, loss_fn: as for `forward_backward`.

    Example:
        perplexity = math.exp(backend.evaluate(model, {"input_ids": ids, "labels": ids}))
    """
    return _sum_over_parts(model, batch, loss_fn, functools.partial(_loss, loss_fn, model))


@functools.lru_cache(16)
def _step(loss_fn: LossFunction | None) -> TrainStep:
    return TrainStep(functools.partial(_loss, loss_fn)) if loss_fn else TrainStep(_own_loss)


def _own_loss(model: Any, batch: Any) -> Array:
    output = model(**batch)
    return check_loss(output[-1] if type(output) is tuple else getattr(output, "loss", output))


def _loss(loss_fn: LossFunction | None, model: Any, batch: Any) -> Array:
    if loss_fn is None:
        return _own_loss(model, batch)
    return check_loss(loss_fn(model(**{key: value for key, value in batch.items() if key != "labels"}), batch))


def _sum_over_parts(
    model: ShardedModel, batch: Any, loss_fn: LossFunction | None, run: Callable[[Any], Array]
) -> Array:
    if not isinstance(batch, Mapping):
        raise EquishardError('The batch must be a dict of arrays, such as {"input_ids": ids, ...}.')
    losses: list[Array] = []
    for part in [batch] if loss_fn else _parts(model, batch):
        jax.block_until_ready(losses[-2:-1])  # what is queued cannot be given up, and one keeps the devices busy
        if model.between_microbatches is not None:
            model.between_microbatches()
        losses.append(run(part))
    return sum(losses[1:], losses[0])


def _parts(model: ShardedModel, batch: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Their rows divide over the devices: unlabelled ones fill the last. A balancing loss needs all at once."""
    structure = check_model(model)
    config, ranks = structure.module, structure.plan.mesh.size(*BATCH)
    if not isinstance(config, Config) or config.source.get("output_router_logits") or batch.get("labels") is None:
        return [batch]
    batch = check_tokens(config, batch)
    rows, count = len(batch["labels"]), 1 if structure.stages else structure.plan.microbatches or 1
    if count == 1 and rows % ranks == 0:
        return [batch]
    filled = {key: np.asarray(x)[np.arange(rows + -rows % ranks) % rows] for key, x in batch.items() if np.ndim(x)}
    filled["labels"][rows:] = IGNORE
    whole = {"num_items_in_batch": (filled["labels"][:, 1:] != IGNORE).sum()}
    whole |= {key: value for key, value in batch.items() if key not in filled}
    runs = [slice(run.start * ranks, run.stop * ranks) for run in split(-(-rows // ranks), count) if run]
    return [whole | {key: x[run] for key, x in filled.items()} for run in runs]
