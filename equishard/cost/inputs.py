"""What a prediction depends on besides the model and the plan."""

from dataclasses import dataclass

from equishard.records import check_choice, check_integer

USABLE = 0.9
"""The share of a device that tensors may fill. The rest is for its runtime, its libraries and fragmentation."""
USABLE_HOST = 0.85


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The work of one optimizer step.

    Args:
        seq_len: tokens per sequence.
        batch: sequences per step, over all ranks. None gives each data rank one sequence per micro-batch.
        accumulate: micro-batches per step.
        masked: True if sequences are padded or packed, for which transformers builds a tokens × tokens mask.
        frozen: True if the weights are not trained, as with LoRA. The adapters are not counted.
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
        node: devices per machine.
        kind: "cuda" or "cpu". On "cpu", state offloaded to the host also counts against `memory`.
    """

    devices: int = 1
    memory: int | None = None
    host_memory: int | None = None
    node: int = 8
    kind: str = "cuda"

    def __post_init__(self) -> None:
        check_integer("Hardware.devices", self.devices, 1)
        check_integer("Hardware.node", self.node, 1)
        for name in ("memory", "host_memory"):
            if getattr(self, name) is not None:
                check_integer(f"Hardware.{name}", getattr(self, name), 1)
        check_choice("Hardware.kind", self.kind, ("cuda", "cpu"))
