"""Joins torch and JAX: arrays, differentiable functions and a model's weights cross in both directions.

It needs the `jax` extra. Neither backend imports the other; this package sits above both.
"""

from importlib.util import find_spec as _find_spec

if _find_spec("jax") is None:
    raise ImportError("equishard.interop needs JAX. Install equishard[jax].")

from equishard.interop.arrays import to_jax, to_torch
from equishard.interop.in_jax import jax_function
from equishard.interop.in_torch import torch_function
from equishard.interop.weights import copy_weights

__all__ = ["copy_weights", "jax_function", "to_jax", "to_torch", "torch_function"]
