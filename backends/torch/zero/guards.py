"""What a parameter is while its unit is not running: usable where that is right, and an error where it is not."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import autograd_grad
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.errors import EquishardError

_METADATA = frozenset(
    """__len__ __hash__ data_ptr dim element_size get_device is_complex is_contiguous is_floating_point is_shared
    is_inference ndimension nelement numel register_hook requires_grad_ size storage_offset stride untyped_storage
    empty_like zeros_like ones_like full_like new_empty new_full new_ones new_tensor new_zeros __dir__""".split()  # noqa: SIM905
)
_VALUES = ("data", "T", "mT", "H", "mH", "real", "imag")


def _reads_no_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ not in _VALUES if name in ("__get__", "__set__") else name in _METADATA


def _param(parameter: Tensor) -> ShardedParam:
    param = sharded_param(parameter)
    assert param is not None
    return param


def _refuse_edit(name: str) -> NoReturn:
    raise EquishardError(
        f"{name} is sharded, so this edit would be lost. Make it inside `with backend.gathered(model):`, "
        "or, if it changes the shape, before shard()."
    )


class ResidentParameter(nn.Parameter):
    """Whole and resident. Only its gradient is elsewhere."""

    @property
    def grad(self) -> Tensor | None:
        param = _param(self)
        if not (param.used or param.holds):
            return None
        stand_in = param.view.new_empty(()).expand(param.local_shape).as_subclass(ShardedGradient)
        stand_in.param = param
        return stand_in

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        param = _param(self)
        if value is not None:
            ShardedGradient.refuse(param)
        param.bucket.gradients.clear(param)

    @property
    def data(self) -> Tensor:
        param = _param(self)
        param.touched = True
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        param = _param(self)
        if not value.is_set_to(param.view):  # as it is after `p.data += x`
            _refuse_edit(param.name)

    def __deepcopy__(self, memo: Any) -> NoReturn:
        raise EquishardError("A sharded model cannot be copied. Copy it before shard(), or use full_state_dict().")

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise EquishardError("A sharded model cannot be pickled. Use backend.save() or backend.export().")


class GuardedParameter(ResidentParameter):
    """Not whole on this rank, or in need of the loss scale. A use of its values gets a differentiable copy."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.backward and any(isinstance(t, cls) for t in kwargs.get("inputs") or ()):
            edges = [torch_compat.gradient_edge(t) if isinstance(t, cls) else t for t in kwargs["inputs"]]
            return func(*args, **(kwargs | {"inputs": edges}))
        with torch_compat.unguarded():
            if _reads_no_values(func):
                return func(*args, **(kwargs or {}))
            if func is torch.autograd.grad:
                autograd_grad.refuse(_param(next(t for t in tensors_in((args, kwargs)) if isinstance(t, cls))).name)
            names: dict[int, str] = {}

            def borrow(tensor: Tensor) -> Tensor:
                if not isinstance(tensor, GuardedParameter):
                    return tensor
                param = _param(tensor)
                copy = param.borrow()
                names[id(copy)] = param.name
                return copy

            args, kwargs = map_tensors(borrow, (args, kwargs or {}))
            return _read_only(func, args, kwargs, lambda tensor: names.get(id(tensor)))

    def __repr__(self) -> str:  # type: ignore[override]
        param = _param(self)
        return f"Parameter {param.name} of shape {param.shape} and {param.dtype}, managed by equishard"


class ReadOnly(Tensor):
    """A view of such a copy. Writing to it would not reach the parameter."""

    of: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.unguarded():
            return _read_only(func, args, kwargs or {}, lambda tensor: getattr(tensor, "of", None))


def _read_only(func: Any, args: Any, kwargs: Any, name_of: Callable[[Tensor], str | None]) -> Any:
    copies = [(t, name, torch_compat.version(t)) for t in tensors_in((args, kwargs)) if (name := name_of(t))]

    def protect(tensor: Tensor) -> Tensor:
        for copy, name, _ in copies:
            if not tensor.requires_grad and not tensor.is_sparse and tensor.untyped_storage() is copy.untyped_storage():
                view = tensor.as_subclass(ReadOnly)
                view.of = name
                return view
        return tensor

    result = func(*args, **kwargs)
    for copy, name, version in copies:
        if torch_compat.version(copy) != version:
            _refuse_edit(name)
    return map_tensors(protect, result)


class ShardedGradient(Tensor):
    """Stands for `.grad`, so that `zero_grad` works and a plain optimizer or clip cannot quietly do nothing."""

    param: ShardedParam

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.unguarded():
            if _reads_no_values(func):
                return func(*args, **(kwargs or {}))
            param = next(t for t in tensors_in((args, kwargs)) if isinstance(t, cls)).param
            if func is not Tensor.zero_:
                cls.refuse(param)
            param.bucket.gradients.clear(param, set_to_none=False)
            return args[0]

    @staticmethod
    def refuse(param: ShardedParam) -> NoReturn:
        raise EquishardError(
            f"The gradient of {param.name} is spread over the ranks. Step and clip with "
            "backend.optimizer(model, cls, max_grad_norm=...), and read it with backend.full_gradients(model)."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"The sharded gradient of {self.param.name}; see backend.full_gradients"
