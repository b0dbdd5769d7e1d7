"""Rotary position embeddings (arXiv 2104.09864), with the scalings whose frequencies are constant."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import Array

from equishard.backends.jax.arrays import accumulation_dtype
from equishard.errors import EquishardError


@dataclass(frozen=True)
class Rope:
    """Feature pair i rotates by position × stretch[i] / theta^(2i / dim). Sines and cosines are scaled by `gain`."""

    theta: float
    stretch: tuple[float, ...]
    gain: float = 1.0

    def rotation(self, positions: Array, dtype: Any) -> Array:
        """[...] → [..., dim]: the cosines, then the sines."""
        stretch = np.array(self.stretch, accumulation_dtype(dtype))
        frequencies = stretch / self.theta ** (np.arange(len(stretch), dtype=stretch.dtype) / len(stretch))
        angles = positions[..., None].astype(stretch.dtype) * frequencies
        return (jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], -1) * self.gain).astype(dtype)


NO_ROPE = Rope(1.0, ())
"""It rotates no features, for a model with learned positions."""


def rotate(x: Array, rotation: Array) -> Array:
    """Apply RoPE to [rows, tokens, heads, dim]. Feature i is paired with feature i + dim / 2."""
    a, b = rearrange(x, "b t h (half d) -> half b t h d", half=2)
    cos, sin = rearrange(rotation, "b t (half d) -> half b t 1 d", half=2)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def read_rope(config: Mapping[str, Any], dim: int) -> Rope:
    """The RoPE of a Hugging Face config, in the spelling of transformers 4 or 5."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    settings = {"rope_theta": config.get("rope_theta", 10000.0)} | {k: v for k, v in given.items() if v is not None}
    kind, theta = settings.get("rope_type", settings.get("type", "default")), float(settings["rope_theta"])
    fraction = settings.get("partial_rotary_factor", config.get("partial_rotary_factor"))
    if dim % 2 or fraction not in (None, 1) or any(isinstance(value, Mapping) for value in given.values()):
        raise EquishardError(
            "The JAX backend needs an even head_dim, no partial_rotary_factor and the same rope_parameters in every "
            "layer. Use the torch backend for this model."
        )
    longest = config["max_position_embeddings"]
    trained = config.get("original_max_position_embeddings", settings.get("original_max_position_embeddings", longest))
    pairs = np.arange(dim // 2)
    if kind == "default":
        return Rope(theta, (1.0,) * len(pairs))
    if kind == "linear":
        factor, kept, gain = settings["factor"], np.zeros(len(pairs)), 1.0
    elif kind == "llama3":
        turns = trained / (2 * math.pi * theta ** (2 * pairs / dim))
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        factor, kept, gain = settings["factor"], np.clip((turns - low) / (high - low), 0, 1), 1.0
    elif kind == "yarn":
        factor = settings.get("factor", longest / trained)
        kept, gain = _yarn_kept(settings, trained, dim), _yarn_gain(settings, factor)
    else:
        raise EquishardError(
            f"The JAX backend has no rope_type {kind!r}, only default, linear, llama3 and yarn. "
            "Use the torch backend for this model."
        )
    return Rope(theta, tuple((kept + (1 - kept) / factor).tolist()), gain)


def read_gemma3_ropes(config: Mapping[str, Any], dim: int) -> tuple[Rope, Rope]:
    """Gemma 3's RoPE in full attention layers, and in sliding ones."""
    given = config.get("rope_parameters") or {}
    full = {"rope_theta": config.get("rope_theta", 1e6)} | (given.get("full_attention") or {})
    sliding = {"rope_theta": config.get("rope_local_base_freq", 1e4)} | (given.get("sliding_attention") or {})
    lengths = {"max_position_embeddings": config["max_position_embeddings"]}
    return (
        read_rope(lengths | {"rope_parameters": full | (config.get("rope_scaling") or {})}, dim),
        read_rope(lengths | {"rope_parameters": sliding}, dim),
    )


def _yarn_kept(settings: Mapping[str, Any], trained: int, dim: int) -> np.ndarray:
    """How much of each frequency YaRN (arXiv 2309.00071) keeps: all of a high one, and none of a low one."""
    low, high = (
        dim / 2 * math.log(trained / (2 * math.pi * turns), settings["rope_theta"])
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, dim - 1)
    return 1 - np.clip((np.arange(dim // 2) - low) / (high - low or 0.001), 0, 1)


def _yarn_gain(settings: Mapping[str, Any], factor: float) -> float:
    slope, own, common = 0.1 * math.log(max(factor, 1)), settings.get("mscale"), settings.get("mscale_all_dim")
    return float(
        settings.get("attention_factor", (1 + slope * own) / (1 + slope * common) if own and common else 1 + slope)
    )
