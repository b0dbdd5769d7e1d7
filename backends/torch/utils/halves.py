"""A tensor whose tokens become ready in two halves, so that work on the first can hide the wait for the second."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors

Half = Callable[[], Tensor]
"""Gives some of the tokens, as [tokens, features]. It may wait for them, or compute them."""


class Halves(Tensor):
    """Any torch function joins it first. An autograd function cannot, so pass those `joined(x)`."""

    halves: list[Half]
    whole: Half

    def __new__(cls, like: Tensor, halves: Sequence[Half]) -> "Halves":
        tensor = torch_compat.make_wrapper(cls, like, like.shape, like.stride())
        cached = tensor.halves = [functools.cache(half) for half in halves]
        shape = like.shape
        tensor.whole = functools.cache(lambda: torch.cat([half() for half in cached]).view(shape))
        return tensor

    def __init__(self, *args: Any) -> None:
        pass

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(joined, (args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(f"{op} got a tensor that is still arriving. Pass it through `joined`.")


def joined(tensor: Tensor) -> Tensor:
    return tensor.whole() if type(tensor) is Halves else tensor


def halves_of(tensor: Tensor) -> list[Half]:
    if type(tensor) is Halves:
        return tensor.halves
    return [functools.partial(_same, half) for half in tensor.flatten(0, -2).chunk(2)]


def in_halves(like: Tensor, halves: Sequence[Half]) -> Halves:
    with torch_compat.unguarded():
        return Halves(like, halves)


def _same(tensor: Tensor) -> Tensor:
    return tensor
