"""The decoder as an unsharded `flax.nnx` module, and the check of given weights against a model's."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from equishard.backends.jax.arrays import check_dtype
from equishard.backends.jax.batch import check_tokens
from equishard.backends.jax.decoder.config import Config, read_config
from equishard.backends.jax.decoder.llama import LocalDecoder, Output
from equishard.checkpoint.lazy import Lazy, in_memory
from equishard.errors import EquishardError, suggest
from equishard.layout import Shape
from equishard.plan import Plan


class Decoder(nnx.Module):
    """Llama, Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE, Gemma 2, Gemma 3 or GPT-2, without dropout.

    `decoder.weights[name]` is the `nnx.Param` of that Hugging Face name.

    Args:
        config: the content of a config.json.
        weights: arrays by Hugging Face name, in Hugging Face's shapes. Their dtype is the model's.
        seed: the seed for random float32 weights, used if `weights` is None.
    """

    def __init__(self, config: Any, weights: Mapping[str, Any] | None = None, *, seed: int = 0) -> None:
        self.config = read_config(config)
        shapes = self.config.shapes()
        if weights is None:
            weights = {name: initial_weight(self.config, name, shape, seed) for name, shape in shapes.items()}
        tensors = match_weights(weights, shapes, self.config.aliases)
        for tensor in tensors.values():
            check_dtype(tensor.dtype)
        self.weights = nnx.Dict({name: nnx.Param(jax.device_put(tensor.read())) for name, tensor in tensors.items()})

    def __call__(self, input_ids: Any, **inputs: Any) -> Output:
        """Takes `labels`, `attention_mask`, `position_ids` and `num_items_in_batch`, as in transformers."""
        batch = check_tokens(self.config, {"input_ids": input_ids, **inputs})
        held = {name: weight[...] for name, weight in self.weights.items()}
        return LocalDecoder(self.config, Plan(), held[self.config.embedding].dtype, held, lambda _, weight: weight)(
            **batch
        )


def initial_weight(config: Config, name: str, shape: Shape, seed: int) -> np.ndarray:
    """A weight drawn as transformers draws it. It depends on the seed and the name alone."""
    if len(shape) == 1:
        return np.full(shape, name.endswith(".weight") and not config.gemma, np.float32)
    weight = np.random.default_rng([seed, *name.encode()]).standard_normal(shape, np.float32)
    if name.endswith("c_proj.weight"):
        weight /= np.float32((2 * len(config.windows)) ** 0.5)
    if name == config.embedding and config.padding_idx is not None:
        weight[config.padding_idx] = 0
    return weight * config.source.get("initializer_range", 0.02)


def match_weights(given: Mapping[str, Any], shapes: Mapping[str, Shape], aliases: Mapping[str, str]) -> dict[str, Lazy]:
    """Check that `given` holds exactly the parameters in `shapes`, and return them. Tied ones appear once."""
    found: dict[str, Lazy] = {}
    for name, value in given.items():
        own, tensor = aliases.get(name, name), value if isinstance(value, Lazy) else _in_memory(name, value)
        if own not in shapes:
            raise EquishardError(f"The model has no weight {name!r}. {suggest(name, shapes)}")
        if tensor.shape != shapes[own]:
            raise EquishardError(f"{name} is {list(tensor.shape)}, not {list(shapes[own])}. Check the model's config.")
        if own in found and not np.array_equal(found[own].read(), tensor.read(), equal_nan=True):
            raise EquishardError(
                f"{own} is tied, but its copies differ. Give only it, or turn off tie_word_embeddings."
            )
        found[own] = tensor
    if missing := [name for name in shapes if name not in found]:
        raise EquishardError(f"The weights lack {missing[0]!r} ({len(missing)} in all). Check the model's config.")
    return {name: found[name] for name in shapes}


def _in_memory(name: str, value: Any) -> Lazy:
    try:
        return in_memory(np.asarray(value))
    except (TypeError, RuntimeError) as error:
        raise EquishardError(
            f"{name} cannot be read as a numpy array: {error}. From torch, use equishard.interop.copy_weights."
        ) from error
