"""A researcher's own code, in the place of a part of a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from equishard.backends.torch.comm.group import Group
from equishard.pipeline import Action


class Groups(NamedTuple):
    """This rank's groups. Each has a `rank` and a `size`, and `collectives` take it. `traffic` counts what they send.

    Attributes:
        data: the ranks among which a batch's rows are divided: replica × data.
        sequence, tensor, pipeline, expert: the mesh's axes.
        shard: those over which ZeRO shards and sums gradients: data × sequence.
        world: all ranks.
    """

    data: Group
    sequence: Group
    tensor: Group
    pipeline: Group
    expert: Group
    shard: Group
    world: Group


@dataclass(frozen=True, kw_only=True)
class Extensions:
    """Each of these that is set replaces the backend's own way. Pass them to `shard`, `from_pretrained` or `verify`.

    Args:
        attention: `attention(q, k, v, mask, group)` computes a transformers decoder's attention over the sequence
            ranks, in the place of Ulysses. The tensors and the result are [rows, this rank's tokens, heads, dim]. Rank
            r has the r-th of equal runs. `mask` is an `attention.Mask` over all tokens.
        schedule: `schedule(ranks, microbatches, stages)` gives each pipeline rank's actions, as
            `equishard.pipeline.make_schedule` does. `Plan.schedule` still says how many stages there are.
        reduction: `reduction(name, gradient, group)` returns the sum of a parameter's gradient over the shard group.
            The gradient has the shape of this rank's slice. From ZeRO stage 2 on, it is called in each backward. Below,
            it is called for each update, and whenever `.grad` is read before that. Replicas then add up their sums.
        transform: `transform(model, groups)` changes the model's modules in place. It runs after the plan's own
            changes, and before ZeRO takes the parameters.

    Example:
        model = backend.shard(model, plan, backend.Extensions(attention=ring_attention))
    """

    attention: Callable[[Tensor, Tensor, Tensor, Any, Group], Tensor] | None = None
    schedule: Callable[[int, int, int], Sequence[Sequence[Action]]] | None = None
    reduction: Callable[[str, Tensor, Group], Tensor] | None = None
    transform: Callable[[nn.Module, Groups], None] | None = None
