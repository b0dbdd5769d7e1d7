"""The training step: one compiled program for a loss of the global batch, and its gradients."""

from functools import partial
from typing import Any

import jax
from jax import Array

from equishard.backends.jax.calls import LossFunction, decoder_of, loss_of, on_each_device
from equishard.backends.jax.counting import counted
from equishard.backends.jax.model import ShardedModel, check_model, local_batch
from equishard.backends.jax.modules import partitioned
from equishard.backends.jax.modules.graph import Graph
from equishard.backends.jax.optim import Optimizer, check_optimizer
from equishard.backends.jax.pipeline import chained, pipelined
from equishard.backends.jax.pipeline.transfers import add_gradients
from equishard.backends.jax.structure import Structure
from equishard.errors import EquishardError


def causal_lm_loss(model: Any, batch: Any) -> Array:
    return model(**batch).loss


class TrainStep:
    """A loss and its compiled gradient, which serves every model and batch of the same structure."""

    def __init__(self, loss_fn: LossFunction) -> None:
        self._differentiate = jax.jit(partial(differentiate, loss_fn), static_argnums=0)
        self._differentiate_module = jax.jit(partial(partitioned.differentiate, loss_fn), static_argnums=0)
        self._differentiate_stages = pipelined.Loss(loss_fn).differentiate
        self._differentiate_chain = chained.Chained(partial(partitioned.checked, loss_fn)).differentiate

    def __call__(self, model: ShardedModel, optimizer: Optimizer, batch: Any) -> Array:
        """`backward`, `optimizer.step()` and `optimizer.zero_grad()`. Returns the loss."""
        check_optimizer(model, optimizer)
        loss = self.backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    def backward(self, model: ShardedModel, batch: Any) -> Array:
        """Add the gradients of a global `batch` to the model's. Returns the loss."""
        structure, placed = check_model(model), local_batch(model, batch)
        if isinstance(structure.module, Graph):
            run_module = self._differentiate_chain if structure.stages else self._differentiate_module
            loss, gradients, changes = run_module(structure, model.weights, model.buffers, placed)
            model.keep(changes, batch)
        else:
            model.train(model.training)  # refuses dropout
            run = self._differentiate_stages if structure.stages else partial(counted, self._differentiate)
            loss, gradients = run(structure, model.weights, placed)
        model.gradients = add_gradients(structure, model.gradients, gradients)
        return loss


def train_step(loss_fn: LossFunction = causal_lm_loss) -> TrainStep:
    """Create a training step, to be called as `step(model, optimizer, batch)`.

    Args:
        loss_fn: `loss_fn(model, batch)` returns a scalar; the default is `model(**batch).loss`. It is traced only to
            compile the step. It sees the global batch.

    Example:
        step = backend.train_step(lambda model, batch: model(**batch).loss)
        loss = step(model, optimizer, batch)
    """
    if not callable(loss_fn) or isinstance(loss_fn, ShardedModel):
        raise EquishardError("train_step takes a function (model, batch) → loss, and returns the step to call.")
    return TrainStep(loss_fn)


def differentiate(loss_fn: LossFunction, structure: Structure, weights: dict[str, Array], batch: Any) -> Any:
    """A decoder's loss, and the reduced gradients of the trainable weights."""

    def make_slots(weights: dict[str, Array], _: None) -> Any:
        return None, structure.grad_slots(weights, structure.trainable)

    def objective(grad_slots: dict[str, Array]) -> Array:
        return loss_of(loss_fn, decoder_of(structure, weights, grad_slots), batch)

    _, slots = on_each_device(structure, make_slots, structure.specs(weights, 3))(weights, None)
    loss, each = jax.value_and_grad(objective)(slots)
    stored = structure.specs(structure.trainable, 2)
    return loss, on_each_device(structure, lambda _, own: (own, None), None, stored)(None, each)[0]
