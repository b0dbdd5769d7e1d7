"""Finding and replacing the tensors in a module's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor

_LEAVES = frozenset((type(None), bool, int, float, str))


def map_tensors(function: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    """`tree` with each tensor, or each leaf of another `kind`, replaced. Unchanged containers are not copied."""
    if type(tree) in _LEAVES:
        return tree
    if isinstance(tree, kind):
        return function(tree)
    if isinstance(tree, tuple | list):
        items = [map_tensors(function, item, kind) for item in tree]
        if all(new is old for new, old in zip(items, tree, strict=True)):
            return tree
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if isinstance(tree, MutableMapping):
        old, assign = _entries(tree), type(tree).__setitem__
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        old, assign = {f.name: getattr(tree, f.name, None) for f in dataclasses.fields(tree)}, object.__setattr__
    else:
        return tree
    changed = {key: new for key, value in old.items() if (new := map_tensors(function, value, kind)) is not value}
    if changed:
        tree = copy.copy(tree)
        for key, value in changed.items():
            assign(tree, key, value)
    return tree


def tensors_in(tree: Any) -> list[Tensor]:
    """In the order in which `map_tensors` visits them."""
    found, waiting = [], [tree]
    while waiting:
        item = waiting.pop()
        if type(item) in _LEAVES:
            continue
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, tuple | list):
            waiting += item[::-1]
        elif isinstance(item, dict | MutableMapping):
            waiting += list(_entries(item).values())[::-1]
        elif dataclasses.is_dataclass(item) and not isinstance(item, type):
            waiting += [getattr(item, field.name, None) for field in dataclasses.fields(item)][::-1]
    return found


def first_tensor(function: Callable[[Tensor], Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """(args, kwargs) with the hidden states replaced, whether they come first or by name."""
    if args:
        return (function(args[0]), *args[1:]), kwargs
    return args, {**kwargs, "hidden_states": function(kwargs["hidden_states"])}


def call_with(function: Callable[..., Any], given: Any, inputs: Any) -> Any:
    """`function` on `inputs`, which is the (args, kwargs) `given` with some tensors replaced.

    A dict or list among those is a copy. What the function writes into it is written into the caller's too.
    """
    pairs = zip([*given[0], *given[1].values()], [*inputs[0], *inputs[1].values()], strict=True)
    copies = [
        (old, new, copy.copy(new)) for old, new in pairs if old is not new and isinstance(old, MutableMapping | list)
    ]
    result = function(*inputs[0], **inputs[1])
    for old, new, before in copies:
        if isinstance(old, list):
            unchanged = {id(item): original for item, original in zip(before, old, strict=True)}
            old[:] = [unchanged.get(id(item), item) for item in new]
            continue
        for key in before.keys() - new.keys():
            del old[key]
        for key, value in _entries(new).items():
            if key not in before or _entries(before)[key] is not value:
                old[key] = value
    return result


def _entries(table: MutableMapping[Any, Any]) -> dict[Any, Any]:
    """As they are stored. An output whose fields are made when they are read is left unread."""
    if isinstance(table, dict) and hasattr(type(table), "plain_class"):
        return {key: dict.__getitem__(table, key) for key in table}
    return dict(table)
