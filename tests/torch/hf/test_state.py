"""Modules that change their own state in forward, hooks that depend on the length, and calls that skip the split."""

import copy

import peft
import pytest
import torch
from torch import nn
from transformers.integrations.neftune import neftune_post_forward_hook

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.support import assert_same, build, compare, make_batch, plain_gradients, plain_loss

CHUNKS = Plan(fpdt=FPDT(chunk=6))


class Stateful(nn.Module):
    """Its state changes its result, so a rerun that saw the new state would give other gradients."""

    def __init__(self, inner, update):
        super().__init__()
        self.inner, self.update, self.calls = inner, update, 0
        self.register_buffer("seen", torch.ones((), dtype=torch.float64))

    def forward(self, x):
        self.update(self, x.detach())
        return self.inner(x) * (self.seen.item() + self.calls) ** 0.1


UPDATES = {
    "steps": lambda module, x: module.seen.add_(1),
    "calls": lambda module, x: setattr(module, "calls", module.calls + 1),
    "tokens": lambda module, x: module.seen.add_(x.shape[0]),
    "through data": lambda module, x: module.seen.data.lerp_(x.square().mean().to(module.seen), 0.5),
    "replaced": lambda module, x: setattr(module, "seen", x.abs().max()),
}


def stateful(name):
    model = build("gpt2")
    model.transformer.h[1].mlp = Stateful(model.transformer.h[1].mlp, UPDATES[name])
    return model


def equal(name, plan):
    model = compare(plain := stateful(name), plan, [make_batch(seed=seed) for seed in range(3)], 1e-10)
    assert model.transformer.h[1].mlp.calls == plain.transformer.h[1].mlp.calls


@pytest.mark.parametrize("name", UPDATES)
def test_a_rerun_leaves_no_trace(name):
    equal(name, Plan(zero=3, checkpointing=True))


@pytest.mark.parametrize("plan", [Plan(zero=3, checkpointing=True), Plan(mesh=Mesh(tensor=2), checkpointing=True)])
def test_state_that_does_not_depend_on_the_inputs_is_right_on_ranks(ranks, plan):
    ranks.run(2, equal, "steps", plan)


def refused(names, plan):
    for name in names:
        with pytest.raises(EquishardError, match=r"transformer\.h\.1\.mlp"):
            model = backend.shard(stateful(name), plan)
            backend.forward_backward(model, make_batch())


def test_state_from_some_of_the_tokens_is_refused_by_name(ranks):
    ranks.run(2, refused, ["tokens", "through data", "replaced"], Plan(mesh=Mesh(sequence=2)))


def from_own_rows():
    model = backend.shard(stateful("replaced"), Plan())
    with pytest.raises(EquishardError, match=r"transformer\.h\.1\.mlp.*global_batch"):
        model(**make_batch())


def test_state_from_a_ranks_own_rows_is_refused_by_name(ranks):
    ranks.run(2, from_own_rows)


def in_microbatches(name):
    plain = stateful(name)
    model = backend.shard(copy.deepcopy(plain), Plan(microbatches=2))
    for batch in (make_batch(5, seed=seed) for seed in range(3)):
        plain_loss(plain, batch).backward()
        backend.forward_backward(model, batch)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


@pytest.mark.parametrize("name", UPDATES)
def test_state_from_the_batch_is_the_plain_models(ranks, name):
    ranks.run(2, equal, name, Plan(zero=3))
    ranks.run(2, in_microbatches, name)


def test_any_state_is_refused_in_chunks():
    refused(UPDATES, CHUNKS)


def noisy_embeddings(plan):
    plain = build("gpt2")
    plain.transformer.wte.neftune_noise_alpha = 5.0
    plain.transformer.wte.register_forward_hook(neftune_post_forward_hook)
    model, batch = backend.shard(copy.deepcopy(plain), plan), make_batch()
    for loss in (lambda: plain_loss(plain, batch), lambda: model(**batch).loss):
        torch.manual_seed(0)
        loss().backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    model.transformer.h[0].mlp.register_forward_hook(neftune_post_forward_hook)
    with pytest.raises(EquishardError, match="mlp has a forward hook"):
        model(**batch)


@pytest.mark.parametrize("fpdt", [None, FPDT(chunk=6)])
def test_neftune_has_the_plain_noise_and_no_hook_is_trusted_for_its_origin(ranks, fpdt):
    ranks.run(2, noisy_embeddings, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=fpdt))


def test_a_call_that_bypasses_the_token_split_warns():
    model, batch = backend.shard(build("llama"), CHUNKS), make_batch()
    with pytest.warns(UserWarning, match="runs on whole tokens"):
        model.model(batch["input_ids"])
    prefix = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    tuned = backend.shard(peft.get_peft_model(build("gpt2", torch.float32), prefix), CHUNKS)
    with pytest.warns(UserWarning, match="runs on whole tokens"):
        tuned(**batch)


def blind_padding(plan):
    plain, batch = build("llama"), make_batch(3, kind="left")
    plain.set_attn_implementation("eager")
    plain.float()  # in float64, eager attention gives such a token NaN
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    batch["attention_mask"][-1] = 1  # so that one data rank has no such token
    model = backend.shard(copy.deepcopy(plain), plan)
    plain(**batch).loss.backward()
    with pytest.warns(UserWarning, match="runs on whole tokens"):
        model(**backend.local_batch(model, batch)).loss.backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-4)


@pytest.mark.parametrize("mesh", [Mesh(sequence=2), Mesh(data=2)])
def test_a_label_after_left_padding_has_eager_attentions_loss(ranks, mesh):
    ranks.run(2, blind_padding, Plan(mesh=mesh, zero=3, fpdt=FPDT(chunk=6)))


def checkpointing_errors():
    model = backend.shard(build("gpt2"), Plan(mesh=Mesh(sequence=2), checkpointing=True))
    loss = model(**make_batch()).loss
    loss.backward(retain_graph=True)
    with pytest.raises(EquishardError, match=r"^Checkpointing") as caught:
        loss.backward()
    assert "FPDT" not in str(caught.value)


def test_checkpointing_with_sequence_ranks_does_not_speak_of_fpdt(ranks):
    ranks.run(2, checkpointing_errors)
