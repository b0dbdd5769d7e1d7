"""Users' modules in a pipeline, against flax's own training loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax.pipeline.rowwise import mixing_operation
from tests.jax.modules import F64, RULES, Transformer, arrays, text, text_loss, train_plainly
from tests.jax.network import Network
from tests.jax.reference import assert_close, plan
from tests.sampling import slow

TRANSFORM = optax.adamw(0.01, eps=1e-4)


def layers(*between):
    rngs = nnx.Rngs(0)
    linears = [nnx.Linear(*sizes, **F64, rngs=rngs) for sizes in ((5, 7), (7, 6), (6, 5))]
    return nnx.Sequential(linears[0], *between, linears[1], nnx.relu, linears[2])


class Gated(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(5, 5, **F64, rngs=rngs)

    def __call__(self, x, gate, shift, keep, *, scale):
        return x + scale * jnp.where(keep, jnp.tanh(self.linear(x) + shift) * gate, 0)


class Conditioned(nnx.Module):
    """Its blocks take trained inputs with and without rows, and two share a weight. It has state outside them."""

    def __init__(self, run=None):
        rngs, self.run = nnx.Rngs(0), run
        self.blocks = nnx.List([Gated(rngs) for _ in range(4)])
        self.blocks[3].linear.kernel = self.blocks[0].linear.kernel
        self.gate, self.shift = nnx.Linear(5, 5, **F64, rngs=rngs), nnx.Param(jnp.linspace(0, 1, 5))
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        inputs, x = (self.gate(x), self.shift[...], x > -1), self.dropout(x)
        for index, block in enumerate(self.blocks):
            x = self.run(block, x, *inputs) if self.run else block(x, *inputs, scale=1 / (index + 1))
        return self.dropout(x - x.mean(0))


def error(model, x):
    return jnp.square(model(x) - x).mean() ** 0.5


def penalised(model, x):
    return error(model, x) + 0.1 * sum(jnp.square(w).sum() for w in jax.tree.leaves(nnx.state(model, nnx.Param)))


def points(seed=0, rows=11):
    return np.random.default_rng(seed).normal(size=(rows, 5))


CASES = {
    "transformer": (
        lambda: Transformer(nnx.Rngs(0), layers=3),
        text_loss,
        text,
        plan(data=2, tensor=2, pipeline=2, zero=3, tensor_rules=RULES, microbatches=2),
    ),
    "conditioned": (Conditioned, penalised, points, plan(data=3, pipeline=2, zero=2, schedule="interleaved")),
    "rows that mix, in one micro-batch": (
        lambda: layers(lambda x: x - x.mean(0)),
        error,
        points,
        plan(replica=2, pipeline=3, microbatches=1),
    ),
}


@pytest.mark.parametrize(
    ("make", "loss_fn", "data", "layout"),
    [
        pytest.param(lambda: layers(jnp.tanh), error, points, plan(data=2, pipeline=2, zero=1), id="sequential"),
        *(slow(*case, id=name) for name, case in CASES.items()),
    ],
)
def test_a_chain_trains_as_it_does_unsharded(make, loss_fn, data, layout):
    plain, batches, step = make(), [data(seed) for seed in range(3)], backend.train_step(loss_fn)
    model = backend.shard(plain, layout)
    optimizer = backend.optimizer(model, TRANSFORM)
    for inputs, (loss, gradients) in zip(batches, train_plainly(plain, loss_fn, TRANSFORM, batches), strict=True):
        assert_close(step.backward(model, inputs), loss)
        assert_close(backend.full_gradients(model), gradients)
        assert all(x.devices() == model.weights[name].devices() for name, x in model.gradients.items())
        optimizer.step()
        optimizer.zero_grad()
    assert_close(backend.full_state_dict(model), arrays(nnx.state(plain)))
    inputs = inputs["ids"] if data is text else inputs
    assert_close(model(inputs), plain(inputs))
    holders = {frozenset(weight.devices()) for weight in model.weights.values()}
    assert [len(devices) for devices in holders] == [layout.mesh.size() // layout.mesh.pipeline] * layout.mesh.pipeline


@pytest.mark.slow
def test_frozen_and_unused_weights_get_no_gradient():
    plain = Conditioned()
    plain.blocks[2].spare = nnx.Param(jnp.ones(3))
    model = backend.shard(plain, plan(pipeline=2, microbatches=2), frozen=["blocks.[01].*"])
    backend.train_step(error).backward(model, points())
    expected = arrays(nnx.grad(error)(plain, points()))
    absent = ("blocks.0.", "blocks.1.", "blocks.2.spare")
    assert_close(backend.full_gradients(model), {k: x for k, x in expected.items() if not k.startswith(absent)})


@pytest.mark.parametrize(
    ("message", "make", "loss_fn"),
    [
        ("no list of blocks", Network, error),
        slow("no list of blocks", lambda: Transformer(nnx.Rngs(0), style="scan"), error),
        ("needs a block for each stage", lambda: nnx.Sequential(Gated(nnx.Rngs(0)), nnx.relu), error),
        ("layers.1 changes its state", lambda: layers(nnx.Dropout(0.1, rngs=nnx.Rngs(0))), error),
        ("layers.1 changes its state", lambda: layers(nnx.BatchNorm(7, dtype=jnp.float32, rngs=nnx.Rngs(0))), error),
        ("result of layers.1, which uses 'reduce_sum'", lambda: layers(lambda x: x - x.sum(0)), error),
        ("layers.1 does not take any number of rows", lambda: layers(lambda x: x + np.ones((11, 1))), error),
        ("between the blocks", lambda: Conditioned(lambda block, *xs: 2 * block(*xs, scale=1.0)), error),
        ("JAX transform", lambda: Conditioned(nnx.remat(lambda block, *xs: block(*xs, scale=1.0))), error),
        ("blocks.0 is not called", lambda: Conditioned(lambda block, x, *_: block.linear(x)), error),
        ("once each", layers, lambda model, x: model(model(x)).sum()),
        ("names a mesh axis", layers, lambda model, x: jax.lax.pmean(error(model, x), "data")),
    ],
)
def test_a_module_that_is_no_chain_is_refused_by_name(message, make, loss_fn):
    with pytest.raises(es.EquishardError, match=message):
        backend.train_step(loss_fn).backward(backend.shard(make(), plan(pipeline=2)), points())


ALONE = {
    "softmax": jax.nn.softmax,
    "attention": lambda x: jnp.einsum("bqd,bkd->bqk", x, x) @ x,
    "merged rows": lambda x: jnp.tanh(x.reshape(-1, 4)).reshape(x.shape),
    "scan over time": lambda x: jax.lax.scan(lambda h, x: (h + x, h), x[:, 0], x.swapaxes(0, 1))[1].swapaxes(0, 1),
    "along other axes": lambda x: jnp.sort(jnp.roll(x, 1, 1).cumsum(2)[:, ::-1], 1) + jax.lax.top_k(x, 1)[0],
    "lookup": lambda x: jnp.take_along_axis(x, x.argmax(1, keepdims=True), 1) * jnp.arange(4.0)[x.argmax(2)][..., None],
    "convolution": lambda x: nnx.max_pool(jax.lax.conv(x, jnp.ones((3, 3, 3)), (1,), "SAME"), (2,), padding="SAME"),
}
MIXED = {
    "mean": lambda x: x - x.mean(0),
    "count": lambda x: x / x.shape[0],
    "order": lambda x: x + jnp.arange(x.shape[0])[:, None, None],
    "reverse": lambda x: x[::-1],
    "roll": lambda x: jnp.roll(x, 1, 0),
    "shift": lambda x: jax.lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)]),
    "first row": lambda x: x - x[0],
    "running sum": lambda x: x.cumsum(0),
    "sort": lambda x: jnp.sort(x, 0),
    "pairs": lambda x: jnp.einsum("bc,ctd->btd", jnp.tanh(jnp.einsum("btd,ctd->bc", x, x)), x),
    "reshape": lambda x: x.swapaxes(0, 1).reshape(x.shape),
    "lookup": lambda x: x[(x[:, 0, 0] > 0).astype(int)],
    "scan": lambda x: jax.lax.scan(lambda h, x: (h + x, h), jnp.zeros((3, 4)), x)[1],
    "window": lambda x: jax.lax.reduce_window(x, 0.0, jax.lax.add, (3, 1, 1), (1, 1, 1), "SAME"),
    "noise": lambda x: x + jax.random.normal(jax.random.key(0), x.shape),
}


@pytest.mark.parametrize(
    ("function", "alone"),
    [pytest.param(f, cases is ALONE, id=name) for cases in (ALONE, MIXED) for name, f in cases.items()],
)
def test_the_trace_shows_whether_rows_are_treated_alone(function, alone):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3, 4"), jnp.float64)
    assert (mixing_operation(jax.make_jaxpr(function)(x).jaxpr) is None) == alone
