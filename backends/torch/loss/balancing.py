"""The balancing loss of the Switch Transformer (arXiv 2101.03961), as sums that add up over any split of the tokens.

    loss = E · Σₑ Cₑ Pₑ / R²

E is the number of experts, Cₑ how often expert e is among a token's top k, Pₑ its summed softmax probability, and R
the number of tokens times the layers. All three sums pool the layers. A *tally* is the float64 vector [C, P, R]. Only
P has a gradient, and the loss is linear in it, so parts of a batch can run one by one once C and R are known.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.comm.collectives import linear_map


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


class Ledger:
    """The tallies of a batch's `count` micro-batches. A backward needs all of them, but a forward does not.

    So a micro-batch must be rehearsed only if its forward comes after the first backward.

    Attributes:
        rehearsing: True during a forward that only counts.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.rehearsing = False
        self._tallies: list[Tensor] = []
        self._unreported: list[Tensor] = []

    @property
    def whole(self) -> Tensor:
        assert len(self._tallies) == self.count
        return torch.stack(self._tallies).sum(0)

    def term(self, part: Tensor) -> Tensor:
        """Of one micro-batch. The terms add up to the batch's loss, and each has its own micro-batch's gradient."""
        if len(self._tallies) < self.count:
            self._tallies.append(part.detach())
        value = part.new_zeros(())
        if not self.rehearsing:
            self._unreported.append(part.detach())
        if self._unreported and not self.rehearsing and len(self._tallies) == self.count:
            value = balancing_loss(torch.stack(self._unreported).sum(0), self.whole)
            self._unreported = []
        return linear_map(part, lambda _: value, lambda grad: grad * self._slope())

    def _slope(self) -> Tensor:
        whole = self.whole
        experts = len(whole) // 2
        return F.pad(experts * whole[:experts] / whole[-1].clamp(min=1) ** 2, (experts, 1))
