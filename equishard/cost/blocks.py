"""A model block by block: the weights of each and, where it was measured, what a pass through it takes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from equishard.quantization import Packing


@dataclass(frozen=True)
class Weight:
    """Tensor parallelism splits dimension `dim` in one of the `rules.STYLES`, or not at all.

    Attributes:
        expert: True if it stacks the weights of a block's experts along its first dimension.
        trained: False if it is frozen, as the base of a LoRA adapter is.
        itemsize: its bytes per element, if those may differ from the model's precision.
        end: for a weight outside the blocks, the end of a pipeline that holds it. A tied embedding is at both.
        packing: how it is quantised, if it is.
        table: if it belongs to an untied embedding or head, which ZeRO then sends on its own.
    """

    shape: tuple[int, ...]
    style: str | None = None
    dim: int = 0
    expert: bool = False
    trained: bool = True
    itemsize: int | None = None
    end: Literal["first", "last", "both"] = "last"
    packing: Packing | None = None
    table: Literal["embedding", "head"] | None = None

    def stored(self, elements: int) -> list[int]:
        """For so many of its elements, those of each parameter that holds them: its own, or its codes and scales."""
        if self.packing is None:
            return [elements]
        shapes = self.packing.codes_shape, self.packing.scales_shape
        return [math.ceil(math.prod(shape) * elements / math.prod(self.packing.shape)) for shape in shapes]


def elements(weights: Sequence[Weight]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


class Curve(NamedTuple):
    """A count for any batch. Each part holds the coefficients of 1, the rows' length, and its square."""

    shared: tuple[float, ...] = (0, 0, 0)
    per_row: tuple[float, ...] = (0, 0, 0)

    def at(self, rows: int, length: int, squares: bool = True) -> int:
        """Without `squares`, what grows with pairs of tokens is left out: attention in blocks never holds that."""
        constant, linear, square = (once + rows * each for once, each in zip(self.shared, self.per_row, strict=True))
        return max(round(constant + length * (linear + squares * square * length)), 0)


class Work(NamedTuple):
    """What a forward or a backward computes.

    Attributes:
        matmul, matmul_fp32: floating-point operations in 16-bit and in 32-bit matrix products.
        attention: those in fused attention.
        operands: bytes that the matrix products read and write.
        moved: bytes that the other operators read and write.
        calls: operators.
        reductions, reduced: all-reduces over the tensor ranks, and their bytes.
    """

    matmul: Curve
    matmul_fp32: Curve
    attention: Curve
    operands: Curve
    moved: Curve
    calls: Curve
    reductions: Curve
    reduced: Curve


@dataclass(frozen=True)
class Usage:
    """The bytes that one part of a model allocates in a pass on whole tokens, and its work.

    Attributes:
        given: its input. The gradient of its output has the same size.
        saved: what it still holds when backward begins.
        kept: what it holds then under checkpointing, apart from its input.
        forward, backward: what it holds at each moment that may be its peak, for some batch.
        attending: what it holds in the backward of its attention.
    """

    given: Curve
    saved: Curve
    kept: Curve
    forward: tuple[Curve, ...]
    backward: tuple[Curve, ...]
    attending: tuple[Curve, ...]
    forward_work: Work
    backward_work: Work


class Usages(NamedTuple):
    """Without an attention mask, and with one."""

    plain: Usage
    masked: Usage


@dataclass(frozen=True, eq=False)
class Block:
    """What ZeRO gathers and checkpointing reruns. Equal blocks of a model are one object.

    Attributes:
        weights: in the model's order.
        usage: None if formulas give it, or if the block does not run.
        calls: how often a forward pass runs it. A vision tower's blocks do not run on text.
        attends: False for a block without attention, such as a hybrid's recurrent one.
        windowed: for a measured block, True if it attends within the model's sliding window.
    """

    weights: tuple[Weight, ...]
    usage: Usages | None = None
    calls: int = 1
    attends: bool = True
    windowed: bool = False

    @property
    def dense(self) -> tuple[Weight, ...]:
        """The weights that every token uses."""
        return tuple(weight for weight in self.weights if not weight.expert)

    @property
    def experts(self) -> tuple[Weight, ...]:
        """The stacked weights of which a token uses only its chosen experts' part."""
        return tuple(weight for weight in self.weights if weight.expert)


@dataclass(frozen=True, kw_only=True)
class Measurement:
    """What was measured of a model besides its blocks, and the settings for which all of it holds.

    Attributes:
        precision, fused, device: the plan's precision, whether the Triton kernels ran, and "cuda" or "cpu".
        before, after: the parts before the first block and after the last.
        tiled_loss: True if the backend computes the loss in tiles. Otherwise `after` includes the whole logits.
        own_loss: for a multimodal model, which computes its whole logits unless its tokens are split: `after` then.
        our_attention: for which rows the backend's attention runs on whole tokens: "all", "masked" or "none".
        multiple: a recurrent layer pads its rows to a multiple of this length.
        unsplit: why plans that split this model's tokens are not predicted. None if they are.
        causal: True for a causal language model, which `equishard train` takes.
        tensor: by the number of tensor ranks, the `Architecture` of the first one's slices, or why there is none.
        whole: for such slices, the backend's lines on the modules that it leaves whole.
    """

    precision: str | None
    fused: bool
    device: str
    before: Usages
    after: Usages
    tiled_loss: bool
    multiple: int
    unsplit: str | None
    causal: bool
    tensor: Mapping[int, Any]
    whole: tuple[str, ...] = ()
    own_loss: Usages | None = None
    our_attention: str = "none"
