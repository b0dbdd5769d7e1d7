"""The balancing loss of the Switch Transformer (arXiv 2101.03961), as sums that add up over any split of the tokens.

    loss = E · Σₑ Cₑ Pₑ / R²

E is the number of experts, Cₑ how often expert e is among a token's top k, Pₑ its summed softmax probability, and R
the number of tokens times the layers. All three sums pool the layers. A *tally* is the float64 vector [C, P, R]. Only
P has a gradient, and the loss is linear in it, so parts of a batch can run one by one once C and R are known.
"""

import torch
from torch import Tensor


def tally(logits: Tensor, weights: Tensor, top_k: int) -> Tensor:
    """Of one layer's router `logits`, [tokens, experts]. `weights` says how much each token counts."""
    probabilities = logits.softmax(-1)
    picks = probabilities.topk(top_k).indices.flatten()
    counts = weights.new_zeros(logits.shape[-1]).scatter_add_(0, picks, weights.repeat_interleave(top_k))
    precise = torch.promote_types(logits.dtype, torch.float32)
    sums = (probabilities.to(precise) * weights.to(precise)[:, None]).sum(0)
    return torch.cat([counts, sums.double(), weights.sum()[None]])


def balancing_loss(part: Tensor, whole: Tensor) -> Tensor:
    """The term of a `part` of the batch in the loss of the `whole` batch. Both are tallies."""
    experts, whole = len(whole) // 2, whole.detach()
    return experts * (whole[:experts] * part[experts:-1]).sum() / whole[-1].clamp(min=1) ** 2
