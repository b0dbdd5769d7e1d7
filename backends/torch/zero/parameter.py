"""One parameter under ZeRO.

The user's `nn.Parameter` keeps its identity, name and (tensor-local) shape. Its values are in these places:

    view       its window on the bucket's whole buffer, in the compute dtype. At stage 3 the buffer has no memory
               between uses, and the parameter then shows one NaN.
    shard      this rank's run of the elements, in the compute dtype. Below stage 3 it is part of the whole buffer.
    master     the same run in at least fp32, which the optimizer updates. In fp32 it is the shard itself.
    pending    its window on a whole gradient buffer: this rank's sum so far, not yet reduced.
    gradient   this rank's run of the reduced gradient.

While its unit runs, it is a plain `nn.Parameter`. At rest it has one of the classes in `guards.py`.
"""

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from equishard.backends.torch.utils import torch_compat
from equishard.layout import Box, Part, Placement, parts

if TYPE_CHECKING:
    from equishard.backends.torch.zero.bucket import Bucket

_ATTRIBUTE = "_equishard_param"


def sharded_param(parameter: Tensor) -> "ShardedParam | None":
    return vars(parameter).get(_ATTRIBUTE)


class ShardedParam:
    """`names` lists the parameter's tied names; `shape` is its whole shape."""

    bucket: "Bucket"
    offset: int  # in the bucket's whole buffer
    view: Tensor
    run: range  # the elements of the local tensor that this rank keeps
    parts: list[Part]  # the same, as boxes
    borrow: Callable[[], Tensor]  # a differentiable copy of the parameter at rest

    def __init__(
        self, names: list[str], parameter: nn.Parameter, dtype: torch.dtype, placement: Placement | None, rank: int
    ) -> None:
        self.names, self.name, self.parameter, self.dtype = names, names[0], parameter, dtype
        self.shape, self.placement, self.tensor_rank = tuple(parameter.shape), placement, rank
        self.local_shape = placement.local_shape(self.shape, rank) if placement else self.shape
        self.size = math.prod(self.local_shape)
        self.used = False  # in plain torch, `.grad` would not be None
        self.holds = False  # a gradient buffer may hold something of it
        self.written = False  # its window on the pending buffer is filled
        self.touched = False  # `.data` was handed out, so it may have been edited unseen
        self.version = 0
        self.idle_class: type = nn.Parameter

    def join(self, bucket: "Bucket", offset: int) -> None:
        self.bucket, self.offset = bucket, offset
        start, stop = (min(max(edge - offset, 0), self.size) for edge in (bucket.span.start, bucket.span.stop))
        self.run = range(start, stop)
        self.parts = parts(self.shape, self.placement, self.tensor_rank, self.run)
        self.view = self.window(bucket.whole)
        if self.parameter.is_meta:
            stand_in = nn.Parameter(self.view.new_empty(0), self.parameter.requires_grad)
            torch.utils.swap_tensors(self.parameter, stand_in)
        self.parameter.grad = None
        self._nothing = self.view.new_full((), math.nan if self.dtype.is_floating_point else 0).expand(self.local_shape)
        vars(self.parameter)[_ATTRIBUTE] = self

    def window(self, whole: Tensor) -> Tensor:
        """This parameter in a buffer laid out like the bucket's whole one."""
        return whole[self.offset : self.offset + self.size].view(self.local_shape)

    def piece(self, shard: Tensor) -> Tensor:
        """This rank's run, flat, in a buffer laid out like the bucket's shard."""
        start = self.offset + self.run.start - self.bucket.span.start if self.run else 0
        return shard[start : start + len(self.run)]

    def boxes(self, piece: Tensor, owned: bool = False) -> Iterator[tuple[Box, Tensor]]:
        """Each box of the whole tensor in a flat `piece`, with a view of it. One rank alone has a box as `owned`."""
        strides = [math.prod(self.local_shape[dim + 1 :]) for dim in range(len(self.shape))]
        for part in self.parts:
            if not owned or (part.first and self.bucket.first_copy):
                start = sum(map(math.prod, zip(part.local.offset, strides, strict=True))) - self.run.start
                yield part.box, piece.as_strided(part.local.shape, strides, int(piece.storage_offset()) + start)

    def unshard(self, data: Tensor | None = None) -> None:
        self.parameter.__class__ = nn.Parameter
        self.parameter.data = self.view if data is None else data

    def reshard(self) -> None:
        self.unshard(self.view if self.bucket.resident else self._nothing)
        self.parameter.__class__ = self.idle_class

    def updated(self) -> None:
        """The values changed behind autograd's back: let it refuse a graph that saved the old ones."""
        torch.autograd.graph.increment_version(self.parameter)
        self.version, self.touched = torch_compat.version(self.parameter), False
