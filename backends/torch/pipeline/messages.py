"""Nested values as a JSON header and a list of tensors, so that they travel between ranks without pickling."""

import dataclasses
import functools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.parts import Cut, Part, Peers, as_part, local, parts_in, whole
from equishard.backends.torch.parts.part import Wrapper
from equishard.backends.torch.utils.trees import map_tensors
from equishard.errors import EquishardError

Header = dict[str, Any]


@dataclasses.dataclass
class Piece:
    """A part, as it travels."""

    values: Tensor
    axis: int
    sizes: tuple[int, ...]


def pack_parts(tree: Any) -> Any:
    """`tree` with a `Piece` in the place of each part."""
    pieces = {id(part): Piece(local(part), part.axis, part.cut.sizes) for part in parts_in(tree)}
    return map_tensors(lambda part: pieces[id(part)], tree, Part)


def unpack_parts(tree: Any, peers: Peers) -> Any:
    parts: dict[int, Tensor] = {}

    def unpack(piece: Piece) -> Tensor:
        if id(piece.values) not in parts:
            parts[id(piece.values)] = as_part(piece.values, piece.axis, Cut(tuple(piece.sizes), peers))
        return parts[id(piece.values)]

    return map_tensors(unpack, tree, Piece)


def encode(value: Any) -> tuple[Header, list[Tensor]]:
    """A tensor that occurs several times is listed once."""
    tensors: dict[int, tuple[int, Tensor]] = {}

    def visit(item: Any) -> Any:
        if item is None or type(item) in (bool, int, float, str):
            return item
        if isinstance(item, Tensor):
            item = whole(item) if isinstance(item, Wrapper) else item
            return ["tensor", tensors.setdefault(id(item), (len(tensors), item))[0]]
        plain = getattr(type(item), "plain_class", type(item))
        kind = f"{plain.__module__}:{plain.__qualname__}"
        if isinstance(item, Mapping):
            return ["mapping", kind, [[visit(key), visit(inner)] for key, inner in item.items()]]
        if isinstance(item, tuple | list):
            return ["sequence", kind, [visit(inner) for inner in item]]
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            return ["fields", kind, {f.name: visit(getattr(item, f.name)) for f in dataclasses.fields(item)}]
        raise EquishardError(
            f"A {type(item).__name__} cannot pass between the stages of a pipeline. Return tensors and numbers, in "
            "tuples, lists, dicts or dataclasses."
        )

    tree, found = visit(value), [tensor for _, tensor in tensors.values()]
    return {"tree": tree, "tensors": [[t.shape, dtype_name(t.dtype), t.is_cpu, t.requires_grad] for t in found]}, found


def allocate(header: Header, device: torch.device) -> list[Tensor]:
    """Empty tensors for those of `header`. What the sender had on the host stays on the host."""
    return [
        torch.empty(shape, dtype=getattr(torch, dtype), device="cpu" if on_host else device)
        for shape, dtype, on_host, _ in header["tensors"]
    ]


def differentiable(header: Header) -> list[bool]:
    """For each tensor, whether the sender's required a gradient."""
    return [requires_grad for *_, requires_grad in header["tensors"]]


def decode(header: Header, tensors: Sequence[Tensor]) -> Any:
    def visit(item: Any) -> Any:
        if not isinstance(item, list):
            return item
        if item[0] == "tensor":
            return tensors[item[1]]
        form, kind, contents = item[0], _find_class(item[1]), item[2]
        if form == "sequence":
            return kind(*map(visit, contents)) if hasattr(kind, "_fields") else kind(map(visit, contents))
        if form == "mapping":
            entries = {visit(key): visit(inner) for key, inner in contents}
            return kind(**entries) if hasattr(kind, "__dataclass_fields__") else kind(entries)
        made = object.__new__(kind)
        for name, inner in contents.items():
            object.__setattr__(made, name, visit(inner))
        return made

    return visit(header["tree"])


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _find_class(name: str) -> Any:
    """Among the modules that are imported already."""
    module, _, path = name.partition(":")
    try:
        return functools.reduce(getattr, path.split("."), sys.modules[module])
    except (KeyError, AttributeError):
        raise EquishardError(
            f"A {path} cannot pass between the stages of a pipeline. Define its class at the top level of a module."
        ) from None
