"""torch's optimizers as optax transforms, by name. The learning rate is part of their state, so it can change."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from equishard.errors import EquishardError

_DECAY = {"adamw": 0.01, "adam": 0.0, "sgd": 0.0}
DEFAULT_RATE = 1e-3


class Rate(NamedTuple):
    """Checkpoints need not hold what lies under this name."""

    hyperparams: dict[str, jax.Array]


def _apply_rate(updates: Any, state: Rate, params: Any = None) -> tuple[Any, Rate]:
    return jax.tree.map(lambda update: -state.hyperparams["lr"] * update, updates), state


def named_transform(name: str, settings: dict[str, Any]) -> optax.GradientTransformation:
    """`settings` are those of torch's class, without the rate."""
    if name.lower() not in _DECAY:
        raise EquishardError(
            f"The JAX backend has AdamW, Adam and SGD by name, not {name}. Pass an optax transform, or use torch."
        )
    hashable = {key: tuple(value) if isinstance(value, list) else value for key, value in settings.items()}
    return _transform(name.lower(), **hashable)


@functools.lru_cache(16)  # a compiled update belongs to its transform object
def _transform(name: str, **settings: Any) -> optax.GradientTransformation:
    decay = optax.add_decayed_weights(settings.pop("weight_decay", _DECAY[name]))
    if name == "sgd":
        momentum, nesterov = settings.pop("momentum", 0), settings.pop("nesterov", False)
        steps = [decay, optax.trace(momentum, nesterov)] if momentum else [decay]
    else:
        first, second = settings.pop("betas", (0.9, 0.999))
        adam = optax.scale_by_adam(first, second, settings.pop("eps", 1e-8))
        steps = [adam, decay] if name == "adamw" else [decay, adam]
    if others := [key for key, value in settings.items() if value]:
        raise EquishardError(f"The JAX backend has no {name} with {others[0]}. Leave it out, or use torch.")
    return optax.chain(*steps, optax.GradientTransformation(lambda _: Rate({"lr": jnp.zeros(())}), _apply_rate))
