"""One parameter under ZeRO.

The user's `nn.Parameter` keeps its identity and its name. Its values are in these places:

    view       its window on the bucket's whole buffer, in the compute dtype. At stage 3 the buffer has no memory
               between uses, and the parameter then shows one NaN.
    shard      this rank's run of the elements, in the compute dtype. Below stage 3 it is part of the whole buffer.
    master     the same run in at least fp32, which the optimizer updates. In fp32 it is the shard itself.
    pending    its window on a whole gradient buffer: this rank's sum so far, not yet reduced.
    gradient   this rank's run of the reduced gradient.

In a pipeline, every rank knows every parameter. One that only other stages hold has no elements here, and shows NaN.

While its unit runs, it is a plain `nn.Parameter`. Otherwise it has one of the classes in `guards.py`.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from equishard.backends.torch.parts.edges import UNDER_ZERO
from equishard.layout import Box, Part, Placement, parts

if TYPE_CHECKING:
    from equishard.backends.torch.zero.bucket import Bucket, Replication


def sharded_param(parameter: Tensor) -> "ShardedParam | None":
    return vars(parameter).get(UNDER_ZERO)


def whole_shape(parameter: Tensor) -> tuple[int, ...]:
    """While its unit runs, a parameter that tensor or expert ranks divide has the shape of this rank's slice."""
    param = sharded_param(parameter)
    return parameter.shape if param is None else param.shape


class ShardedParam:
    """`names` lists the parameter's tied names; `shape` is its whole shape.

    Args:
        placement, rank: its tensor-parallel split, and this rank's number in it.
        experts: the indices of its first dimension that this rank holds. None for all of them.
        routed: True if its gradient comes from the tokens of a whole expert group.
    """

    bucket: "Bucket"
    offset: int  # in the bucket's whole buffer
    view: Tensor
    run: range  # the elements of the local tensor that this rank keeps
    start: int  # of that run in the bucket's shard
    parts: list[Part]  # the same, as boxes
    borrow: Callable[[], Tensor]  # a differentiable copy of the whole parameter, for code outside its unit
    write: Callable[[Tensor], None]  # gives it new whole values; every rank calls it
    access: Any  # the `GradientAccess` behind its `.grad`

    def __init__(
        self,
        names: list[str],
        parameter: nn.Parameter,
        dtype: torch.dtype,
        placement: Placement | None,
        rank: int,
        experts: range | None = None,
        routed: bool = False,
    ) -> None:
        self.names, self.name, self.parameter, self.dtype = names, names[0], parameter, dtype
        self.shape, self.placement, self.tensor_rank = tuple(parameter.shape), placement, rank
        self.experts, self.routed, self.sliced = experts, routed, placement is not None or experts is not None
        self._own_shape = self.shape if experts is None else (len(experts), *self.shape[1:])
        self.local_shape = placement.local_shape(self._own_shape, rank) if placement else self._own_shape
        self.size = math.prod(self.local_shape)  # 0 if it is not `held`
        self.held = True  # False if only other stages of a pipeline hold it
        self.holders = frozenset([0])  # the pipeline ranks that hold it
        self.spread = self.sliced  # True if a gather of its bucket does not make it whole on every rank
        self.trainable = parameter.requires_grad  # True if it has a master and gradients, even while it is frozen
        self.replication: Replication | None = None  # None for the mesh's own shard and replica groups
        self.used = False  # True if `.grad` would not be None in plain torch
        self.holds = False  # True if a gradient buffer may hold something of it
        self.written = False  # True if its window on the pending buffer is filled
        self.touched = False  # True if `.data` was handed out, so that it may have been edited unseen
        self.version = 0
        self.aliases = weakref.WeakValueDictionary[int, Tensor]()  # by id: what `.data` and `detach()` handed out
        self.copies: weakref.WeakSet[Any] = weakref.WeakSet()  # the whole copies that stand for its memory
        self.idle_class: type = nn.Parameter
        self.evicted_class: type = nn.Parameter
        self._data: Tensor | None = None

    def place(self, holders: frozenset[int], rank: int) -> None:
        """Give it to the pipeline ranks `holders`, before it joins a bucket. This one is pipeline rank `rank`."""
        self.holders, self.held, self.spread = holders, rank in holders, True
        self.size *= self.held

    def join(self, bucket: "Bucket", offset: int) -> None:
        self.bucket, self.offset = bucket, offset
        start, stop = (min(max(edge - offset, 0), self.size) for edge in (bucket.span.start, bucket.span.stop))
        self.run = range(start, stop)
        self.parts = parts(self._own_shape, self.placement, self.tensor_rank, self.run)
        if self.experts is not None:
            self.parts = [part.shifted(self.experts.start) for part in self.parts]
        self._strides = [math.prod(self.local_shape[dim + 1 :]) for dim in range(len(self.shape))]
        self.start = offset + start - bucket.span.start if self.run else 0
        nothing = bucket.whole.new_full((), math.nan if self.dtype.is_floating_point else 0)
        self._nothing = nothing.expand(self.local_shape)
        self.view = self.window(bucket.whole) if self.held else self._nothing
        if self.parameter.is_meta:
            stand_in = nn.Parameter(self.view.new_empty(0), self.parameter.requires_grad)
            torch.utils.swap_tensors(self.parameter, stand_in)
        self.parameter.__class__ = nn.Parameter
        self.parameter.grad = None
        vars(self.parameter)[UNDER_ZERO] = self

    def window(self, whole: Tensor) -> Tensor:
        """This parameter in a buffer laid out like the bucket's whole one."""
        return whole.as_strided(self.local_shape, self._strides, self.offset)

    def piece(self, shard: Tensor) -> Tensor:
        """This rank's run, flat, in a buffer laid out like the bucket's shard."""
        return shard[self.start : self.start + len(self.run)]

    def boxes(self, piece: Tensor, owned: bool = False) -> Iterator[tuple[Box, Tensor]]:
        """Each box of the whole tensor in a flat `piece`, with a view of it. One rank alone has a box as `owned`."""
        strides = self._strides
        for part in self.parts:
            if not owned or (part.first and self.bucket.first_copy):
                start = sum(map(math.prod, zip(part.local.offset, strides, strict=True))) - self.run.start
                yield part.box, piece.as_strided(part.local.shape, strides, int(piece.storage_offset()) + start)

    def unshard(self, data: Tensor | None = None) -> None:
        """Make it a plain parameter with these values, by default its view."""
        self.parameter.__class__ = nn.Parameter
        data = self.view if data is None else data
        if data is not self._data:
            self.parameter.data = self._data = data

    def reshard(self) -> None:
        data = self.view if self.bucket.resident else self._nothing
        if data is not self._data:
            self.unshard(data)
        self.parameter.__class__ = self.idle_class

    def hide(self) -> None:
        """For a resident parameter whose buffer is about to be freed."""
        self.unshard(self._nothing)
        self.parameter.__class__ = self.evicted_class

    def take_new_data(self) -> bool:
        """If a forward has assigned to `.data`, copy that into the view. Returns whether it had."""
        assigned = self.parameter.data_ptr() != self.view.data_ptr()
        if assigned:
            self.view.copy_(self.parameter.detach())
            self.parameter.data = self.view
        return assigned

    def forget_data(self) -> None:
        """Call after the user has had the plain parameter, and so may have assigned to its `.data`."""
        self._data = None

    def detach(self) -> None:
        """Leave the parameter, with the values that it shows, as if it had never been sharded."""
        self.parameter.__class__ = nn.Parameter
        del vars(self.parameter)[UNDER_ZERO]
