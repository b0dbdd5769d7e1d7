"""SwiGLU and GeGLU (Shazeer, 2020). Backward recomputes the activation, so only the two inputs are kept."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.errors import EquishardError, suggest
from equishard.kernels.first_order import first_order
from equishard.kernels.runtime import as_rows, cdiv, jit, launch, power_of_two, tl, use_triton, wide
from equishard.kernels.selfcheck import Random, passes, with_gradients

__all__ = ["glu"]

NAMES = {"silu": "Triton SwiGLU", "gelu_tanh": "Triton GeGLU"}
ACTIVATIONS = tuple(NAMES)


def glu(gate: Tensor, up: Tensor | None = None, *, activation: str = "silu", fused: bool = True) -> Tensor:
    """activation(gate) * up. Without `up`, the two are the halves of `gate`'s last dimension, gate first."""
    if activation not in ACTIVATIONS:
        raise EquishardError(f"Unknown activation {activation!r}. {suggest(activation, ACTIVATIONS)}")
    left, right = _operands(gate, up)
    fits = use_triton(fused, left, right) and (left.shape, left.dtype) == (right.shape, right.dtype)
    if fits and passes(NAMES[activation], _SAMPLES[activation], left.device, left.dtype, left.shape[-1]):
        return _Glu.apply(gate, up, activation == "gelu_tanh")
    return glu_reference(left, right, activation)


def glu_reference(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`glu` in plain torch."""
    dtype = torch.promote_types(gate.dtype, up.dtype)
    gate = gate.to(wide(dtype))
    return ((F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")) * up).to(dtype)


def _sample(activation: str, random: Random, size: int, fused: bool) -> list[Tensor]:
    function = functools.partial(glu, activation=activation, fused=fused)
    return with_gradients(random, function, 3 * random(5, size), random(5, size))


_SAMPLES = {activation: functools.partial(_sample, activation) for activation in ACTIVATIONS}


def _operands(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    half = gate.shape[-1] // 2
    return (gate[..., :half], gate[..., half:]) if up is None else (gate, up)


class _Glu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor | None, gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.gelu = gelu
        gate, up = _operands(gate, up)
        out = gate.new_empty(gate.shape)
        _run(_forward, gelu, gate, up, out)
        return out

    @staticmethod
    @first_order("The fused gated activation")
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        dgate, dup = gate.new_empty(gate.shape), None if up is None else up.new_empty(up.shape)
        _run(_backward, ctx.gelu, *_operands(gate, up), grad, *_operands(dgate, dup))
        return dgate, dup, None


def _run(kernel: Any, gelu: bool, *tensors: Tensor) -> None:
    matrices = [as_rows(tensor) for tensor in tensors]
    rows, size = matrices[0].shape
    width = min(power_of_two(size), 512)
    launch(
        kernel, cdiv(rows, 2048 // width) * cdiv(size, width), *matrices, *(matrix.stride(0) for matrix in matrices),
        rows, SIZE=size, WIDTH=width, ROWS=2048 // width, GELU=gelu, num_warps=8,
    )  # fmt: skip


@jit("rows")
def _forward(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor,
    gate_stride: tl.int64, up_stride: tl.int64, out_stride: tl.int64, rows: int,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _place(rows, SIZE, WIDTH, ROWS)
    x = tl.load(gate + row * gate_stride + column, inside).to(tl.float32)
    y = tl.load(up + row * up_stride + column, inside).to(tl.float32)
    value, _slope = _activation(x, GELU)
    tl.store(out + row * out_stride + column, value * y, inside)


@jit("rows")
def _backward(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, dgate: tl.tensor, dup: tl.tensor,
    gate_stride: tl.int64, up_stride: tl.int64, grad_stride: tl.int64, dgate_stride: tl.int64, dup_stride: tl.int64,
    rows: int, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, GELU: tl.constexpr,
) -> None:  # fmt: skip
    row, column, inside = _place(rows, SIZE, WIDTH, ROWS)
    x = tl.load(gate + row * gate_stride + column, inside).to(tl.float32)
    y = tl.load(up + row * up_stride + column, inside).to(tl.float32)
    dout = tl.load(grad + row * grad_stride + column, inside).to(tl.float32)
    value, slope = _activation(x, GELU)
    tl.store(dgate + row * dgate_stride + column, dout * y * slope, inside)
    tl.store(dup + row * dup_stride + column, dout * value, inside)


@jit()
def _place(rows: int, SIZE: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr) -> tl.tuple:
    blocks = (SIZE + WIDTH - 1) // WIDTH
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * WIDTH + tl.arange(0, WIDTH)[None, :]
    return row, column, (row < rows) & (column < SIZE)


@jit()
def _activation(x: tl.tensor, GELU: tl.constexpr) -> tl.tuple:
    """The value and the derivative of x * sigmoid(z): z = x for SiLU, and 2√(2/π) (x + 0.044715 x³) for GELU."""
    z, dz = x, 1.0
    if GELU:
        z, dz = 1.5957691216057308 * x * (1 + 0.044715 * x * x), 1.5957691216057308 * (1 + 0.134145 * x * x)
    share = 1 / (1 + tl.exp(-z))
    return x * share, share + x * share * (1 - share) * dz
