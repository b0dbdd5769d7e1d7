import pytest
import torch

from equishard.kernels.adamw import adamw_step_
from tests.kernels.support import close


def step_(state, grad, step, copy, skip=False, beta1=0.9, fused=True):
    master, exp_avg, exp_avg_sq = state
    adamw_step_(
        master, grad, exp_avg, exp_avg_sq, master.new_tensor(step, dtype=torch.float32), copy,
        lr=0.1, beta1=beta1, beta2=0.999, eps=1e-3, weight_decay=0.2,
        grad_scale=master.new_tensor(0.25), skip=master.new_tensor(skip, dtype=torch.bool), fused=fused,
    )  # fmt: skip


def test_reference_equals_torch():
    torch.manual_seed(0)
    weight = torch.randn(2**16 + 3, dtype=torch.float64)
    state = torch.stack([weight, 0 * weight, 0 * weight])
    copy = torch.empty_like(weight, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW([weight], lr=0.1, betas=(0.9, 0.999), eps=1e-3, weight_decay=0.2)
    for step in range(1, 5):
        grad = torch.randn_like(weight)
        step_(state, grad * torch.inf, step, copy, skip=True)
        step_(state, grad, step, copy)
        weight.grad = grad / 4
        optimizer.step()
    close(list(state), [weight, optimizer.state[weight]["exp_avg"], optimizer.state[weight]["exp_avg_sq"]])
    assert torch.equal(copy, state[0].bfloat16())


@pytest.mark.parametrize(
    ("size", "shift", "step", "beta1"), [(4096, 0, 1, 0.9), (2051, 1, 3, 0.9), (1, 0, 240, 0), (9, 3, 10**5, 0.9)]
)
def test_kernel_equals_reference(target, size, shift, step, beta1):
    whole = target.randn(3, size + 8).float().abs() * 0.01
    expected, grad, part = whole.double(), target.randn(size + 8), slice(shift, shift + size)
    copy, before = torch.zeros_like(grad), grad.clone()
    step_(whole[:, part], grad[part], step, copy[part], beta1=beta1)
    step_(expected[:, part], grad[part], step, None, beta1=beta1, fused=False)
    target.close(list(whole), list(expected.float()), 2e-6)
    assert torch.equal(copy[part], whole[0, part].to(copy.dtype))
    assert copy.count_nonzero() == copy[part].count_nonzero()
    assert torch.equal(grad, before)


def test_kernel_writes_nothing_when_skipping(target):
    state, copy = target.randn(3, 50).float(), target.randn(50)
    before = state.clone(), copy.clone()
    step_(state, copy * torch.inf, 0, copy, skip=True)
    step_(state, copy * torch.inf, 0, None, skip=True)
    close((state, copy), before, 0)
