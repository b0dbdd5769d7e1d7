"""Users' own nnx modules against flax's own training loop on one device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax.modules import partitioned
from equishard.checkpoint import Contents, OptimizerState, Shard, Share, commit, read_checkpoint
from tests.jax import network
from tests.jax.modules import (
    F64,
    RULES,
    ConvNet,
    Transformer,
    arrays,
    conv_loss,
    images,
    text,
    text_loss,
    train_plainly,
)
from tests.jax.reference import assert_close, plan
from tests.sampling import slow

ADAM = optax.adamw(0.02, eps=1e-3, weight_decay=0.1)


def assert_trains_as_unsharded(plain, layout, loss_fn, batches):
    model, step = backend.shard(plain, layout), backend.train_step(loss_fn)
    optimizer = backend.optimizer(model, ADAM)
    for batch, (loss, gradients) in zip(batches, train_plainly(plain, loss_fn, ADAM, batches), strict=True):
        assert_close(step.backward(model, batch), loss)
        assert_close(backend.full_gradients(model), gradients)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(backend.full_state_dict(model), arrays(nnx.state(plain)))
    return model


@pytest.mark.parametrize(
    ("layout", "dropout", "rows"),
    [
        slow(plan(replica=2, data=4, zero=3), 0.3, 16),
        *(slow(plan(data=8, zero=stage), 0.0, 16) for stage in range(4)),
        slow(plan(data=8, zero=2), 0.3, 11),
        slow(plan(data=2, tensor=4, zero=3, tensor_rules={"first": "column", "second": "row"}), 0.3, 16),
    ],
)
def test_a_convolutional_network_with_batch_norm_equals_its_unsharded_self(layout, dropout, rows):
    plain = ConvNet(nnx.Rngs(0), dropout)
    model = assert_trains_as_unsharded(plain, layout, conv_loss, [images(seed, rows) for seed in range(3)])
    plain.eval()
    pixels = images(5)["images"]
    assert_close(model.eval()(pixels), nnx.jit(ConvNet.__call__)(plain, pixels))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "dropout", "style"),
    [
        ({"data": 4, "tensor": 2, "zero": 3}, 0.0, "loop"),
        ({"replica": 2, "data": 2, "tensor": 2, "zero": 2}, 0.2, "loop"),
        ({"tensor": 8}, 0.0, "loop"),
        ({"data": 2, "tensor": 4, "zero": 3}, 0.2, "remat"),
        ({"data": 4, "tensor": 2, "zero": 3}, 0.2, "scan"),
        ({"data": 4, "tensor": 2, "zero": 1}, 0.0, "scan"),
    ],
)
def test_a_transformer_with_tensor_rules_equals_its_unsharded_self(settings, dropout, style):
    plain, layout = Transformer(nnx.Rngs(0), dropout, style), plan(**settings, tensor_rules=RULES)
    model = assert_trains_as_unsharded(plain, layout, text_loss, [text(seed) for seed in range(3)])
    program = partitioned.Program(text_loss, model.structure, model.buffers, text())
    assert program.rewritten == []


@pytest.mark.slow
def test_rules_split_the_dimensions_that_megatron_splits():
    model = backend.shard(Transformer(nnx.Rngs(0), layers=1), plan(tensor=3, tensor_rules=RULES))
    held = {name.removeprefix("blocks.0."): x.addressable_shards[0].data.shape for name, x in model.weights.items()}
    assert held["embed.embedding"] == (5, 12) and held["norm.scale"] == held["down.bias"] == (12,)
    assert (held["up.kernel"], held["up.bias"], held["down.kernel"]) == ((12, 7), (7,), (7, 12))
    assert (held["attention.key.kernel"], held["attention.out.kernel"]) == ((12, 1, 4), (1, 4, 12))


@pytest.mark.slow
def test_zero_shards_a_convolution_by_its_channels():
    model = backend.shard(nnx.Conv(16, 32, (3, 3), rngs=nnx.Rngs(0)), plan(data=8, zero=3))
    assert model.weights["kernel"].addressable_shards[0].data.size == 3 * 3 * 16 * 32 // 8


@pytest.mark.slow
def test_tensor_ranks_exchange_activations_and_not_weights():
    layout, batch = plan(tensor=3, tensor_rules=RULES), text()
    model = backend.shard(Transformer(nnx.Rngs(0)), layout)
    step = jax.jit(partitioned.differentiate, static_argnums=(0, 1))
    compiled = step.lower(text_loss, model.structure, model.weights, model.buffers, batch).compile().as_text()
    assert "all-reduce(" in compiled
    assert all(shape.startswith("8,5") for shape in re.findall(r"f64\[([\d,]*)\]\S* all-gather\(", compiled))


def test_each_row_and_each_call_draws_its_own_dropout_mask():
    model = backend.shard(nnx.Sequential(nnx.Dropout(0.5, rngs=nnx.Rngs(0))), plan(data=8))
    first, second = (model(np.ones((8, 200))) for _ in range(2))
    assert len({shard.data.tobytes() for x in (first, second) for shard in x.addressable_shards}) == 16
    assert np.mean(first) == pytest.approx(1, abs=0.1)
    assert (model.eval()(np.ones((8, 200))) == 1).all()


@pytest.mark.slow
def test_random_streams_that_are_passed_in_advance():
    plain, x = nnx.Sequential(nnx.Linear(5, 9, **F64, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)), network.BATCH["x"]
    model, ours, theirs = backend.shard(plain, plan(data=3, zero=3)), nnx.Rngs(1), nnx.Rngs(1)
    step = backend.train_step(lambda model, batch: model(batch["x"], rngs=batch["rngs"]).sum())
    for _ in range(2):
        assert_close(model(x, rngs=ours), plain(x, rngs=theirs))
        assert_close(step.backward(model, {"x": x, "rngs": ours}), plain(x, rngs=theirs).sum())


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda model, x: jnp.square(jax.grad(lambda x: jnp.square(model(x)).sum())(x)).sum(),
        lambda model, x: nnx.cond(x.sum() > 0, lambda m, x: m(x).sum(), lambda m, x: -m(x).sum(), model, x),
        lambda model, x: nnx.vmap(network.Network.__call__, in_axes=(None, 0))(model, x).std(),
        lambda model, x: jax.lax.scan(lambda h, row: (model(row) * h.sum(), None), jnp.ones(2), x)[0].sum(),
    ],
    ids=["gradient penalty", "cond", "vmap", "recurrence"],
)
def test_jaxs_transforms_work_inside_a_loss_at_stage_3(loss_fn):
    assert_trains_as_unsharded(network.Network(), plan(data=3, zero=3), loss_fn, [network.BATCH["x"]] * 2)


class Stateful(nnx.Module):
    """Keeps a running maximum of its inputs, a plain array, and a sown loss. Its spectral norm rewrites a weight."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layer = nnx.SpectralNorm(nnx.Linear(5, 2, **F64, rngs=rngs), **F64, rngs=rngs)
        self.peak, self.calls, self.table = nnx.Variable(jnp.zeros(5)), nnx.Variable(jnp.int32(0)), jnp.arange(2.0)

    def __call__(self, x, update=True):
        if update:
            self.peak[...] = jnp.maximum(self.peak[...], abs(x).max(0))
            self.calls[...] += 1
        self.sow(nnx.Intermediate, "activity", jnp.square(x @ self.layer.layer_instance.kernel[...]).mean())
        return self.layer(x / self.peak[...], update_stats=update) * self.calls[...] + self.table


def stateful_loss(model, batch):
    error = network.loss(model, batch)
    penalty = sum(jnp.square(x).sum() for x in jax.tree.leaves(nnx.state(model, nnx.Param)))
    return error + penalty + nnx.pop(model, nnx.Intermediate)["activity"].get_value()[0]


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.slow
def test_other_state_and_a_loss_that_reads_the_weights(stage):
    plain, x = Stateful(), network.BATCH["x"]
    batches = [jax.tree.map(lambda x: x * scale, network.BATCH) for scale in (1, 3, 2)]  # noqa: B023
    model = assert_trains_as_unsharded(plain, plan(data=3, zero=stage), stateful_loss, batches)
    for _ in range(2):
        assert_close(model(x, update=False), plain(x, update=False))


def test_a_weight_rewritten_in_forward_reaches_its_master():
    def clipping_loss(model, batch):
        model.last[...] = jnp.minimum(model.last[...], 0.25)
        return network.loss(model, batch)

    model = backend.shard(network.Network(), plan(data=3, zero=1, precision="bf16"))
    before = backend.full_state_dict(model)
    backend.train_step(clipping_loss).backward(model, network.BATCH)
    assert_close(backend.full_state_dict(model), before | {"last": np.minimum(before["last"], 0.25)}, 0)


@pytest.mark.slow
def test_a_run_with_state_resumes_on_another_mesh(tmp_path):
    step, layouts = backend.train_step(conv_loss), [plan(data=8, zero=3), plan(data=2, zero=1)]
    models = [backend.shard(ConvNet(nnx.Rngs(seed), 0.3), layout) for seed, layout in enumerate(layouts)]
    first, second = ((model, backend.optimizer(model, ADAM)) for model in models)
    step(*first, images())
    backend.save(tmp_path / "run", *first)
    backend.load(tmp_path / "run", *second)
    assert_close(step(*first, images(1)), step(*second, images(1)))
    assert_close(*map(backend.full_state_dict, models))
    backend.export(tmp_path / "export", models[0])
    assert b"norms.0.mean" in (tmp_path / "export" / "model.safetensors").read_bytes()


def test_gathered_and_load_state_dict_carry_buffers():
    plain = nnx.Sequential(nnx.BatchNorm(2, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    model = backend.shard(plain, plan(data=2, zero=3))
    with backend.gathered(model) as whole:
        whole.layers[0].mean[...] += 3
        whole.layers[1].rngs()
    state = backend.full_state_dict(model)
    assert (state["layers.0.mean"] == 3).all() and state["layers.1.rngs.count"] == 1
    assert (plain.layers[0].mean[...] == 0).all()
    model.load_state_dict({name: x + 1 for name, x in state.items() if "rngs" not in name})
    assert (backend.full_state_dict(model)["layers.0.mean"] == 4).all()
    with pytest.raises(es.EquishardError, match=r"lack 'layers\.0\.var"):
        model.load_state_dict({name: x for name, x in state.items() if "var" not in name})


@pytest.mark.slow
@pytest.mark.parametrize("stage", [0, 3])
def test_a_loss_written_for_one_device_still_runs_there(stage):
    def on_device(model, batch):
        return (
            backend.collectives.all_reduce(jnp.square(model(batch["x"]) - batch["y"]).sum(), ("replica", "data")) / 12
        )

    models = [backend.shard(network.Network(), plan(replica=2, data=3, zero=stage)) for _ in range(2)]
    loss = backend.train_step(on_device).backward(models[0], network.BATCH)
    assert_close(loss, network.STEP.backward(models[1], network.BATCH))
    assert_close(*map(backend.full_gradients, models))
    centred = backend.shard(nnx.Sequential(lambda x: x - jax.lax.pmean(x.mean(), "data")), plan(data=3, zero=stage))
    assert_close(centred(np.arange(6.0)), np.arange(6.0) - 2.5)


@pytest.mark.parametrize("name", ["all_reduce", "gather", "replicate and scatter"])
def test_collectives_in_a_loss_give_the_gradient_of_that_loss(name):
    collectives, x = backend.collectives, np.arange(12.0).reshape(6, 2) / 7

    def on_device(model, x):
        y = model(x)
        if name == "all_reduce":
            return jnp.square(collectives.all_reduce(y.sum(), "data"))
        whole = jax.jit(lambda y: collectives.gather(y, 0, "data"))(y)
        if name == "gather":
            return jnp.square(whole.sum())
        own = collectives.scatter(collectives.replicate(whole, "data"), 0, "data")
        return jnp.square(jax.lax.psum(own.sum(), "data"))

    plain = nnx.Linear(2, 3, rngs=nnx.Rngs(0), param_dtype=jnp.float64)
    loss, expected = nnx.value_and_grad(lambda model: jnp.square(model(x).sum()))(plain)
    model = backend.shard(plain, plan(data=3, zero=3))
    assert_close(backend.train_step(on_device).backward(model, x), loss)
    assert_close(backend.full_gradients(model), {key: expected[key][...] for key in ("kernel", "bias")})


def test_mistakes_are_named():
    def shard(rules):
        return backend.shard(nnx.Dict(up=nnx.Linear(2, 2, rngs=nnx.Rngs(0))), plan(tensor=2, tensor_rules=rules))

    def adds_a_parameter(model, x):
        model["more"] = nnx.Param(x)
        return x.sum()

    named = backend.shard(nnx.BatchNorm(2, axis_name="data", rngs=nnx.Rngs(0)), plan(data=2))
    for message, mistake in {
        "no layer of this module would be split": lambda: shard(None),
        "Did you mean 'up'": lambda: shard({"upp": "column"}),
        "up, a Linear, the style 'experts'": lambda: shard({"up": "experts"}),
        "such as more": lambda: backend.train_step(adds_a_parameter).backward(shard({"up": "row"}), np.ones(2)),
        "axis_name": lambda: backend.train_step(lambda model, x: model(x).sum()).backward(named, np.ones((2, 2))),
    }.items():
        with pytest.raises(es.EquishardError, match=message):
            mistake()


LOSSES = {
    "last": lambda w, tanh: (tanh(w["again"]) @ w["last"].T).sum(),
    "gain": lambda w, tanh: (tanh(w["again"]) * w["gain"]).sum(),
}
STEPS = {
    key: backend.train_step(lambda m, _, f=f: f({n: getattr(m, n)[...] for n in ("again", "last", "gain")}, jnp.tanh))
    for key, f in LOSSES.items()
}


@pytest.mark.parametrize(
    ("transform", "make"),
    [
        slow(ADAM, lambda p: torch.optim.AdamW(p, 0.02, eps=1e-3, weight_decay=0.1)),
        (
            optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, momentum=0.9)),
            lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, weight_decay=0.1),
        ),
    ],
    ids=["AdamW", "SGD"],
)
def test_an_unused_parameter_is_left_alone_as_in_torch(tmp_path, transform, make):
    """The run starts from a checkpoint of torch's, in which `gain` has no state yet, and resumes in the middle."""
    model = backend.shard(network.Network(), plan(data=3, zero=3))
    leaves = {name: torch.tensor(x, requires_grad=True) for name, x in backend.full_state_dict(model).items()}
    optimizer, theirs = backend.optimizer(model, transform), make(leaves.values())
    LOSSES["last"](leaves, torch.tanh).backward()
    theirs.step()
    state = OptimizerState(type(theirs).__name__, [{"params": list(leaves)}])
    for name in ("again", "last"):
        held = theirs.state[leaves[name]]
        state.sharded[name] = {key: Share.whole(x.numpy()) for key, x in held.items() if key != "step"}
        state.whole[name] = {key: x for key, x in held.items() if key == "step"}
    shares = {name: Share.whole(leaf.detach().numpy()) for name, leaf in leaves.items()}
    commit(tmp_path, [Shard(0, Contents(shares, optimizers=[state])).write(tmp_path)])
    for keys in (["gain"], ["gain"], ["last"], ["gain", "last"]):
        optimizer = backend.optimizer(model, transform)
        backend.load(tmp_path, model, optimizer)
        theirs.zero_grad()
        for key in keys:
            STEPS[key].backward(model, {})
            LOSSES[key](leaves, torch.tanh).backward()
        assert_close(
            backend.full_gradients(model), {n: x.grad.numpy() for n, x in leaves.items() if x.grad is not None}
        )
        optimizer.step(), theirs.step()
        assert_close(backend.full_state_dict(model), {name: leaf.detach().numpy() for name, leaf in leaves.items()})
        backend.save(tmp_path, model, optimizer)
    saved = {name: int(held["step"]) for name, held in read_checkpoint(tmp_path).optimizers[0].whole.items()}
    assert saved == {name: int(theirs.state[x]["step"]) for name, x in leaves.items() if "step" in theirs.state[x]}


class LookingUp(nnx.Module):
    def __init__(self, rngs):
        self.table, self.head = nnx.Embed(13, 7, rngs=rngs, **F64), nnx.Linear(7, 13, rngs=rngs, **F64)

    def __call__(self, ids):
        return self.head(self.table(ids)).at[jnp.arange(len(ids)), 0, ids[:, 1]].add(1.0)


@pytest.mark.parametrize(("dtype", "rows"), [(np.int64, 5), slow(np.uint16, 5), slow(np.int64, 6)])
def test_ids_of_any_integer_type_on_rows_that_do_not_divide(dtype, rows):
    def loss_fn(model, batch):
        ids = batch["ids"][:5]
        return optax.softmax_cross_entropy_with_integer_labels(model(ids), ids[:, ::-1]).mean()

    batches = [{"ids": text(seed, rows)["ids"].astype(dtype)} for seed in range(2)]
    assert_trains_as_unsharded(LookingUp(nnx.Rngs(0)), plan(data=2, zero=3), loss_fn, batches)
