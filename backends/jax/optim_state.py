"""Converts optax state to and from the checkpoint format, which uses torch's names.

    ScaleByAdamState   mu → exp_avg, nu → exp_avg_sq, count → step
    TraceState         trace → momentum_buffer

Adamax, Yogi and a rate applied before the momentum fill the same records with other quantities. So the state counts
as torch's only if it also behaves so; all other state is of the kind "optax".

Other leaves keep their optax paths as keys: with their parameter if they belong to one, else under the group's "optax".
Settings are part of the transform. Those in its state (`hyperparams`) keep their values if a checkpoint lacks them.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from equishard.backends.jax.modules.graph import as_numbers, from_numbers
from equishard.backends.jax.optim import Optimizer, adam_count, whole_state
from equishard.backends.jax.parallel.elementwise import owner
from equishard.checkpoint import Lazy, OptimizerState, Share
from equishard.errors import EquishardError

TORCH_KEYS = {"mu": "exp_avg", "nu": "exp_avg_sq", "count": "step", "trace": "momentum_buffer"}
KINDS = {frozenset({"exp_avg", "exp_avg_sq"}): "AdamW", frozenset({"momentum_buffer"}): "SGD", frozenset(): "SGD"}


class Leaf(NamedTuple):
    """A leaf of the optax state: the parameter that it belongs to, its path, its key in torch, and its value."""

    name: str | None
    path: str
    key: str
    value: Any


def _is_known(node: Any) -> bool:
    return isinstance(node, optax.ScaleByAdamState | optax.TraceState)


def _leaves(optimizer: Optimizer) -> Iterator[Leaf]:
    structure = optimizer.model.structure
    whole = whole_state(structure, optimizer.transform)
    nodes = [path for path, node in jax.tree.leaves_with_path(whole, is_leaf=_is_known) if _is_known(node)]
    taken = set()
    for (path, leaf), value in zip(jax.tree.leaves_with_path(whole), jax.tree.leaves(optimizer.state), strict=True):
        name, text = owner(structure, path, leaf), jax.tree_util.keystr(path)
        key = next((TORCH_KEYS[path[len(node)].name] for node in nodes if path[: len(node)] == node), None)
        if key is None or (name and (name, key) in taken):
            key = text.replace(f"[{name!r}]", "")
        taken.add((name, key))
        yield Leaf(name, text, key, value)


def _kind(optimizer: Optimizer, leaves: list[Leaf]) -> str:
    keys = frozenset(leaf.key for leaf in leaves if leaf.name)
    return KINDS[keys] if keys in KINDS and (not keys or _behaves_as_in_torch(optimizer)) else "optax"


def _behaves_as_in_torch(optimizer: Optimizer) -> bool:
    """Feed weights of one element the gradient g and then 0. Zero weights add no decay, and g is below any clip.

    Momentum must hold g. A mean that decays by β must hold (1 − β) g, or (1 − β) g², and then β times that.
    """
    structure, transform, g = optimizer.model.structure, optimizer.transform, 2.0**-24
    zeros = {name: np.zeros((1,) * len(structure.shapes[name]), np.float32) for name in structure.trainable}
    gradients = {name: x + np.float32(g) for name, x in zeros.items()}
    try:
        _, first = transform.update(gradients, transform.init(zeros), zeros)
        _, second = transform.update(zeros, first, zeros)
    except (TypeError, ValueError):  # the transform only accepts the full shapes
        return False

    def is_mean(of: float, before: Any, after: Any) -> bool:
        pairs = zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
        return all(_is_one(x / of + y / x) for x, y in pairs)

    return all(
        all(_is_one(x / g) for x in jax.tree.leaves(before))
        if isinstance(before, optax.TraceState)
        else is_mean(g, before.mu, after.mu) and is_mean(g * g, before.nu, after.nu)
        for before, after in zip(*(jax.tree.leaves(state, is_leaf=_is_known) for state in (first, second)), strict=True)
        if _is_known(before)
    )


def _is_one(x: Any) -> bool:
    return bool((abs(x - 1) <= max(4 * float(jax.numpy.finfo(x.dtype).eps), 1e-6)).all())


def pack_state(optimizer: Optimizer) -> OptimizerState[Share]:
    structure, leaves = optimizer.model.structure, list(_leaves(optimizer))
    rest: dict[str, np.ndarray] = {}
    state = OptimizerState[Share](_kind(optimizer, leaves), [{"params": structure.trainable, "optax": rest}])
    for name, path, key, value in leaves:
        if name:
            state.sharded.setdefault(name, {})[key] = structure.layouts[name].share(value)
        else:
            rest[path] = np.asarray(as_numbers(value))
    if counts := [leaf.path for leaf in leaves if leaf.key == "step"]:
        steps = {name: rest[counts[0]] - optimizer.missed.get(name, 0) for name in state.sharded}
        state.whole = {name: {"step": jax.device_put(np.float32(count))} for name, count in steps.items()}
    return state


def unpack_state(optimizer: Optimizer, saved: OptimizerState[Lazy]) -> tuple[Any, dict[str, int]]:
    """The optimizer's `state` and `missed` that `saved` describes. The optimizer is left as it is."""
    structure, leaves = optimizer.model.structure, list(_leaves(optimizer))
    remedy = "Use the optimizer and the frozen weights that it was saved with, or load without an optimizer."
    if {"Adam": "AdamW"}.get(saved.kind, saved.kind) != (kind := _kind(optimizer, leaves)):
        ours = "state of its own" if kind == "optax" else f"{kind} state"
        raise EquishardError(f"The checkpoint has {saved.kind} state, but this transform keeps {ours}. {remedy}")
    rest = saved.groups[0].get("optax") if saved.groups else None
    stored = {(name, key) for name, state in saved.sharded.items() for key in state}
    # torch makes a parameter's state at its first gradient.
    listed = {name for group in saved.groups for name in group["params"]} if stored else set(structure.trainable)
    fresh = {name for name in listed if rest is None and not saved.sharded.get(name)}
    if odd := sorted(stored ^ {(leaf.name, leaf.key) for leaf in leaves if leaf.name and leaf.name not in fresh}):
        raise EquishardError(f"Only one of checkpoint and optimizer has the {odd[0][1]} of {odd[0][0]}. {remedy}")

    def restore(leaf: Leaf) -> Any:
        if leaf.name:
            layout = structure.layouts[leaf.name]
            read = (lambda box: np.zeros(box.shape)) if leaf.name in fresh else saved.sharded[leaf.name][leaf.key].read
            return layout.place(read, leaf.value.dtype, structure.mesh_of(leaf.name), True)
        like = jax.numpy.asarray(as_numbers(leaf.value))
        if rest and leaf.path in rest and rest[leaf.path].shape == like.shape:
            value = rest[leaf.path]
        elif leaf.path.endswith(".count"):
            value = _count(saved)
        elif ".hyperparams[" in leaf.path:
            return leaf.value
        else:
            raise EquishardError(f"The checkpoint lacks the optimizer state {leaf.path}. {remedy}")
        return jax.device_put(from_numbers(value, leaf.value), structure.sharding())

    state = jax.tree.unflatten(jax.tree.structure(optimizer.state), map(restore, leaves))
    count, steps = adam_count(state), dict.fromkeys(fresh, 0) | _steps(saved)
    return state, {name: count - own for name, own in steps.items() if own < count}


def _steps(saved: OptimizerState[Lazy]) -> dict[str, int]:
    return {name: int(state["step"]) for name, state in saved.whole.items() if "step" in state}


def _count(saved: OptimizerState[Lazy]) -> int:
    if not _steps(saved) and saved.kind == "SGD":
        raise EquishardError(
            "This transform counts steps, but the checkpoint has no single step count. "
            "Use a transform without a schedule, or load without an optimizer."
        )
    return max(_steps(saved).values(), default=0)
