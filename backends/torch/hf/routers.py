"""The routers of a causal language model under a plan: the balancing loss of the global batch."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import autograd_grad
from equishard.backends.torch.comm import collectives
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.hf.traits import BalancingTraits
from equishard.backends.torch.loss.balancing import Ledger, balancing_loss, tally
from equishard.backends.torch.loss.global_sum import sum_over_ranks, unless_filler
from equishard.backends.torch.parts import Peers, add_up
from equishard.backends.torch.pipeline.apply import Pipeline
from equishard.backends.torch.sequence.batch import PADDING, REAL


class Tokens:
    """The tokens that the model's blocks are running on this rank.

    Args:
        kinds: gives their kinds, as `Batch.kinds` does.
        copies: how many sequence ranks run these same tokens.
        by_token: the tensor ranks, if they split the tokens between attention and the feed-forward.
    """

    def __init__(self, kinds: Callable[[], Tensor], copies: int, by_token: Group) -> None:
        self.kinds, self.copies, self.by_token = kinds, copies, by_token

    def weights(self, count: int, with_padding: bool = False) -> Tensor:
        """For a module that got `count` tokens. Over the sequence ranks and `by_token`, each token's add up to 1."""
        kinds, copies, group = self.kinds(), self.copies, self.by_token
        if count < kinds.numel():
            kinds = kinds.chunk(group.size, 1)[group.rank]
        else:
            copies *= group.size
        return (kinds.flatten() >= (PADDING if with_padding else REAL)).double() / copies


class Routers:
    """`traits` is None if the model has no balancing loss of the known formula.

    Attributes:
        tokens: those of the blocks that are running.
        ledger: of a batch that runs in micro-batches. Each one's loss is then its term of that batch's.
        listeners: each gets the tally of every call, summed over the ranks.
        pipeline: if set, each stage adds its tally to the earlier stages', and the last computes the loss.
    """

    def __init__(self, model: Any, traits: BalancingTraits | None, world: World) -> None:
        self.model, self.traits, self.world = model, traits, world
        self.tokens: Tokens | None = None
        self.ledger: Ledger | None = None
        self.listeners: list[list[Tensor]] = []
        self.pipeline: Pipeline | None = None

    def wanted(self, inputs: Mapping[str, Any]) -> bool:
        """Whether a call with these arguments has a balancing loss."""
        given = inputs.get("output_router_logits")
        default = getattr(self.model.config.get_text_config(), "output_router_logits", False)
        return bool(default if given is None else given)

    @contextlib.contextmanager
    def recording(self, module: nn.Module) -> Iterator[list[Tensor]]:
        """The logits of the routers in `module` that run inside."""
        assert self.traits is not None
        seen, index = list[Tensor](), self.traits.index

        def record_router(router: nn.Module, args: Any, result: Any) -> None:
            seen.append(result[index] if isinstance(result, tuple) else result)

        with contextlib.ExitStack() as hooks:
            for name, inner in module.named_modules():
                if self.traits.is_router(name, inner):
                    hooks.enter_context(inner.register_forward_hook(record_router))
            yield seen

    def tally(self, logits: Iterable[Tensor], tokens: Tokens) -> Tensor | None:
        """None if there are no logits."""
        traits, flat = self.traits, [one.reshape(-1, one.shape[-1]) for one in logits]
        if traits is None or not flat:
            return None
        tallies = [tally(one, tokens.weights(len(one), traits.counts_padding), traits.top_k) for one in flat]
        return torch.stack(tallies).sum(0)

    @contextlib.contextmanager
    def tallying(self, tallies: list[Tensor] | None, tokens: Tokens) -> Iterator[None]:
        """Around the model's own forward on `tokens`. Appends its tally, also if it ends at the edge of a stage."""
        if tallies is None:
            yield
            return
        with self.recording(self.model) as logits:
            try:
                yield
            finally:
                if (own := self.tally(logits, tokens)) is not None:
                    tallies.append(own)

    @contextlib.contextmanager
    def over_stages(self, tallies: list[Tensor] | None) -> Iterator[None]:
        """Around what fills `tallies`. On the last stage, they then hold the sum over all stages."""
        stage = self.pipeline.running if self.pipeline else None
        try:
            yield
        finally:
            if stage is not None and tallies is not None:
                for own in tallies:
                    stage.add_to_total(own)
                tallies[:] = [] if stage.total is None else [stage.total]

    def finish(self, own: Tensor, loss: Tensor | None, by_token: Group, turn: Peers | None) -> dict[str, Tensor]:
        """The result's `aux_loss`, and its `loss` if there is one, from this rank's tally. Collective.

        With a `turn`, the other micro-batches' tallies are added too.
        """
        world = self.world
        assert self.traits is not None
        coefficient = operator.attrgetter(self.traits.coefficient)(self.model)
        precise = torch.promote_types(self.model.get_input_embeddings().weight.dtype, torch.float32)
        world.control.meet("the balancing loss of a batch")
        rows = unless_filler(sum_over_ranks(collectives.all_reduce(own, by_token), world.sequence), world.filler)
        total = sum_over_ranks(rows, world.batch) if turn is None else add_up(rows, turn)
        for listener in self.listeners:
            listener.append(total.detach())
        aux_loss = (balancing_loss(total, total) if self.ledger is None else self.ledger.term(total)).to(precise)
        if world.tokens.size > 1:
            autograd_grad.refuse_through(aux_loss, self.model)
        return {"aux_loss": aux_loss} | ({} if loss is None else {"loss": loss + coefficient * aux_loss})
