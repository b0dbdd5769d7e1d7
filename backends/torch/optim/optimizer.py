"""The optimizer that users hold: torch's interface outside, shards inside."""

import copy
import functools
import inspect
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, optim

from equishard.backends.torch.optim.adamw import KernelUpdate, element_wise_updates
from equishard.backends.torch.optim.owners import SIMPLE, Owners
from equishard.backends.torch.optim.updates import (
    ELEMENT_WISE,
    IMPLEMENTATION,
    ShardUpdate,
    Update,
    settings_of,
)
from equishard.backends.torch.optim.whole_state import (
    NO_EDITS,
    OWN,
    State,
    StateView,
    check_state,
    gather_state,
    scatter_state,
)
from equishard.backends.torch.utils.devices import to_device
from equishard.backends.torch.utils.labels import labelled
from equishard.backends.torch.utils.streams import LateFlag
from equishard.backends.torch.zero.bucket import Bucket
from equishard.backends.torch.zero.module_hooks import ModuleHooks
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.backends.torch.zero.unfreeze import adopt_unfrozen
from equishard.errors import EquishardError
from equishard.quantization import SCALES


class ShardedOptimizer(optim.Optimizer):
    """Steps `cls` on the master weights. `param_groups` hold the model's parameters, so schedulers work as usual.

    Without `params`, it trains whatever is trainable, now or later. `attributes` are set on each instance of `cls`.

    Attributes:
        grad_norm: after `step`, the norm of this optimizer's gradients over all ranks, before clipping.
        owners: they step a class that is not element-wise.
    """

    def __init__(
        self,
        module_hooks: ModuleHooks,
        cls: type,
        params: Iterable[Any] | None,
        max_grad_norm: float | None,
        settings: dict[str, Any],
        attributes: dict[str, Any] | None = None,
    ) -> None:
        _check(cls, max_grad_norm)
        self.owners = Owners(cls, settings, attributes or {}, module_hooks.engine.context)
        self.module_hooks, self.engine, self.cls, self.settings = module_hooks, module_hooks.engine, cls, settings
        self.max_grad_norm = max_grad_norm
        self.grad_norm: Tensor | None = None
        self.updates: list[Update] = []
        self.update_of: dict[ShardedParam, Update] = {}
        self.stepped: dict[ShardedParam, None] = {}  # in order, those that may have state
        self._built, self._takes_all, self._skipped = False, params is None, False
        self._verdict: tuple[LateFlag, bool] | None = None
        self._answer: list[State] = []
        self._buckets_seen: list[Bucket] = []
        self.engine.world.control.meet("optimizer()")
        self._id = self.engine.world.control.register(self)
        adopt_unfrozen(self.engine)
        if params is None:  # in the model's order, by which a plain optimizer numbers its state
            params = [p for p in module_hooks.model.parameters() if (param := sharded_param(p)) and param.trainable]
        super().__init__(params, {})
        self._fill_in_defaults()
        self.adopt_unfrozen()
        self._built = True

    @property
    def skipped(self) -> bool:
        """Whether the last step was skipped because the gradients held inf or NaN."""
        self._judge()
        return self._skipped

    @property
    def state(self) -> Any:
        return StateView(list(self.stepped), lambda param: self._ask(list(self.update_of).index(param)).get(param, {}))

    @state.setter
    def state(self, value: Any) -> None:
        if self._built:  # torch's constructor sets an empty one
            raise EquishardError(NO_EDITS)

    def __getattr__(self, name: str) -> Any:
        """The class's own attributes, and its methods, such as `eval`. Every rank must call those."""
        if "owners" in vars(self) and name in self.owners.shown:
            return self.owners.shown[name]
        if name.startswith("_") or not callable(getattr(vars(self).get("cls"), name, None)):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return functools.partial(self._call_method, name)

    def __setattr__(self, name: str, value: Any) -> None:
        """A number or a word that is not ours is meant for the class."""
        is_ours = name in vars(self) or hasattr(type(self), name) or name[0] == "_" or not vars(self).get("_built")
        if is_ours or not isinstance(value, SIMPLE):
            super().__setattr__(name, value)
        else:
            self.owners.set_attribute(name, value)

    def __getstate__(self) -> NoReturn:
        raise EquishardError(
            "A sharded optimizer cannot be copied or pickled. Use its state_dict(), or backend.save()."
        )

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._built and self.cls not in ELEMENT_WISE:
            raise EquishardError(f"{self.cls.__name__} needs all its groups at once. Pass them to backend.optimizer.")
        super().add_param_group(param_group)
        if self._built:
            self._buckets_seen = []
            self.adopt_unfrozen()

    def adopt_unfrozen(self) -> None:
        """Start to update the parameters of the groups that have become trainable."""
        if self._buckets_seen == self.engine.buckets:
            return
        if self._takes_all:
            known = {id(parameter) for group in self.param_groups for parameter in group["params"]}
            new = [
                param for param in self.engine.params.values() if param.trainable and id(param.parameter) not in known
            ]
            self.param_groups[0]["params"] += [param.parameter for param in new]
        self._add_updates({p: index for index, p in self._members() if p.trainable and p not in self.update_of})
        self._buckets_seen = self.engine.buckets

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None, **arguments: Any) -> Any:
        """`arguments` are for the class's own `step`."""
        if arguments:
            inspect.signature(self.cls.step).bind(self, **arguments)  # type: ignore[attr-defined]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        engine = self.engine
        factor, finite = self._prepare("optimizer.step()")
        engine.end_update()
        self._verdict, engine.backward_since_update = (LateFlag(finite), engine.backward_since_update), False
        # The kernel skips on the device, so the host need not wait for the verdict. The loss scale cannot wait.
        decides_late = all(isinstance(update, KernelUpdate) for update in self.updates) and not engine.scaler.dynamic
        if decides_late or not self.skipped:
            self._update(factor.cpu() if engine.plan.offload.optimizer else factor, finite, arguments)
            self.stepped |= {param: None for param in self.update_of if param.used}
        return loss

    @torch.no_grad()
    def clip(self, parameters: Iterable[Tensor], max_norm: float) -> Tensor | None:
        """torch's `clip_grad_norm_`, a bucket at a time.

        None, and no change, unless `parameters` hold all gradients.
        """
        self.module_hooks.recover()
        buckets, given = self.engine.finish_gradients("clip_grad_norm_()"), set(map(id, parameters))
        self.adopt_unfrozen()
        used = [param for bucket in buckets for param in bucket.params if param.used]
        if not all(id(param.parameter) in given and param in self.update_of for param in used):
            return None
        norm = self._norm(buckets) * self.engine.gradient_factor
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        for bucket in buckets if max_norm < math.inf else ():
            gradients = bucket.gradients.ready()
            gradients.mul_(factor.to(gradients.device))
            bucket.gradients.changed()
        for param in used[:1]:
            param.access.forget_norms()
        return norm if any(bucket.dtype == torch.float64 for bucket in buckets) else norm.float()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.module_hooks.recover()
        self.adopt_unfrozen()
        for update in self.updates:
            for bucket in update.buckets:
                bucket.gradients.clear((param for param in bucket.params if param in update.members), set_to_none)

    def state_dict(self) -> dict[str, Any]:
        """What the plain optimizer's would be, with whole tensors on the CPU. Any mesh or plain optimizer loads it."""
        states = self._ask(-1)
        if OWN in states:
            return states[OWN]
        listed = self._in_state_dict()
        numbers = {param: number for number, param in enumerate(itertools.chain.from_iterable(listed))}
        pairs = zip(self.param_groups, listed, strict=True)
        groups = [group | {"params": [numbers[param] for param in params]} for group, params in pairs]
        return {"state": {numbers.get(key, key): state for key, state in states.items()}, "param_groups": groups}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take this rank's part of a whole state, as `state_dict` or a plain optimizer gives it."""
        adopt_unfrozen(self.engine)
        self.adopt_unfrozen()
        # Version 0.1 saved only torch's entries of such a class.
        if self.owners.has_own_state_dict and self.owners.own_state_dict(self.param_groups).keys() <= state_dict.keys():
            self.owners.load_own_state_dict(self.param_groups, state_dict)
            self.stepped = dict.fromkeys(self.update_of)
            self.engine.resumed = True
            return
        groups, listed = state_dict["param_groups"], self._in_state_dict()
        theirs, ours = [len(group["params"]) for group in groups], list(map(len, listed))
        if theirs != ours:
            raise EquishardError(
                f"This state dict has groups of {theirs} parameters, and the optimizer of {ours}. Build the optimizer "
                "as it was saved."
            )
        numbers = (number for group in groups for number in group["params"])
        params = dict(zip(numbers, itertools.chain.from_iterable(listed), strict=True))
        states = {params.get(key, key): state for key, state in state_dict["state"].items()}
        for param in (param for param in params.values() if states.get(param)):
            if param not in self.update_of:
                raise EquishardError(f"This state dict has state for {param.name}, which is frozen. Unfreeze it first.")
            check_state(param, self.update_of[param], states[param])
        for group, saved in zip(self.param_groups, groups, strict=True):
            group.update({key: copy.deepcopy(v) for key, v in settings_of(saved).items() if key not in IMPLEMENTATION})
        for update in self.updates:
            scatter_state(update, states)
        self.stepped = {param: None for param in self.update_of if param in states}
        self.engine.resumed = True

    def serve(self, action: str, index: int, asked: bool) -> None:
        """Gather the state of one parameter, or with −1 of all, for the rank that asked."""
        params, ranks = list(self.update_of), self.engine.world.all
        if index < 0 and self.owners.has_own_state_dict:
            states = {OWN: self.owners.own_state_dict(self.param_groups)}
        else:
            states = gather_state(self.update_of, params if index < 0 else [params[index]], ranks)
        self._answer = [states] if asked else self._answer

    def _ask(self, index: int) -> State:
        self.engine.world.control.request(self._id, "state", index, "The read of the optimizer's state")
        return self._answer.pop()

    def _in_state_dict(self) -> list[list[ShardedParam]]:
        """Each group's parameters. The plain model has one parameter for a quantised weight, where we have two."""
        groups: list[list[ShardedParam]] = [[] for _ in self.param_groups]
        for index, param in self._members():
            if not (param.name.endswith(SCALES) and param.dtype == torch.uint8):
                groups[index].append(param)
        return groups

    def _members(self) -> Iterator[tuple[int, ShardedParam]]:
        """Each parameter, after the index of its group."""
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                param = sharded_param(parameter)
                if param is None or self.engine.params.get(param.name) is not param:
                    raise EquishardError(
                        f"A parameter of shape {tuple(parameter.shape)} in group {index} is not this sharded model's. "
                        "Take parameters from model.named_parameters() after shard(); shard a module that holds all."
                    )
                yield index, param

    def _fill_in_defaults(self) -> None:
        """Let `cls` complete the groups' settings, on a small stand-in for each group."""
        device, groups = self.engine.context.state.device, self.param_groups
        stand_ins = [
            settings_of(g) | {"params": [torch.zeros(1, 1, requires_grad=True, device=device)]} for g in groups
        ]
        try:
            trial = self.cls(stand_ins, **self.settings)
        except (TypeError, AttributeError, LookupError, AssertionError) as error:
            raise EquishardError(
                f"{self.cls.__name__}(groups, **settings) failed: {error!r}. backend.optimizer builds the class from a "
                "list of parameter groups and your keyword arguments. Check those, or subclass it to take them."
            ) from error
        self.defaults.update(trial.defaults)
        for group, completed in zip(groups, trial.param_groups, strict=False):
            group.update(settings_of(completed))

    def _add_updates(self, members: dict[ShardedParam, int]) -> None:
        groups = self.param_groups
        if self.cls in ELEMENT_WISE:
            self.updates += element_wise_updates(self.cls, groups, members, self.settings, self.engine.buckets)
        elif members:
            self.owners.add(groups, members, self.defaults)
            self.updates = list(self.owners.updates)
        self.update_of = {param: update for update in self.updates for param in update.members}

    def _prepare(self, operation: str) -> tuple[Tensor, Tensor]:
        """Complete the gradients. Returns the factor that unscales and clips them, and whether they are finite."""
        engine = self.engine
        if engine.retired:
            raise EquishardError(
                "The model's modules were changed inside gathered(), so it was sharded anew. Make a new optimizer."
            )
        self.module_hooks.recover()
        self._judge()
        buckets = engine.finish_gradients(operation)
        self.adopt_unfrozen()
        engine.absorb_edits()
        norm = self._norm(buckets) * engine.gradient_factor
        self.grad_norm = norm if any(b.dtype == torch.float64 for b in buckets) else norm.float()
        factor = torch.full_like(norm, engine.gradient_factor)
        if self.max_grad_norm is not None:
            factor = factor * (self.max_grad_norm / (norm + 1e-6)).clamp(max=1.0)
        return factor, norm.isfinite()

    @torch.no_grad()
    def _call_method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        """Returns the result on the ranks that own tensors, and None on the others."""
        grad_norm = self.grad_norm
        factor, _ = self._prepare(f"optimizer.{name}()")
        self.grad_norm = grad_norm
        call = operator.methodcaller(name, *args, **kwargs)
        result, cleared = self.owners.run(self.param_groups, factor, call, is_step=False)
        if any(self.engine.world.all.exchange(cleared)):
            self.zero_grad()
        return result

    def _norm(self, buckets: list[Bucket]) -> Tensor:
        """Each element counts on the one rank that owns it."""
        world, squares = self.engine.world, []
        for bucket in buckets:
            params = [param for param in bucket.params if param.used and param in self.update_of]
            if params and (square := bucket.gradients.owned_square(params)) is not None:
                squares.append(to_device(square, world.device))
            bucket.context.state.evict(bucket.gradients.reduced)
        total = torch.stack(squares).sum() if squares else torch.zeros((), dtype=torch.float64, device=world.device)
        world.all.all_reduce(total).wait()
        return total.sqrt()

    def _update(self, factor: Tensor, finite: Tensor, arguments: dict[str, Any]) -> None:
        """Bucket by bucket, so that reading the next and sending the last overlap with stepping this one."""
        if self.cls not in ELEMENT_WISE:
            if any(param.used for param in self.update_of):
                step = operator.methodcaller("step", **arguments)
                if self.owners.next_step_couples(self.param_groups, step):
                    self._move_to_first_rank()
                self.owners.run(self.param_groups, factor, step, is_step=True)
            return
        updates = [update for update in cast(list[ShardUpdate], self.updates) if update.used_buckets()]
        sending: dict[Bucket, Any] = {}
        for index, update in enumerate(updates):
            for following in updates[index + 1 : index + 2]:
                following.prefetch()
            for bucket in sending.keys() & update.buckets:
                sending[bucket].wait()
            with labelled("update"):
                needs_cast = update.step(self.param_groups, factor, finite)
            sending |= {bucket: bucket.publish(needs_cast) for bucket in update.used_buckets()}
        for bucket, pending in sending.items():
            bucket.await_on_use(pending)

    def _move_to_first_rank(self) -> None:
        states = gather_state(self.update_of, list(self.update_of), self.engine.world.all)
        members = {param: update.members[param] for param, update in self.update_of.items()}
        settings = [copy.deepcopy(settings_of(group)) for group in self.param_groups]
        self.owners.forget()
        self._add_updates(members)
        for group, own in zip(self.param_groups, settings, strict=True):  # a constructor may reset a count in them
            group.update(own)
        scatter_state(self.updates[0], states)

    def _judge(self) -> None:
        if self._verdict is not None:
            (finite, first), self._verdict = self._verdict, None
            self._skipped = not finite.read()
            scaler = self.engine.scaler
            if first or (self._skipped and not scaler.skips):  # several optimizers judge one backward once
                scaler.record(not self._skipped)


def _check(cls: Any, max_grad_norm: float | None) -> None:
    if not (isinstance(cls, type) and issubclass(cls, optim.Optimizer)):
        raise EquishardError(f"backend.optimizer takes an optimizer class, such as torch.optim.AdamW, not {cls!r}.")
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise EquishardError(
            f"{cls.__name__} needs a closure, to run the model again in the middle of a step. "
            "That is not supported; use an optimizer that steps from the gradients alone."
        )
    if issubclass(cls, optim.SparseAdam):
        raise EquishardError("SparseAdam is not supported: sparse gradients are reduced as dense ones. Use Adam.")
    if max_grad_norm is not None and not 0 < max_grad_norm <= math.inf:
        raise EquishardError(f"max_grad_norm must be positive, or None for no clipping, not {max_grad_norm!r}.")
