"""The layouts of a user's `nnx` module: which dimension of each parameter tensor parallelism and ZeRO split.

A style only says where the weights are. XLA places the collectives, so a poor rule costs traffic and changes no result.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

from flax import nnx

from equishard import rules
from equishard.backends.jax.modules.graph import Graph
from equishard.backends.jax.parallel.layout import Layout, even_split
from equishard.errors import EquishardError, suggest
from equishard.layout import Shape
from equishard.plan import Plan

LINEARS = (nnx.Linear, nnx.LinearGeneral, nnx.Conv)
_ATTENTION = {"query": "query", "key": "key_value", "value": "key_value", "out": "attention_output"}
"""The styles of the layers in an `nnx.MultiHeadAttention`."""


def module_layouts(graph: Graph, shapes: Mapping[str, Shape], plan: Plan, shards: int) -> dict[str, Layout]:
    """The layout of each of a module's parameters under `plan`, on `shards` ZeRO ranks."""
    layouts, ranks = {name: Layout(shape) for name, shape in shapes.items()}, plan.mesh.tensor
    split = _split_dims(graph, plan.tensor_rules or {}) if ranks > 1 else {}
    if ranks > 1 and not split:
        raise EquishardError(
            f"mesh.tensor is {ranks}, but no layer of this module would be split. Name its layers in the plan, as in "
            'tensor_rules={"*.up": "column", "*.down": "row"}.'
        )
    for name in split.keys() & shapes.keys():
        shape, dim = shapes[name], split[name]
        layouts[name] = Layout(shape, 1, dim % len(shape), even_split(shape[dim], ranks))
    return {name: _with_zero(layout, shards) for name, layout in layouts.items()}


def _with_zero(layout: Layout, shards: int) -> Layout:
    """Shard a long dimension that needs little padding: not a kernel's height, nor the layers of a stack."""

    def merit(dim: int) -> tuple[bool, bool, int]:
        length = layout.local_shape[dim]
        return length % shards == 0 or length >= 4 * shards, dim != layout.dim, length

    if not layout.shape:
        return layout
    first = 1 if len(layout.shape) > 2 and max(layout.local_shape[1:]) >= shards else 0
    return dataclasses.replace(layout, shards=shards, shard_dim=max(range(first, len(layout.shape)), key=merit))


def _split_dims(graph: Graph, given: Mapping[str, str]) -> dict[str, int]:
    """The dimension that each split parameter is split along. It counts from the end, since layers may be stacked."""
    modules = graph.modules()
    for pattern in given:
        if not any(rules.matches(name, pattern) for name in modules):
            raise EquishardError(
                f"tensor_rules: {pattern!r} matches no module. {suggest(pattern, filter(None, modules))}"
            )
    styles = {
        f"{name}.{child}".lstrip("."): style
        for name, module in modules.items()
        if isinstance(module, nnx.MultiHeadAttention)
        for child, style in _ATTENTION.items()
    }
    linears = [name for name, module in modules.items() if isinstance(module, LINEARS)]
    styles |= rules.find_styles(modules, linears, {}, given)
    found: dict[str, int] = {}
    for name in modules:
        if styles.get(name, "replicate") not in ("replicate", "partial"):
            for variable, dim in _dims_of_style(name, modules[name], styles[name]):
                if variable is not None and variable.get_raw_value() is not None:
                    found.setdefault(variable.get_raw_value(), dim)  # a tied parameter follows its first layer
    return found


def _dims_of_style(name: str, layer: Any, style: str) -> list[tuple[Any, int]]:
    if isinstance(layer, nnx.Embed) and style in ("vocabulary", "head_table", "column"):
        return [(layer.embedding, -2 if style == "vocabulary" else -1)]
    if isinstance(layer, LINEARS):
        general = isinstance(layer, nnx.LinearGeneral)  # its features may be [heads, dim]
        inputs, outputs = (len(layer.in_features), len(layer.out_features)) if general else (1, 1)  # type: ignore[arg-type]
        if style in (*rules.COLUMN_STYLES, "vocabulary"):
            return [(layer.kernel, -outputs), (layer.bias, -outputs)]
        if style in rules.ROW_STYLES:
            return [(layer.kernel, -outputs - inputs)]
    raise EquishardError(
        f"tensor_rules gives {name}, a {type(layer).__name__}, the style {style!r}. The JAX backend splits nnx.Linear, "
        'LinearGeneral and Conv by "column" or "row", and nnx.Embed by "vocabulary". Name such layers instead.'
    )
