"""What a parameter is while its unit is not running: usable where that is right, and an error where it is not."""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from equishard.backends.torch.checks import autograd_grad
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.errors import EquishardError

_MEMORY = frozenset(("data_ptr", "is_contiguous", "storage_offset", "stride", "untyped_storage"))
_LIKE = frozenset(("empty_like", "zeros_like", "ones_like", "full_like"))
_SHAPE = _LIKE | {"size", "numel", "nelement", "__len__"}
_METADATA = frozenset(
    """__len__ __hash__ __dir__ dim element_size get_device is_complex is_floating_point is_shared is_inference
    ndimension nelement numel register_hook register_post_accumulate_grad_hook requires_grad_ size
    new_empty new_full new_ones new_tensor new_zeros""".split()  # noqa: SIM905
).union(_MEMORY, _LIKE)
_VALUES = ("data", "T", "mT", "H", "mH", "real", "imag")


def reads_no_values(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return func.__self__.__name__ not in _VALUES if name in ("__get__", "__set__") else name in _METADATA


def _reads_shape(func: Any) -> bool:
    name = getattr(func, "__name__", "")
    return name in _SHAPE or (name == "__get__" and func.__self__.__name__ in ("shape", "nbytes"))


def _param(parameter: Tensor) -> ShardedParam:
    param = sharded_param(parameter)
    assert param is not None
    return param


def _edit_refusal(param: ShardedParam) -> str:
    return f"{param.name} is sharded, so this edit would be lost. Make it inside `with backend.gathered(model):`."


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

    @property
    def data(self) -> Tensor:
        data = self.detach()
        _param(self).touched = True
        return data

    @data.setter
    def data(self, value: Tensor) -> None:
        param = _param(self)
        if not value.is_set_to(param.view):  # as it is after `p.data += x`
            raise EquishardError(_edit_refusal(param))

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
        if reads_no_values(func) and func.__name__ not in _MEMORY:
            with torch_compat.unguarded():
                return func(*args, **(kwargs or {}))
        for tensor in tensors_in((args, kwargs)):
            if isinstance(tensor, cls):
                _param(tensor).bucket.restore()
        return func(*args, **(kwargs or {}))


class GuardedParameter(ResidentParameter):
    """Not whole on this rank, or in need of the loss scale. A use of its values gets a whole, differentiable copy."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.autograd.backward and any(isinstance(t, cls) for t in kwargs.get("inputs") or ()):
            edges = [torch_compat.gradient_edge(t) if isinstance(t, cls) else t for t in kwargs["inputs"]]
            return func(*args, **(kwargs | {"inputs": edges}))
        with torch_compat.unguarded():
            if _reads_shape(func) and isinstance(args[0], cls):  # the shape that its values have
                return func(args[0].new_empty(()).expand(_param(args[0]).shape), *args[1:], **(kwargs or {}))
            if reads_no_values(func):
                return func(*args, **(kwargs or {}))
            if func is torch.autograd.grad:
                autograd_grad.refuse(_param(next(t for t in tensors_in((args, kwargs)) if isinstance(t, cls))).name)
            copies: list[tuple[Tensor, str]] = []

            def borrow(tensor: Tensor) -> Tensor:
                if not isinstance(tensor, GuardedParameter):
                    return tensor
                copies.append((_param(tensor).borrow(), _edit_refusal(_param(tensor))))
                return copies[-1][0]

            args, kwargs = map_tensors(borrow, (args, kwargs or {}))
        return _without_edits(func, args, kwargs, copies)

    def __repr__(self) -> str:  # type: ignore[override]
        param = _param(self)
        return f"Parameter {param.name} of shape {param.shape} and {param.dtype}, managed by equishard"


class ReadOnly(Tensor):
    """A view of a copy. Writing to it would not reach the original, and so raises its `refusal`."""

    refusal: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.unguarded():
            copies: list[Any] = [
                (tensor, tensor.refusal) for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)
            ]
            args, kwargs = map_tensors(
                lambda t: t.as_subclass(Tensor) if isinstance(t, cls) else t, (args, kwargs or {})
            )
        return _without_edits(func, args, kwargs, copies)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def read_only(results: Any, copy: Tensor, refusal: str) -> Any:
    """`results`, in which the views of `copy` refuse edits."""

    def protect(tensor: Tensor) -> Tensor:
        if tensor.requires_grad or torch_compat.storage_of(tensor) is not torch_compat.storage_of(copy):
            return tensor
        view = tensor.as_subclass(ReadOnly)
        view.refusal = refusal
        return view

    with torch_compat.unguarded():
        return map_tensors(protect, results)


def _without_edits(func: Any, args: Any, kwargs: Any, copies: list[tuple[Tensor, str]]) -> Any:
    before = torch_compat.versions(copy for copy, _ in copies)
    result = func(*args, **kwargs)
    for (copy, refusal), version in zip(copies, before, strict=True):
        if torch_compat.version(copy) != version:
            raise EquishardError(refusal)
        result = read_only(result, copy, refusal)
    return result
