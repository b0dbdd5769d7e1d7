"""transformers' models in a pipeline, against the plain ones."""

import copy
import dataclasses

import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.pipeline import SCHEDULES
from tests.torch.support import (
    assert_same,
    build,
    compare,
    make_batch,
    plain_gradients,
    plain_loss,
    tolerance_of,
    with_lora,
)

SHAPES = [(7, 11, "left"), (2, 19, "packed"), (5, 6, "plain")]
"""Rows, tokens and kind: a later batch is longer, or has fewer rows than there are stages."""


def deep(family, layers=5, **changes):
    alternating = {"layer_types": (["sliding_attention", "full_attention"] * layers)[:layers]}
    changes |= alternating if family in ("qwen2", "gemma2", "gemma3_text") else {}
    return build(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": layers}, **changes)


def batches(packed=True):
    kinds = [kind if packed or kind != "packed" else "right" for *_, kind in SHAPES]
    return [make_batch(*shape[:2], kind, seed) for seed, (shape, kind) in enumerate(zip(SHAPES, kinds, strict=True))]


def compare_scheduled(plain, plan, batches, tolerance, loss_of=plain_loss, cls=torch.optim.AdamW, **settings):
    """`compare`, through `forward_backward` and `evaluate`."""
    settings = {"lr": 0.01} | ({"eps": 1e-3} if cls is torch.optim.AdamW else {}) | settings
    model, close = backend.shard(copy.deepcopy(plain), plan), {"rtol": tolerance, "atol": tolerance}
    ours = backend.optimizer(model, cls, max_grad_norm=0.5, **settings)
    theirs = cls([p for p in plain.parameters() if p.requires_grad], **settings)
    for batch in batches:
        (expected := loss_of(plain, batch)).backward()
        torch.testing.assert_close(backend.evaluate(model, batch), expected, check_dtype=False, **close)
        torch.testing.assert_close(backend.forward_backward(model, batch), expected, check_dtype=False, **close)
        assert_same(backend.full_gradients(model), plain_gradients(plain), tolerance)
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        for optimizer in (ours, theirs):
            optimizer.step()
            optimizer.zero_grad()
        torch.testing.assert_close(ours.grad_norm, norm, **close)
    assert_same(backend.full_state_dict(model), plain.state_dict(), tolerance)
    return model


def scheduled(family, plan, layers=5):
    compare_scheduled(deep(family, layers), plan, batches(family != "opt"), tolerance_of(family))


def plain_loop(family, plan, layers=5):
    compare(deep(family, layers), plan, batches(family != "opt"), tolerance_of(family))


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("stages", [2, 3, 4])
def test_each_schedule_gives_the_plain_result(ranks, stages, schedule):
    """GPT-2's embedding is tied to its head."""
    plan = Plan(mesh=Mesh(pipeline=stages), schedule=schedule)
    ranks.run(stages, scheduled, "gpt2", plan, 2 * stages + 1)


@pytest.mark.sample(4)
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@pytest.mark.parametrize("family", ["opt", "llama", "gemma2", "gemma3_text", "mixtral", "phi3"])
def test_the_plain_loop_gives_the_plain_result(ranks, family, schedule):
    ranks.run(2, plain_loop, family, Plan(mesh=Mesh(pipeline=2), schedule=schedule))


COMPOSED = {
    "zero 0": Plan(mesh=Mesh(pipeline=2, data=2)),
    "zero 1": Plan(mesh=Mesh(pipeline=2, data=2), zero=1, schedule="gpipe", microbatches=2),
    "zero 2": Plan(mesh=Mesh(pipeline=2, data=2), zero=2, checkpointing=True),
    "zero 3": Plan(mesh=Mesh(pipeline=2, data=2), zero=3, schedule="interleaved"),
    "replicas": Plan(
        mesh=Mesh(replica=2, pipeline=2, data=1), zero=3, offload=Offload(optimizer="cpu", parameters="disk")
    ),
    "tensor": Plan(mesh=Mesh(pipeline=2, tensor=2, data=1), zero=1),
    "sequence split": Plan(mesh=Mesh(pipeline=2, tensor=2, data=1), sequence_split=True, schedule="interleaved"),
    "ulysses": Plan(mesh=Mesh(pipeline=2, sequence=2, data=1), zero=2),
    "fpdt": Plan(mesh=Mesh(pipeline=3, data=1), fpdt=FPDT(chunk=4, recompute=True)),
    "fpdt on ranks": Plan(
        mesh=Mesh(pipeline=2, sequence=2, data=1), zero=3, fpdt=FPDT(chunk=6), schedule="interleaved"
    ),
}
EIGHT = {
    "four stages": Plan(mesh=Mesh(pipeline=4, data=2), zero=3),
    "replicas of data": Plan(mesh=Mesh(replica=2, pipeline=2, data=2), zero=2, schedule="interleaved"),
    "all axes": Plan(
        mesh=Mesh(pipeline=2, sequence=2, tensor=2, data=1), zero=3, fpdt=FPDT(chunk=8), sequence_split=True
    ),
    "three dimensions": Plan(mesh=Mesh(pipeline=2, data=2, tensor=2), zero=1, checkpointing=True),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_it_composes(ranks, name):
    ranks.run(COMPOSED[name].mesh.size(), scheduled, "llama", COMPOSED[name])


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", COMPOSED)
def test_it_composes_in_the_plain_loop(ranks, name):
    ranks.run(COMPOSED[name].mesh.size(), plain_loop, "gpt2", COMPOSED[name])


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", EIGHT)
def test_it_composes_on_eight_ranks(ranks, name):
    ranks.run(8, scheduled, "llama", EIGHT[name])


def balancing(plan, loop):
    plain = deep("mixtral", 4, num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5)

    def loss_of(model, batch):
        return plain_loss(model, batch) + 0.5 * model(**batch, use_cache=False).aux_loss

    model = loop(plain, plan, batches(), 1e-5, loss_of=loss_of)
    with pytest.raises(EquishardError, match="output_router_logits is not available"):  # it would be one stage's
        model.model(make_batch()["input_ids"])


@pytest.mark.sample(4)
@pytest.mark.parametrize("loop", [compare, compare_scheduled])
@pytest.mark.parametrize(
    "plan",
    [
        Plan(mesh=Mesh(pipeline=2, data=1), schedule="interleaved", checkpointing=True),
        Plan(mesh=Mesh(pipeline=3, data=1), fpdt=FPDT(chunk=4)),
        Plan(mesh=Mesh(pipeline=2, sequence=2, data=1), schedule="gpipe"),
        Plan(mesh=Mesh(pipeline=2, data=2, expert=2), zero=3),
    ],
)
def test_the_balancing_loss_counts_each_token_once(ranks, plan, loop):
    ranks.run(plan.mesh.size(), balancing, plan, loop)


def accumulation(plan):
    """Also with gradients read in between, after which the tied weight's sum must not be added twice."""
    plain = deep("gpt2")
    model = backend.shard(copy.deepcopy(plain), plan)
    for batch in batches():
        plain_loss(plain, batch).backward()
        backend.forward_backward(model, batch)
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    first, second = (backend.local_batch(model, batch) for batch in batches()[:2])
    (model(**first).loss - 0.5 * model(**second).loss).backward()
    (plain_loss(plain, batches()[0]) - 0.5 * plain_loss(plain, batches()[1])).backward()
    for one in (model, plain):
        one.lm_head.weight.square().sum().backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


@pytest.mark.parametrize("plan", [Plan(mesh=Mesh(pipeline=4)), Plan(mesh=Mesh(pipeline=2), zero=2)])
def test_gradients_accumulate_over_batches_of_other_shapes(ranks, plan):
    ranks.run(4, accumulation, plan)


def frozen_stages(layers, plan):
    compare_scheduled(with_lora(deep("llama"), ["q_proj"], layers_to_transform=layers), plan, batches(), 1e-5)


@pytest.mark.sample(3)
@pytest.mark.parametrize("layers", [[0], [4]])
@pytest.mark.parametrize("change", [{"zero": 3, "checkpointing": True}, {"fpdt": FPDT(chunk=4)}])
def test_a_stage_may_have_nothing_to_train(ranks, layers, change):
    ranks.run(3, frozen_stages, layers, Plan(mesh=Mesh(pipeline=3), **change))


def holds():
    model = backend.shard(deep("qwen3", 4), Plan(mesh=Mesh(pipeline=2), precision="bf16"))
    return backend.memory(model).parameters // 2, backend.describe(model)


def test_a_rank_holds_only_its_stage(ranks):
    (first, described), (last, _) = ranks.run(2, holds)
    assert "the stages have the blocks 0–1, 2–3" in described
    plain = deep("qwen3", 4).model

    def padded(*modules):
        return sum(-(-p.numel() // 8) * 8 for module in modules for p in module.parameters())

    assert first == padded(plain.embed_tokens, *plain.layers[:2])
    assert last == padded(*plain.layers[2:], plain.norm, plain.embed_tokens)  # the head is as large


def with_dropout(plan, transformers_checkpoints=False):
    model = deep("gpt2", attn_pdrop=0.2, resid_pdrop=0.2, embd_pdrop=0.2)
    if transformers_checkpoints:
        model.gradient_checkpointing_enable()
    model, batch = backend.shard(model, plan), make_batch(4)
    torch.manual_seed(dist.get_rank())
    losses = [float(backend.forward_backward(model, batch)) for _ in range(2)]
    assert losses[0] != losses[1]
    return backend.full_gradients(model)


def test_dropout_does_not_depend_on_the_cut_the_schedule_or_recomputation(ranks):
    plan = Plan(mesh=Mesh(pipeline=2))
    expected = ranks.run(2, with_dropout, plan)[0]
    assert_same(ranks.run(2, with_dropout, dataclasses.replace(plan, checkpointing=True))[0], expected, 1e-12)
    assert_same(ranks.run(2, with_dropout, dataclasses.replace(plan, schedule="interleaved"), True)[1], expected, 1e-12)
    assert_same(ranks.run(3, with_dropout, Plan(mesh=Mesh(pipeline=3), schedule="gpipe"))[2], expected, 1e-12)


def half_precision(precision):
    """Against the same plan without a pipeline, since 16 bits round far more than a fault would show."""
    found = []
    for mesh in (Mesh(), Mesh(pipeline=2)):
        plan = Plan(mesh=mesh, zero=1, precision=precision, microbatches=2 if mesh.pipeline > 1 else 1)
        model = backend.shard(deep("llama").float(), plan)
        optimizer, skipped = backend.optimizer(model, torch.optim.SGD, lr=0.01), []
        for _ in range(5):
            backend.forward_backward(model, make_batch(2))
            gradients = backend.full_gradients(model)
            optimizer.step()
            optimizer.zero_grad()
            skipped.append(optimizer.skipped)
        found.append((skipped, gradients))
    assert found[0][0] == found[1][0] and not skipped[-1]
    for name, expected in found[0][1].items():
        assert (gradients[name] - expected).norm() <= 0.02 * expected.norm() + 1e-3, name


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sixteen_bits_and_the_loss_scale(ranks, precision):
    ranks.run(2, half_precision, precision)


def other_calls():
    plain, batch = deep("gpt2"), make_batch(3)
    model, ids = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(pipeline=2))), batch["input_ids"]
    assert model(ids).logits.shape == (3, 17, 101)
    for one in (model, plain):
        embedded = one.get_input_embeddings()(ids)
        hidden = one.transformer(inputs_embeds=2 * embedded).last_hidden_state
        loss = one.lm_head(hidden).square().mean() + one(input_ids=ids, return_dict=False)[0].mean()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    for name, p in plain.named_parameters() if dist.get_rank() == 0 else ():  # one rank alone logs
        torch.testing.assert_close(model.get_parameter(name).grad.norm(), p.grad.norm())
    with torch.inference_mode():
        torch.testing.assert_close(model.eval()(ids).logits, plain.eval()(ids).logits)
    expected = plain(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    torch.testing.assert_close(backend.token_log_probs(model, {"input_ids": ids})[:, 1:], expected)
    assert torch.equal(model.generate(ids, max_new_tokens=3), plain.generate(ids, max_new_tokens=3))
    with backend.gathered(model):
        torch.testing.assert_close(model(ids, output_hidden_states=True).logits, plain(ids).logits)
    for arguments, why in (({"output_attentions": True}, "not available"), ({"use_cache": True}, "no cache")):
        with pytest.raises(EquishardError, match=why), torch.no_grad():
            model(ids, **arguments)
    with pytest.raises(EquishardError, match="different inputs"):
        model(ids.roll(dist.get_rank(), 0))
    with pytest.raises(EquishardError, match=r"autograd\.grad"):
        torch.autograd.grad(model(**batch).loss, [model.lm_head.weight], allow_unused=True)


def test_logits_inner_modules_gradients_and_generation(ranks):
    ranks.run(2, other_calls)


def other_models(family):
    plain, batch = build(family, num_decoder_layers=3), make_batch(4, kind="right")
    compare(plain, Plan(mesh=Mesh(pipeline=2)), [batch], 1e-5)
    compare_scheduled(plain, Plan(mesh=Mesh(pipeline=2), zero=1), [batch], 1e-5)


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_encoders_and_encoder_decoders(ranks, family):
    ranks.run(2, other_models, family)


def resumed(folder, plan, first):
    """Two steps, of which this run takes the first or the second. Then the weights go out and come back."""
    plain = deep("llama")
    model = backend.shard(copy.deepcopy(plain), plan)
    ours, theirs = (
        backend.optimizer(model, torch.optim.AdamW, eps=1e-3),
        torch.optim.AdamW(plain.parameters(), eps=1e-3),
    )
    if not first:
        backend.load(folder / "saved", model, ours)
    backend.forward_backward(model, batches()[not first])
    ours.step()
    if first:
        return backend.save(folder / "saved", model, ours)
    for batch in batches()[:2]:
        theirs.zero_grad()
        plain_loss(plain, batch).backward()
        theirs.step()
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=1e-5, atol=1e-6)
    backend.export(folder / "exported", model)
    return assert_same(
        backend.full_state_dict(backend.from_pretrained(folder / "exported", plan)), plain.state_dict(), 1e-6
    )


def test_a_checkpoint_resumes_at_another_depth_and_exports(ranks, tmp_path):
    ranks.run(4, resumed, tmp_path, Plan(mesh=Mesh(pipeline=2), zero=1, schedule="interleaved"), True)
    ranks.run(3, resumed, tmp_path, Plan(mesh=Mesh(pipeline=3)), False)


def reductions(zero):
    model = backend.shard(deep("gpt2"), Plan(mesh=Mesh(pipeline=2), zero=zero, microbatches=4))
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.1)
    for _ in range(4):
        backend.traffic(model).reset()
        backend.forward_backward(model, make_batch(8))
        optimizer.step()
        optimizer.zero_grad()
    traffic = backend.traffic(model)
    return (
        traffic.calls["reduce_scatter", "shard"],
        traffic.calls["all_reduce", "tied"],
        traffic.bytes["send", "pipeline"],
    )


def test_gradients_are_reduced_once_an_update(ranks):
    """A bucket for each block, one for the tied weight, and one for the rest of the stage."""
    found, hidden = ranks.run(4, reductions, 1), 4 * 17 * 20 * 8
    assert found == [(5, 1, hidden)] * 2 + [(4, 1, hidden)] * 2
