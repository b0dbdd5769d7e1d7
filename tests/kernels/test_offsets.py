import pytest
import torch

from equishard.kernels.attention import BlockMask, attention_backward, attention_forward
from equishard.kernels.glu import glu
from equishard.kernels.merge import merge_
from equishard.kernels.norm import rms_norm
from equishard.kernels.rope import rope
from tests.kernels.support import with_gradients


@pytest.mark.slow
def test_offsets_past_32_bits(target):
    """Three rows 2**30 elements apart. On a CPU the gigabytes between them are reserved, but never touched."""
    rows = torch.empty(2**31 + 64, dtype=target.dtype, device=target.device).as_strided((3, 32), (2**30, 1))
    rows.copy_(target.randn(3, 32))
    heads, table, weight = rows.view(3, 2, 16).transpose(0, 1)[None], target.randn(1, 2, 16), target.randn(32)
    stop = torch.tensor([[1, 2]], dtype=torch.int32, device=target.device)
    mask = BlockMask(0 * stop, stop)

    def results(fused):
        out, lse = attention_forward(heads, heads, heads, mask, 0.1, fused=fused)
        merged = out.float().clone(), lse.clone()
        merge_(*merged, heads, lse, fused=fused)
        return (
            merged,
            attention_backward(heads, heads, heads, heads, out, lse, mask, 0.1, fused=fused),
            with_gradients(rms_norm, rows, weight, eps=0.1, fused=fused),
            with_gradients(rope, heads.transpose(1, 2), cos=table, sin=table, fused=fused),
            with_gradients(glu, rows, fused=fused),
        )

    target.close(results(True), results(False))
