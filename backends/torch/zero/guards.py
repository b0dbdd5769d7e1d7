"""What a parameter is while its unit is not running: usable where that is right, and an error where it is not."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import autograd_grad
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.copies import CopyView, WeightCopy, call_on_copies
from equishard.backends.torch.zero.metadata import MEMORY, reads_no_values, reads_shape
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.errors import EquishardError


def _param(parameter: Tensor) -> ShardedParam:
    param = sharded_param(parameter)
    assert param is not None
    return param


class ResidentParameter(nn.Parameter):
    """Whole and resident. Only its gradient is elsewhere."""

    @property
    def grad(self) -> Tensor | None:
        param = _param(self)
        return param.access.handle(param) if param.used else None

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        param = _param(self)
        if value is None:
            param.bucket.gradients.clear([param])
        elif getattr(value, "param", None) is not param:  # as it is after `p.grad *= x`
            param.access.assign(param, value.clone())

    def detach(self) -> Tensor:
        alias = super().detach()
        _param(self).aliases[id(alias)] = alias
        return alias

    @property
    def data(self) -> Tensor:
        data = self.detach()
        _param(self).touched = True
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        """As in plain torch, what was read from `.data` before keeps the earlier values."""
        param = _param(self)
        if self._is_own_memory(value):  # as it is after `p.data += x`
            return
        _check_assignment(param, value)
        value = value.detach().clone()
        for copy in list(param.copies):
            copy.refresh()
        param.copies.clear()
        param.bucket.restore()
        for alias in [alias for alias in param.aliases.values() if type(alias) is Tensor]:
            alias.data = alias.clone()
        param.aliases.clear()
        param.write(value)

    def _is_own_memory(self, value: Tensor) -> bool:
        param = _param(self)
        with torch_compat.unguarded():
            if isinstance(value, CopyView):
                return value.copy in param.copies and value.is_set_to(value.copy.whole)
            return value is self or (value.device == param.view.device and value.is_set_to(param.view))

    def __deepcopy__(self, memo: Any) -> nn.Parameter:
        """A plain, whole parameter."""
        whole = self.detach().clone().to(_param(self).dtype)
        memo[id(self)] = nn.Parameter(whole, self.requires_grad)
        return memo[id(self)]

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise EquishardError("A sharded model cannot be pickled. Use backend.save() or backend.export().")


class EvictedParameter(ResidentParameter):
    """Resident, but freed between its forward and its backward, or still arriving. Any use brings it back."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_no_values(func) and func.__name__ not in MEMORY:
            with torch_compat.unguarded():
                return func(*args, **(kwargs or {}))
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, cls):
                _param(tensor).bucket.restore()
        return func(*args, **(kwargs or {}))


class GuardedParameter(ResidentParameter):
    """Not whole on this rank, or in need of the loss scale. A use of its values gets a whole, differentiable copy.

    An edit of that copy is written back.
    """

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.backward and any(isinstance(t, cls) for t in kwargs.get("inputs") or ()):
            edges = [torch_compat.gradient_edge(t) if isinstance(t, cls) else t for t in kwargs["inputs"]]
            return func(*args, **(kwargs | {"inputs": edges}))
        with torch_compat.unguarded():
            if reads_shape(func) and isinstance(args[0], cls):  # the shape that its values have
                return func(args[0].new_empty(()).expand(_param(args[0]).shape), *args[1:], **(kwargs or {}))
            if reads_no_values(func):
                return func(*args, **(kwargs or {}))
            if func is torch.autograd.grad:
                autograd_grad.refuse(_param(next(t for t in tensors_in((args, kwargs)) if isinstance(t, cls))).name)
            guarded = {id(t): t for t in tensors_in((args, kwargs)) if isinstance(t, GuardedParameter)}
            copies = {key: WeightCopy(_param(tensor), _param(tensor).borrow) for key, tensor in guarded.items()}
            args, kwargs = map_tensors(lambda t: copies[id(t)].whole if id(t) in copies else t, (args, kwargs or {}))
        return call_on_copies(func, args, kwargs, [(guarded[key], copy.whole, copy) for key, copy in copies.items()])

    def __repr__(self) -> str:  # type: ignore[override]
        param = _param(self)
        return f"Parameter {param.name} of shape {param.shape} and {param.dtype}, managed by equishard"


def _check_assignment(param: ShardedParam, value: Tensor) -> None:
    """The parameter takes the values and keeps its own memory, so all else must stay as it is."""
    is_cast = value.dtype != param.dtype and not (param.bucket.context.plan.precision and value.is_floating_point())
    if is_cast or value.device.type != param.view.device.type:
        raise EquishardError(
            f"{param.name} is sharded, and cannot change its device or dtype. Set Plan.precision instead."
        )
    if tuple(value.shape) != param.shape:
        raise EquishardError(
            f"{param.name} is sharded, and cannot change its shape. Do that inside `with backend.gathered(model):`."
        )
    engine_params = param.access.engine.params.values()
    is_alias = any(id(value) in other.aliases for other in engine_params if other is not param)
    is_copy = isinstance(value, CopyView) and any(value.copy in p.copies for p in engine_params if p is not param)
    if is_alias or is_copy or any(value is p.parameter for p in engine_params):
        raise EquishardError(
            f"{param.name} is sharded, and cannot share the memory of another parameter. Tie them before shard(), or "
            "assign a clone."
        )
