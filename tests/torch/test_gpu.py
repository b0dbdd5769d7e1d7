"""The CUDA path in bf16, on NCCL ranks that share a GPU if there is only one.

Without a GPU the same tests run on the simulated one, where a race or a mixed device fails them too.
"""

import contextlib
import copy
import warnings
from unittest import mock

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from equishard import FPDT, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm.group import Group
from equishard.backends.torch.comm.launch import start
from equishard.backends.torch.utils.streams import LateValues, SideStream
from tests.sampling import diagonal, slow, slow_except
from tests.torch.support import build, dense_attention, make_batch, plain_gradients, plain_loss


def on_a_gpu(test):
    return pytest.mark.gpu(pytest.mark.simulated(test))


CHUNKS = FPDT(chunk=128, device_budget=0)
PLANS = {
    "alone": (1, {}),
    "checkpointing": (1, {"checkpointing": True}),
    "no kernels": (1, {"kernels": False, "fpdt": CHUNKS}),
    "stage 3 alone": (1, {"zero": 3}),
    "fpdt": (1, {"fpdt": CHUNKS}),
    "fpdt recomputed": (1, {"fpdt": FPDT(chunk=128, recompute=True, device_budget=2**20)}),
    **{f"stage {zero}": (2, {"zero": zero}) for zero in range(4)},
    "mics": (2, {"mesh": Mesh(replica=2), "zero": 3}),
    "tensor": (2, {"mesh": Mesh(tensor=2)}),
    "sequence split": (2, {"mesh": Mesh(tensor=2), "sequence_split": True}),
    "ulysses": (2, {"mesh": Mesh(sequence=2), "zero": 1}),
    "cpu offload": (2, {"zero": 3, "offload": Offload(optimizer="cpu", parameters="cpu")}),
    "disk offload": (2, {"zero": 3, "offload": Offload(optimizer="disk", parameters="disk")}),
    "pipeline": (2, {"mesh": Mesh(pipeline=2), "zero": 1}),
    "pipeline of chunks": (2, {"mesh": Mesh(pipeline=2), "fpdt": CHUNKS}),
    "pipeline at stage 3": (
        4,
        {"mesh": Mesh(pipeline=2), "zero": 3, "offload": Offload(optimizer="cpu", parameters="cpu")},
    ),
    "composed": (4, {"mesh": Mesh(sequence=2, tensor=2), "zero": 3, "fpdt": CHUNKS}),
}


QUICK = {"stage 3 alone": "packed", "fpdt": "packed", "stage 3": "plain", "tensor": "plain", "cpu offload": "plain"}
"""`make test` runs these. `make test-all` and `pytest -m gpu` run every plan on both kinds of batch."""


def llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 328, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=1001, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    model = transformers.LlamaForCausalLM(config)
    for p in model.parameters():
        p.data = p.data.bfloat16().float()
    return model


def error(got, expected):
    return float(torch.cat([(got[k].cpu().float() - g.cpu()).flatten() for k, g in expected.items()]).norm())


def as_close_as_plain_bf16(options, kind):
    device, batch = start(), make_batch(2, 333, kind)
    exact, rounded = llama().to(device), llama().to(device)
    for p in rounded.parameters():  # not the buffers
        p.data = p.data.bfloat16()
    model = backend.shard(llama(), Plan(precision="bf16", **options))
    on_device = {key: value.to(device) for key, value in batch.items()}
    expected = plain_loss(exact, on_device)
    expected.backward()
    rounded(**on_device, use_cache=False).loss.backward()
    loss = model(**backend.local_batch(model, batch)).loss
    loss.backward()
    reference = plain_gradients(exact)
    assert loss.item() == pytest.approx(expected.item(), abs=0.01)
    grads = backend.full_gradients(model)
    assert error(grads, reference) <= 1.5 * error(plain_gradients(rounded), reference)
    for name, p in exact.named_parameters():
        p.grad = grads[name].to(device)
    torch.nn.utils.clip_grad_norm_(exact.parameters(), 0.1)
    torch.optim.AdamW(exact.parameters()).step()
    backend.optimizer(model, torch.optim.AdamW, max_grad_norm=0.1).step()
    torch.testing.assert_close(backend.full_state_dict(model), exact.cpu().state_dict(), rtol=0, atol=1e-6)
    master = backend.full_state_dict(model)["lm_head.weight"]
    with backend.gathered(model):
        assert torch.equal(model.lm_head.weight.cpu(), master.bfloat16())
    return backend.describe(model)


def suits_cudnn():
    return not torch.version.hip and torch.cuda.get_device_capability()[0] in (9, 10)


@on_a_gpu
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, kind) if QUICK.get(name) == kind else slow(name, kind) for name in PLANS for kind in ("plain", "packed")]
    + [slow(name, "left") for name in ("checkpointing", "stage 3", "tensor", "pipeline")],
)
@pytest.mark.sample(3)
def test_bf16_gradients_and_step(gpu_ranks, name, kind):
    size, options = PLANS[name]
    described = gpu_ranks.run(size, as_close_as_plain_bf16, options, kind)[0]
    assert "NCCL" in described and "not used" not in described
    if name == "fpdt" and gpu_ranks.run(1, suits_cudnn)[0]:
        assert "whole blocks on cuDNN" in described


@pytest.mark.parametrize("name", ["alone", slow("composed")])
def test_bf16_gradients_and_step_on_the_cpu(ranks, name):
    size, options = PLANS[name]
    assert "CPU" in ranks.run(size, as_close_as_plain_bf16, options, "packed")[0]


def three_steps(options, hostile):
    """`hostile` stalls every side stream and collective, fills free memory with NaN, and leaves the default stream."""
    cuda = start().type == "cuda"
    running, begin = SideStream.running, Group._start

    @contextlib.contextmanager
    def slow_stream(self, after=None):
        with running(self, after) as done:
            if cuda:
                torch.cuda._sleep(5_000_000)
            yield done

    def slow_collective(self, *call):
        if cuda and torch.distributed.get_rank() == 1:  # the other rank's collective then ends late
            torch.cuda._sleep(5_000_000)
        return begin(self, *call)

    with (
        pytest.MonkeyPatch.context() as patch,
        sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]),  # the efficient operator adds in no fixed order
        torch.cuda.stream(torch.cuda.Stream()) if hostile and cuda else contextlib.nullcontext(),
    ):
        if hostile:
            patch.setattr(SideStream, "running", slow_stream)
            patch.setattr(Group, "_start", slow_collective)
            patch.setattr(torch, "empty", lambda *a, empty=torch.empty, **k: poisoned(empty(*a, **k)))
        model = backend.shard(llama(), Plan(precision="fp32", **options))  # fp32 attention is deterministic
        optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.1)
        for seed in range(3):
            model(**backend.local_batch(model, make_batch(2, 333 if cuda else 133, seed=seed))).loss.backward()
            optimizer.step(), optimizer.zero_grad()
        return backend.full_state_dict(model)


def poisoned(tensor):
    if tensor.is_floating_point() and not tensor.is_meta:
        tensor.data.fill_(torch.nan)
    return tensor


def unmoved_by_timing(options):
    torch.testing.assert_close(three_steps(options, True), three_steps(options, False), rtol=0, atol=1e-7)


@on_a_gpu
@pytest.mark.parametrize(
    "name", slow_except(["fpdt", "stage 1", "stage 2", "stage 3", "cpu offload", "pipeline", "composed"], "stage 2")
)
@pytest.mark.slow
def test_slow_streams_and_poisoned_buffers_change_nothing(gpu_ranks, name):
    gpu_ranks.run(PLANS[name][0], unmoved_by_timing, PLANS[name][1])


@pytest.mark.parametrize("name", ["fpdt", "cpu offload"])
@pytest.mark.sample(1)
def test_poisoned_buffers_change_nothing_on_the_cpu(ranks, name):
    ranks.run(PLANS[name][0], unmoved_by_timing, PLANS[name][1])


def never_waits(options, kind):
    model = backend.shard(llama(), Plan(precision="bf16", **options))
    optimizer = backend.optimizer(model, torch.optim.AdamW, max_grad_norm=1.0)
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            model(**backend.local_batch(model, make_batch(2, 333, kind))).loss.backward()
            optimizer.step(), optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return optimizer.skipped


@on_a_gpu
@pytest.mark.parametrize(
    ("name", "kind"),
    [("fpdt", "plain"), ("alone", "right"), slow("alone", "packed"), slow("pipeline", "left")]
    + [slow(name, "plain") for name in ("alone", "checkpointing", "stage 3", "pipeline")],
)
def test_a_step_never_makes_the_host_wait(gpu_ranks, name, kind):
    assert not any(gpu_ranks.run(PLANS[name][0], never_waits, PLANS[name][1], kind))


class Centred(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        return y - y.mean(0)


def own_code_on_parts(plan):
    """In fp32. Blocks that run bare and one that couples rows, with a loss that gathers. The last rank has one row."""
    device = start()
    torch.manual_seed(0)
    middle = torch.nn.Tanh() if plan.microbatches else Centred(8, 8)
    plain = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), middle, torch.nn.Linear(8, 5)).to(device)
    model = backend.shard(copy.deepcopy(plain), plan)
    batch = {"input": torch.randn(3, 8), "labels": torch.tensor([1, -100, 4])}
    whole = {key: value.to(device) for key, value in batch.items()}

    def loss_fn(scores, batch):
        return torch.nn.functional.cross_entropy(scores, batch["labels"]) + (scores @ scores.T).logsumexp(1).mean()

    for _ in range(3):
        loss_fn(plain(whole["input"]), whole).backward()
        backend.forward_backward(model, batch, loss_fn)
    expected = plain_gradients(plain)
    return error(backend.full_gradients(model), expected) / error(dict.fromkeys(expected, torch.zeros(())), expected)


@on_a_gpu
@pytest.mark.parametrize(
    "plan", [Plan(zero=3), slow(Plan(microbatches=2)), slow(Plan(mesh=Mesh(pipeline=2), microbatches=2))]
)
def test_a_loss_and_a_block_of_the_users_own(gpu_ranks, plan):
    assert max(gpu_ranks.run(2, own_code_on_parts, plan)) < 1e-5


def follows_the_schedule(schedule):
    """In fp32, so that a send that overtakes its producer shows. The second step must not make the host wait."""
    plain, batch = build("llama", torch.float32, num_hidden_layers=4, hidden_size=192, head_dim=32), make_batch(5, 33)
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(pipeline=2), zero=3, schedule=schedule))
    plain_loss(plain, batch).backward()
    for mode in ("default", "error"):
        model.zero_grad()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            backend.forward_backward(model, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    expected = plain_gradients(plain)
    return error(backend.full_gradients(model), expected) / error(dict.fromkeys(expected, torch.zeros(())), expected)


@on_a_gpu
@pytest.mark.parametrize("schedule", slow_except(["1f1b", "interleaved", "gpipe"], "interleaved"))
def test_a_pipeline_follows_its_schedule(gpu_ranks, schedule):
    assert max(gpu_ranks.run(2, follows_the_schedule, schedule)) < 1e-3


def mixture():
    """Every token takes all four experts, so rounding cannot change a route."""
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 64, "num_attention_heads": 4}
    model = build(
        "mixtral", torch.float32, num_local_experts=4, num_experts_per_tok=4, output_router_logits=True, **sizes
    )
    for p in model.parameters():
        p.data = (p.data * (0.2 if p.ndim > 1 else 1)).bfloat16().float()
    return model


def divided_experts(options):
    device, batch = start(), make_batch(2, 333)
    exact, rounded = mixture().to(device), mixture().to(device)
    for p in rounded.parameters():
        p.data = p.data.bfloat16()
    for plain in (exact, rounded):
        plain(**{key: value.to(device) for key, value in batch.items()}, use_cache=False).loss.backward()
    model = backend.shard(mixture(), Plan(mesh=Mesh(expert=2), precision="bf16", **options))
    optimizer, local = backend.optimizer(model, torch.optim.AdamW), backend.local_batch(model, batch)
    model(**local).loss.backward()
    reference = plain_gradients(exact)
    assert error(backend.full_gradients(model), reference) <= 1.5 * error(plain_gradients(rounded), reference)
    optimizer.step(), optimizer.zero_grad()
    reading = mock.patch.object(LateValues, "read", autospec=True, side_effect=LateValues.read)
    with warnings.catch_warnings(record=True, action="always") as caught, reading as read:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            model(**local).loss.backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    others = sum("synchroniz" in str(one.message) and "debug mode" not in str(one.message) for one in caught)
    return read.call_count + others  # the counts are read after a wait for an event, of which torch does not warn


@on_a_gpu
@pytest.mark.parametrize(("options", "forwards"), [({"zero": 3}, 1), ({"zero": 1, "fpdt": CHUNKS}, 6)])
@pytest.mark.slow
def test_divided_experts_make_the_host_wait_once_a_layer(gpu_ranks, options, forwards):
    """FPDT runs each of its three chunks twice. Only some GPUs have grouped products that do not wait themselves."""
    waits = gpu_ranks.run(2, divided_experts, options)
    assert waits == [2 * forwards] * 2 or not gpu_ranks.run(1, suits_cudnn)[0]


def equals_dense_attention(tokens, dim, cudnn):
    torch.manual_seed(0)
    q, k, v, grad = (torch.randn(2, tokens, heads, dim, device="cuda").bfloat16() for heads in (4, 2, 2, 4))
    ours, exact = (
        [t.to(dtype).detach().requires_grad_() for t in (q, k, v)] for dtype in (torch.bfloat16, torch.float32)
    )
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, *[SDPBackend.CUDNN_ATTENTION] * cudnn]):
        got = backend.fpdt_attention(*ours, chunk=256, offload=True)
        got.backward(grad)
    expected = dense_attention(*exact, torch.ones(tokens, tokens, dtype=torch.bool, device="cuda").tril())
    expected.backward(grad.float())
    for a, b in zip((got, *(t.grad for t in ours)), (expected, *(t.grad for t in exact)), strict=True):
        assert (a.float() - b).norm() < 2**-7 * b.norm()


@on_a_gpu
@pytest.mark.parametrize(("cudnn", "dim", "tokens"), diagonal([True, False], [20, 64, 128, 256], [1024, 1025, 1100]))
@pytest.mark.sample(2)
def test_attention_operators(gpu_ranks, tokens, dim, cudnn):
    gpu_ranks.run(1, equals_dense_attention, tokens, dim, cudnn)


def very_negative_scores(chunk, dtype):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2 * chunk + 5, heads, 64, device="cuda") for heads in (4, 2, 2))
    q[..., 0], k[..., 0] = -4096, 0.25
    ours, exact = (
        [t.to(dtype).to(kind, copy=True).requires_grad_() for t in (q, k, v)] for kind in (dtype, torch.float64)
    )
    allowed = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device="cuda").tril()
    grad = torch.randn_like(q).to(dtype)
    backend.fpdt_attention(*ours, chunk=chunk, offload=True).backward(grad)
    dense_attention(*exact, allowed).backward(grad.double())
    for a, b in zip(ours, exact, strict=True):
        assert (a.grad - b.grad).norm() < (2**-6 if dtype == torch.bfloat16 else 1e-4) * b.grad.norm()


@on_a_gpu
@pytest.mark.parametrize(("chunk", "dtype"), [(64, torch.bfloat16), (128, torch.bfloat16), (50, torch.float32)])
def test_very_negative_scores_give_the_right_gradients(gpu_ranks, chunk, dtype):
    gpu_ranks.run(1, very_negative_scores, chunk, dtype)
