"""An optax transform on sharded master weights, with global clipping."""

import math
import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import PartitionSpec

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.backends.jax.model import ShardedModel, check_model
from equishard.backends.jax.named_optimizers import DEFAULT_RATE, Rate, named_transform
from equishard.backends.jax.parallel import elementwise, zero
from equishard.backends.jax.parallel.layout import Layout
from equishard.backends.jax.pipeline.transfers import by_rank, move, run_on_holders
from equishard.backends.jax.structure import Structure
from equishard.errors import EquishardError

Tensors = dict[str, Array]
MAX_SKIPPED_STEPS = 32


class Optimizer:
    """Steps a model with its accumulated gradients.

    As in torch, a parameter without a gradient keeps its value and its state.

    Attributes:
        state: the transform's state. Per-parameter leaves are padded and sharded like the master weights.
        grad_norm: the global norm before clipping, at the last step.
        skipped: True if the last step was skipped because its gradients held inf or NaN.
        missed: how many of Adam's steps a parameter had no gradient for. torch counts steps for each parameter, and
            optax once for all.
    """

    def __init__(
        self, model: ShardedModel, transform: optax.GradientTransformation, max_grad_norm: float | None
    ) -> None:
        self.model, self.transform, self.max_grad_norm = model, transform, max_grad_norm
        masters = _masters(model.structure, model.weights, model.masters)
        self.state = run_on_holders(init_state, model.structure, transform, masters)
        self.grad_norm: Array | None = None
        self.missed: dict[str, int] = {}
        self._skips = 0  # in a row

    @property
    def skipped(self) -> bool:
        return self._skips > 0

    def step(self) -> None:
        model = self.model
        if not model.gradients:
            raise EquishardError("There are no gradients to step with. Call forward_backward(model, batch) first.")
        trained = {name: model.weights[name] for name in model.structure.trainable}
        unused = [name for name in trained if name not in model.gradients]
        before = adam_count(self.state) if unused else 0
        structure = check_model(model)
        trained, model.masters, self.state, self.grad_norm = run_on_holders(
            update,
            structure,
            self.transform,
            trained,
            model.masters,
            self.state,
            model.gradients,
            self.max_grad_norm,
            self._late_groups(),
            _norm_over_stages(structure, model.gradients) if structure.stages else None,
            donated=3,
        )
        model.weights = model.weights | trained
        if unused and (steps := adam_count(self.state) - before):
            self.missed |= {name: self.missed.get(name, 0) + steps for name in unused}
        self._skips = 0 if math.isfinite(self.grad_norm) else self._skips + 1
        if self._skips >= MAX_SKIPPED_STEPS:
            raise EquishardError(
                f"The gradients held inf or NaN for {self._skips} steps in a row. Check the learning rate, and the "
                "data: a token id outside the vocabulary gives NaN."
            )
        if self._skips:
            warnings.warn("Skipped a step: the gradients hold inf or NaN.", stacklevel=2)

    def set_rate(self, lr: float) -> None:
        if not (type(self.state) is tuple and self.state and isinstance(self.state[-1], Rate)):
            raise EquishardError('An optax transform has its own rate. Give it a schedule, or use "adamw" by name.')
        old = self.state[-1].hyperparams["lr"]
        self.state = (*self.state[:-1], Rate({"lr": jax.device_put(np.asarray(lr, old.dtype), old.sharding)}))

    def zero_grad(self) -> None:
        self.model.gradients = {}

    def _late_groups(self) -> dict[tuple[str, ...], int]:
        """The parameters of this step that have missed earlier ones, grouped by how many."""
        groups: dict[int, list[str]] = {}
        for name in sorted(self.missed.keys() & self.model.gradients.keys()):
            groups.setdefault(self.missed[name], []).append(name)
        return {tuple(names): steps for steps, names in groups.items()}


def _is_adam(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState)


def adam_count(state: Any) -> int:
    """The steps that the Adam in `state` has made; 0 if there is none."""
    return next((int(node.count) for node in jax.tree.leaves(state, is_leaf=_is_adam) if _is_adam(node)), 0)


def _rewind(state: Any, steps: Array) -> Any:
    def rewind(node: Any) -> Any:
        return node._replace(count=node.count - steps.astype(node.count.dtype)) if _is_adam(node) else node

    return jax.tree.map(rewind, state, is_leaf=_is_adam)


def optimizer(
    model: ShardedModel,
    transform: optax.GradientTransformation | str,
    max_grad_norm: float | None = None,
    **settings: Any,
) -> Optimizer:
    """Create an optimizer whose state is sharded as the model's plan says.

    Args:
        model: a sharded model.
        transform: "adamw", "adam" or "sgd", which are torch's; or an optax transform. That sees a dict of the
            trainable parameters by name.
        max_grad_norm: first scale gradients by min(1, max_grad_norm / (global norm + 1e-6)). None does not clip.
        settings: for a name, the keyword arguments of torch's class, such as `lr`.

    Example:
        optimizer = backend.optimizer(model, "adamw", lr=1e-4, max_grad_norm=1.0)
    """
    if isinstance(transform, str):
        rate = settings.pop("lr", DEFAULT_RATE)
        made = optimizer(model, named_transform(transform, settings), max_grad_norm)
        made.set_rate(rate)
        return made
    if settings:
        raise EquishardError(f"An optax transform has its own settings. Give it the {next(iter(settings))}.")
    if not check_model(model).trainable:
        raise EquishardError("Every parameter is frozen, so there is nothing to optimize. Freeze fewer.")
    if not (hasattr(transform, "init") and hasattr(transform, "update")):
        raise EquishardError(f"Pass an optax transform such as optax.adamw(3e-4), not {transform!r}.")
    if max_grad_norm is not None and not (isinstance(max_grad_norm, int | float) and 0 < max_grad_norm <= math.inf):
        raise EquishardError(f"max_grad_norm must be a positive number or None, not {max_grad_norm!r}.")
    return Optimizer(model, transform, max_grad_norm)


def step(optimizer: Optimizer, lr: float | None = None) -> float:
    """Update the weights and clear the gradients. Returns the gradients' norm before clipping.

    Args:
        optimizer: from `optimizer`.
        lr: the learning rate from this step on, for an optimizer that was given by name.

    Example:
        norm = backend.step(optimizer, lr=1e-4 * min(1, step / 100))
    """
    if lr is not None:
        optimizer.set_rate(lr)
    optimizer.step()
    optimizer.zero_grad()
    return float(np.asarray(optimizer.grad_norm))


def check_optimizer(model: ShardedModel, optimizer: object) -> None:
    if not isinstance(optimizer, Optimizer) or optimizer.model is not model:
        raise EquishardError("The optimizer is not this model's. Make it with optimizer(model, transform).")


def whole_state(structure: Structure, transform: optax.GradientTransformation) -> Any:
    """The shapes and dtypes of the state that `transform` has for the unsharded model."""
    shapes = structure.shapes
    masters = {
        name: jax.ShapeDtypeStruct(shapes[name], accumulation_dtype(structure.dtypes[name]))
        for name in structure.trainable
    }
    return jax.eval_shape(transform.init, masters)


def clip_factor(norm: Array, limit: Array | float) -> Array:
    return jnp.minimum(1, limit / (norm + 1e-6))


def _masters(structure: Structure, weights: Tensors, masters: Tensors) -> Tensors:
    """A weight of 32 bits or more is its own master."""
    return {name: masters.get(name, weights[name]) for name in structure.trainable}


@partial(jax.jit, static_argnums=0)
def _norm(structure: Structure, gradients: Tensors) -> Array:
    norm = partial(zero.global_norm, layouts=structure.layouts)
    return structure.on_devices(norm, (structure.specs(gradients, 1),), PartitionSpec())(gradients)


def _norm_over_stages(structure: Structure, gradients: Tensors) -> Array:
    norms = [_norm(structure.on_rank(rank), own) for rank, own in by_rank(structure, gradients).items()]
    return jnp.linalg.norm(jnp.stack(move(norms, structure.mesh)))


@partial(jax.jit, static_argnums=(0, 1))
def init_state(structure: Structure, transform: optax.GradientTransformation, masters: Tensors) -> Any:
    return elementwise.apply(structure, transform.init, ({name: structure.layouts[name] for name in masters},), masters)


@partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2, 3, 4))
def update(
    structure: Structure,
    transform: optax.GradientTransformation,
    weights: Tensors,
    masters: Tensors,
    state: Any,
    gradients: Tensors,
    limit: float | None,
    missed: dict[tuple[str, ...], int] | None = None,
    norm: Array | None = None,
) -> tuple[Tensors, Tensors, Any, Array]:
    layouts, shards = {name: structure.layouts[name] for name in weights}, structure.specs(weights, 1)
    unused, missed = weights.keys() - gradients.keys(), missed or {}
    gradients = gradients | {name: jnp.zeros_like(weights[name]) for name in unused}
    norm = _norm(structure, gradients) if norm is None else norm
    factor = 1 if limit is None else clip_factor(norm, limit)
    old = _masters(structure, weights, masters)
    gradients = {name: (x * factor).astype(old[name].dtype) for name, x in gradients.items()}

    def take(names: Collection[str], chosen: Any, others: Any) -> Any:
        """The weights and state of `names` from `chosen`, and the rest from `others`."""
        return jax.tree.map_with_path(
            lambda path, x, y: x if elementwise.parameter_in(structure, path) in names else y, chosen, others
        )

    def advance(old: Tensors, gradients: Tensors, state: Any, finite: Array, missed: Any) -> Any:
        def run(state: Any) -> tuple[Any, Any]:
            updates, state = transform.update(gradients, state, old)
            return optax.apply_updates(old, updates), state

        new = take(unused, (old, state), run(state))
        for names, steps in missed.items():
            new = take(names, run(_rewind(state, steps)), new)
        return jax.tree.map(partial(jnp.where, finite), new, (old, state))

    def to_model_state(new: Tensors) -> tuple[Tensors, Tensors]:
        """Turn updated master shards into the model's weights and masters, with their padding zeroed."""
        new = {name: layouts[name].select(x, layouts[name].real) for name, x in new.items()}
        cast = {name: x.astype(structure.dtypes[name]) for name, x in new.items()}
        if structure.plan.zero < 3:
            cast = {name: x if layouts[name].holders else zero.gather(x, layouts[name]) for name, x in cast.items()}
        return cast, {name: new[name] for name in masters}

    state_layouts = elementwise.find_layouts(structure, whole_state(structure, transform))
    inputs = layouts, layouts, state_layouts, Layout(()), dict.fromkeys(missed, Layout(()))
    new, state = elementwise.apply(structure, advance, inputs, old, gradients, state, jnp.isfinite(norm), missed)
    outputs = structure.specs(weights, 3), structure.specs(masters, 1)
    weights, masters = structure.on_devices(to_model_state, (shards,), outputs)(new)
    return weights, masters, state, norm
