import json

import jax
import numpy as np
import optax
import pytest
import torch
import transformers

import equishard as es
from equishard.backends import jax as backend
from equishard.checkpoint import Contents, OptimizerState, Shard, Share, commit, read_checkpoint
from tests.jax.network import BATCH, STEP, Network
from tests.jax.reference import Reference, assert_close, config, plan, sharded, weights
from tests.sampling import slow

SOURCE = config("qwen3", num_hidden_layers=1, tie_word_embeddings=True, attention_bias=True, num_key_value_heads=3)
ADAMW = optax.adamw(0.01, weight_decay=0.01)


def start(layout, transform):
    model = backend.shard(Network(), layout)
    return model, backend.optimizer(model, transform)


@pytest.mark.parametrize(
    "transform",
    [
        optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0.0, 5)),
        slow(optax.chain(optax.add_noise(0.1, 0.5, 0), optax.adafactor(0.1, min_dim_size_to_factor=2))),
    ],
    ids=["adamw", "noisy adafactor"],
)
@pytest.mark.slow
def test_a_resumed_run_is_bit_identical(tmp_path, transform):
    first, second = (start(plan(replica=2, data=3, zero=3), transform) for _ in range(2))
    STEP(*first, BATCH)
    backend.save(tmp_path, *first, extra={"step": 1})
    assert backend.load(tmp_path, *second) == {"step": 1}
    for run in (first, second):
        STEP(*run, BATCH)
    assert_close(backend.full_state_dict(second[0]), backend.full_state_dict(first[0]), 0)


@pytest.mark.parametrize(
    ("transform", "make"),
    [
        (ADAMW, lambda p: torch.optim.AdamW(p, 0.01)),
        (optax.sgd(0.1, momentum=0.9), lambda p: torch.optim.SGD(p, 0.1, momentum=0.9)),
    ],
    ids=["AdamW", "SGD"],
)
def test_optimizer_state_is_torchs_in_both_directions(tmp_path, transform, make):
    model, optimizer = start(plan(replica=2, data=3, zero=3), transform)
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in backend.full_state_dict(model).items()}
    theirs = make(leaves.values())

    def step_in_torch():
        x, y = (torch.tensor(BATCH[key]) for key in "xy")
        theirs.zero_grad()
        out = ((x @ leaves["again"]).tanh() @ leaves["again"]).tanh() @ leaves["last"].T * leaves["gain"]
        (out - y).square().mean().backward()
        theirs.step()

    step_in_torch()
    state = OptimizerState(type(theirs).__name__, [{"params": list(leaves)}])
    for name, leaf in leaves.items():
        state.sharded[name] = {key: Share.whole(x.numpy()) for key, x in theirs.state[leaf].items() if key != "step"}
        state.whole[name] = {key: x for key, x in theirs.state[leaf].items() if key == "step"}
    shares = {name: Share.whole(leaf.detach().numpy()) for name, leaf in leaves.items()}
    commit(tmp_path, [Shard(0, Contents(shares, optimizers=[state])).write(tmp_path)])
    backend.load(tmp_path, model, optimizer)
    STEP(model, optimizer, BATCH)
    step_in_torch()
    backend.save(tmp_path, model, optimizer)
    saved = read_checkpoint(tmp_path)
    assert saved.optimizers[0].kind == state.kind
    for name, leaf in leaves.items():
        assert_close(saved.weights[name].read(), leaf.detach().numpy())
        got = {key: x.read() for key, x in saved.optimizers[0].sharded[name].items()}
        assert_close(
            got | saved.optimizers[0].whole.get(name, {}), {k: x.numpy() for k, x in theirs.state[leaf].items()}
        )


@pytest.mark.parametrize(
    ("transform", "kind"),
    [
        slow(optax.chain(optax.clip_by_global_norm(0.01), optax.adamw(0.1, 0.5, 0.6, mu_dtype="bfloat16")), "AdamW"),
        (optax.inject_hyperparams(optax.adam)(optax.linear_schedule(0.0, 0.1, 5), b1=0.0), "AdamW"),
        (optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9, nesterov=True)), "SGD"),
        (optax.adamax(0.1), "optax"),
        (optax.yogi(0.1), "optax"),
        (optax.chain(optax.scale(0.9), optax.adam(0.1)), "optax"),
        (optax.chain(optax.scale(-0.1), optax.trace(0.9)), "optax"),
    ],
)
def test_state_passes_for_torchs_only_if_it_means_the_same(tmp_path, transform, kind):
    run = start(plan(data=3, zero=3), transform)
    backend.save(tmp_path, *run)
    assert read_checkpoint(tmp_path).optimizers[0].kind == kind
    backend.load(tmp_path, *run)
    for other in (ADAMW, optax.sgd(0.1, 0.9)) if kind == "optax" else ():
        backend.save(tmp_path, run[0], backend.optimizer(run[0], other))
        with pytest.raises(es.EquishardError, match="state of its own"):
            backend.load(tmp_path, *run)


@pytest.mark.parametrize("seed", range(6))
def test_any_mesh_loads_what_any_other_saved(tmp_path, seed):
    rng = np.random.default_rng(seed)
    meshes = [(1, 1, 1, 8), (1, 2, 2, 2), (2, 2, 1, 2), (1, 1, 2, 4), (1, 7, 1, 1), (1, 2, 1, 3), (1, 1, 1, 5)]
    saving, loading = (sharded(SOURCE, plan(*meshes[rng.integers(7)], zero=int(rng.integers(4))), n) for n in range(2))
    backend.save(tmp_path, saving)
    backend.load(tmp_path, loading)
    expected = weights(SOURCE)
    assert_close(
        backend.full_state_dict(loading), expected | {"lm_head.weight": expected["model.embed_tokens.weight"]}, 0
    )


def test_moments_move_to_another_mesh(tmp_path):
    first, second = sharded(SOURCE, plan(data=2, tensor=2, zero=1)), sharded(SOURCE, plan(data=2, tensor=4, zero=3), 1)
    saving, loading = (backend.optimizer(model, optax.sgd(0.1, 0.9)) for model in (first, second))
    saving.state = (optax.TraceState(first.weights), saving.state[1])
    backend.save(tmp_path, first, saving)
    backend.load(tmp_path, second, loading)
    assert_close(jax.device_get(loading.state[0].trace), jax.device_get(second.weights), 0)


def test_loading_refreshes_masters_and_keeps_weights_that_were_left_out(tmp_path):
    frozen, old, new = "model.norm.weight", weights(SOURCE, 0, np.float32), weights(SOURCE, 1, np.float32)
    first, second = (
        sharded(SOURCE, plan(data=2, zero=2, precision="bf16"), n, np.float32, frozen=frozen) for n in (1, 0)
    )
    backend.save(tmp_path, first, frozen=False)
    backend.load(tmp_path, second)
    got = backend.full_state_dict(second)
    assert all(np.array_equal(got[name], new[name]) for name in new if name != frozen)
    assert np.array_equal(got[frozen], old[frozen].astype(jax.numpy.bfloat16))


def test_a_checkpoint_that_does_not_match_changes_nothing(tmp_path):
    model, optimizer = start(plan(replica=2, data=3, zero=3), ADAMW)
    backend.save(tmp_path, model, optimizer)
    STEP(model, optimizer, BATCH)
    before = backend.full_state_dict(model)
    with pytest.raises(es.EquishardError, match="AdamW state"):
        backend.load(tmp_path, model, backend.optimizer(model, optax.sgd(0.1)))
    with pytest.raises(es.EquishardError, match="no weight 'again'"):
        backend.load(tmp_path, sharded(SOURCE, plan()))
    (file,) = tmp_path.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(es.EquishardError, match="truncated"):
        backend.load(tmp_path, model, optimizer)
    assert_close(backend.full_state_dict(model), before, 0)


def test_weights_pass_through_hugging_face_folders_in_both_directions(tmp_path):
    plain = Reference(SOURCE, weights(SOURCE))
    plain.model.save_pretrained(tmp_path / "in", max_shard_size="4KB")
    model = backend.from_pretrained(tmp_path / "in", plan(data=2, tensor=4, zero=3))
    backend.export(tmp_path / "out", model)
    back = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_close({name: value.numpy() for name, value in back.state_dict().items()}, plain.weights(), 0)


def test_random_weights_do_not_depend_on_the_mesh(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SOURCE))
    with pytest.warns(UserWarning, match="random weights"):
        model = backend.from_pretrained(tmp_path, plan(data=2, tensor=3, zero=3), seed=5)
    whole = backend.shard(backend.Decoder(SOURCE, seed=5), plan())
    assert_close(backend.full_state_dict(model), backend.full_state_dict(whole), 0)
