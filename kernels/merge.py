"""The log-sum-exp merge of attention over two disjoint sets of keys."""

import torch
from torch import Tensor

__all__ = ["merge_"]


@torch.no_grad()
def merge_(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor, *, fused: bool = True) -> None:
    """Fold one block's attention into the running result, in place."""
    merge_twin_(out, lse, block_out, block_lse)


def merge_twin_(out: Tensor, lse: Tensor, block_out: Tensor, block_lse: Tensor) -> None:
    """`merge_` in plain torch."""
    top = torch.maximum(lse, block_lse)
    top.masked_fill_(top == -torch.inf, 0)
    old, new = (lse - top).exp_(), (block_lse - top).exp_()
    total = old + new
    lse.copy_(top + total.log())
    total.masked_fill_(total == 0, 1)
    old, new = (share.div_(total).transpose(1, 2).unsqueeze(-1) for share in (old, new))
    out.mul_(old).addcmul_(block_out, new)
