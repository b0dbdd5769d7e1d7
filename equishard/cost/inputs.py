"""What a prediction depends on besides the model and the plan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from equishard.errors import EquishardError, suggest
from equishard.rates import H200, NODE
from equishard.records import check_choice, check_integer

USABLE = 0.9
"""The share of a device that tensors may fill. The rest is for its runtime, its libraries and fragmentation."""
USABLE_HOST = 0.85


class Speed(NamedTuple):
    """What is taken of one rank on "cuda" and on "cpu", unless `Hardware.speeds` says otherwise."""

    cuda: float
    cpu: float
    meaning: str


SPEEDS = {
    "matmul": Speed(H200.matmul.value, 50e9, "FLOP/s in 16-bit matrix products"),
    "matmul_fp32": Speed(H200.matmul_fp32.value, 50e9, "FLOP/s in fp32 matrix products"),
    "attention": Speed(
        H200.cudnn.wide.value / H200.matmul.value, 0.85, "fused attention's share of that rate, with heads above 64"
    ),
    "memory": Speed(H200.memory.value, 10e9, "bytes/s to and from device memory"),
    "calls": Speed(1 / H200.launch.value, 1e5, "operators that the host starts in a second"),
    "within_node": Speed(H200.within_node.value, 1e9, "bytes/s that a rank sends within a machine"),
    "across_nodes": Speed(H200.across_nodes.value, 1e9, "bytes/s between machines, for each device"),
    "hops": Speed(
        1 / H200.hop.value, 1e4, "hops of a collective in a second; it has one for each doubling of its ranks"
    ),
    "host_link": Speed(H200.host_link.value, 10e9, "bytes/s between host and device"),
    "host_update": Speed(
        H200.host_update.value, 3e8, "parameters/s that a rank's CPU cores update with offloaded AdamW"
    ),
    "disk": Speed(H200.disk.value, 1e9, "bytes/s to and from the disk"),
    "overlap": Speed(1.0, 0.1, "the share of the shorter of two concurrent things that the longer one hides"),
}
"""The rates of the simulated H200's clock, and round figures for one CPU core."""


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The work of one optimizer step.

    Args:
        seq_len: tokens per sequence.
        batch: sequences per step, over all ranks. None gives each data rank one sequence per micro-batch.
        accumulate: micro-batches per step. In a pipeline, 1 leaves their number to `Plan.microbatches`.
        masked: True if sequences are padded or packed. All their tokens count, as if each were one document.
        frozen: True if no weight is trained. To count LoRA's adapters, measure the model with them instead.
        moments: fp32 optimizer values per parameter. Adam has 2.
    """

    seq_len: int
    batch: int | None = None
    accumulate: int = 1
    masked: bool = False
    frozen: bool = False
    moments: int = 2

    def __post_init__(self) -> None:
        check_integer("Workload.seq_len", self.seq_len, 1)
        check_integer("Workload.batch", 1 if self.batch is None else self.batch, 1)
        check_integer("Workload.accumulate", self.accumulate, 1)
        check_integer("Workload.moments", self.moments, 0)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """The devices that a plan runs on.

    Args:
        devices: the number of devices, one per rank.
        memory: bytes of memory per device. None means no limit.
        host_memory: bytes of host memory per device. None means no limit.
        disk: bytes of disk per device, for chunks and optimizer state. None means that there is none to use.
        node: devices per machine.
        kind: "cuda" or "cpu". On "cpu", state offloaded to the host also counts against `memory`.
        speeds: figures to use in place of the assumed ones, such as {"matmul": 165e12}. docs/planning.md lists them.
    """

    devices: int = 1
    memory: int | None = None
    host_memory: int | None = None
    disk: int | None = None
    node: int = NODE
    kind: str = "cuda"
    speeds: Mapping[str, float] = field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        check_integer("Hardware.devices", self.devices, 1)
        check_integer("Hardware.node", self.node, 1)
        for name in ("memory", "host_memory", "disk"):
            if getattr(self, name) is not None:
                check_integer(f"Hardware.{name}", getattr(self, name), 1)
        check_choice("Hardware.kind", self.kind, ("cuda", "cpu"))
        for name, value in self.speeds.items():
            if name not in SPEEDS:
                raise EquishardError(f"There is no speed {name!r}. {suggest(name, SPEEDS)}")
            least, most = (0.01, 1) if SPEEDS[name].cuda <= 1 else (1, math.inf)
            if type(value) not in (int, float) or not least <= value <= most or not math.isfinite(value):
                allowed = f"from {least} to 1" if most == 1 else "finite and at least 1"
                raise EquishardError(f"The speed {name} ({SPEEDS[name].meaning}) must be {allowed}, not {value!r}.")

    def speed(self, name: str) -> float:
        """The figure that was given for `name`, or else the assumed one."""
        return self.speeds.get(name) or getattr(SPEEDS[name], self.kind)
