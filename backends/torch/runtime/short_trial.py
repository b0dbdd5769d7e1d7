"""Runs a block on trial, on the first tokens of its real inputs, to see whether it keeps its rows apart."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

from torch import Tensor, nn

from equishard.backends.torch.comm.world import World
from equishard.backends.torch.parts import Part, parts_in, whole
from equishard.backends.torch.parts.turns import Coupled, Sealed
from equishard.backends.torch.utils import hf_compat, torch_compat
from equishard.backends.torch.utils.module_state import ModuleState
from equishard.backends.torch.utils.randomness import Generators, python_generators_kept
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.utils.trials import SHORT, Failure, attempt, first_tokens

Inputs = tuple[tuple[Any, ...], dict[str, Any]]


def short_trial(block: nn.Module, inputs: Inputs, world: World, run: Callable[[Inputs], Any]) -> None:
    """`run` on copies of `inputs`, without a trace. It ends at the first operation across the rows.

    If the block does not take fewer tokens, as when it is also told their number, it gets all.
    """
    if any(map(hf_compat.is_cache, (*inputs[0], *inputs[1].values()))):
        return
    lead = tensors_in(inputs)[0]
    tokens = max(map(int.__int__, lead.shape[:2]), default=0)
    is_long = lead.ndim == 3 and tokens > max(SHORT, lead.shape[2])

    def trial(is_short: bool) -> None:
        with ModuleState(block).restored(), Generators(world.device).restored(), python_generators_kept():
            run(_copies(inputs, tokens if is_short else None))

    try:
        failed = isinstance(attempt("a block on its first tokens", trial, is_long), Failure)
        if failed and is_long:
            attempt("a block on all its tokens", trial, False)
    except Coupled:
        return


def _copies(inputs: Inputs, tokens: int | None) -> Inputs:
    """With `tokens`, of only the first of that many."""
    peers = Sealed(parts_in(inputs)[0].cut.peers)
    copies: dict[int, Tensor] = {}

    def shorten(tensor: Tensor, rows: int | None) -> Tensor:
        tensor = tensor.detach()
        return whole(tensor if tokens is None else first_tokens(tensor, tokens, rows)).clone()

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) not in copies:
            if type(tensor) is Part:
                cut = dataclasses.replace(tensor.cut, peers=peers)
                made: Tensor = Part(shorten(tensor.piece, tensor.axis), tensor.axis, cut, tensor.watch)
            else:
                made = shorten(tensor, None)
            copies[id(tensor)] = made.requires_grad_().clone() if tensor.requires_grad else made
        return copies[id(tensor)]

    def own(value: Any) -> Any:
        return copy.copy(value) if isinstance(value, MutableMapping | list) else value

    with torch_compat.unguarded():
        args, kwargs = map_tensors(convert, inputs)
    return tuple(map(own, args)), {name: own(value) for name, value in kwargs.items()}
