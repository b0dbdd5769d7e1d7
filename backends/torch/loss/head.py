"""A causal language model's head together with its loss, so that the whole logits never exist."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from equishard.backends.torch.loss.tiled import GradientSums, Head, gradients_in_forward, statistics_of

PER_TOKEN = "equishard_per_token"
"""The keyword argument that carries a `PerToken` request. The answer takes the place of the logits."""

InPlaceOf = Callable[[nn.Module, Callable[[], Tensor], bool], Tensor]
"""Runs a function that uses a module's weights. The flag says whether its backward reads them too."""

_TILE = 1024  # tokens, for a head that is not a plain linear layer


@dataclass(frozen=True)
class PerToken:
    """Asks for each target's log-probability.

    Attributes:
        temperature: divides the logits.
        statistics: give the five numbers of `statistics_of` for each token.
        with_loss: give the usual loss too, and the statistics without a gradient. That saves a pass over the head.
    """

    temperature: float = 1.0
    statistics: bool = False
    with_loss: bool = False

    def of_logits(self, logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        logits = logits if self.temperature == 1 else logits / self.temperature
        if self.statistics:
            return statistics_of(logits, targets)
        return -F.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none").view(targets.shape)


class FusedHead:
    """`module` is the model's head, and `head` says what follows it and which rows this rank holds."""

    def __init__(self, module: nn.Module, head: Head, request: PerToken | None, in_place_of: InPlaceOf) -> None:
        self.module = module
        self.request = request or PerToken()
        self.in_place_of = in_place_of
        heat = self.request.temperature
        self.head = dataclasses.replace(head, scale=head.scale / heat, softcap=head.softcap and head.softcap / heat)

    @property
    def is_linear(self) -> bool:
        return type(self.module) is nn.Linear

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.module(hidden) * self.head.scale
        cap = self.head.softcap
        return logits if cap is None else cap * torch.tanh(logits / cap)

    def per_token(self, hidden: Tensor, targets: Tensor) -> Tensor:
        module, head = self.module, self.head
        if type(module) is nn.Linear:

            def fused() -> Tensor:
                tensors = hidden, module.weight, module.bias, targets
                return head.statistics(*tensors) if self.request.statistics else -head.losses(*tensors)

            return self.in_place_of(module, fused, True)

        def tile(hidden: Tensor, targets: Tensor) -> Tensor:
            return PerToken(statistics=self.request.statistics).of_logits(self.logits(hidden), targets)

        tiles = zip(hidden.flatten(0, -2).split(_TILE), targets.flatten().split(_TILE), strict=True)
        return torch.cat([checkpoint(tile, *pair, use_reentrant=False) for pair in tiles]).unflatten(0, targets.shape)

    def total(
        self,
        hidden: Tensor,
        targets: Tensor,
        factor: Tensor,
        report: Callable[[Tensor], None],
        sums: GradientSums | None = None,
    ) -> Tensor:
        """`factor` × the sum of the losses. `report` gets the statistics, if they were asked for."""
        module, wanted = self.module, self.request.statistics
        if type(module) is nn.Linear:

            def fused() -> Tensor:
                listener = report if wanted else None
                return self.head.total(hidden, module.weight, module.bias, targets, factor, sums, listener)

            return self.in_place_of(module, fused, not gradients_in_forward(module.weight.dtype))
        values = self.per_token(hidden, targets)
        if wanted:
            report(values.detach())
        return -(values[..., 0] if wanted else values).sum() * factor
