"""RMSNorm, RoPE and the gated activations."""

import math

import pytest
import torch
import torch.nn.functional as F

from equishard.errors import EquishardError
from equishard.kernels.glu import glu
from equishard.kernels.norm import add_and_rms_norm, rms_norm
from equishard.kernels.rope import rope
from tests.kernels.support import Target, close, with_gradients

EXACT = Target("cpu", torch.float64)
LLAMA, GEMMA = {"offset": 0.0, "round_first": True}, {"offset": 1.0, "round_first": False}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def kernel_equals_reference(target, function, *inputs, **settings):
    expected = with_gradients(function, *inputs, **settings, fused=False)
    target.close(with_gradients(function, *inputs, **settings), expected)


@pytest.mark.parametrize("style", [LLAMA, GEMMA])
def test_norm_reference_equals_torch(style):
    inputs = EXACT.randn(2, 5, 13), EXACT.randn(13)
    expected = with_gradients(lambda x, weight: F.rms_norm(x, [13], weight + style["offset"], 0.1), *inputs)
    close(with_gradients(rms_norm, *inputs, eps=0.1, **style), expected)


@pytest.mark.parametrize("style", [LLAMA, GEMMA])
@pytest.mark.parametrize("shape", [(3, 7, 2, 100), (2, 1, 2500), (5, 3)])
def test_norm_kernels_equal_reference(target, shape, style):
    x = target.randn(*shape).transpose(0, -2)
    kernel_equals_reference(target, rms_norm, x, target.randn(shape[-1]), eps=0.1, **style)


@pytest.mark.parametrize("style", [LLAMA, GEMMA])
def test_norm_kernels_round_where_the_reference_does(target, style):
    x, weight = target.randn(4, 300)[:, :256], target.randn(256).float()
    kernel_equals_reference(target, rms_norm, x, weight, eps=0, **style)
    ours, reference = (rms_norm(x, weight.to(x.dtype), 0, **style, fused=fused) for fused in (True, False))
    assert target.dtype == torch.float32 or (ours != reference).float().mean() < 0.02


@pytest.mark.parametrize("addends", [0, 1])
def test_norm_with_the_residual_add_equals_torch(target, addends):
    def ours(x, weight, addend=None):
        return torch.stack(add_and_rms_norm(x, addend, weight, 0.1))

    def plain(x, weight, addend=0):
        return torch.stack([x + addend, F.rms_norm((x + addend).float(), [100], weight.float(), 0.1).to(x.dtype)])

    inputs = target.randn(7, 3, 100).transpose(0, 1), target.randn(100), *target.randn(addends, 3, 7, 100)
    target.close(with_gradients(ours, *inputs), with_gradients(plain, *inputs))


def test_norm_kernel_takes_several_tiles_per_program_and_a_frozen_weight(target):
    x, weight = target.randn(7, 1100), target.randn(1100)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("equishard.kernels.norm.PROGRAMS", 3)
        kernel_equals_reference(target, rms_norm, x, weight, eps=1e-6)
        kernel_equals_reference(target, rms_norm, x, weight=weight, eps=1e-6)


@pytest.mark.parametrize("rotary", [10, 4])
def test_rope_reference_equals_complex_rotation(rotary):
    x, angles, half = EXACT.randn(2, 3, 5, 10), EXACT.randn(2, 5, rotary // 2), rotary // 2

    def reference(x):
        turned = torch.complex(x[..., :half], x[..., half:rotary]) * torch.exp(1j * angles[:, None])
        return torch.cat([turned.real, turned.imag, x[..., rotary:]], -1)

    tables = {"cos": angles.cos().repeat(1, 1, 2), "sin": angles.sin().repeat(1, 1, 2)}
    close(with_gradients(rope, x, **tables), with_gradients(reference, x))


@pytest.mark.parametrize(
    ("heads", "tokens", "dim", "rotary", "rows", "wide"),
    [(4, 19, 64, 64, 1, False), (3, 5, 23, 12, 2, False), (6, 1, 3, 2, 2, True)],
)
def test_rope_kernel_equals_reference(target, heads, tokens, dim, rotary, rows, wide):
    x = target.randn(2, tokens, heads + 2, dim)[:, :, 1:-1].transpose(1, 2)
    cos, sin = target.randn(2, rows, tokens, rotary, dtype=torch.float32 if wide else None)
    kernel_equals_reference(target, rope, x, cos=cos, sin=sin)
    kernel_equals_reference(target, rope, x, cos, sin)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_glu_reference_equals_the_formula(activation):
    def reference(both):
        x, up = both[..., :7], both[..., 7:]
        inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
        return up * (x / (1 + torch.exp(-x)) if activation == "silu" else x * (1 + torch.tanh(inner)) / 2)

    both = EXACT.randn(2, 3, 14)
    close(with_gradients(glu, both, activation=activation), with_gradients(reference, both))
    close(glu(*both.chunk(2, -1), activation=activation), reference(both))


def test_an_unknown_activation_is_named():
    with pytest.raises(EquishardError, match="Did you mean 'gelu_tanh'"):
        glu(torch.ones(2), activation="gelutanh")


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("size", [1, 601])
def test_glu_kernels_equal_reference(target, activation, size):
    both = target.randn(2, 3, 2 * size)
    both[0, 0, 0] = -200
    kernel_equals_reference(target, glu, both, activation=activation)
    kernel_equals_reference(
        target, glu, both[..., :size], target.randn(size, 2, 3).permute(1, 2, 0), activation=activation
    )
