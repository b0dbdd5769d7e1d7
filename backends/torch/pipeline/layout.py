"""Which blocks make up each stage, and which stages hold each parameter."""

import collections
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from equishard.backends.torch.utils.blocks import find_blocks
from equishard.pipeline import EMBEDDING_COST, count_stages, cut_stages

Places = Mapping[str, Sequence[str]]
"""By name, where a parameter is needed outside the blocks: "before" them, "after" them, or "everywhere".

One that is in no block and is not listed is needed everywhere.
"""


def find_chain(model: nn.Module, within: nn.Module) -> str | None:
    """The name of the list, in the module `within`, whose blocks have the most parameters."""
    sizes = collections.Counter[str]()
    for name, block in find_blocks(within, next(name for name, module in model.named_modules() if module is within)):
        sizes[name.rpartition(".")[0]] += sum(p.numel() for p in block.parameters())
    # A dict that holds a list, beside an embedding and a norm, is only a container.
    paths = {name: name.split(".") if name else [] for name in sizes}
    lists = [a for a, path in paths.items() if not any(a != b and paths[b][: len(path)] == path for b in paths)]
    return max(lists, key=sizes.__getitem__, default=None)


def blocks_of(model: nn.Module, chain: str | None) -> list[nn.Module]:
    members = () if chain is None else model.get_submodule(chain).children()
    return [block for block in members if next(block.parameters(), None) is not None]


def ancestors(model: nn.Module, chain: str) -> dict[str, nn.Module]:
    """By name, the modules whose call runs the blocks, outermost first."""
    path = chain.split(".") if chain else []
    found = {".".join(path[:n]): model.get_submodule(".".join(path[:n])) for n in range(len(path) + 1)}
    return {name: module for name, module in found.items() if type(module).forward is not nn.Module.forward}


def outside_blocks(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[str, nn.Module]:
    inside = {module for block in blocks for module in block.modules()}
    return {name: module for name, module in model.named_modules() if module not in inside}


@dataclass(frozen=True)
class Layout:
    """A model's stages.

    Attributes:
        chain: the name of its list of blocks.
        cut: the blocks of each stage.
    """

    chain: str
    cut: list[range]
    places: Places

    @staticmethod
    def balanced(
        model: nn.Module, chain: str, places: Places, schedule: str, ranks: int, cost: Callable[[nn.Module], float]
    ) -> "Layout":
        """`cost` gives a block's: the number of its weights that a token is multiplied by."""
        blocks, named = blocks_of(model, chain), dict(model.named_parameters())
        tables = {id(p) for module in model.modules() if isinstance(module, nn.Embedding) for p in module.parameters()}
        before = sum(
            math.prod(named[name].shape) * (EMBEDDING_COST if id(named[name]) in tables else 1)
            for name, needed in places.items()
            if "before" in needed
        )
        after = sum(math.prod(named[name].shape) for name, needed in places.items() if "after" in needed)
        stages = count_stages(schedule, ranks, len(blocks))
        return Layout(chain, cut_stages(list(map(cost, blocks)), stages, before, after), places)

    def stages_of(self, model: nn.Module) -> dict[int, set[int]]:
        """By the parameter's id, the stages that need it. One that is tied may be needed by several."""
        blocks, every = blocks_of(model, self.chain), range(len(self.cut))
        found: dict[int, set[int]] = {id(p): set() for p in model.parameters()}
        for stage, indices in enumerate(self.cut):
            for parameter in (p for index in indices for p in blocks[index].parameters()):
                found[id(parameter)].add(stage)
        stages = {"before": every[:1], "after": every[-1:], "everywhere": every}
        names = {id(p): name for name, p in model.named_parameters()}
        for module in outside_blocks(model, blocks).values():
            for key in map(id, module.parameters(recurse=False)):
                found[key].update(*(stages[place] for place in self.places.get(names[key], ["everywhere"])))
        for name, parameter in model.named_parameters():  # DiT's head uses a layer of its first block
            found[id(parameter)].update(*(stages[place] for place in self.places.get(name, ())))
        return found
