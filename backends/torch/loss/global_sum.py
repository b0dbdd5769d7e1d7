"""Sums over the ranks for a loss that every rank then holds."""

from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.group import Group


def sum_over_ranks(terms: Tensor, group: Group) -> Tensor:
    """Each rank's `terms` → their sum. ZeRO will average the gradients over these ranks, so backward scales them up."""
    return collectives.scale_gradient(collectives.all_reduce(terms, group), group.size)


def unless_filler(terms: Tensor, filler: bool) -> Tensor:
    """A filler's terms count for nothing. They stay in the graph, so that its rank runs backward with the others."""
    return terms.nan_to_num(0, 0, 0) * 0 if filler else terms
