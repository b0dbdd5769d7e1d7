"""The decoding of quantised weights, against its definition."""

import pytest
import torch

from equishard.kernels.dequantize import dequantize, dequantize_reference

CASES = [((5, 640), 2, (1, 64)), ((3, 7, 23), 2, (1, 1)), ((2, 9, 70), 1, (4, 32))]


def by_definition(shape, per_byte, block, device="cpu"):
    *stack, rows, columns = shape
    codes = torch.randint(256, (*stack, rows, -(-columns // per_byte)), dtype=torch.uint8)
    scales, table = torch.randn(*stack, -(-rows // block[0]), -(-columns // block[1])), torch.randn(256, per_byte)
    row, column = torch.arange(rows)[:, None], torch.arange(columns)
    values = table[codes[..., column // per_byte].long(), column % per_byte]
    expected = values * scales[..., row // block[0], column // block[1]]
    return [tensor.to(device) for tensor in (codes, scales, table, expected)]


@pytest.mark.parametrize(("shape", "per_byte", "block"), CASES)
def test_the_reference(shape, per_byte, block):
    *inputs, expected = by_definition(shape, per_byte, block)
    assert torch.equal(dequantize_reference(*inputs, block, shape[-1], torch.float32), expected)


@pytest.mark.parametrize(("shape", "per_byte", "block"), CASES)
def test_the_kernel(target, shape, per_byte, block):
    *inputs, expected = by_definition(shape, per_byte, block, target.device)
    assert torch.equal(dequantize(*inputs, block, shape[-1], target.dtype), expected.to(target.dtype))
