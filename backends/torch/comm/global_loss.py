"""Sums over the ranks for a loss that every rank then holds."""

from torch import Tensor

from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.rows import Share


def sum_over_ranks(terms: Tensor, group: Group, share: Share) -> Tensor:
    """Each rank's `terms` → their sum, without filler rows.

    The engine will average the gradients over these ranks and weight them by `share`. Backward undoes both in advance.
    """
    if not share.weight:
        terms = terms.nan_to_num(0, 0, 0) * 0
    return collectives.scale_gradient(collectives.all_reduce(terms, group), group.size / (share.weight or 1))
