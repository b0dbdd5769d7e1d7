"""The plan: how a model is split. It changes memory and speed, never the result."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from equishard.errors import EquishardError
from equishard.mesh import Mesh
from equishard.pipeline import SCHEDULES
from equishard.records import Record, check_choice, check_integer
from equishard.rules import check_rules

PRECISIONS = (None, "fp32", "bf16", "fp16")


@dataclass(frozen=True, kw_only=True)
class Offload(Record):
    """Which model state to move off the device, and where to.

    Args:
        optimizer: "cpu" or "disk", for master weights, reduced gradients and optimizer state.
        parameters: "cpu" or "disk", for the parameter shards of ZeRO stage 3.
        path: the folder for "disk", and for FPDT's chunks. Defaults to the system's temporary folder.
    """

    optimizer: str | None = None
    parameters: str | None = None
    path: str | None = None

    def __post_init__(self) -> None:
        check_choice("Offload.optimizer", self.optimizer, (None, "cpu", "disk"))
        check_choice("Offload.parameters", self.parameters, (None, "cpu", "disk"))
        if self.path is not None:
            if not isinstance(self.path, str | os.PathLike):
                raise EquishardError(f"Offload.path must name a folder, not {self.path!r}.")
            object.__setattr__(self, "path", os.fspath(self.path))


@dataclass(frozen=True, kw_only=True)
class FPDT(Record):
    """Fully Pipelined Distributed Transformer (arXiv 2408.16978): run the decoder one chunk of tokens at a time.

    Args:
        chunk: tokens in one chunk, counted over all sequence ranks.
        offload: keep the chunks that are not in use in pinned host memory.
        device_budget: with `offload`, how many bytes of chunks may still stay on the device. None spends a GPU's free
            memory, less a margin: on chunks, and on keeping whole blocks' activations so that they need no rerun.
        host_budget: how many bytes of chunks may wait in host memory. The rest go to disk, in `Offload.path`. None
            takes what is free, and uses the disk if `Offload.path` is set or nothing else fits.
        recompute: True saves only each block's input and recomputes attention in backward. False also saves keys,
            values and attention outputs. None chooses for each block, for the least time.
    """

    chunk: int = 16384
    offload: bool = True
    device_budget: int | None = None
    host_budget: int | None = None
    recompute: bool | None = None

    def __post_init__(self) -> None:
        check_integer("FPDT.chunk", self.chunk, 1)
        check_choice("FPDT.offload", self.offload, (True, False))
        for name in ("device_budget", "host_budget"):
            if getattr(self, name) is not None:
                check_integer(f"FPDT.{name}", getattr(self, name), 0)
        check_choice("FPDT.recompute", self.recompute, (None, True, False))


@dataclass(frozen=True, kw_only=True)
class Plan(Record):
    """How a model is sharded. A plan changes memory and speed, never the result.

    Args:
        mesh: the ranks along each axis. `sequence` > 1 without `fpdt` is plain Ulysses.
        zero: the ZeRO stage. 1 shards optimizer state, 2 also gradients, and 3 also parameters.
        precision: "fp32", "bf16" or "fp16". None keeps the model's dtypes. Trainable 16-bit weights get fp32 master
            weights.
        reduce_dtype: the precision in which gradients are accumulated and reduced. Defaults to at least fp32.
        offload: which model state moves to the CPU or to disk.
        fpdt: run attention, blocks and the loss in chunks of the sequence.
        checkpointing: activation checkpointing: recompute each block, except its attention, in backward. "auto"
            spares as many blocks as a GPU's free memory holds. FPDT has its own choice.
        sequence_split: Megatron's sequence parallelism (arXiv 2205.05198): shard norms and residuals by token over the
            tensor ranks.
        tensor_rules: maps module name patterns to tensor-parallel styles. They override the detected styles.
        hierarchical_gather: all-gather across nodes first and then within each node, as MiCS does.
        kernels: on a GPU, use Triton kernels for norms, RoPE, gated activations and AdamW.
        compile: run each block through `torch.compile`. A string names the backend, and may add a mode, as
            "inductor:max-autotune-no-cudagraphs" does. FPDT runs the blocks in pieces of its own, uncompiled.
        timeout: how many seconds a rank waits for the others before it raises an error that names them.
        microbatches: into how many parts `forward_backward` and `evaluate` cut a batch's rows. None makes parts of up
            to 16,384 tokens for each data rank, and in a pipeline at least 4 for each of its ranks.
        schedule: the order in which a pipeline runs micro-batches: "gpipe", "1f1b" or "interleaved".
    """

    mesh: Mesh = field(default=Mesh(), metadata={"record": Mesh})
    zero: int = 0
    precision: str | None = None
    reduce_dtype: str | None = None
    offload: Offload = field(default=Offload(), metadata={"record": Offload})
    fpdt: FPDT | None = field(default=None, metadata={"record": FPDT})
    checkpointing: bool | str = False
    sequence_split: bool = False
    tensor_rules: Mapping[str, str] | None = field(default=None, hash=False)
    hierarchical_gather: bool = False
    kernels: bool = True
    compile: bool | str = False
    timeout: float = 1800.0
    microbatches: int | None = None
    schedule: str = "1f1b"

    def __post_init__(self) -> None:
        for entry in dataclasses.fields(self):
            kind, value = entry.metadata.get("record"), getattr(self, entry.name)
            if kind and not isinstance(value, kind) and value is not entry.default:
                raise EquishardError(f"Plan.{entry.name} must be an equishard.{kind.__name__}(...), not {value!r}.")
        check_choice("Plan.zero", self.zero, (0, 1, 2, 3))
        check_choice("Plan.schedule", self.schedule, SCHEDULES)
        check_choice("Plan.precision", self.precision, PRECISIONS)
        check_choice("Plan.reduce_dtype", self.reduce_dtype, PRECISIONS)
        check_choice("Plan.checkpointing", self.checkpointing, (True, False, "auto"))
        for name in ("sequence_split", "hierarchical_gather", "kernels"):
            check_choice(f"Plan.{name}", getattr(self, name), (True, False))
        if not isinstance(self.compile, bool | str):
            raise EquishardError(f"Plan.compile must be True, False or a backend's name, not {self.compile!r}.")
        if type(self.timeout) not in (int, float) or not 0 < self.timeout <= 1e9:  # torch counts nanoseconds in 64 bits
            raise EquishardError(
                f"Plan.timeout must be a positive number of seconds, at most 1e9, not {self.timeout!r}."
            )
        if self.microbatches is not None:
            check_integer("Plan.microbatches", self.microbatches, 1)
        if self.offload.parameters and self.zero != 3:
            raise EquishardError("Offloading parameters needs zero=3: at lower stages, parameters are not sharded.")
        if self.reduce_dtype == "fp16" and self.precision != "fp16":
            raise EquishardError('reduce_dtype="fp16" needs precision="fp16", whose loss scale prevents underflow.')
        if self.tensor_rules is not None:
            object.__setattr__(self, "tensor_rules", check_rules(self.tensor_rules))

    @classmethod
    def from_deepspeed(cls, path_or_dict: str | os.PathLike[str] | Mapping[str, Any]) -> "Plan":
        """Build a plan from the sharding settings of a DeepSpeed config. It warns of the settings that it omits.

        Args:
            path_or_dict: the config file, or its contents.
        """
        from equishard.deepspeed.reader import open_config, translate  # that package imports this module

        with open_config(path_or_dict) as table:
            settings = translate(table, cls.field_names())
            plan = cls.from_dict(settings.plan)
        if omitted := settings.beyond_the_plan():
            warnings.warn(
                f"A plan only shards, so it omits the config's {', '.join(omitted)}. Set them in your trainer, or use "
                "equishard.integrations.deepspeed.initialize, which follows the whole config.",
                stacklevel=2,
            )
        return plan
