"""The contents of a checkpoint. Each tensor is a `Share` when it is written, and a `Lazy` when it is read."""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np

from equishard.checkpoint.lazy import Lazy
from equishard.layout import Box, Shape

FORMAT = "equishard-checkpoint"
VERSION = 2
MANIFEST = "manifest.json"
CHECKSUMS = "checksums"
"""The last tensor of a rank's file."""


def manifest_checksum(manifest: Mapping[str, Any]) -> int:
    """The CRC-32 of every field but "crc32". The layout of the file does not count."""
    fields = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())


def piece_name(key: str, offset: Sequence[int]) -> str:
    """The name of one box in its safetensors file."""
    return f"{key}@{','.join(map(str, offset))}"


@dataclass(frozen=True)
class Share:
    """The part of one tensor that one rank writes. Together, the ranks must write each element exactly once.

    Args:
        shape: the shape of the full tensor.
        dtype: the dtype to store.
        boxes: each box of the full tensor that this rank writes, with its data.
    """

    shape: Shape
    dtype: np.dtype
    boxes: Sequence[tuple[Box, np.ndarray | Lazy]]

    @classmethod
    def whole(cls, array: np.ndarray | Lazy) -> "Share":
        """A share that writes all of `array`."""
        return cls(array.shape, array.dtype, [(Box.whole(array.shape), array)])


T = TypeVar("T", Share, Lazy)


@dataclass
class OptimizerState(Generic[T]):
    """The state of one optimizer, under torch's names.

    Args:
        kind: the name of the torch class, such as "AdamW" or "SGD".
        groups: the settings of each parameter group, with its parameters' names under "params".
        sharded: state that has its parameter's shape, by parameter name and key (such as "exp_avg").
        whole: all other state, by parameter name and key (such as "step"). The lowest rank's value is saved.
    """

    kind: str
    groups: list[dict[str, Any]] = field(default_factory=list)
    sharded: dict[str, dict[str, T]] = field(default_factory=dict)
    whole: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class ModelInfo:
    """What export needs to know besides the tensors.

    Args:
        config: the contents of config.json.
        generation_config: the contents of generation_config.json.
        source: the folder or hub name that has the tokenizer.
        tied: the names that transformers ties again by itself, so that export may leave them out. None: any alias.
        adapter: a LoRA adapter's "name", its "config" (adapter_config.json), the "scales" of its plain LoRA
            modules by name, and the names of those whose weights are "transposed".
        quantized: the fields of each quantised weight's `Packing`, by the weight's name.
    """

    config: dict[str, Any] | None = None
    generation_config: dict[str, Any] | None = None
    source: str | None = None
    tied: list[str] | None = None
    adapter: dict[str, Any] | None = None
    quantized: dict[str, dict[str, Any]] = field(default_factory=dict)


@dataclass
class Contents(Generic[T]):
    """A checkpoint, or one rank's part of it. Except for `rng`, fields without a `Share` are saved from rank 0.

    Args:
        weights: parameters in master precision, by the names of the plain model.
        buffers: the other tensors of its state dict.
        aliases: maps each extra name of a tied tensor to the name under which it is stored.
        omitted: frozen parameters that were left out.
        module_state: by module name, what torch modules give as `get_extra_state()`.
        optimizers: in the caller's order.
        loss_scale: the state of fp16 loss scaling.
        rng: random-number state by rank. Each writer gives its own.
        extra: the caller's data.
        model: what export needs.
    """

    weights: dict[str, T] = field(default_factory=dict)
    buffers: dict[str, T] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    omitted: list[str] = field(default_factory=list)
    module_state: dict[str, Any] = field(default_factory=dict)
    optimizers: list[OptimizerState[T]] = field(default_factory=list)
    loss_scale: Any = None
    rng: Mapping[int, Any] = field(default_factory=dict)
    extra: Any = None
    model: ModelInfo = field(default_factory=ModelInfo)

    def state_dict(self) -> dict[str, T]:
        """Weights and buffers under all their names."""
        tensors = self.weights | self.buffers
        return tensors | {alias: tensors[name] for alias, name in self.aliases.items() if name in tensors}
