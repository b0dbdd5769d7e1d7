"""Tensor parallelism for an attention module that reads its sizes from its input, or from unknown attributes.

It keeps all its heads. A column layer writes this rank's into zeros, attention runs on those alone, and the row layer
reads them. So the weights and the products are divided, and the module's own code sees the shapes that it expects.
"""

import enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from equishard.layout import Heads

_NAMES = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


class HeadLayout(enum.Enum):
    """What the code of a user's attention gets. Each is right for more code than the one before, and divides less."""

    GUESSED = "this rank's heads, unless its layers suggest that it needs the full width"
    AMONG_ZEROS = "this rank's heads, and zeros for the others"
    JOINED = "the true values of all heads"


class OwnHeads(TorchFunctionMode):
    """Inside, torch's attention skips the other ranks' heads. `heads` are each rank's."""

    def __init__(self, heads: list[Heads], rank: int) -> None:
        super().__init__()
        self.own = heads[rank]
        self.count = heads[-1].query.stop

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention:
            return func(*args, **kwargs)
        given = dict(zip(_NAMES, args, strict=False)) | kwargs
        if given["query"].ndim != 4 or given["query"].shape[1] != self.count:
            return func(*args, **kwargs)
        given |= {name: self._own(given[name]) for name in _NAMES[:4] if given.get(name) is not None}
        run = self.own.query
        return F.pad(func(**given), (0, 0, 0, 0, run.start, self.count - run.stop))

    def _own(self, x: Tensor) -> Tensor:
        if x.ndim < 3 or x.shape[-3] == 1:
            return x
        if x.shape[-3] == self.count:
            return x.narrow(-3, self.own.query.start, len(self.own.query))
        return torch.stack([x.select(-3, self.own.key_value[head]) for head in self.own.expand], -3)
