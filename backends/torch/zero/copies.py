"""Views of a whole copy of something sharded. A use brings the copy up to date, and an edit reaches the original."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors, tensors_in
from equishard.backends.torch.zero.metadata import reads_no_values
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.errors import EquishardError


class Copy:
    """This kind never changes, and meets an edit with its `refusal`."""

    def __init__(self, whole: Tensor, refusal: str = "") -> None:
        self.whole = whole
        self.refusal = refusal

    def refresh(self) -> None:
        pass

    def take_edit(self) -> None:
        raise EquishardError(self.refusal)

    def link(self, results: Any) -> Any:
        """`results`, in which the views of this copy know it."""

        def linked(tensor: Tensor) -> Tensor:
            if tensor.requires_grad or torch_compat.storage_of(tensor) is not torch_compat.storage_of(self.whole):
                return tensor
            view = tensor.as_subclass(CopyView)
            view.copy = self
            return view

        with torch_compat.unguarded():
            return map_tensors(linked, results)


class WeightCopy(Copy):
    """Stands for a parameter's own memory, as `.data` and the entries of a `state_dict` do in plain torch."""

    def __init__(self, param: ShardedParam, read: Callable[[], Tensor]) -> None:
        super().__init__(read())
        self.param = param
        self._read = read
        self._version = self._current()
        param.copies.add(self)

    def refresh(self) -> None:
        is_idle = type(self.param.parameter) is not nn.Parameter
        if self._is_linked() and is_idle and self._version != self._current():
            with torch.no_grad():
                self.whole.detach().copy_(self._read())
            self._version = self._current()

    def take_edit(self) -> None:
        if self._is_linked():
            self.param.write(self.whole.detach())
            self._version = self._current()

    def _is_linked(self) -> bool:
        """An assignment to `.data` leaves the earlier memory to those who hold it."""
        return self in self.param.copies and sharded_param(self.param.parameter) is self.param

    def _current(self) -> int:
        with torch_compat.unguarded():
            return torch_compat.version(self.param.parameter)


class CopyView(Tensor):
    copy: Copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch_compat.unguarded():
            views = [tensor for tensor in tensors_in((args, kwargs)) if isinstance(tensor, cls)]
            plain = {id(view): view.as_subclass(Tensor) for view in views}
            args, kwargs = map_tensors(lambda tensor: plain.get(id(tensor), tensor), (args, kwargs or {}))
        for view in () if reads_no_values(func) else views:
            view.copy.refresh()
        return call_on_copies(func, args, kwargs, [(view, plain[id(view)], view.copy) for view in views])

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()


def read_only(results: Any, copy: Tensor, refusal: str) -> Any:
    """`results`, in which the views of `copy` refuse edits."""
    return Copy(copy, refusal).link(results)


def call_on_copies(func: Any, args: Any, kwargs: Any, uses: Iterable[tuple[Tensor, Tensor, Copy]]) -> Any:
    """Each of `uses` has what the caller passed, what takes its place among the arguments, and the copy behind that."""
    watched = [(given, used, copy, torch_compat.version(used)) for given, used, copy in uses]
    result = func(*args, **kwargs)
    for given, used, copy, version in watched:
        if torch_compat.version(used) != version:
            copy.take_edit()
            result = given if result is used else result
        result = result if result is given else copy.link(result)
    return result
