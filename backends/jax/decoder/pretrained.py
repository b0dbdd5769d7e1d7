"""Loads a Hugging Face model directly into shards."""

import collections
import functools
import os
import re
import warnings
from collections.abc import Iterable, Sequence

import jax
import numpy as np

from equishard.backends.jax.decoder.config import DOWN, GATE_UP, Config, read_config
from equishard.backends.jax.decoder.module import initial_weight, match_weights
from equishard.backends.jax.model import ShardedModel
from equishard.backends.jax.structure import make_structure
from equishard.checkpoint import Lazy, read_pretrained
from equishard.errors import EquishardError
from equishard.layout import Box
from equishard.plan import Plan
from equishard.records import check_choice

_CONSTANTS = ("rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias")
"""Old files also hold RoPE's frequencies, or GPT-2's causal mask."""
_PROJECTIONS = {"gate_proj": (GATE_UP, 0), "up_proj": (GATE_UP, 1), "down_proj": (DOWN, 0)}
_PROJECTIONS |= {"w1": (GATE_UP, 0), "w3": (GATE_UP, 1), "w2": (DOWN, 0)}


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    plan: Plan,
    *,
    frozen: Iterable[str] = (),
    devices: Sequence[jax.Device] | None = None,
    seed: int = 0,
) -> ShardedModel:
    """Load and shard a Hugging Face model. Only the slice that each device holds is read for it.

    As in transformers, the model comes in evaluation mode, so it trains without dropout.

    Args:
        name_or_path: a hub name or a folder. A folder with only a config gives random weights and a warning.
        plan: how to shard the model.
        frozen: names or patterns of the parameters that are not trained.
        devices: defaults to all of JAX's devices.
        seed: the seed for random weights.

    Example:
        model = backend.from_pretrained("HuggingFaceTB/SmolLM2-135M", Plan(zero=3))
    """
    contents = read_pretrained(name_or_path)
    config = read_config(contents.model.config)
    if contents.weights:
        tensors = _stored_tensors(config, contents.weights)
    else:
        warnings.warn(f"{name_or_path} has only a config: starting from random weights.", stacklevel=2)
        tensors = _random_tensors(config, seed)
    declared = config.source.get("dtype") or config.source.get("torch_dtype")
    check_choice("The config's dtype", declared, (None, "float16", "bfloat16", "float32", "float64"))
    abstract = {name: jax.ShapeDtypeStruct(t.shape, np.dtype(declared or t.dtype)) for name, t in tensors.items()}
    model = ShardedModel(make_structure(config, abstract, plan, frozen, devices), tensors)
    model.info = contents.model
    return model.eval()


def _stored_tensors(config: Config, stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """Each parameter's tensor in the files, whose names may lack the model's prefix."""
    shapes, prefix = config.shapes(), config.prefix
    named = {
        prefix + name if prefix + name in shapes and prefix + name not in stored else name: tensor
        for name, tensor in stored.items()
        if not name.endswith(_CONSTANTS)
    }
    return match_weights(_stack_experts(named) if config.experts else named, shapes, config.aliases)


def _stack_experts(stored: dict[str, Lazy]) -> dict[str, Lazy]:
    """Files have a tensor for each projection of each expert. Mixtral's also have other names."""
    found, projections = {}, collections.defaultdict[str, dict[tuple[int, int], Lazy]](dict)
    for name, tensor in stored.items():
        name = name.replace(".block_sparse_moe.", ".mlp.")
        if match := re.fullmatch(r"(.*\.)mlp\.experts\.(\d+)\.(w[123]|gate_proj|up_proj|down_proj)\.weight", name):
            stack, half = _PROJECTIONS[match[3]]
            projections[match[1] + stack][int(match[2]), half] = tensor
        else:
            found[name] = tensor
    return found | {name: _stacked(name, parts) for name, parts in projections.items()}


def _stacked(name: str, parts: dict[tuple[int, int], Lazy]) -> Lazy:
    """`parts` are keyed by expert, and by their place along the outputs."""
    first, (experts, halves) = next(iter(parts.values())), (max(keys) + 1 for keys in zip(*parts, strict=True))
    if len(parts) != experts * halves or any(
        part.shape != first.shape or len(part.shape) != 2 for part in parts.values()
    ):
        raise EquishardError(f"Some experts of {name} are missing from the files, or have other shapes.")
    rows, columns = first.shape

    def fill(box: Box, out: np.ndarray) -> None:
        for (expert, half), part in parts.items():
            place = Box((expert, half * rows, 0), (1, rows, columns))
            if common := box.intersect(place):
                inside = Box((common.offset[1] - half * rows, common.offset[2]), common.shape[1:])
                out[common.slices(box)] = part.read(inside)

    return Lazy((experts, halves * rows, columns), first.dtype, fill)


def _random_tensors(config: Config, seed: int) -> dict[str, Lazy]:
    shapes = config.shapes()
    draw = functools.lru_cache(1)(lambda name: initial_weight(config, name, shapes[name], seed))

    def fill(name: str, box: Box, out: np.ndarray) -> None:
        out[...] = draw(name)[box.slices()]

    return {name: Lazy(shape, np.dtype(np.float32), functools.partial(fill, name)) for name, shape in shapes.items()}
