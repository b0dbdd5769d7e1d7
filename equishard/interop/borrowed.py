"""A tensor on a JAX array's memory, which moves to a copy before torch writes to it. JAX's arrays must never change."""

import copy
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_WRITING_METHODS = frozenset(
    f"__{name}__"
    for name in """setitem set iadd isub imul idiv itruediv ifloordiv imod ipow iand ior ixor ilshift
    irshift""".split()  # noqa: SIM905
)
_WRITING_FUNCTIONS = frozenset({"batch_norm", "instance_norm", "embedding", "embedding_bag"})
"""They can update an argument, such as a running mean, without saying so in their name."""


class BorrowedTensor(Tensor):
    """Results that view its memory are borrowed too. All other results are plain tensors."""

    views: "weakref.WeakValueDictionary[int, BorrowedTensor]"

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not all(issubclass(cls, other) for other in types):
            return NotImplemented  # the other subclass goes first
        with torch._C.DisableTorchFunctionSubclass():
            for tensor in _borrowed(_written(function, args, kwargs)):
                _move_to_a_copy(tensor)
            result = function(*args, **kwargs)
            for source in _borrowed((args, kwargs)):
                for made in result if isinstance(result, list | tuple) else [result]:
                    if type(made) is Tensor and made.layout == torch.strided and _address(made) == _address(source):
                        _join(made, source.views)
        if isinstance(result, np.ndarray):
            result.flags.writeable = False
        return result

    def _plain(self) -> Tensor:
        with torch._C.DisableTorchFunctionSubclass():
            return self.detach()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._plain().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._plain(), memo)

    def __format__(self, spec: str) -> str:
        return format(self._plain(), spec)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._plain())


def borrow(tensor: Tensor) -> Tensor:
    """Guard a new tensor that shares its memory with JAX."""
    _join(tensor, weakref.WeakValueDictionary())
    return tensor


def _join(tensor: Any, views: "weakref.WeakValueDictionary[int, BorrowedTensor]") -> None:
    tensor.__class__, tensor.views, views[id(tensor)] = BorrowedTensor, views, tensor


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _borrowed(values: Any) -> Iterator[BorrowedTensor]:
    if isinstance(values, BorrowedTensor):
        yield values
    elif isinstance(values, list | tuple | dict):
        for value in values.values() if isinstance(values, dict) else values:
            yield from _borrowed(value)


def _written(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """The arguments that this call may write to. torch's convention is a trailing underscore, or `out` or `inplace`."""
    name = getattr(function, "__name__", "").partition(".")[0]
    if name in _WRITING_FUNCTIONS or (getattr(function, "__module__", None) or "").startswith("torch.distributed"):
        return args, kwargs
    if name in _WRITING_METHODS or (name.endswith("_") and not name.endswith("__")) or kwargs.get("inplace"):
        return args[0] if args else kwargs
    return kwargs.get("out")


def _move_to_a_copy(tensor: BorrowedTensor) -> None:
    """Give `tensor` and all its views one new storage, so that they still see each other's changes."""
    storage = tensor.untyped_storage().clone()
    for view in list(tensor.views.values()):
        with torch.inference_mode(view.is_inference()):
            view.data = view.new_empty(0).set_(storage, view.storage_offset(), view.shape, view.stride())
        del view.views
        view.__class__ = Tensor  # type: ignore[assignment]
