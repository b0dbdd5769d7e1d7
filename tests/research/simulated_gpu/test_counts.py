"""What the backend does on a GPU, by the simulator's counts."""

import functools
from unittest import mock

import pytest
import torch

from equishard import FPDT, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.cost import Architecture, Workload, predict
from equishard.kernels import selfcheck
from equishard.papers.measure import llama
from equishard.research.simulated_gpu import current
from tests.sampling import slow
from tests.torch.hf.test_hybrids import CURRENT
from tests.torch.support import build, make_batch

LLAMA_1B = llama(
    2048, 16, 32, intermediate_size=8192, num_key_value_heads=8, vocab_size=128256, tie_word_embeddings=True
)


def attention_calls(tokens, chunk, dtype):
    q = torch.randn(1, tokens, 2, 32, device="cuda", dtype=dtype, requires_grad=True)
    for _ in range(2):  # the first call runs the safety net
        current().take_report()
        backend.fpdt_attention(q, q, q, chunk=chunk).sum().backward()
    counts = current().take_report().operations
    return {name.split("_")[4]: count for name, count in counts.items() if name.endswith("_attention")}


@pytest.mark.parametrize(
    ("profile", "tokens", "chunk", "dtype", "expected"),
    [
        ("h100", 256, 128, torch.bfloat16, {"cudnn": 3}),
        ("h100", 640, 256, torch.bfloat16, {"cudnn": 3, "flash": 3}),  # a short last chunk would need new plans
        ("h100", 128, 64, torch.bfloat16, {"flash": 3}),
        ("h100", 256, 128, torch.float32, {"efficient": 3}),
        ("a100", 256, 128, torch.bfloat16, {"flash": 3}),
        ("rocm", 256, 128, torch.bfloat16, {"flash": 3}),
        ("rocm", 100, 50, torch.float32, {"efficient": 3}),
    ],
)
def test_the_operator_for_whole_blocks(simulated, profile, tokens, chunk, dtype, expected):
    assert simulated(profile).run(1, attention_calls, tokens, chunk, dtype) == [expected]


def masked_calls(dtype, newer_flash):
    """Documents of 100 and 156 tokens in chunks of 128: a cut and a causal block on the diagonal, and one below it."""
    q = torch.randn(1, 256, 2, 32, device="cuda", dtype=dtype, requires_grad=True)
    documents = (torch.arange(256) >= 100).long()[None]
    if newer_flash:
        torch.nn.attention.register_flash_attention_impl(newer_flash, register_fn=mock.Mock)
        torch.nn.attention.activate_flash_attention_impl(newer_flash)
    for _ in range(2):
        current().take_report()
        backend.fpdt_attention(q, q, q, chunk=128, documents=documents).sum().backward()
    torch.nn.attention.restore_flash_attention_impl(_raise_warn=False)
    forwards = {
        name for name in current().take_report().operations if name.endswith(("attention", "forward", "d_kernel"))
    }
    return forwards - {MASKED}, {use.name for use in selfcheck.verdicts().checked if "FA3" in use.name}


MASKED, VARLEN = "triton.attention_triton.forward_kernel", "_flash_attention_forward"


@pytest.mark.parametrize(
    ("profile", "dtype", "newer_flash", "expected"),
    [
        ("h100", torch.bfloat16, None, {VARLEN, "_scaled_dot_product_cudnn_attention"}),
        ("h100", torch.bfloat16, "FA3", {VARLEN, "_scaled_dot_product_flash_attention"}),
        slow("h100", torch.float32, None, {"_scaled_dot_product_efficient_attention"}),
        slow("rocm", torch.bfloat16, None, {"_scaled_dot_product_flash_attention"}),
    ],
)
def test_the_operators_for_packed_documents(simulated, profile, dtype, newer_flash, expected):
    ((operators, checked),) = simulated(profile).run(1, masked_calls, dtype, newer_flash)
    assert operators == expected
    assert not newer_flash or checked == {"varlen (FA3) attention", "flash (FA3) attention"}


def described_after_a_step():
    model = backend.shard(
        build("mistral", torch.float32, head_dim=16), Plan(precision="bf16", fpdt=FPDT(chunk=8, device_budget=0))
    )
    model(**backend.local_batch(model, make_batch())).loss.backward()
    backend.optimizer(model, torch.optim.AdamW).step()
    return backend.describe(model)


def test_rocm_runs_the_triton_kernels(simulated):
    (described,) = simulated("rocm").run(1, described_after_a_step)
    assert "whole blocks on flash, cut ones on the Triton kernel" in described and "not used" not in described
    launched = {name.split(".")[1] for name in simulated("rocm").reports[0].operations if name.startswith("triton.")}
    assert launched == {"adamw", "attention_triton", "glu", "loss", "merge", "norm", "rope"}


def second_step(config, plan, rows, tokens):
    """Its report. No plan stands for the plain model under torch's checkpointing."""
    import transformers

    with torch.device("cuda" if plan is None else "meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config)).train()
    ids = torch.zeros(rows, tokens, dtype=torch.int64)
    if plan is None:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        optimizer, ids = torch.optim.SGD(model.parameters()), ids.cuda()
    else:
        optimizer = backend.optimizer(backend.shard(model, plan), torch.optim.AdamW, max_grad_norm=1.0)
    for _ in range(2):
        current().take_report()
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step(), optimizer.zero_grad()
    return current().take_report()


@pytest.mark.parametrize("family", ["llama", slow("gemma2"), slow("qwen3")])
def test_fpdt_does_no_more_products_than_checkpointing_and_attends_once(simulated, family):
    config = llama(64, 2, 2, model_type=family, head_dim=32, num_key_value_heads=1, attn_logit_softcapping=None)
    (plain,) = simulated().run(1, second_step, config, None, 1, 48)
    (ours,) = simulated().run(
        1, second_step, config, Plan(precision="bf16", fpdt=FPDT(chunk=16, device_budget=0)), 1, 48
    )
    # Eager attention, which is Gemma 2's only one, counts among the products: two in each of four passes of two layers.
    eager = 2 * 4 * 2 * (2 * 2 * 48 * 48 * 32) if plain.operations["bmm"] > 2 else 0
    assert 0.95 * (plain.product_flops - eager) < ours.product_flops <= plain.product_flops - eager
    blocks = 2 * (1 + 2 + 3)
    calls = [count for name, count in ours.operations.items() if "attention" in name]
    assert calls == [blocks, blocks]  # forward, and backward


def peak_and_prediction(simulated, config, rows, tokens, **settings):
    pool, plan = simulated(values=False), Plan(mesh=Mesh(data=1), precision="bf16", **settings)
    (report,) = pool.run(1, second_step, config, plan, rows, tokens)
    predicted = predict(Architecture.from_config(config), plan, Workload(seq_len=tokens, batch=rows))
    assert predicted.peak == pytest.approx(report.peak_device_bytes, rel=0.1)
    return report.peak_device_bytes


@pytest.mark.parametrize("layers", [1, slow(16)])
@pytest.mark.slow
def test_llama_1b_grows_by_at_most_8_kib_a_token_as_predicted(simulated, layers):
    config = LLAMA_1B | {"num_hidden_layers": layers}
    short, long = (
        peak_and_prediction(simulated, config, 1, tokens, fpdt=FPDT(device_budget=0)) for tokens in (2**16, 2**17)
    )
    print(f"peak GiB: {short / 2**30:.2f}, {long / 2**30:.2f}; bytes a token: {(long - short) / 2**16:.0f}")
    assert long - short <= 8192 * 2**16


@pytest.mark.parametrize("layers", [slow(3), slow(16)])
def test_a_lone_rank_at_stage_3_holds_no_16_bit_blocks_at_its_peak(simulated, layers):
    config = LLAMA_1B | {"num_hidden_layers": layers}
    resident, evicted = (peak_and_prediction(simulated, config, 4, 4096, zero=zero) for zero in (0, 3))
    print(f"peak GiB: {resident / 2**30:.2f}, {evicted / 2**30:.2f}")
    block = 2 * 2048 * (2 * 2048 + 2 * 512 + 3 * 8192)
    assert resident - evicted >= (layers - 1) * block


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{"checkpointing": True}, {"offload": Offload(optimizer="cpu"), "zero": 2}])
def test_other_peaks_are_predicted(simulated, settings):
    peak_and_prediction(simulated, LLAMA_1B | {"num_hidden_layers": 4}, 1, 16384, **settings)


@functools.cache
def growth(family):
    """Device bytes for each further token of an FPDT step. Interpreting the Triton kernels would take minutes."""
    from equishard.research.families.models import tiny_model

    model, peaks = (
        backend.shard(tiny_model(family), Plan(precision="bf16", fpdt=FPDT(chunk=32, device_budget=0), kernels=False)),
        [],
    )
    for tokens in (32, 288, 352):  # the first runs the safety net; the store's copies in flight level off at 9 chunks
        ids = torch.full((1, tokens), 5)
        model.zero_grad()
        current().take_report()
        model(input_ids=ids, labels=ids).loss.backward()
        peaks.append(current().take_report().peak_device_bytes)
    return (peaks[2] - peaks[1]) / 64


@pytest.mark.slow
@pytest.mark.parametrize("family", CURRENT)
def test_current_families_grow_at_most_twice_as_fast_as_llama(simulated, family):
    own, reference = (simulated().run(1, growth, one)[0] for one in (family, "llama"))
    print(f"bytes a token: {own:.0f}, and Llama {reference:.0f}")
    assert own <= 2 * reference
