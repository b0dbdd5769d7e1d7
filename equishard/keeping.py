"""What each block keeps between its forward and its backward, and where. The backend and the planner choose alike.

    everything    no rerun. Only on the device: a link would take longer than the rerun.
    attention     its input, keys, values and attention's output. The rest runs again in backward.
    input         its input alone. Attention runs again too.

The highest blocks keep the most, since their memory is the first to be free again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from equishard.rates import H200
from equishard.tables import size

SPENDABLE = 0.8
"""The share of a GPU up to which a plan fills it of its own accord."""

_BACKWARD = 2.5  # forwards


class Block(NamedTuple):
    """One block's bytes for all chunks, and the seconds of its forward.

    `attention` is its keys, values and outputs. `everything` is what a kept graph adds; None if it cannot be kept.
    """

    input: int
    attention: int
    everything: int | None
    seconds: float


class Room(NamedTuple):
    """Bytes. `disk_rate` is in bytes/s. Unless the disk `is_offered`, it is the last resort."""

    device: int
    host: float
    disk: float = 0
    disk_rate: float = H200.disk.value
    is_offered: bool = False


class Keeping(NamedTuple):
    """The lowest `input_only` blocks keep their input, the highest `everything` all, and those between attention.

    `device`, `host` and `disk` are the bytes of chunks in each place. `activations` are kept graphs on the device.
    """

    blocks: int
    input_only: int = 0
    everything: int = 0
    activations: int = 0
    device: int = 0
    host: int = 0
    disk: int = 0

    def __str__(self) -> str:
        between = self.blocks - self.everything - self.input_only
        counts = {"everything": self.everything, "attention's results": between, "the input alone": self.input_only}
        kept = [f"{count} {'keeps' if count == 1 else 'keep'} {what}" for what, count in counts.items() if count]
        places = {"on the device": self.activations + self.device, "on the host": self.host, "on disk": self.disk}
        where = ", ".join(f"{size(count)} {place}" for place, count in places.items() if count)
        return f"of {self.blocks} blocks, {', '.join(kept)}{'; ' * bool(where)}{where}"


def choose(blocks: Sequence[Block], working: int, room: Room, recompute: bool | None = None) -> Keeping:
    """The fastest choice. If none fits, the smallest, whose `disk` is then more than the room's.

    Args:
        blocks: from the lowest to the highest.
        working: the bytes of chunks that any choice holds besides, such as gradients.
        room: what may be spent.
        recompute: True or False if all blocks, or none, must keep their input alone.
    """
    count = len(blocks)

    def chunks(input_only: int) -> int:
        being_rerun = max((block.attention for block in blocks[:input_only]), default=0)
        return working + being_rerun + sum(b.input + b.attention * (at >= input_only) for at, b in enumerate(blocks))

    def on_disk(input_only: int) -> float:
        return max(chunks(input_only) - room.device - room.host, 0)

    def seconds(input_only: int) -> float:
        forward, moving = sum(block.seconds for block in blocks), on_disk(input_only) / room.disk_rate
        again = sum(block.seconds for block in blocks[:input_only])
        return max(forward, moving) + max(_BACKWARD * forward + again, moving)

    options = range(count + 1) if recompute is None else [count * recompute]
    in_memory = [option for option in options if not on_disk(option)]
    fitting = [option for option in options if on_disk(option) <= room.disk]
    input_only = min(fitting if room.is_offered else in_memory or fitting, key=seconds, default=options[-1])
    total = chunks(input_only)
    spare, everything, activations = room.device - max(total - room.host, 0), 0, 0
    for block in reversed(blocks[input_only:]):
        if block.everything is None or activations + block.everything > spare:
            break
        everything, activations = everything + 1, activations + block.everything
    device = min(total, room.device - activations)
    disk = math.ceil(on_disk(input_only))
    return Keeping(count, input_only, everything, activations, device, total - device - disk, disk)
