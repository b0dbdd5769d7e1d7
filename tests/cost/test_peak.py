"""What a step adds to the resting state is predicted to within 15% of its tracked allocations."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given

from equishard import FPDT, Mesh, Offload, Plan
from equishard.cost import Architecture, Hardware, Workload, predict
from equishard.papers.measure import llama, measure
from equishard.research.allocations import Allocations
from tests.cost.cases import MESHES, cases, config_of, seeded
from tests.kernels.conftest import start_interpreter

PAIRS = [mesh for mesh in MESHES if mesh.size() <= 2]
LONG_ROWS = {"lengths": (256, 381), "sizes": (8,)}  # the peak is mostly activations
SHORT_ROWS = {"lengths": (16,), "sizes": (24,)}  # mostly gradients and gathered weights


def check(ranks, config, plan, workload):
    hardware = Hardware(devices=plan.mesh.size(), kind="cpu")
    cost = predict(Architecture.from_config(config), plan, workload, hardware)
    counted = ranks.run(hardware.devices, measure, config, plan, workload, steps=2, track=True)[0]
    added = cost.added
    assert added == pytest.approx(counted.peak, rel=0.15)
    everywhere = added + cost.host.get("chunks", 0)
    assert everywhere == pytest.approx(counted.peak + counted.host_peak, rel=0.15)
    if cost.device["activations"] > 0.8 * added:  # then the error is theirs alone
        others = added - cost.device["activations"]
        assert cost.device["activations"] == pytest.approx(counted.peak - others, rel=0.15)


@seeded(3)
@given(cases(**LONG_ROWS, meshes=PAIRS))
def test_peak_with_long_rows(ranks, case):
    check(ranks, *case)


def test_a_peak_at_the_end_of_forward(ranks):
    sizes = {"hidden_size": 48, "num_attention_heads": 6, "num_hidden_layers": 1, "ffn_dim": 95, "vocab_size": 101}
    config = {"model_type": "opt", "max_position_embeddings": 381, "dropout": 0.0, **sizes}
    plan = Plan(mesh=Mesh(data=2, tensor=2), zero=1, precision="fp32", sequence_split=True)
    check(ranks, config, plan, Workload(seq_len=381, batch=4, accumulate=2))


@pytest.mark.parametrize("fpdt", [None, FPDT(chunk=256, device_budget=0)])
def test_the_whole_ends_of_a_lone_block_with_split_tokens_count_once(ranks, fpdt):
    plan = Plan(mesh=Mesh(data=1, tensor=2), precision="fp32", fpdt=fpdt, checkpointing=True, sequence_split=True)
    check(ranks, config_of("llama", 4, 4, 8, 95, 1), plan, Workload(seq_len=256, batch=1))


@pytest.mark.slow
def test_a_peak_in_the_update_of_small_buckets_with_bf16_gradients(ranks):
    plan = Plan(mesh=Mesh(data=2), precision="bf16", reduce_dtype="bf16", offload=Offload(optimizer="cpu"))
    check(ranks, config_of("gemma", 4, 1, 24, 383, 3), plan, Workload(seq_len=16, batch=2))


@seeded(2)
@given(cases(**SHORT_ROWS, meshes=PAIRS))
def test_peak_with_short_rows(ranks, case):
    check(ranks, *case)


@pytest.mark.slow
@seeded(112)
@given(cases(**LONG_ROWS) | cases(**SHORT_ROWS))
def test_peak_at_length(ranks, case):
    check(ranks, *case)


@pytest.mark.slow
def test_peak_of_gemma2_in_one_chunk_on_four_tensor_ranks(ranks):
    """The peak is in attention's backward, when the norm after attention has freed what it saved."""
    config = config_of("gemma2", 6, 2, 8, 143, 1, 256, tie_word_embeddings=False, sliding_window=4096)
    plan = Plan(
        mesh=Mesh(data=1, tensor=4),
        precision="bf16",
        offload=Offload(optimizer="cpu"),
        fpdt=FPDT(chunk=381, device_budget=0),
    )
    check(ranks, config, plan, Workload(seq_len=381, batch=1))


def peak_on_gpu(*args):
    """cuBLAS's workspaces, the probes' leftovers and the resting state all count."""
    measure(*args, steps=2, track=True)
    return torch.cuda.max_memory_allocated()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "tokens", "settings"),
    [
        (4, 4096, {}),
        (1, 32768, {"checkpointing": True}),
        (1, 32768, {"fpdt": FPDT(device_budget=0)}),
        (1, 131072, {"fpdt": FPDT(device_budget=0)}),
    ],
)
def test_peak_on_a_gpu(gpu_ranks, rows, tokens, settings):
    """Llama-3.2-1B's shape."""
    sizes = {"intermediate_size": 8192, "num_key_value_heads": 8, "vocab_size": 128256, "tie_word_embeddings": True}
    config, plan = llama(2048, 16, 32, **sizes), Plan(mesh=Mesh(data=1), precision="bf16", **settings)
    workload = Workload(seq_len=tokens, batch=rows)
    try:
        (measured,) = gpu_ranks.run(1, peak_on_gpu, config, plan, workload)
    finally:
        gpu_ranks.close()
    assert predict(Architecture.from_config(config), plan, workload).peak == pytest.approx(measured, rel=0.1)


def test_the_tracker_counts_new_storages_until_they_are_freed():
    old = torch.zeros(1000)
    with Allocations() as seen:
        old.add_(1).view(10, 100)
        assert seen.peak == 0
        new = old * 2
        window = new[:10]
        (new.double() + 1).sum()
        assert (seen.live, seen.peak) == (4000, 4000 + 2 * 8000)
        del new
        assert seen.live == 4000
        del window
    assert seen.live == 0


def test_the_tracker_sees_what_autograd_keeps():
    x = torch.ones(1000, requires_grad=True)
    with Allocations() as seen:
        loss = x.exp().sum()
        assert seen.live == 4004
        loss.backward()
        x.grad = None
        assert seen.live == 4


def peaks_with_interpreted_kernels(cases):
    from equishard.backends import torch as backend
    from equishard.backends.torch.hf.kernels import apply_kernels
    from equishard.backends.torch.utils.patches import Patches

    def shard_as_on_a_gpu(model, plan, extensions, shard=backend.shard):
        assert len(apply_kernels(model, Patches(), "cpu")) == 4
        return shard(model, plan)

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    with mock.patch.object(backend, "shard", shard_as_on_a_gpu):
        return [measure(*case, steps=2, track=True).peak for case in cases]


@pytest.mark.slow
def test_peak_with_the_kernels_in_the_interpreter():
    """The formulas for a GPU, as far as a CPU can check them."""
    config, workload = llama(64, 2, 4, num_key_value_heads=2), Workload(seq_len=384)
    savings = ({}, {"checkpointing": True}, {"fpdt": FPDT(chunk=192, device_budget=0)})
    cases = [(config, Plan(precision="fp16", **saving), workload) for saving in savings]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), start_interpreter) as pool:
        peaks = pool.submit(peaks_with_interpreted_kernels, cases).result()
    predicted = [predict(Architecture.from_config(config), plan, workload).added for _, plan, _ in cases]
    assert predicted == pytest.approx(peaks, rel=0.15)
