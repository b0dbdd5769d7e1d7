"""One step of an optimizer on whole tensors: to their owners, through the class, and back."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from equishard.backends.torch.comm.group import Pending
from equishard.backends.torch.optim import libraries
from equishard.backends.torch.optim.coupling import stand_in_for
from equishard.backends.torch.optim.frozen import FrozenReader
from equishard.backends.torch.optim.transfer import Move, Transfer
from equishard.backends.torch.optim.updates import Groups, Update, settings_of
from equishard.backends.torch.utils.labels import labelled
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param

Action = Callable[[Any], Any]


class WholeUpdate(Update):
    """One round of a class that treats tensors alone, or if it is `coupled` all its tensors. Making one is collective.

    Args:
        transfers: they have all `members`, and name their owners.
        attributes: set on the inner optimizer.
        with_frozen: give the inner optimizer the frozen parameters too, so that each has its place in the groups.
    """

    def __init__(
        self,
        cls: type,
        groups: Groups,
        members: dict[ShardedParam, int],
        defaults: dict[str, Any],
        transfers: list[Transfer],
        coupled: bool,
        attributes: dict[str, Any],
        with_frozen: bool,
    ) -> None:
        super().__init__(cls, groups, members, defaults)
        context = self.buckets[0].context
        self.world, self.device = context.world, context.state.device
        self.transfers, self.coupled = transfers, coupled
        self._frozen = FrozenReader(groups, context) if with_frozen else None
        self._grads: dict[ShardedParam, Tensor] = {}
        self._moving: list[Pending] = []
        self._sends_change = False
        self.tensors = {}
        self._take(transfers)
        with self.world.together():
            self._with_frozen_weights(functools.partial(self.build, groups, self.tensors))
        vars(self.inner).update(attributes)
        self._release()

    def add(self, groups: Groups, members: dict[ShardedParam, int], transfers: list[Transfer]) -> None:
        """Give a coupled class the parameters that were frozen until now."""
        self.members = self.members | members
        self.buckets = list(dict.fromkeys(param.bucket for param in self.members))
        self.transfers = [*self.transfers, *transfers]
        self._take(transfers)
        for index, (inner, outer) in enumerate(zip(self.inner.param_groups, groups, strict=False)):
            inner.update(self._listed(index, outer))

    def start(self, is_step: bool) -> None:
        """Start bringing the weights and the gradients to their owners."""
        # Muon's step reads a weight only to decay it, which the ranks can do on their pieces.
        self._sends_change = is_step and self.cls is optim.Muon and not self.coupled
        for param, tensor in self.tensors.items():
            if not self.coupled:
                tensor.data = (tensor.new_zeros if self._sends_change else tensor.new_empty)(param.shape)
            if param.used:
                self._grads[param] = tensor.new_empty(param.shape)
        for transfer in self.transfers:
            moves = [] if self._sends_change else self._weights(transfer)
            used = (param for param in transfer.owners if param.used)
            moves += [Move(p, p.piece(p.bucket.gradients.ready()), self._grads.get(p)) for p in used]
            self._wait()
            self._moving.append(transfer.to_owners(moves))

    def run(self, groups: Groups, factor: Tensor, action: Action) -> tuple[Any, bool]:
        """`action(the inner optimizer)` on the owners, with the gradients × `factor`, and start sending the weights.

        Returns the action's result, and whether it cleared the gradients.
        """
        self._wait()
        grads, self._grads = self._grads, {}

        def act() -> tuple[Any, bool]:
            if not self.tensors:
                return None, False
            libraries.follow_overrides(self.inner, groups, self.tensors)
            scaled = {param: grad.mul_(factor.to(grad.device)) for param, grad in grads.items()}
            with labelled("update"), self._gradients_set(groups, scaled):
                return action(self.inner), any(self.tensors[param].grad is None for param in grads)

        with self.world.together():
            outcome = self._with_frozen_weights(act)
        for transfer in self.transfers:
            self._wait()
            if self._sends_change:
                self._moving.append(self._send_changes(transfer, groups))
            else:
                self._moving.append(transfer.from_owners(self._weights(transfer)))
        self._release()
        return outcome

    def own_state_dict(self, groups: Groups) -> dict[str, Any] | None:
        """On rank 0, the state dict of a class that has its own."""
        with self._gradients_set(groups, {}):
            return self.inner.state_dict() if self.tensors else None

    def load_own_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.tensors:
            self.inner.load_state_dict(copy.deepcopy(state_dict))

    def finish(self) -> None:
        """Afterwards the masters have the new weights."""
        self._wait()

    def _send_changes(self, transfer: Transfer, groups: Groups) -> Pending:
        """The owners have stepped from zeros."""
        weights = [move for move in self._weights(transfer) if move.param.used]
        changes = [Move(param, torch.empty_like(piece), whole) for param, piece, whole in weights]
        pending = transfer.from_owners(changes)

        def apply() -> None:
            pending.wait()
            for weight, change in zip(weights, changes, strict=True):
                group = groups[self.members[weight.param]]
                weight.piece.mul_(1 - float(group["lr"]) * group["weight_decay"]).add_(change.piece)

        return Pending(then=apply)

    @torch.no_grad()
    def _take(self, transfers: list[Transfer]) -> None:
        for transfer in transfers:
            for param in (param for param, owner in transfer.owners.items() if owner == self.world.rank):
                values = torch.empty(param.shape, dtype=param.bucket.master.dtype, device=self.device)
                self.tensors[param] = stand_in_for(param, values)
            transfer.to_owners(self._weights(transfer)).wait()

    def _weights(self, transfer: Transfer) -> list[Move]:
        return [Move(param, param.piece(param.bucket.master), self.tensors.get(param)) for param in transfer.owners]

    def _release(self) -> None:
        for tensor in () if self.coupled else self.tensors.values():
            tensor.data = tensor.new_empty(()).expand(tensor.shape)

    def _wait(self) -> None:
        while self._moving:
            self._moving.pop().wait()

    def _with_frozen_weights(self, function: Callable[[], Any]) -> Any:
        return function() if self._frozen is None else self._frozen.during(function)

    def _listed(self, index: int, group: dict[str, Any]) -> dict[str, list[Any]]:
        tensors = self.tensors
        if self._frozen is not None and self.world.rank == 0:
            tensors = self._frozen.stand_ins | tensors
        params = list(map(sharded_param, group["params"]))
        listed: dict[str, list[Any]] = {"params": [tensors[param] for param in params if param in tensors]}
        if "param_names" in group and listed["params"]:
            named = zip(group["param_names"], params, strict=False)
            listed["param_names"] = [name for name, param in named if param in tensors]
        return listed


def run_rounds(
    updates: Sequence[WholeUpdate], groups: Groups, factor: Tensor, action: Action, is_step: bool
) -> tuple[Any, bool]:
    """`WholeUpdate.run` for each. Afterwards the model has the new weights, and `groups` what the class keeps there."""
    result, cleared = None, False
    sending: list[Pending] = []

    def finish(update: WholeUpdate) -> None:
        update.finish()
        for pending in sending:  # a bucket may be in two rounds, if some of it was unfrozen later
            pending.wait()
        sending[:] = [bucket.publish() for bucket in update.buckets]

    for update in updates[:1]:
        update.start(is_step)
    for index, update in enumerate(updates):
        for following in updates[index + 1 : index + 2]:
            following.start(is_step)
        own_result, own_cleared = update.run(groups, factor, action)
        if update.tensors:
            result, cleared = own_result, cleared or own_cleared
        if index:
            finish(updates[index - 1])
    for update in updates[-1:]:
        finish(update)
    for pending in sending:
        pending.wait()
    for update in [update for update in updates if update.tensors][:1]:
        for inner, outer in zip(update.inner.param_groups, groups, strict=False):
            outer.update(settings_of(inner))
    return result, cleared
