import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax import optim
from tests.jax.network import BATCH, STEP, Network, loss
from tests.jax.reference import assert_close, plan
from tests.sampling import slow


def per_tensor(rule):
    return optax.stateless(lambda updates, _: jax.tree.map(rule, updates))


@pytest.mark.parametrize(
    "transform",
    [
        slow(optax.lamb(0.1)),
        optax.adafactor(0.1, min_dim_size_to_factor=2),
        per_tensor(lambda g: -g / g.size),
    ],
    ids=["lamb", "adafactor", "reads a shape"],
)
def test_any_module_and_transform_step_as_they_do_unsharded(transform):
    plain = Network()
    model = backend.shard(plain, plan(replica=2, data=3, zero=3))
    optimizer = backend.optimizer(model, transform)
    definition, values = nnx.split(plain)

    @jax.jit
    def reference(weights, state):
        gradients = jax.grad(lambda weights: loss(nnx.merge(definition, weights), BATCH))(weights)
        updates, state = transform.update(gradients, state, weights)
        return optax.apply_updates(weights, updates), state

    weights = nnx.to_pure_dict(values)
    state = jax.jit(transform.init)(weights)
    for _ in range(3):
        STEP(model, optimizer, BATCH)
        weights, state = reference(weights, state)
    assert_close(backend.full_state_dict(model), weights)


@pytest.mark.parametrize(
    ("transform", "on_shards"),
    [
        (
            optax.adamw(optax.warmup_cosine_decay_schedule(0, 1, 5, 9), mask=lambda p: {k: p[k].ndim > 1 for k in p}),
            True,
        ),
        (optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), True),
        (optax.adagrad(0.1), True),
        (optax.clip_by_global_norm(1e30), False),
        (optax.contrib.muon(0.1), False),
        (optax.add_noise(0.1, 0.5, 0), False),
        (per_tensor(lambda g: g if g.size > 20 else 2 * g), False),
        (per_tensor(lambda g: g * np.ones(g.shape).cumsum().reshape(g.shape)), False),
    ],
)
def test_only_elementwise_transforms_run_on_shards(transform, on_shards):
    """Whole tensors are taken out of their padding, which shows in the trace."""
    model = backend.shard(Network(), plan(data=3, zero=3))
    state = jax.eval_shape(lambda weights: optim.init_state(model.structure, transform, weights), model.weights)
    trace = optim.update.trace(model.structure, transform, model.weights, {}, state, model.weights, None)
    assert ("f64[5,5]" not in str(trace.jaxpr)) == on_shards


def test_bf16_steps_a_float32_master_by_the_clipped_gradient():
    model = backend.shard(Network(), plan(data=3, zero=1, precision="bf16"), frozen=["gain"])
    optimizer, before = backend.optimizer(model, optax.sgd(0.1), max_grad_norm=0.01), backend.full_state_dict(model)
    STEP(model, optimizer, BATCH)
    after = backend.full_state_dict(model)
    assert {name: x.dtype.name for name, x in after.items()} == {
        "again": "float32",
        "last": "float32",
        "gain": "bfloat16",
    }
    moved = np.sqrt(sum(np.square(after[name] - before[name]).sum() for name in ("again", "last")))
    assert moved == pytest.approx(0.1 * 0.01, rel=1e-3)
    assert np.array_equal(np.asarray(model.weights["again"])[:5], after["again"].astype(jnp.bfloat16))


def test_gathered_writes_edits_back():
    model = backend.shard(Network(), plan(data=3, zero=3))
    with backend.gathered(model) as whole:
        whole.last[...] *= 2
    assert_close(model(BATCH["x"]), 2 * Network()(BATCH["x"]))


def test_mistakes_are_named():
    model, split = (backend.shard(Network(), plan(data=data)) for data in (1, 3))
    optimizer = backend.optimizer(model, optax.sgd(0.1))
    for message, mistake in {
        "optax transform": lambda: backend.optimizer(model, optax.sgd),
        "max_grad_norm": lambda: backend.optimizer(model, optax.sgd(0.1), -1),
        "frozen": lambda: backend.optimizer(backend.shard(Network(), plan(), frozen="*"), optax.sgd(0.1)),
        "no gradients": optimizer.step,
        "not this model's": lambda: STEP(split, optimizer, BATCH),
        r"'name'\] holds": lambda: backend.local_batch(model, BATCH | {"name": "text"}),
        "not a tuple": lambda: backend.train_step(lambda m, b: (loss(m, b), 0)).backward(model, BATCH),
        "returned": lambda: backend.optimizer(Network(), optax.sgd(0.1)),
        "is empty": lambda: backend.shard(nnx.Dict(weight=nnx.Param(np.zeros((5, 0)))), plan()),
        "mesh.tensor": lambda: backend.shard(Network(), plan(tensor=2)),
        "mesh.sequence": lambda: backend.shard(Network(), plan(sequence=2)),
    }.items():
        with pytest.raises(es.EquishardError, match=message):
            mistake()


@pytest.mark.parametrize(
    "transform", [optax.adamw(0.1), slow(optax.chain(optax.add_noise(0.1, 0.5, 0), optax.lamb(0.1)))]
)
def test_a_step_with_an_inf_on_one_device_changes_nothing(transform):
    bad = BATCH | {"y": np.where(np.arange(6)[:, None] == 5, np.inf, BATCH["y"])}
    models = [backend.shard(Network(), plan(data=3, zero=3)) for _ in range(2)]
    clean, hit = ((model, backend.optimizer(model, transform, 1.0)) for model in models)
    for _ in range(2):
        with pytest.warns(UserWarning, match="Skipped"):
            STEP(*hit, bad)
        assert hit[1].skipped
        STEP(*clean, BATCH), STEP(*hit, BATCH)
        assert not hit[1].skipped
    assert_close(*map(backend.full_state_dict, models), 0)
    with pytest.warns(UserWarning), pytest.raises(es.EquishardError, match="32 steps in a row"):
        for _ in range(32):
            STEP(*hit, bad)


def test_an_attribute_changes_inside_gathered_and_nowhere_else():
    plain = Network()
    plain.weight = 1.0
    model, step = backend.shard(plain, plan(data=3, zero=3)), backend.train_step(lambda m, b: m.weight * loss(m, b))
    before = step.backward(model, BATCH)
    with pytest.raises(es.EquishardError, match="gathered"):
        model.weight = 3.0
    with backend.gathered(model) as whole:
        whole.weight = 3.0
    assert_close(step.backward(model, BATCH), 3 * before)
