"""The safety net, on simulated GPUs: a faulty operator or kernel is named and replaced, on every rank."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.sequence import operators
from equishard.backends.torch.utils import torch_compat
from equishard.kernels import adamw, attention_launch, glu, loss, merge, norm, rope, selfcheck
from tests.sampling import slow_except
from tests.torch.support import build, make_batch, plain_gradients, plain_loss


def operator_with(name, change):
    forward, backward = operators.OPERATORS[name]
    return mock.patch.dict(operators.OPERATORS, {name: (forward, lambda *args: change(args, backward(*args)))})


def nan_for_very_negative_scores():
    def change(args, grads):
        return [grads[0].masked_fill(args[0][5][..., None] < -88.7, torch.nan), *grads[1:]]

    return operator_with("cuDNN", change)


def key_gradients_too_small():
    return operator_with("cuDNN", lambda _, grads: [grads[0], grads[1] * 0.9, grads[2]])


def window_ignored():
    forward = torch_compat.varlen_forward
    return mock.patch.object(torch_compat, "varlen_forward", lambda *args: forward(*args[:3], None, args[4]))


def does_not_launch(module):
    return lambda: mock.patch.object(module, "launch", side_effect=RuntimeError("PTX assembly aborted"))


def skipped_in_merge(adds_up):
    """`merge.py` has two kernels."""
    launch = merge.launch

    def launch_the_other(kernel, *args, **constants):
        if (kernel is merge._add_up) != adds_up:
            launch(kernel, *args, **constants)

    return lambda: mock.patch.object(merge, "launch", launch_the_other)


def skipped(module):
    return lambda: mock.patch.object(module, "launch")


FAULTS = {
    "NaN": (nan_for_very_negative_scores, "cuDNN attention in bfloat16 at size 16"),
    "wrong values": (key_gradients_too_small, "cuDNN attention"),
    "varlen": (window_ignored, "varlen attention"),
    "attention": (does_not_launch(attention_launch), "Triton attention"),
    "merge": (skipped_in_merge(adds_up=False), "Triton merge"),
    "sum": (skipped_in_merge(adds_up=True), "Triton sum"),
    "loss": (skipped(loss), "Triton cross-entropy"),
    "norm": (skipped(norm), "Triton RMSNorm"),
    "rope": (does_not_launch(rope), "Triton RoPE"),
    "glu": (skipped(glu), "Triton SwiGLU"),
    "adamw": (skipped(adamw), "Triton AdamW"),
}


@contextlib.contextmanager
def new_process():
    selfcheck.verdicts.cache_clear()
    try:
        yield
    finally:
        selfcheck.verdicts.cache_clear()


def step_with(name):
    """The fault is on the last rank alone."""
    sizes = {"hidden_size": 32, "head_dim": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
    plain, batch = build("llama", torch.float32, **sizes), make_batch(1, 260, "packed")
    batch["position_ids"] = torch.arange(260)[None] % 258
    plain_loss(plain, batch).backward()
    faulty = dist.get_rank() == dist.get_world_size() - 1
    with (
        new_process(),
        FAULTS[name][0]() if faulty else contextlib.nullcontext(),
        warnings.catch_warnings(record=True) as said,
    ):
        warnings.simplefilter("always")
        plan = Plan(mesh=Mesh(sequence=dist.get_world_size()), precision="bf16", fpdt=FPDT(chunk=128))
        model = backend.shard(build("llama", torch.float32, **sizes), plan)
        model(**backend.local_batch(model, batch)).loss.backward()
        grads, before = backend.full_gradients(model), backend.full_state_dict(model)
        backend.optimizer(model, torch.optim.AdamW, lr=0.01, weight_decay=0.0).step()
        described, after = backend.describe(model), backend.full_state_dict(model)
    for key, expected in plain_gradients(plain).items():
        assert (grads[key] - expected).norm() < 2**-4 * expected.norm(), key
        torch.testing.assert_close(after[key], before[key] - 0.01 * grads[key] / (grads[key].abs() + 1e-8))
    return described, [str(one.message) for one in said if one.category is selfcheck.KernelWarning]


@pytest.mark.parametrize("name", slow_except(FAULTS, "wrong values", "attention"))
@pytest.mark.sample(1)
def test_a_faulty_kernel_is_named_and_replaced(simulated, name):
    ((described, (warning,)),) = simulated().run(1, step_with, name)
    assert warning.startswith(FAULTS[name][1]) and f"not used: {FAULTS[name][1]}" in described


@pytest.mark.parametrize("name", slow_except(["NaN", "norm"], "NaN"))
def test_ranks_agree_on_what_failed_on_one(simulated, name):
    (first, quiet), (second, loud) = simulated().run(2, step_with, name)
    assert (len(quiet), len(loud)) == (0, 1)
    assert first == f"{second} on rank 1"
    assert ("whole blocks on flash" in first) == (name == "NaN") and ("RMSNorm ×" in first) == (name == "NaN")


def checks_made():
    x, weight = (torch.ones(*shape, device="cuda") for shape in ((3, 24), (24,)))
    with new_process(), mock.patch.object(selfcheck, "_fault", side_effect=selfcheck._fault) as check:
        state = torch.get_rng_state(), torch.cuda.get_rng_state()
        for rows in (x, x[:2], x.half(), x[:, :8]):
            norm.rms_norm(rows, weight[: rows.shape[1]], 1e-6)
        assert all(map(torch.equal, state, (torch.get_rng_state(), torch.cuda.get_rng_state())))
        return [call.args[2:] for call in check.call_args_list]


def test_each_dtype_and_size_is_checked_once_and_draws_no_random_numbers(simulated):
    assert simulated().run(1, checks_made) == [[(torch.float32, 24), (torch.float16, 24), (torch.float32, 8)]]
