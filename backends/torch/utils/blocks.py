"""What a block is: the unit that ZeRO gathers, that checkpointing reruns, and that FPDT passes chunks through."""

from collections.abc import Iterator

from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

_LISTS = (nn.ModuleList, nn.ModuleDict)


def find_blocks(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost members of module lists and sequences that have parameters."""
    listed = isinstance(module, (*_LISTS, nn.Sequential))
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if next(child.parameters(), None) is None:
            continue
        if listed and not isinstance(child, _LISTS) and not _is_wrapper(module, child):
            yield path, child
        else:
            yield from find_blocks(child, path)


def _is_wrapper(parent: nn.Module, child: nn.Module) -> bool:
    """Whether `child` is a whole model in a sequence, such as a backbone before its head.

    A class that recurs is a block, whatever lists it holds.
    """
    recurs = type(child) is not nn.Sequential and sum(type(other) is type(child) for other in parent.children()) > 1
    lists = (m for m in child.modules() if isinstance(m, nn.ModuleList) and not isinstance(m, ParametrizationList))
    return not isinstance(parent, nn.ModuleList) and not recurs and next(lists, None) is not None


def largest_block_list(model: nn.Module) -> nn.ModuleList:
    """A decoder's layers: the list of blocks that has the most parameters."""
    parents = {model.get_submodule(name.rpartition(".")[0]): None for name, _ in find_blocks(model)}
    lists = [parent for parent in parents if isinstance(parent, nn.ModuleList)]
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=nn.ModuleList())


def callable_children(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The children that have parameters. One that only holds modules, such as a list, gives its own children."""
    for child_name, child in module.named_children():
        path = f"{name}.{child_name}" if name else child_name
        if type(child).forward is nn.Module.forward:
            yield from callable_children(child, path)
        elif next(child.parameters(), None) is not None:
            yield path, child
