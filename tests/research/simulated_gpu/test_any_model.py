"""FPDT for models that are no stock decoders, on the simulated GPU: its results, and its memory for each token."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import start
from equishard.research.simulated_gpu import current
from tests.sampling import slow
from tests.torch.sequence.own_models import make, shifted_loss
from tests.torch.support import plain_gradients
from tests.torch.test_gpu import error, on_a_gpu

WIDTH = 2048


def example_gpt(*sizes):
    return runpy.run_path(str(Path(__file__).parents[3] / "examples/long_gpt.py"))["GPT"](*sizes)


def as_close_as_without_chunks(kind, mesh):
    start()
    torch.manual_seed(0)
    plain, batch, loss, _ = make("llama" if kind == "example" else kind)
    plain, loss = (example_gpt(301, 128, 2, 2), shifted_loss) if kind == "example" else (plain.float(), loss)
    rows = batch(2, 301 if kind == "example" else 45, 0)
    loss(plain, {key: value.float() if value.is_floating_point() else value for key, value in rows.items()}).backward()
    errors = []
    for plan in (Plan(mesh=mesh, zero=3, precision="bf16", fpdt=FPDT(chunk=rows_chunk(kind))), Plan(precision="bf16")):
        model = backend.shard(copy.deepcopy(plain), plan)
        with warnings.catch_warnings(action="error", category=UserWarning):
            loss(model, backend.local_batch(model, rows)).backward()
        errors.append(error(backend.full_gradients(model), plain_gradients(plain)))
    assert errors[0] <= 1.5 * errors[1], errors


def rows_chunk(kind):
    return 128 if kind == "example" else 16


@on_a_gpu
@pytest.mark.parametrize(
    ("kind", "mesh"),
    [("example", Mesh(sequence=2)), slow("example", Mesh()), slow("reward", Mesh(sequence=2)), slow("bart", Mesh())],
    ids=str,
)
def test_bf16_gradients(gpu_ranks, kind, mesh):
    gpu_ranks.run(2, as_close_as_without_chunks, kind, mesh)


def bytes_for_each_token(model, loss_at, lengths):
    model, peaks = backend.shard(model, Plan(precision="bf16", fpdt=FPDT(chunk=4096, device_budget=0))), []
    for tokens in (8192, *lengths):  # the first step makes the gradients' buffers
        current().take_report()
        with warnings.catch_warnings(action="error", category=UserWarning):
            loss_at(model, tokens).backward()
        peaks.append(current().take_report().peak_device_bytes)
    return (peaks[2] - peaks[1]) / (lengths[1] - lengths[0])


def growth_of_gpt(with_head):
    def loss_at(model, tokens):
        ids = torch.zeros(1, tokens, dtype=torch.long, device="cuda")
        result = model(ids)
        return F.cross_entropy(result[:, :-1].flatten(0, 1), ids[:, 1:].flatten()) if with_head else result.sum()

    with torch.device("meta"):
        model = example_gpt(50304, WIDTH, 2, 16)
    if not with_head:
        model.norm = model.head = torch.nn.Identity()
    return bytes_for_each_token(model, loss_at, (2**17, 2**17 + 2**15))


@pytest.mark.slow
@pytest.mark.parametrize("with_head", [False, True])
def test_a_gpt_grows_by_at_most_8_kib_a_token_beyond_its_own_tensors(simulated, with_head):
    """Those are the rotary angles in fp32, their two tables in bf16, the ids, and the last norm's result."""
    own = 64 * (4 + 2 + 2) + 8 + 2 * WIDTH * with_head
    (growth,) = simulated(values=False).run(1, growth_of_gpt, with_head)
    print(f"bytes a token: {growth:.0f}, of which the model's own: {own}")
    assert growth <= 8 * 1024 + own


def growth_of_wan():
    from diffusers import WanTransformer3DModel

    def loss_at(model, tokens):
        video = torch.zeros(1, 16, tokens // 4096, 128, 128, device="cuda")
        return model(video, video.new_ones(1), video.new_zeros(1, 512, 4096)).sample.square().mean()

    model = WanTransformer3DModel(num_attention_heads=12, ffn_dim=8960, num_layers=2)  # the 1.3B model's blocks
    return bytes_for_each_token(model, loss_at, (2**16, 2**16 + 2**15))


@pytest.mark.slow
def test_wan_grows_by_its_own_tensors(simulated):
    """Its head computes in fp32, and holds four such tensors of its width at once."""
    pytest.importorskip("diffusers")
    (growth,) = simulated(values=False).run(1, growth_of_wan)
    print(f"bytes a token: {growth:.0f}")
    assert growth <= 8 * 1024 + 4 * 4 * 1536
