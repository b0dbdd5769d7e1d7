"""Whether the chunks of a forward fit in host memory, decided before it runs."""

import functools
from collections.abc import Sequence
from pathlib import Path

import psutil

from equishard.backends.torch.comm.launch import find_launch
from equishard.backends.torch.sequence.batch import Batch
from equishard.errors import EquishardError
from equishard.plan import FPDT

_SHARE = 0.85  # of the free memory; the rest is for data loading, checkpoints and the system
_CGROUPS = (("memory.max", "memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"))


def available() -> int:
    """Free bytes of this machine, or of this container if it has a limit."""
    free, root = psutil.virtual_memory().available, Path("/sys/fs/cgroup")
    for limit, usage in _CGROUPS:
        try:
            stat = dict(line.split() for line in (root / limit).with_name("memory.stat").read_text().splitlines())
            cache = int(stat.get("inactive_file", 0)) + int(stat.get("active_file", 0))
            free = min(free, int((root / limit).read_text()) - int((root / usage).read_text()) + cache)
        except (OSError, ValueError):  # no such controller, or its limit is "max"
            continue
    return free


class HostMemory:
    """`attention` has, for each layer and each attention in it: its heads, KV heads, key width and value width."""

    def __init__(self, settings: FPDT, hidden_size: int, attention: Sequence[Sequence[Sequence[int]]]) -> None:
        self.settings, self.hidden_size, self.attention = settings, hidden_size, attention

    @functools.cached_property
    def room(self) -> int:
        """This rank's share. It is read once: memory pinned in one step is reused by the next, but counts as taken."""
        launch = find_launch()
        return int(_SHARE * available()) // (launch.local_ranks if launch else 1) + self.settings.device_budget

    def must_recompute(self, batch: Batch, itemsize: int) -> bool:
        """Collective over the ranks that share the rows, which must all run the same passes."""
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
        always = (len(self.attention) + 2) * hidden + 2 * max(keys)  # and one layer's gradients of keys, in fp32
        least, most = always + max(keys) + max(outputs), always + sum(keys) + sum(outputs)
        room = min(world.model.exchange(self.room))
        recompute = most > room if self.settings.recompute is None else self.settings.recompute
        if (needed := least if recompute else most) > room:
            remedy = "" if recompute else "set FPDT(recompute=True), "
            raise EquishardError(
                f"{batch.rows} × {batch.tokens:,} tokens need {needed / 2**30:.1f} GiB of host memory on each rank for "
                f"FPDT's chunks, and {room / 2**30:.1f} GiB is free. Shorten the batch, {remedy}spread the sequence "
                "over more machines, or keep some chunks on the device with FPDT(device_budget=...)."
            )
        return recompute
