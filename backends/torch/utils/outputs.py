"""Tells whether a tensor was computed from a sharded model's outputs."""

from typing import Any

from torch import Tensor

_SEEN = "equishard: follows no model"


def follows_a_model(x: Tensor) -> bool:
    """Outside that model's forward. Each node of the graph is searched once."""
    waiting: list[Any] = [x.grad_fn]
    seen: list[Any] = []
    while waiting:
        node = waiting.pop()
        if node is None or _SEEN in node.metadata:
            continue
        if (module_hooks := getattr(node, "module_hooks", None)) is not None and module_hooks.idle:
            for other in seen:
                del other.metadata[_SEEN]
            return True
        node.metadata[_SEEN] = True
        seen.append(node)
        waiting += [following for following, _ in node.next_functions]
    return False
