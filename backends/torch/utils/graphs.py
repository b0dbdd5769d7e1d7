"""Walks through autograd's graph."""

from collections.abc import Iterator
from typing import Any

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import tensors_in


def nodes_since(tree: Any, first_node: int) -> Iterator[Any]:
    """The nodes behind the tensors of `tree`, back to the first that are older than the number `first_node`."""
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors_in(tree)]
    seen: set[Any] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if torch_compat.node_number(node) >= first_node:
                waiting += [following for following, _ in node.next_functions]


def reaches_older_graph(tree: Any, first_node: int) -> bool:
    return any(torch_compat.node_number(node) < first_node for node in nodes_since(tree, first_node))
