"""Notices data ranks that hand `local_batch` different batches, of which it would then drop most rows."""

import threading
import zlib
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from equishard.backends.torch.comm.control import digest
from equishard.backends.torch.comm.world import World
from equishard.backends.torch.utils.streams import LateFlag
from equishard.backends.torch.utils.trees import tensors_in
from equishard.errors import EquishardError

_SAMPLE = 1 << 16  # the most elements of a tensor that are looked at, evenly spread
_FOR_LOCAL_BATCH = (
    "local_batch takes the global batch, and would drop the other ranks' rows. There are two ways to feed data. Either "
    "give every rank the same batch, with the same seed for shuffling and masking and no DistributedSampler. Or keep "
    "the DistributedSampler, over the data ranks, and pass each rank's own batch straight to the model, without "
    "local_batch."
)


class SameBatch:
    """Shapes and host tensors are compared at once. Tensors on the GPU are compared there, and read a call later."""

    def __init__(self, world: World) -> None:
        self.world = world
        self._differed: LateFlag | None = None

    def check(self, batch: Any, why: str = _FOR_LOCAL_BATCH) -> None:
        """Collective. A prefetching thread would race the training loop for the group, and so is not checked."""
        if (
            self.world.data_ranks.size * self.world.pipeline.size == 1
            or threading.current_thread() is not threading.main_thread()
        ):
            return
        tensors = [tensor.detach() for tensor in tensors_in(batch) if tensor.layout is torch.strided]
        notes = self.world.control.meet("local_batch()", checksum(tensors))
        if len(set(notes)) > 1:
            _refuse("this call", why)
        differed, self._differed = self._differed, None
        if differed is not None and differed.read():  # long known, unless the host is a whole batch ahead
            _refuse("the call before this one", why)
        if on_gpu := [tensor for tensor in tensors if tensor.is_cuda and tensor.numel()]:
            self._compare_on_gpu(on_gpu)

    def _compare_on_gpu(self, tensors: list[Tensor]) -> None:
        values = torch.cat([_sample(tensor).to(self.world.device) for tensor in tensors]).long()
        total = (values * torch.arange(1, len(values) + 1, device=values.device)).sum()
        extremes = torch.stack([total, -total])
        self.world.all.uncounted().all_reduce(extremes, dist.ReduceOp.MAX).wait()
        self._differed = LateFlag(extremes.sum() != 0)


def checksum(tensors: list[Tensor]) -> str:
    """Of the shapes, and of the values that are on the host."""
    on_host = [zlib.crc32(_sample(tensor.detach()).numpy().tobytes()) for tensor in tensors if tensor.is_cpu]
    return digest([[(tuple(t.shape), t.dtype, t.is_cpu) for t in tensors], on_host])


def _sample(tensor: Tensor) -> Tensor:
    """As bytes."""
    flat = tensor.flatten()
    return flat[:: len(flat) // _SAMPLE + 1].clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _refuse(when: str, why: str) -> NoReturn:
    raise EquishardError(f"The ranks passed different batches in {when}, but {why}")
