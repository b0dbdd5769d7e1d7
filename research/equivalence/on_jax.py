"""A trial on JAX devices, through the backend's public interface alone."""

import functools
from typing import Any

import optax

from equishard.backends import jax as backend
from equishard.plan import Plan
from equishard.research.equivalence.optimizers import OPTIMIZERS
from equishard.research.equivalence.trial import Arrays, Outcome, count_labels

_STEP = backend.train_step()


@functools.cache  # a compiled update belongs to its transform object
def transform_of(name: str) -> optax.GradientTransformation:
    settings = dict(OPTIMIZERS[name][1])
    rate = settings.pop("lr")
    if name == "sgd":
        return optax.chain(optax.add_decayed_weights(settings.pop("weight_decay")), optax.sgd(rate, **settings))
    return getattr(optax, name)(rate, **settings)


def train(
    plan: Plan,
    config: dict[str, Any],
    weights: Arrays,
    frozen: list[str],
    steps: list[list[Arrays]],
    optimizer_name: str,
    max_grad_norm: float | None,
) -> Outcome:
    model, outcome = backend.shard(backend.Decoder(config, weights), plan, frozen=frozen), Outcome()
    optimizer = backend.optimizer(model, transform_of(optimizer_name), max_grad_norm)
    for step in steps:
        count = {"num_items_in_batch": count_labels(step)} if len(step) > 1 else {}
        outcome.losses.append(sum(float(_STEP.backward(model, batch | count)) for batch in step))
        outcome.gradients.append(backend.full_gradients(model))
        optimizer.step()
        optimizer.zero_grad()
        outcome.norms.append(float(optimizer.grad_norm or 0))
    outcome.weights = backend.full_state_dict(model)
    return outcome
