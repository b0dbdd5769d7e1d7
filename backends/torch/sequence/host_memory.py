"""Whether the chunks of a forward fit in host memory, decided before it runs."""

import functools
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
from torch import Tensor

from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.sequence.batch import Batch
from equishard.errors import EquishardError
from equishard.plan import FPDT

_SHARE = 0.85  # of the free memory; the rest is for data loading, checkpoints and the system
_WHILE_SWEEPING = 9  # hidden states: one block's q, k, v, output and its gradient, and dk and dv in fp32
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For cgroups of version 2 and 1, by controller: the files of the limit and the usage, and the statistics' prefix."""


def available(root: Path = Path("/")) -> int:
    """Free bytes of this machine, or fewer if this process's cgroup has a limit, or any above it, as under SLURM."""
    free = psutil.virtual_memory().available
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        for controller in _CGROUP_FILES.keys() & controllers.split(","):
            own = Path(path.lstrip("/"))
            folders = (root / "sys/fs/cgroup" / controller / group for group in (own, *own.parents))
            free = min(free, *(_free_in(folder, *_CGROUP_FILES[controller]) for folder in folders))
    return int(free)


def _free_in(cgroup: Path, limit: str, usage: str, prefix: str) -> float:
    """Cached files count as free, since the kernel drops them first."""
    if not (cgroup / limit).exists() or (most := (cgroup / limit).read_text().strip()) == "max":
        return math.inf
    statistics = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    cache = sum(int(statistics.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
    return int(most) - int((cgroup / usage).read_text()) + cache


class HostMemory:
    """`attention` has, for each layer and each attention in it: its heads, KV heads, key width and value width.

    Attributes:
        promised: gives the bytes of host memory that this rank will take later, for its optimizer's state.
    """

    def __init__(
        self, settings: FPDT, hidden_size: int, attention: Sequence[Sequence[Sequence[int]]], machine_ranks: int
    ) -> None:
        self.settings = settings
        self.hidden_size = hidden_size
        self.attention = attention
        self.machine_ranks = machine_ranks
        self.promised: Callable[[], int] = lambda: 0

    @functools.cached_property
    def room(self) -> int:
        """This rank's share. It is read once: memory pinned in one step is reused by the next, but counts as taken."""
        share = int(_SHARE * available()) // self.machine_ranks
        return max(share - self.promised(), 0) + self.settings.device_budget

    def must_recompute(self, batch: Batch, itemsize: int, peers: Group) -> bool:
        """Collective over the ranks that share the rows, and over `peers`, which must all run the same passes."""
        if not self.settings.offload:
            return bool(self.settings.recompute)
        world, schedule = batch.world, batch.schedule

        def stored(tokens: int, width: int) -> int:
            size = batch.rows * tokens * width * itemsize
            return len(schedule) * (1 << (size - 1).bit_length() if world.device.type == "cuda" else size)  # as pinned

        chunk, ranks = len(schedule.span(0)), world.model.size
        hidden = stored(schedule.width(0) // schedule.multiple, self.hidden_size)
        keys, outputs = [0], [0]
        for layer in self.attention:
            keys.append(sum(stored(chunk, -(-kv // ranks) * width) for _, kv, *widths in layer for width in widths))
            outputs.append(sum(stored(chunk, -(-heads // ranks) * width) for heads, *_, width in layer))
        always = (len(self.attention) + 2) * hidden + 3 * max(keys)  # one layer's dK and dV, in 16 bits and in fp32
        least, most = always + max(keys) + max(outputs), always + sum(keys) + sum(outputs)
        room = min(world.model.exchange(self.room))
        recompute = any(peers.exchange(most > room)) if self.settings.recompute is None else self.settings.recompute
        _require(least if recompute else most, room, recompute, f"{batch.rows} × {batch.tokens:,} tokens")
        return recompute

    def must_sweep_again(self, hidden: Tensor, blocks: int, room: int) -> bool:
        """The same for any model. `hidden` is this rank's input to one of its `blocks`; attention is as wide."""
        if not self.settings.offload:
            return bool(self.settings.recompute)
        least = (blocks + _WHILE_SWEEPING) * hidden.nbytes
        most = least + blocks * hidden.nbytes
        recompute = most > room if self.settings.recompute is None else self.settings.recompute
        _require(least if recompute else most, room, recompute, f"Hidden states of the shape {list(hidden.shape)}")
        return recompute


def _require(needed: int, room: int, recompute: bool, what: str) -> None:
    if needed > room:
        remedy = "" if recompute else "set FPDT(recompute=True), "
        raise EquishardError(
            f"{what} need {needed / 2**30:.1f} GiB of host memory on each rank for FPDT's chunks, and "
            f"{room / 2**30:.1f} GiB is free. Shorten the batch, {remedy}spread the sequence over more machines, or "
            "keep some chunks on the device with FPDT(device_budget=...)."
        )
