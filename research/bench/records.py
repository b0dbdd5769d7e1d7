"""What a benchmark is made of, and what it finds."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

OURS = "equishard"


@dataclass(frozen=True, kw_only=True)
class Size:
    """A Llama's shape and each rank's batch. The defaults are Llama-3.2-1B's."""

    tokens: int
    rows: int = 1
    ranks: int = 1
    hidden: int = 2048
    mlp: int = 8192
    layers: int = 16
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256
    tied: bool = True
    chunk: int = 16384
    window: int = 4096  # also the length of a packed document
    precision: str = "bf16"
    document: int = 0  # the length of the documents that are packed into a training step's rows, if any are
    padding: float = 0.0  # the share of each of those rows that is padding
    experts: int = 0  # in each layer, of the width `mlp`; a token goes to two. With any, the model is a Mixtral.

    @property
    def dim(self) -> int:
        return self.hidden // self.heads

    @property
    def dtype(self) -> torch.dtype:
        return {"bf16": torch.bfloat16, "fp32": torch.float32}[self.precision]


@dataclass
class Trial:
    """One contender, ready to run on one rank.

    Attributes:
        step: the timed work. The tensors that it returns are compared with the reference's.
        compared_every_step: the results that are compared at every step, not only at the first.
        calls: steps in one timing, for work that is too short to time alone.
        flops: of one step on one rank. They count the mask, and no recomputation.
        traffic: the bytes that one step has to read and write.
    """

    step: Callable[[], Mapping[str, Tensor]]
    compared_every_step: tuple[str, ...] = ()
    calls: int = 1
    flops: float = 0
    traffic: int = 0
    parameters: int = 0
    note: str = ""


class Unavailable(Exception):
    """A contender cannot run here. The message says why."""


@dataclass(frozen=True)
class Contender:
    """Contenders of one `case` compute the same thing; the first peer among them that ran is their reference.

    `needs` names the optional modules that it imports on a GPU. If one is missing, no process is started for it.
    """

    name: str
    build: Callable[[Size, torch.device], Trial]
    case: str = ""
    resize: Callable[[Size], Size] = lambda size: size
    needs: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return f"{self.case}: {self.name}" if self.case else self.name


@dataclass
class Row:
    """A contender's results over all rounds. Times are per step; memory is in bytes, on the rank that used most."""

    label: str
    ours: bool
    size: Size
    problem: str = ""
    note: str = ""
    wall_seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    peak_host: int = 0
    peak_device: int | None = None
    resting_device: int | None = None
    flops: float = 0
    traffic: int = 0
    parameters: int = 0
    values: dict[str, list[float]] = field(default_factory=dict)
    reference: str = ""
    difference: float | None = None
    agrees: bool = True

    @property
    def wall(self) -> float:
        return statistics.median(self.wall_seconds)

    @property
    def cpu(self) -> float:
        return statistics.median(self.cpu_seconds)


@dataclass(frozen=True)
class Target:
    """`figure`, of the rows with these `labels`, should be at least `least` or at most `most`.

    With neither it is only shown. With `alternative`, meeting either it or the target before it is enough.
    """

    name: str
    figure: Callable[..., float | None]
    labels: tuple[str, ...]
    least: float | None = None
    most: float | None = None
    alternative: bool = False


@dataclass(frozen=True, kw_only=True)
class Workload:
    """`tiny` runs the same code in seconds on any machine. `counts` are facts of `full` that need no hardware."""

    summary: str
    full: Size
    tiny: Size
    contenders: tuple[Contender, ...]
    targets: tuple[Target, ...]
    gpu: bool = True
    modelled: bool = True  # False if the simulated GPU's clock cannot see what it times
    warmup: int = 2
    steps: int = 5
    rounds: int = 1
    counts: Callable[[Size], list[dict[str, Any]]] = lambda size: []

    def size(self, tiny: bool, cuda: bool) -> Size:
        if tiny and cuda:  # cuDNN and FlashAttention take no fp32
            return replace(self.tiny, precision=self.full.precision)
        return self.tiny if tiny else self.full

    def repeats(self, tiny: bool) -> dict[str, int]:
        """The default numbers of untimed steps, timed steps and rounds."""
        if tiny:
            return {"warmup": 1, "steps": 2, "rounds": 1}
        return {"warmup": self.warmup, "steps": self.steps, "rounds": self.rounds}
