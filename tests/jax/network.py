"""A small module that is not a decoder, with its loss and step."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from equishard.backends import jax as backend


class Network(nnx.Module):
    """Has a scalar, a tied pair, and fewer rows than ranks."""

    def __init__(self):
        rng = np.random.default_rng(0)
        self.first = self.again = nnx.Param(jnp.asarray(rng.normal(size=(5, 5))))
        self.last = nnx.Param(jnp.asarray(rng.normal(size=(2, 5))))
        self.gain = nnx.Param(jnp.asarray(np.float64(0.5)))

    def __call__(self, x):
        return jnp.tanh(jnp.tanh(x @ self.first[...]) @ self.again[...]) @ self.last[...].T * self.gain[...]


def loss(model, batch):
    return jnp.square(model(batch["x"]) - batch["y"]).mean()


BATCH = {"x": np.random.default_rng(1).normal(size=(6, 5)), "y": np.random.default_rng(2).normal(size=(6, 2))}
STEP = backend.train_step(loss)
