"""Finds the layers of experts in a model, and checks that they can be divided.

A layer of experts is a module that stacks their weights in 3-D parameters, and is called as
`experts(hidden, top_k_index, top_k_weights)`.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils.patches import temporarily
from equishard.backends.torch.utils.stand_in import differs, make_stand_in


@dataclass(frozen=True)
class ExpertLayer:
    """`adapters` are peft's wrappers around `module`, innermost first."""

    name: str
    module: nn.Module
    count: int
    adapters: tuple[nn.Module, ...] = ()

    def stacked(self) -> dict[str, nn.Parameter]:
        """The parameters that have an entry for each expert."""
        named = self.module.named_parameters()
        return {name: p for name, p in named if p.ndim > 1 and len(p) == self.count}

    def parameters(self) -> list[nn.Parameter]:
        """All that compute on the routed tokens."""
        return list((self.module, *self.adapters)[-1].parameters())

    def holding(self, experts: range) -> list[tuple[Any, str, int]]:
        """The attributes to set so that the module takes `experts` for all that it has."""
        counts = (name for name, value in vars(self.module).items() if type(value) is int and value == self.count)
        return [(self.module, name, len(experts)) for name in counts if "expert" in name]


def find_experts(model: nn.Module) -> list[ExpertLayer]:
    """Call it before the parameters are cut."""
    found = []
    for name, module in model.named_modules():
        stacks = [len(p) for p in module.parameters(recurse=False) if p.ndim == 3]
        if stacks and stacks[0] > 1 and _takes_routing(module):
            adapters = []
            while name.endswith(".base_layer"):
                name = name.removesuffix(".base_layer")
                adapters.append(model.get_submodule(name))
            found.append(ExpertLayer(name, module, stacks[0], tuple(adapters)))
    return found


def _takes_routing(module: nn.Module) -> bool:
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return len(parameters) == 3 and any(word in parameters[1].name for word in ("ind", "idx", "ids", "expert"))


@torch.no_grad()
def why_undivided(layer: ExpertLayer, runs: list[range]) -> str | None:
    """Checks on a stand-in that some experts alone, called as top-1 with weight 1, give their terms of the result."""
    generator = torch.Generator().manual_seed(0)
    try:
        copy = ExpertLayer(layer.name, make_stand_in(layer.module), layer.count)
        width = _input_width(copy.module)
        for experts in (runs[0], runs[-1]):
            hidden, weights = (torch.randn(2, size, generator=generator, device="cpu").float() for size in (width, 2))
            index = torch.tensor([[experts[0], experts[-1]], [experts[-1], experts[0]]], device="cpu")
            expected = copy.module(hidden, index, weights)
            with temporarily([*copy.holding(experts), *_sliced(copy, experts)]):
                terms = as_top_1(copy.module, hidden.repeat_interleave(2, 0), index.flatten() - experts.start)
            if differs(expected, (terms.view(2, 2, -1) * weights[..., None]).sum(1)):
                return "its result is not the weighted sum of what each expert gives for the token"
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        return f"a copy of it does not run on some of its experts alone ({error!r})"
    return None


def as_top_1(experts: Callable[..., Tensor], rows: Tensor, index: Tensor) -> Tensor:
    """What expert `index[i]` gives for `rows[i]`."""
    return experts(rows, index[:, None], rows.new_ones(len(rows), 1))


def _input_width(module: nn.Module) -> int:
    """It is one of the weights' sizes."""
    sizes = dict.fromkeys(size for p in module.parameters() if p.ndim == 3 for size in reversed(p.shape[1:]))
    for size in sizes:
        try:
            as_top_1(module, torch.zeros(1, size, device="cpu").float(), torch.zeros(1, dtype=torch.long, device="cpu"))
        except RuntimeError:
            continue
        return int(size)
    raise ValueError(f"it takes tokens of none of the widths {list(sizes)}")


def _sliced(layer: ExpertLayer, experts: range) -> list[tuple[Any, str, Tensor]]:
    paths = {name.rpartition("."): p for name, p in layer.stacked().items()}
    return [
        (layer.module.get_submodule(parent), name, p[experts.start : experts.stop])
        for (parent, _, name), p in paths.items()
    ]
