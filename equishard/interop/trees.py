"""Finds the arrays in nested values. Unlike `jax.tree`, it keeps a dict's order and enters any mapping or dataclass."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from equishard.errors import EquishardError

MAX_DEPTH = 100


def map_leaves(function: Callable[[Any], Any], tree: Any, depth: int = 0) -> Any:
    """`tree` in new containers of the same types, with `function(leaf)` for each leaf."""
    if depth > MAX_DEPTH:
        raise EquishardError(f"These values are nested over {MAX_DEPTH} deep, or hold themselves. Flatten them.")

    def visit(child: Any) -> Any:
        return map_leaves(function, child, depth + 1)

    if isinstance(tree, dict | UserDict):
        changed = copy.copy(tree)
        for key, value in tree.items():
            changed[key] = visit(value)
        return changed
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "n_fields")):  # as from torch.max
        return type(tree)([visit(child) for child in tree])
    if not jax.tree_util.all_leaves([tree]):
        return jax.tree.map(visit, tree, is_leaf=lambda node: node is not tree)
    if isinstance(tree, Mapping):
        return {key: visit(value) for key, value in tree.items()}
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        rebuilt = copy.copy(tree)
        for field in dataclasses.fields(tree):
            object.__setattr__(rebuilt, field.name, visit(getattr(tree, field.name)))
        return rebuilt
    return function(tree)


class _Slot:
    """Stands for an array in a `Template`."""

    def __init__(self, index: int) -> None:
        self.index = index


@dataclasses.dataclass(frozen=True)
class Template:
    """A nested value without its arrays."""

    tree: Any

    def fill(self, arrays: Sequence[Any]) -> Any:
        return map_leaves(lambda leaf: arrays[leaf.index] if isinstance(leaf, _Slot) else leaf, self.tree)


def take_arrays(tree: Any, kind: Any) -> tuple[list[Any], Template]:
    """The leaves of `tree` that are instances of `kind`, and all the rest."""
    arrays = []

    def take(leaf: Any) -> Any:
        if not isinstance(leaf, kind):
            return leaf
        arrays.append(leaf)
        return _Slot(len(arrays) - 1)

    return arrays, Template(map_leaves(take, tree))
