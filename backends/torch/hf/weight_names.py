"""From the names in a Hugging Face model's files to the names in its modules, by transformers' own table."""

import copy
import functools
import re
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from equishard.backends.torch.checkpoint.arrays import lazy, numpy_dtype, to_tensor, torch_dtype
from equishard.checkpoint import Lazy
from equishard.checkpoint.quantized import concatenate
from equishard.errors import EquishardError
from equishard.layout import Box

Sources = dict[str, dict[str, Lazy]]
"""The tensors of the files that one conversion takes, by its source pattern and by name."""

_INDEX = re.compile(r"(.*\.)(\d+)(\..*)")


def rename(model: Any, stored: Mapping[str, Lazy]) -> tuple[dict[str, Lazy], list[str]]:
    """The stored tensors under the model's names, and the names of those that it has no place for."""
    transforms, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    found: dict[str, Lazy] = {}
    origins: dict[str, str] = {}
    groups: dict[str, Sources] = {}
    unused = []

    def place(name: str, tensor: Lazy, origin: str) -> None:
        if name in found:
            raise EquishardError(f"{name} is doubled: the files hold it as {origins[name]} and as {origin}.")
        found[name], origins[name] = tensor, origin

    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, wanted)
        if name not in wanted and key in wanted:
            name, pattern = key, None
        if name not in wanted:
            unused.append(key)
        elif pattern is None:
            place(name, stored[key], key)
        else:
            groups.setdefault(name, {}).setdefault(pattern, {})[key] = stored[key]

    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for target, sources in groups.items():
        pattern, tensors = next(iter(sources.items()))
        converter, first = by_pattern[pattern], next(iter(tensors))
        kinds = [(type(operation), getattr(operation, "dim", None)) for operation in converter.operations]
        try:
            if kinds[0] == (MergeModulelist, 0) and [kind for kind, _ in kinds[1:]] in ([], [Concatenate]):
                place(target, _stacked(target, len(wanted[target]), converter, sources), first)
            else:
                for name, tensor in _converted(model, target, converter, sources).items():
                    place(name, tensor, first)
        except (ValueError, RuntimeError) as error:
            raise EquishardError(f"{first} and its kin are misshapen and do not make {target}: {error}") from error
    return found, unused


def _stacked(target: str, count: int, converter: Any, sources: Sources) -> Lazy:
    """Experts that have a tensor each, as one tensor of which any box can still be read alone."""
    stacks = []
    for pattern in converter.source_patterns:
        if pattern not in sources:
            raise EquishardError(f"The files lack {pattern.strip('.')} for {target}.")
        experts: dict[int, Lazy] = {}
        usual = statistics.mode(tensor.shape for tensor in sources[pattern].values())
        for key, tensor in sources[pattern].items():
            match = _INDEX.fullmatch(key)
            assert match is not None
            if tensor.shape != usual:
                raise EquishardError(f"{key} is misshapen: it has shape {tensor.shape}, and other experts {usual}.")
            if experts.setdefault(int(match[2]), tensor) is not tensor:
                raise EquishardError(f"{key} is doubled: the files hold it with and without the model's prefix.")
        if absent := set(range(count)) - experts.keys():
            assert match is not None
            raise EquishardError(f"The files lack {match[1]}{min(absent)}{match[3]}, a part of {target}.")
        stacks.append(concatenate([experts[index].unsqueeze() for index in sorted(experts)], 0))
    return concatenate(stacks, converter.operations[-1].dim)


def _converted(model: Any, target: str, converter: Any, sources: Sources) -> dict[str, Lazy]:
    """Any other conversion runs in transformers, on these tensors whole, whenever a box is read."""

    def run(load: Callable[[Lazy], Tensor]) -> dict[str, Tensor]:
        own = copy.deepcopy(converter)
        for pattern, tensors in sources.items():
            for key, tensor in tensors.items():
                own.add_tensor(target, key, pattern, load(tensor))
        results = own.convert(target, model=model, config=model.config)
        return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}

    def fill(name: str, box: Box, out: np.ndarray) -> None:
        lazy(run(lambda tensor: to_tensor(tensor.read()))[name]).fill(box, out)

    shapes = run(lambda tensor: torch.empty(tensor.shape, dtype=torch_dtype(tensor.dtype), device="meta"))
    return {
        name: Lazy(tuple(t.shape), numpy_dtype(t.dtype), functools.partial(fill, name)) for name, t in shapes.items()
    }
