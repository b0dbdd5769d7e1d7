"""Decoders in a pipeline, against transformers in float64."""

import dataclasses
import fnmatch
import itertools
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
import transformers

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax.pipeline import passes
from equishard.checkpoint import read_checkpoint
from equishard.pipeline import SCHEDULES, make_schedule
from tests.jax.reference import Reference, assert_close, batch, config, gpt2, plan, sharded, weights
from tests.sampling import slow

TIED = config(num_hidden_layers=3, tie_word_embeddings=True)
SMALL = plan(data=2, pipeline=2, zero=1)
STEP = backend.train_step()
ADAMW = optax.adamw(0.01, eps=1e-4, weight_decay=0.1)


def mixture(family="mixtral", **changes):
    experts = {"num_local_experts": 3} if family == "mixtral" else {"num_experts": 3, "moe_intermediate_size": 5}
    balancing = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
    return config(family, num_experts_per_tok=2, **experts | balancing | changes)


def reference(source, frozen=()):
    plain = Reference(source, weights(source))
    for name, parameter in plain.model.named_parameters():
        parameter.requires_grad = not any(fnmatch.fnmatch(name, pattern) for pattern in frozen)
    return plain


def train_both(model, optimizer, plain, theirs, batches):
    for inputs in batches:
        assert_close(STEP.backward(model, inputs), plain.backward(inputs))
        assert_close(backend.full_gradients(model), plain.gradients())
        norm = torch.nn.utils.clip_grad_norm_(plain.model.parameters(), 0.1).item()
        for each in (optimizer, theirs):
            each.step()
            each.zero_grad()
        assert norm > 0.1
        assert_close(optimizer.grad_norm, norm)
        assert_close(backend.full_state_dict(model), plain.weights())


def start(source, layout, frozen=()):
    model, plain = sharded(source, layout, frozen=frozen), reference(source, frozen)
    theirs = torch.optim.AdamW(plain.model.parameters(), 0.01, eps=1e-4, weight_decay=0.1)
    return model, backend.optimizer(model, ADAMW, max_grad_norm=0.1), plain, theirs


CASES = {
    "4 stages, 2 micro-batches, frozen first and middle": (
        config("qwen2", num_hidden_layers=5, use_sliding_window=True, sliding_window=5, max_window_layers=2),
        plan(pipeline=4, tensor=2, schedule="gpipe", microbatches=2),
        "packed",
        ("model.embed_tokens.weight", "model.layers.[013].*"),
    ),
    "interleaved, stage 3, FPDT, uneven micro-batches": (
        gpt2(n_layer=5, scale_attn_by_inverse_layer_idx=True),
        plan(pipeline=2, sequence=2, tensor=2, zero=3, chunk=5, schedule="interleaved", microbatches=3),
        "both",
        (),
    ),
    "MiCS, stage 2, two RoPEs, checkpointing": (
        config("gemma3_text", num_hidden_layers=3, sliding_window=4, sliding_window_pattern=2),
        plan(replica=2, pipeline=2, data=2, zero=2, checkpointing=True),
        "padded",
        (),
    ),
    "copied KV heads, frozen last stage": (
        config("qwen3", num_key_value_heads=1, attention_bias=True),
        plan(pipeline=2, data=2, tensor=2, zero=1, schedule="interleaved"),
        "plain",
        ("model.layers.1.*", "model.norm.weight", "lm_head.weight"),
    ),
    "experts and a balancing loss": (
        mixture(num_hidden_layers=3),
        plan(pipeline=2, data=2, sequence=2, expert=2, zero=1),
        "padded",
        (),
    ),
    "experts at stage 0, without a balancing loss": (
        mixture("qwen3_moe", output_router_logits=False),
        plan(pipeline=2, data=2, tensor=2, expert=2),
        "plain",
        (),
    ),
}


def drawn(seed):
    rng = random.Random(seed)
    shapes = itertools.product((1, 2), (1, 2), (1, 2, 3), (1, 2, 3), (2, 3, 4))
    *sizes, ranks = rng.choice([shape for shape in shapes if math.prod(shape) <= 8])
    make = rng.choice([config, mixture])
    source = make(num_hidden_layers=rng.randint(ranks, 2 * ranks + 1), tie_word_embeddings=rng.random() < 0.5)
    layout = plan(
        *sizes,
        pipeline=ranks,
        expert=sizes[1] if make is mixture else 1,
        schedule=SCHEDULES[seed % 3],
        zero=seed % 4,
        microbatches=rng.choice([None, 1, 2, 3]),
        fpdt=rng.choice([None, es.FPDT(chunk=rng.randint(3, 19), offload=rng.random() < 0.5)]),
    )
    frozen = rng.sample(["model.embed_tokens.weight", "model.layers.0.*", "*k_proj.weight"], rng.randint(0, 2))
    return slow(source, layout, rng.choice(["plain", "packed", "padded", "both"]), frozen, id=str(seed))


@pytest.mark.parametrize(
    ("source", "layout", "kind", "frozen"),
    [
        pytest.param(TIED, SMALL, "packed", (), id="tied, 3 layers on 2 stages"),
        *(slow(*case, id=name) for name, case in CASES.items()),
        *map(drawn, range(12)),
    ],
)
def test_clipped_steps_equal_transformers(source, layout, kind, frozen):
    train_both(*start(source, layout, frozen), [batch(kind, rows=8, seed=seed) for seed in range(3)])


@pytest.mark.parametrize(
    ("first", "second"),
    [(SMALL, SMALL), slow(SMALL, plan()), slow(SMALL, plan(pipeline=3, tensor=2, zero=3)), slow(plan(zero=2), SMALL)],
)
def test_a_checkpoint_resumes_at_any_depth(tmp_path, first, second):
    model, optimizer, plain, theirs = start(TIED, first)
    train_both(model, optimizer, plain, theirs, [batch("packed", rows=8)])
    backend.save(tmp_path, model, optimizer)
    model, optimizer, _, _ = start(TIED, second)
    backend.load(tmp_path, model, optimizer)
    saved = read_checkpoint(tmp_path).optimizers[0]
    assert saved.kind == "AdamW"
    for name, parameter in plain.model.named_parameters():
        state = {key: x.read() for key, x in saved.sharded[name].items()} | saved.whole[name]
        assert_close(state, {key: x.numpy() for key, x in theirs.state[parameter].items()})
    train_both(model, optimizer, plain, theirs, [batch("packed", rows=8, seed=1)])


@pytest.mark.parametrize(("schedule", "ranks"), [("1f1b", [0, 0, 1, 1]), ("interleaved", [0, 1, 0, 1])])
def test_a_rank_holds_only_its_stages(schedule, ranks):
    model = sharded(config(num_hidden_layers=4), plan(2, 2, pipeline=2, schedule=schedule, precision="bf16", zero=1))
    adam = backend.optimizer(model, ADAMW).state[0]
    holders = {"model.embed_tokens.weight": 0, "model.norm.weight": 1, "lm_head.weight": 1}
    for name in model.weights:
        rank = holders[name] if name in holders else ranks[int(name.split(".")[2])]
        devices = {jax.devices()[n] for n in range(8) if model.plan.mesh.coordinate(n, "pipeline") == rank}
        assert all(held[name].devices() == devices for held in (model.weights, model.masters, adam.mu, adam.nu))


@pytest.mark.parametrize("schedule", ["1f1b", slow("gpipe"), slow("interleaved")])
def test_each_rank_follows_the_schedule_and_keeps_only_its_gradients(monkeypatch, schedule):
    source = config(num_hidden_layers=4) if schedule == "interleaved" else TIED
    model, ran = sharded(source, dataclasses.replace(SMALL, schedule=schedule)), [[], []]

    kinds, counted = {passes._forward: "forward", passes._backward: "backward"}, passes.counted

    def spy(program, structure, *arguments):
        if program in kinds:
            ran[structure.rank].append((kinds[program], arguments[0]))
        return counted(program, structure, *arguments)

    monkeypatch.setattr(passes, "counted", spy)
    inputs, plain = batch("packed", rows=8), reference(source)
    assert_close(STEP.backward(model, inputs), plain.backward(inputs))
    stages = 4 if schedule == "interleaved" else 2
    for own, actions in zip(ran, make_schedule(schedule, 2, 4, stages), strict=True):
        assert own == [(kind, stage) for kind, _, stage in actions if (kind, stage) != ("forward", stages - 1)]
    assert all(model.gradients[name].devices() == weight.devices() for name, weight in model.weights.items())


@pytest.mark.slow
def test_under_1f1b_the_activations_held_do_not_grow_with_the_microbatches(monkeypatch):
    def most_held(schedule, count):
        held, original = [], passes.DecoderPasses.forward

        def spy(*arguments):
            held.append(sum(x.shape == (1, 1, 1, 17, 12) for x in jax.live_arrays()))
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(passes.DecoderPasses, "forward", spy)
            STEP.backward(sharded(TIED, plan(pipeline=3, schedule=schedule, microbatches=count)), batch(rows=count))
        return max(held)

    assert most_held("1f1b", 8) == most_held("1f1b", 32) < 32 < most_held("gpipe", 32)


@pytest.mark.slow
def test_batches_of_other_shapes_add_to_the_gradients_so_far():
    source = config(num_hidden_layers=4, tie_word_embeddings=True)
    model, plain = sharded(source, plan(pipeline=4, zero=2)), reference(source)
    for rows, tokens in (2, 5), (7, 17), (3, 2):
        inputs = batch(rows=rows, tokens=tokens) | {"num_items_in_batch": 50}
        assert_close(STEP.backward(model, inputs), plain.backward(inputs))
    assert STEP.backward(model, inputs | {"labels": np.full((3, 2), -100)}) == 0
    assert_close(backend.full_gradients(model), plain.gradients())


@pytest.mark.parametrize(
    ("source", "layout"),
    [(TIED, SMALL), slow(mixture(), plan(pipeline=2, sequence=2, tensor=2, zero=3, checkpointing=True))],
)
def test_evaluation(source, layout):
    model, plain, inputs = sharded(source, layout), reference(source), batch("packed", rows=8)
    assert_close(model(**inputs).loss, plain(**inputs).loss.item())
    del inputs["labels"]
    assert_close(model(**inputs).logits, plain(**inputs).logits.detach().numpy())


@pytest.mark.slow
def test_a_loss_that_is_no_sum_over_microbatches():
    """It mixes rows, calls the model twice, and the second call reads the first's result."""

    def loss_fn(model, inputs):
        logits = model(inputs["input_ids"]).logits
        return jnp.sin(logits.std(0).sum()) * model(logits.argmax(-1), labels=inputs["labels"]).loss ** 2

    model, plain, inputs = sharded(TIED, plan(pipeline=2, tensor=2, microbatches=3)), reference(TIED), batch()
    logits = plain(input_ids=inputs["input_ids"]).logits
    second = plain(input_ids=logits.argmax(-1).numpy(), labels=inputs["labels"]).loss
    expected = logits.std(0, correction=0).sum().sin() * second**2
    expected.backward()
    assert_close(backend.train_step(loss_fn).backward(model, inputs), expected.item())
    assert_close(backend.full_gradients(model), plain.gradients())


@pytest.mark.parametrize(
    "transform",
    [
        optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(optax.linear_schedule(0.1, 0.0, 5), 0.9)),
        slow(optax.chain(optax.add_noise(0.1, 0.5, 0), optax.adafactor(0.1, min_dim_size_to_factor=2))),
        slow(optax.adamw(0.1, eps=1e-4, mask={name: "norm" not in name for name in weights(TIED)})),
    ],
    ids=["a norm over all stages", "noisy adafactor", "a mask of all names"],
)
def test_a_transform_sees_all_stages(transform):
    model, expected = sharded(TIED, SMALL), weights(TIED)
    optimizer, state, update = backend.optimizer(model, transform), transform.init(expected), jax.jit(transform.update)
    for _ in range(2):
        STEP.backward(model, batch("packed", rows=8))
        updates, state = update(backend.full_gradients(model), state, expected)
        expected = {name: x + np.asarray(updates[name]) for name, x in expected.items()}
        optimizer.step()
        optimizer.zero_grad()
    assert_close(backend.full_state_dict(model), expected | {"lm_head.weight": expected["model.embed_tokens.weight"]})


def test_an_inf_on_one_stage_skips_the_step_on_all():
    model, optimizer, plain, _ = start(TIED, SMALL)
    STEP.backward(model, batch("packed", rows=8))
    model.gradients["model.norm.weight"] *= np.inf
    with pytest.warns(UserWarning, match="Skipped"):
        optimizer.step()
    assert_close(backend.full_state_dict(model), plain.weights(), 0)


@pytest.mark.slow
@pytest.mark.parametrize(("zero", "reduce_dtype"), [(1, None), (3, "bf16")])
def test_bf16_gradients_are_the_unsharded_ones_and_step_the_masters(zero, reduce_dtype):
    """bf16 has 8 bits, so each rounding errs by up to 0.4%. Only the sums over rows are rounded differently."""
    source, inputs = config(tie_word_embeddings=True), batch(rows=8)
    with jax.enable_x64(False):
        layout = plan(data=2, pipeline=2, zero=zero, precision="bf16", reduce_dtype=reduce_dtype)
        model, whole = (sharded(source, each, dtype=np.float32) for each in (layout, plan(precision="bf16")))
        assert float(STEP.backward(model, inputs)) == pytest.approx(float(STEP.backward(whole, inputs)), rel=1e-5)
        gradients, expected = backend.full_gradients(model), backend.full_gradients(whole)
        backend.optimizer(model, optax.sgd(1.0)).step()
        after = backend.full_state_dict(model)
    for name, before in weights(source, dtype=np.float32).items():
        assert gradients[name].dtype.name == ("bfloat16" if reduce_dtype else "float32")
        assert np.linalg.norm(gradients[name] - expected[name]) < 0.01 * np.linalg.norm(expected[name]), name
        assert_close(after[name], before - gradients[name].astype(np.float32), 0)


def test_a_folder_loads_takes_an_edit_and_exports(tmp_path):
    plain = reference(TIED)
    plain.model.save_pretrained(tmp_path / "in")
    model, expected = backend.from_pretrained(tmp_path / "in", SMALL), plain.weights()
    with backend.gathered(model) as whole:
        whole.weights["model.norm.weight"][...] *= 2
    expected["model.norm.weight"] *= 2
    backend.export(tmp_path / "out", model)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close({name: value.numpy() for name, value in back.state_dict().items()}, expected, 0)


def test_mistakes_are_named():
    with pytest.raises(es.EquishardError, match=r"pipeline = 4 needs a block for each stage, but the model has 3"):
        sharded(TIED, plan(pipeline=4))
    for message, loss_fn in {
        "inside a JAX transform": lambda model, ids: jax.vmap(lambda row: model(row[None]).logits)(ids).sum(),
        "cannot read the decoder's weights": lambda model, ids: sum(jax.tree.leaves(model)),
        "no input 'label'": lambda model, ids: model(ids, label=ids).loss,
        "The loss is None": lambda model, ids: model(ids).loss,
    }.items():
        with pytest.raises(es.EquishardError, match=message):
            backend.train_step(loss_fn).backward(sharded(TIED, SMALL), batch()["input_ids"])
