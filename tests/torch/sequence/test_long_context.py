"""Ulysses and FPDT on the batches and models that people have."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.sequence import host_memory
from equishard.backends.torch.sequence.disk import Disk
from equishard.backends.torch.sequence.store import Store
from tests.sampling import diagonal
from tests.torch.support import (
    assert_same,
    build,
    check_family,
    compare,
    compare_net,
    make_batch,
    plain_gradients,
    plain_loss,
    with_lora,
)

CHUNKED = Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=6))
BOTH = [CHUNKED, Plan(mesh=Mesh(sequence=2))]


def sparse_labels(plan):
    batches = [make_batch(seed=seed) for seed in range(3)]
    for batch, kept in zip(batches, ([3, 6, 9, 12], [1, 2], [16]), strict=True):  # at boundaries; on one rank only
        batch["labels"] = batch["input_ids"].masked_fill(~torch.isin(torch.arange(17), torch.tensor(kept)), -100)
    plain = build("gpt2")
    model = compare(plain, plan, batches, 1e-10)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(**batches[1]).loss, plain_loss(plain, batches[1]), rtol=0, atol=1e-10)
        assert model(**batches[0] | {"labels": torch.full((2, 17), -100)}).loss == 0


@pytest.mark.parametrize("plan", BOTH)
def test_labels_at_boundaries_and_ranks_without_labels(ranks, plan):
    ranks.run(2, sparse_labels, plan)


def documents_apart(plan):
    plain = build("mistral")
    model, batch = backend.shard(copy.deepcopy(plain), plan), make_batch()
    positions = torch.cat([torch.arange(8), torch.arange(40, 49)])[None]
    logits = model(input_ids=batch["input_ids"], position_ids=positions).logits
    expected = plain(input_ids=batch["input_ids"], position_ids=positions, use_cache=False).logits
    torch.testing.assert_close(logits, expected, rtol=0, atol=1e-5)
    batch["input_ids"][:, :8] = 9
    assert torch.equal(model(input_ids=batch["input_ids"], position_ids=positions).logits[:, 8:], logits[:, 8:])


@pytest.mark.parametrize("plan", [*BOTH, Plan()])
def test_changing_one_document_leaves_the_next_unchanged(ranks, plan):
    ranks.run(2, documents_apart, plan)


@pytest.mark.parametrize(("heads", "key_value", "size"), [(28, 7, 2), (4, 1, 2), (9, 3, 2), (2, 2, 3)])
@pytest.mark.parametrize("fpdt", [None, FPDT(chunk=4, device_budget=3000), FPDT(chunk=1, offload=False)])
@pytest.mark.sample(3)
def test_any_head_count(ranks, heads, key_value, size, fpdt):
    plan = Plan(mesh=Mesh(sequence=size), fpdt=fpdt)
    ranks.run(
        size, check_family, "qwen3", plan, ("packed",), rows=3, num_attention_heads=heads, num_key_value_heads=key_value
    )


ROPES = [
    {"rope_type": "dynamic", "factor": 2.0},
    {
        "rope_type": "longrope",
        "factor": 2.0,
        "short_factor": [1.0, 1.5],
        "long_factor": [2.0, 4.0],
        "original_max_position_embeddings": 8,
    },
    {"rope_type": "yarn", "factor": 2.0},
]


@pytest.mark.parametrize(("rope", "plan"), diagonal(ROPES, [*BOTH, Plan()]))
def test_scaled_rope(ranks, rope, plan):
    changes = {"rope_parameters": rope | {"rope_theta": 100.0}, "max_position_embeddings": 8}
    ranks.run(2, check_family, "llama", plan, ("packed", "plain"), **changes)


@pytest.mark.parametrize("family", ["cohere", "granite", "olmo2", "gpt_neox"])
@pytest.mark.sample(1)
def test_families_that_no_code_names(ranks, family):
    changes = {"granite": {"logits_scaling": 3.0, "embedding_multiplier": 2.0}}.get(family, {})
    ranks.run(2, check_family, family, CHUNKED, ("left",), **changes | {"hidden_size": 48, "head_dim": 8})


def two_models():
    plains = [build("qwen3"), build("qwen3", num_attention_heads=3, num_key_value_heads=1)]
    models, batch = [backend.shard(copy.deepcopy(plain), CHUNKED) for plain in plains], make_batch()
    sum(model(**batch).loss for model in models).backward()
    for model, plain in zip(models, plains, strict=True):
        plain_loss(plain, batch).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


def test_two_models_in_one_process(ranks):
    ranks.run(2, two_models)


def lora(plan):
    batches = [make_batch(kind="packed"), make_batch(kind="left")]
    compare(with_lora(build("llama")), plan, batches, 1e-5)
    compare(with_lora(build("llama"), ["q_proj"], layers_to_transform=[1]), plan, batches, 1e-5)
    compare(with_lora(build("qwen3"), ["v_proj", "lm_head", "embed_tokens"]), plan, batches, 1e-5)
    compare(with_lora(build("gpt2"), fan_in_fan_out=True), plan, batches, 1e-10)


@pytest.mark.parametrize("plan", [*BOTH, Plan(mesh=Mesh(tensor=2)), Plan(mesh=Mesh(tensor=2), sequence_split=True)])
@pytest.mark.sample(1)
def test_lora_with_frozen_embeddings(ranks, plan):
    ranks.run(2, lora, plan)


def directional_derivative(plan):
    """With dropout there is no reference; but backward must be the derivative of the forward that ran."""
    model = backend.shard(build("gpt2", attn_pdrop=0.3, resid_pdrop=0.3, embd_pdrop=0.3), plan)
    batch = make_batch()

    def loss(seed=0):
        torch.manual_seed(seed + dist.get_rank())
        return model(**batch).loss

    assert loss(0) == loss(0) != loss(10)
    loss().backward()
    grads, values = backend.full_gradients(model), []
    for step in (1e-6, -2e-6):
        with backend.gathered(model):
            for name, p in model.named_parameters():
                p += step * grads[name]
        values.append(loss().item())
    assert (values[0] - values[1]) / 2e-6 == pytest.approx(
        sum(g.square().sum() for g in grads.values()).item(), rel=1e-6
    )
    return values


@pytest.mark.parametrize(
    "plan",
    [
        *BOTH,
        Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=6, recompute=True)),
        Plan(mesh=Mesh(tensor=2)),
        Plan(mesh=Mesh(tensor=2), checkpointing=True),
        Plan(mesh=Mesh(tensor=2), sequence_split=True, fpdt=FPDT(chunk=6)),
    ],
)
@pytest.mark.sample(3)
def test_backward_uses_forwards_dropout_masks(ranks, plan):
    first, second = ranks.run(2, directional_derivative, plan)
    assert first == second


def own_losses(plan):
    def preference(log_probs):
        return -torch.nn.functional.logsigmoid(log_probs[0::2].sum(1) / 9 - log_probs[1::2].sum(1) / 9).mean()

    def reference(model, batch):
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
        labels = batch["labels"][:, 1:]
        return preference(logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100))

    batches = [make_batch(4, kind="right")]
    compare(
        build("gpt2"),
        plan,
        batches,
        1e-10,
        loss_of=reference,
        sharded_loss=lambda m, b: preference(backend.token_log_probs(m, b)),
    )
    compare_net(build("gpt2"), plan, batches, reference)


@pytest.mark.parametrize("plan", [*BOTH, Plan(mesh=Mesh(tensor=2), zero=3)])
@pytest.mark.sample(2)
def test_token_log_probs_and_whole_logits_are_differentiable(ranks, plan):
    ranks.run(4, own_losses, plan)


def embeddings_in(plan):
    plain, labels = build("opt"), make_batch()["labels"]
    model = backend.shard(copy.deepcopy(plain), plan)
    given = torch.randn(2, 17, 12, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ours, theirs = given.clone().requires_grad_(), given.clone().requires_grad_()
    model(inputs_embeds=ours, labels=labels).loss.backward()
    plain_loss(plain, {"inputs_embeds": theirs, "labels": labels}).backward()
    assert torch.equal(ours, given)
    torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=1e-12)


@pytest.mark.parametrize("plan", BOTH)
def test_inputs_get_their_gradient_and_are_never_mutated(ranks, plan):
    ranks.run(2, embeddings_in, plan)


class Mixing(nn.Module):
    """A causal convolution whose weights start at zero, as an adapter's would."""

    def __init__(self, inner, width):
        super().__init__()
        self.inner, self.conv = inner, nn.Conv1d(width, width, 2, padding=1)
        nn.init.zeros_(self.conv.weight), nn.init.zeros_(self.conv.bias)

    def forward(self, x):
        return self.inner(x) + self.conv(x.transpose(1, 2))[..., :-1].transpose(1, 2)


def refusals():
    def refusal(model, plan=CHUNKED):
        with pytest.raises(EquishardError) as caught:
            backend.shard(model, plan)
        return str(caught.value)

    hybrid = build("qwen3", num_hidden_layers=4)
    hybrid.model.layers[3].mlp = Mixing(hybrid.model.layers[3].mlp, 20).double()
    with pytest.warns(UserWarning) if dist.get_rank() == 0 else contextlib.nullcontext():
        model = compare(hybrid, CHUNKED, [make_batch(seed=seed) for seed in range(2)], 1e-5)
    assert "1 of 4 blocks run on all tokens at once" in backend.describe(model) and "Mixing" in backend.describe(model)
    dropping = build("opt", layerdrop=0.1)
    assert "layerdrop" in refusal(dropping)
    backend.shard(dropping, Plan(zero=3)).eval()(**make_batch()).loss.backward()  # refused, it was left as it came
    assert "nn.ModuleList" in refusal(nn.Linear(3, 3))


def test_what_couples_tokens_outside_attention_runs_whole_or_is_refused_by_name(ranks):
    ranks.run(2, refusals)


def stored_keys(monkeypatch, plan, grad):
    held, put = [], Store.put
    monkeypatch.setattr(Store, "put", lambda self, *entry: (put(self, *entry), held.append(set(self.entries))))
    model = backend.shard(build("qwen3", num_hidden_layers=4), plan)
    held.clear()
    with torch.set_grad_enabled(grad):
        model(**make_batch())
    monkeypatch.setattr(Store, "put", put)
    return max(held, key=len)


def test_evaluation_stores_nothing_for_backward(monkeypatch):
    keys = stored_keys(monkeypatch, Plan(fpdt=FPDT(chunk=6)), grad=False)
    assert len(keys) <= 2 * 3 and not any(kind == "out" for _, kind, _ in keys)  # one layer's inputs and keys


def test_short_host_memory_chooses_to_recompute_or_refuses(monkeypatch):
    plan = Plan(fpdt=FPDT(chunk=6))
    assert sum(kind == "out" for _, kind, _ in stored_keys(monkeypatch, plan, grad=True)) == 4 * 3
    monkeypatch.setattr(host_memory, "available", lambda: 80_000)
    assert sum(kind == "out" for _, kind, _ in stored_keys(monkeypatch, plan, grad=True)) < 4 * 3
    monkeypatch.setattr(host_memory, "available", lambda: 10_000)
    monkeypatch.setattr(Disk, "free_bytes", lambda _: 0)
    with pytest.raises(EquishardError, match="host memory"):
        stored_keys(monkeypatch, plan, grad=True)


def test_bad_batches_are_named():
    model, batch = backend.shard(build("gpt2"), Plan(fpdt=FPDT(chunk=6))), make_batch()
    for change, why in (
        ({"labels": torch.full((2, 17), 101)}, "outside the vocabulary"),
        ({"labels": batch["labels"][:, 1:]}, "labels have the shape"),
        ({"attention_mask": torch.ones(2, 16)}, "attention_mask must have the shape"),
    ):
        with pytest.raises(EquishardError, match=why):
            model(**batch | change)
    loss = model(**batch).loss
    loss.backward(retain_graph=True)
    with pytest.raises(EquishardError, match="retain_graph"):
        loss.backward()
