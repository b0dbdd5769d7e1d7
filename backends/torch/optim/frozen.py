"""Frozen weights for an optimizer whose groups describe each parameter by its place, as LoRA-FA's do.

Such a class may read a frozen weight, but most are never read, and all together may not fit on its rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from equishard.backends.torch.optim.updates import Groups
from equishard.backends.torch.utils import torch_compat
from equishard.backends.torch.utils.trees import map_tensors
from equishard.backends.torch.zero.bucket import ShardingContext
from equishard.backends.torch.zero.parameter import ShardedParam, sharded_param
from equishard.backends.torch.zero.whole import assemble
from equishard.errors import EquishardError


class FrozenReader:
    """Making one is collective.

    Attributes:
        stand_ins: for each frozen parameter of the groups, a tensor that fetches its values when it is used.
    """

    def __init__(self, groups: Groups, context: ShardingContext) -> None:
        self.world, self.device = context.world, context.state.device
        params = (sharded_param(parameter) for group in groups for parameter in group["params"])
        self._params = [param for param in params if param is not None and not param.trainable]
        self._id = self.world.control.register(self)
        self._last: dict[ShardedParam, Tensor] = {}
        self.stand_ins: dict[ShardedParam, Tensor] = {}
        for param in self._params:
            strides = torch.empty(param.shape, device="meta").stride()
            stand_in = torch_compat.empty_wrapper(_Frozen, param.shape, strides, _precise(param.dtype), self.device)
            stand_in.reader, stand_in.param = self, param
            self.stand_ins[param] = stand_in

    def during(self, function: Callable[[], Any]) -> Any:
        """Every rank calls `function`, and then serves the one that reads."""
        try:
            return function()
        finally:
            self._last = {}
            self.world.control.meet("the end of the optimizer's own code")

    def read(self, param: ShardedParam) -> Tensor:
        if param not in self._last:
            self.world.control.request(self._id, "read", self._params.index(param), f"The read of {param.name}")
        return self._last[param]

    def serve(self, action: str, index: int, asked: bool) -> None:
        param = self._params[index]
        whole = assemble(param, param.piece(param.bucket.master))
        self._last = {param: whole.to(self.device, _precise(param.dtype))} if asked else {}


def _precise(dtype: torch.dtype) -> torch.dtype:
    """As the masters are."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


class _Frozen(Tensor):
    reader: FrozenReader
    param: ShardedParam
    __torch_function__ = torch_compat.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        for tensor in torch_compat.written_by(op, args, kwargs or {}):
            if isinstance(tensor, cls):
                raise EquishardError(
                    f"This optimizer changes {tensor.param.name}, which is frozen. Leave it out of the groups."
                )
        args, kwargs = map_tensors(lambda tensor: tensor.reader.read(tensor.param), (args, kwargs or {}), cls)
        return op(*args, **kwargs)
