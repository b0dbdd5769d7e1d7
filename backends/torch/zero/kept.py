"""In fp16, a tensor that a forward keeps, as in a list, needs the loss scale on its gradient from outside."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import tensors_in

_WATCHED = 2  # forwards in a row that keep nothing, after which the same mode is no longer watched


class KeptTensors:
    """Finds them by watching every operation of a forward."""

    def __init__(self) -> None:
        self._clean = {False: 0, True: 0}
        self._made: list[weakref.ref[Tensor]] | None = None

    @contextlib.contextmanager
    def watching(self, training: bool) -> Iterator[None]:
        if self._clean[training] >= _WATCHED or not torch.is_grad_enabled():
            yield
            return
        self._made = []
        with _Noting(self._made):
            yield

    def scale(self, training: bool, results: Any, factor: Callable[[Tensor], Tensor]) -> None:
        """After the forward. Later uses of what it has kept, other than `results`, pass their gradient to `factor`."""
        made, self._made = self._made, None
        if made is None:
            return
        known = set(map(id, tensors_in(results)))
        kept = {id(one()): one for one in made if id(one()) not in known and torch_compat.is_held_by_python(one)}
        self._clean[training] = 0 if kept else self._clean[training] + 1
        for tensor in (one() for one in kept.values()):
            if tensor is not None and not torch_compat.base_of(tensor).is_leaf:
                with torch_compat.keeping_version(tensor):
                    _InPlace.apply(tensor, factor)


class _Noting(TorchFunctionMode):
    def __init__(self, made: list[weakref.ref[Tensor]]) -> None:
        super().__init__()
        self.made = made

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.made += [weakref.ref(tensor) for tensor in tensors_in(result) if tensor.requires_grad]
        return result


class _InPlace(torch.autograd.Function):
    """It changes no value. The forward's own uses of the tensor keep their way around it."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, factor: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.mark_dirty(tensor)
        ctx.set_materialize_grads(False)
        ctx.factor = factor
        return tensor

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None]:
        return None if grad is None else ctx.factor(grad), None
