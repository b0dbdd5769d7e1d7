import pytest
import torch

from equishard.kernels.merge import add_up, merge, merge_
from tests.kernels.support import close


def test_reference_merges_64_distant_blocks_into_one_softmax():
    torch.manual_seed(0)
    scores = torch.randn(2, 3, 5, 64, 4, dtype=torch.float64) + 100 * torch.randint(-1, 2, (2, 3, 5, 64, 1))
    scores[0, 0, 0], scores[0, 1, :, :9], scores[1, 2, :, 30:] = -torch.inf, -torch.inf, -torch.inf
    values = torch.randn(2, 3, 64, 4, 7, dtype=torch.float64)
    out, lse = scores.new_full((2, 5, 3, 7), torch.nan), scores.new_full((2, 3, 5), -torch.inf)
    for block, value in zip(scores.unbind(3), values.unbind(2), strict=True):
        merge_(out, lse, (block.softmax(-1) @ value).transpose(1, 2), block.logsumexp(-1))
    expected = scores.flatten(3).softmax(-1).nan_to_num() @ values.flatten(2, 3)
    close(out, expected.transpose(1, 2), 1e-13)  # Scores of 100 carry an absolute error of 1e-14.
    close(lse, scores.flatten(3).logsumexp(-1))


@pytest.mark.sample(1)
def test_a_float64_log_sum_exp_does_not_drift(target):
    blocks = (200 + target.randn(64, 1, 2, 5, dtype=torch.float32)).unbind()
    out, lse = target.randn(1, 5, 2, 4, dtype=torch.float32), blocks[0].double()
    for block in blocks[1:]:
        merge_(out, lse, target.randn(1, 5, 2, 4), block)
    assert (lse - torch.stack(blocks).double().logsumexp(0)).abs().max() < 4e-6  # fp32 steps by 1.5e-5 at 200


@pytest.mark.parametrize("running", [torch.float32, torch.float64])
@pytest.mark.parametrize(("tokens", "dim", "step"), [(37, 80, 1), (1, 1, 1), (5, 7, 2)])
def test_kernel_equals_reference(target, tokens, dim, step, running):
    out, block_out = target.randn(2, tokens, 3, dim).float(), target.randn(2, 3, tokens, dim * step)
    block_out = block_out.transpose(1, 2)[..., ::step]
    lse, block_lse = target.randn(2, 3, tokens).to(running), target.randn(tokens, 3, 2).float().permute(2, 1, 0)
    lse[0, :2], block_lse[0, 1:], block_lse[1, 0] = -torch.inf, -torch.inf, 100
    out[0, :, :2], block_out[0, :, 1:] = torch.nan, torch.nan
    expected = out.clone(), lse.clone()
    merge_(*expected, block_out, block_lse, fused=False)
    merge_(out, lse, block_out, block_lse)
    target.close((out, lse), expected, 1e-6)


@pytest.mark.parametrize("count", [2, 5])
def test_several_blocks_merge_into_one_softmax(target, count):
    outs, lses = target.randn(count, 2, 9, 3, 20), target.randn(count, 2, 3, 9, dtype=torch.float32)
    lses[1:, 0, 0], lses[:, 1, 1] = -torch.inf, -torch.inf
    weights = lses.double().softmax(0).nan_to_num().transpose(2, 3)[..., None]
    expected = (weights * outs).sum(0).to(target.dtype), lses.logsumexp(0)
    out, lse = merge(list(zip(outs.clone(), lses.clone(), strict=True)), target.dtype)
    target.close((out, lse.float()), expected)


@pytest.mark.parametrize("size", [1, 2049])
def test_terms_are_rounded_once(target, size):
    terms = [target.randn(size, dtype=torch.float32), *target.randn(4, size)]
    expected = sum(term.double() for term in terms).to(target.dtype)
    target.close((add_up(terms, target.dtype),), (expected,))
