"""When a stock decoder's rows may be dealt by their cost, and in which order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from equishard.backends.torch.hf import dealing
from equishard.backends.torch.runtime.state import Sharded


def break_even(state: Sharded) -> float:
    """See `dealing.break_even`."""
    assert state.lm is not None
    decoder = state.lm.decoder
    parameters = sum(math.prod(param.shape) for param in state.engine.params.values())
    return dealing.break_even(parameters, len(decoder.blocks), decoder.model.get_input_embeddings().weight.shape[1])


def order_by_cost(state: Sharded, inputs: Mapping[str, Any], rounds: Sequence[Sequence[int]]) -> list[int] | None:
    """None leaves the rows as they are. The caller must show no result in the new order. Collective.

    `rounds` has, for each micro-batch, each data rank's number of rows.
    """
    lm, ranks = state.lm, state.world.data_ranks.size
    if lm is None or ranks == 1 or sum(map(sum, rounds)) <= ranks or not dealing.can_reorder(inputs):
        return None
    if not lm.traits.plain_loss or lm.keeps_own_loss or lm.traits.noisy or lm.has_unknown_balancing(inputs):
        return None
    costs = dealing.token_costs(inputs, break_even(state)).sum(1)
    assert state.decoder_calls is not None
    if costs.min() == costs.max():
        return None
    sees_order = state.decoder_calls.has_users_code() or state.decoder_calls.has_dropout()
    return None if "True" in state.world.control.meet("a batch", str(sees_order)) else dealing.deal(costs, rounds)
