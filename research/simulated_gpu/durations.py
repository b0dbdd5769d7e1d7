"""How long each piece of work would take, from its counted operations and bytes and the profile's rates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equishard.rates import NODE, AttentionRate, Rates

COMPUTE = ("attention", "products", "memory")
"""The kinds of work for which the device is not waiting."""

_BACKWARD = 2.5  # forwards of attention
_ADAMW_BYTES = 28  # that the update of one parameter reads and writes
_UPDATED_IN_PLACE = {
    "_adamw": ("master", "exp_avg", "exp_avg_sq"),
    "_gradient_kernel": ("logits",),
}
"""The arguments that our Triton kernels both read and write. Any other argument passes through memory once."""
_ATTENTION_KERNELS = {
    "forward_kernel": 1.0,
    "query_gradient_kernel": _BACKWARD * 3 / 7,
    "key_gradient_kernel": _BACKWARD * 4 / 7,
}
"""In forwards. The two kernels of the backward share its time by their three and four matrix products."""


class Duration(NamedTuple):
    """`seconds` on the device of a `kind` of work, and the host's seconds to `launch` it."""

    kind: str
    seconds: float
    launch: float


def bytes_of(tensor: Tensor) -> int:
    """An expanded dimension is read once."""
    if tensor.layout is not torch.strided:
        return 0
    size = tensor.itemsize
    for length, stride in zip(tensor.shape, tensor.stride(), strict=True):
        size *= length if stride else min(length, 1)
    return size


class Durations:
    def __init__(self, rates: Rates) -> None:
        self.rates = rates

    def memory_bound(self, moved: int) -> Duration:
        rates = self.rates
        return Duration("memory", moved / rates.memory.value + rates.kernel.value, rates.launch.value)

    def product(self, flops: int, moved: int, dtype: torch.dtype) -> Duration:
        rates = self.rates
        rate = rates.matmul if dtype.itemsize < 4 else rates.matmul_fp32
        seconds = max(flops / rate.value, moved / rates.memory.value) + rates.kernel.value
        return Duration("products", seconds, rates.launch.value)

    def attention(self, rate: AttentionRate, pairs: float, q: Tensor, v: Tensor, backward: bool) -> Duration:
        """`pairs` of a query and a key, over all rows and heads."""
        return self._attention(rate, pairs * (_BACKWARD if backward else 1), q, v)

    def copy(self, size: int, inward: bool) -> Duration:
        rates = self.rates
        seconds = size / rates.host_link.value + rates.kernel.value
        return Duration("copy to device" if inward else "copy to host", seconds, rates.launch.value)

    def on_host(self, moved: int) -> float:
        """The seconds of one of torch's CPU operators. The host's memory is as fast as AdamW shows it to be."""
        return moved / (_ADAMW_BYTES * self.rates.host_update.value)

    def triton(self, name: str, arguments: dict[str, Any]) -> Duration:
        if name in _ATTENTION_KERNELS and "spans" in arguments:
            return self._attention_kernel(name, arguments)
        twice = _UPDATED_IN_PLACE.get(name, ())
        moved = sum(
            bytes_of(tensor) * (2 if key in twice else 1)
            for key, value in arguments.items()
            for tensor in (value if isinstance(value, tuple) else [value])
            if isinstance(tensor, Tensor)
        )
        return self.memory_bound(moved)._replace(launch=self.rates.slow_launch.value)

    def collective(self, kind: str, size: int, ranks: Sequence[int], own: int) -> Duration:
        """Of a whole tensor of `size` bytes among `ranks`, of which this one is `own`.

        A ring enters and leaves each machine once, so it can use the network cards of all its ranks there. An
        all-to-all sends each part straight to its rank.
        """
        rates = self.rates
        count = len(ranks)
        here = sum(rank // NODE == own // NODE for rank in ranks)
        share = (count - 1) / count
        sent = size * {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share}.get(kind, 1)
        crossing = sent / here if here < count else 0
        if kind == "all_to_all":
            sent = size * share
            crossing = size * (count - here) / count
        seconds = max(sent / rates.within_node.value, crossing / rates.across_nodes.value)
        return Duration(kind, seconds + rates.hop.value * (count - 1).bit_length(), rates.slow_launch.value)

    def _attention_kernel(self, name: str, arguments: dict[str, Any]) -> Duration:
        """The first two numbers of each span count the whole and the cut tiles that a program visits."""
        tiles = int(arguments["spans"][..., :2].sum()) * arguments["heads"]
        forwards = _ATTENTION_KERNELS[name]
        if name == "key_gradient_kernel" and (arguments["dk"] is None or arguments["dv"] is None):
            forwards *= 2 / 4 if arguments["dk"] is None else 3 / 4
        pairs = tiles * arguments["M"] * arguments["N"]
        return self._attention(self.rates.triton, pairs * forwards, arguments["q"], arguments["v"])

    def _attention(self, rate: AttentionRate, pairs: float, q: Tensor, v: Tensor) -> Duration:
        rates = self.rates
        speed = rate.at(max(q.shape[-1], v.shape[-1]))
        if q.itemsize >= 4:
            speed *= rates.matmul_fp32.value / rates.matmul.value
        seconds = 2 * pairs * (q.shape[-1] + v.shape[-1]) / speed + rates.kernel.value
        return Duration("attention", seconds, rates.slow_launch.value)
