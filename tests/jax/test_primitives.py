import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import PartitionSpec

import equishard as es
from equishard.backends import jax as backend
from equishard.backends.jax import collectives
from equishard.backends.jax.parallel.mask import make_mask
from tests.jax.reference import assert_close

RNG = np.random.default_rng


def on_ranks(function, *stacked):
    """Rank r gets `stacked[i][r]`; the results are stacked likewise."""

    def run(*inputs):
        return jax.tree.map(lambda y: y[None], function(*(x[0] for x in inputs)))

    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()[: len(stacked[0])]), ("x",)), PartitionSpec("x")
    program = jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.tree.map(np.asarray, jax.jit(program)(*stacked))


def with_gradients(function):
    def run(dy, *inputs):
        y, pull = jax.vjp(function, *inputs)
        return y, *pull(dy)

    return run


def cut(x, dim, ranks=3):
    return np.stack(np.split(x, ranks, dim))


def copies(x):
    return np.stack([x] * 3)


@pytest.mark.parametrize(
    ("collective", "definition"),
    [
        (lambda x: collectives.all_gather(x, -1, "x"), lambda x: copies(np.concatenate(x, -1))),
        (lambda x: collectives.reduce_scatter(x, 1, "x"), lambda x: cut(x.sum(0), 1)),
        (lambda x: collectives.all_to_all(x, 1, 2, "x"), lambda x: cut(np.concatenate(x, 2), 1)),
        (lambda x: collectives.shift(x, "x"), lambda x: np.roll(x, 1, 0)),
        (lambda x: collectives.permute(x, [1, 0, 2], "x"), lambda x: x[[1, 0, 2]]),
    ],
)
def test_collective_meets_its_definition_and_backward_is_its_adjoint(collective, definition):
    x = RNG(0).normal(size=(3, 2, 6, 5))
    dy = RNG(1).normal(size=definition(x).shape)
    y, dx = on_ranks(with_gradients(collective), dy, x)
    assert_close(y, definition(x))
    assert_close(np.vdot(dx, x), np.vdot(dy, y))


def test_parallel_layers_equal_the_whole_ones():
    rng, ids, labels = RNG(0), np.array([[0, 6, 2, 2, 5]]), np.array([[6, -100, 0, 3, 6]])
    whole = [rng.normal(size=shape) for shape in ((7, 4), (6, 4), (6,), (4, 6), (4,))]

    def split(table, up, up_bias, down, down_bias):
        start = jax.lax.axis_index("x") * len(table)
        x = jnp.tanh(
            backend.column_parallel_linear(backend.vocab_parallel_embedding(ids, table, start, "x"), up, up_bias, "x")
        )
        x = backend.row_parallel_linear(x, down, down_bias, "x")
        extra = jnp.sin(collectives.gather(backend.column_parallel_linear(x, table, group="x"), 2, "x")[..., :7]).sum()
        padding = jnp.where(start + jnp.arange(len(table)) < 7, 0.0, -jnp.inf)
        return backend.vocab_parallel_cross_entropy(x, table, labels, padding, group="x").sum() + extra

    def parts(table, up, up_bias, down, down_bias):
        return cut(np.pad(table, ((0, 2), (0, 0))), 0), cut(up, 0), cut(up_bias, 0), cut(down, 1), copies(down_bias)

    table, up, up_bias, down, down_bias = leaves = [torch.tensor(x, requires_grad=True) for x in whole]
    x = torch.nn.functional.embedding(torch.tensor(ids[0]), table)
    logits = ((x @ up.T + up_bias).tanh() @ down.T + down_bias) @ table.T
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels[0]), reduction="sum") + logits.sin().sum()
    loss.backward()
    got = on_ranks(with_gradients(split), np.ones(3), *parts(*whole))
    assert_close(
        dict(enumerate(got)), dict(enumerate([copies(loss.item()), *parts(*(x.grad.numpy() for x in leaves))]))
    )


def plain_attention(dy, q, k, v, causal=True, window=None, documents=None, attention_mask=None):
    distance = np.subtract.outer(*[np.arange(q.shape[1])] * 2)[None]
    seen = ((distance >= 0) | (not causal)) & (abs(distance) < (window or np.inf))
    if documents is not None:
        seen = seen & (documents[:, :, None] == documents[:, None])
    if attention_mask is not None:
        seen = seen & attention_mask[:, None]
    leaves = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    out = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in leaves), torch.tensor(seen)[:, None], enable_gqa=True
    ).transpose(1, 2)
    out.backward(torch.tensor(dy))
    return dict(enumerate([out.detach().numpy(), *(x.grad.numpy() for x in leaves)]))


@pytest.mark.parametrize(
    ("ranks", "tokens", "chunk", "heads", "spread", "mask"),
    [
        (2, 18, 5, (28, 7), 1, {"causal": False, "window": 6, "documents": np.sort(RNG(0).integers(0, 3, (3, 18)))}),
        (1, 127, 2, (2, 1), 100, {"attention_mask": (RNG(0).random((3, 127)) < 0.7) & (np.arange(127) > 8)}),
    ],
)
def test_fpdt_attention_equals_plain_attention(ranks, tokens, chunk, heads, spread, mask):
    rng = RNG(1)
    dy, q, k, v = (rng.normal(size=(3, tokens, heads[n // 2], 4)) for n in range(4))
    inputs = dy, q * spread, k, v
    attention = with_gradients(lambda *qkv: backend.fpdt_attention(*qkv, chunk=chunk, offload=True, group="x", **mask))
    got = on_ranks(attention, *(cut(x, 1, ranks) for x in inputs))
    assert_close({n: np.concatenate(x, 1) for n, x in enumerate(got)}, plain_attention(*inputs, **mask))


def test_chunks_outside_the_window_or_document_are_skipped():
    @jax.jit
    def visited(documents):
        mask = make_mask(40, 4, documents=documents).within(6)
        fold = mask.fold_visible_chunks
        return [fold(index, lambda key, bits: bits + (1 << key), jnp.int32(0)) for index in (4, 5, 9)]

    assert list(map(int, visited(np.arange(40)[None] // 20))) == [0b11100, 0b100000, 0b1110000000]


def test_fpdt_attention_refuses_what_does_not_fit():
    q, k = np.zeros((1, 5, 3, 4)), np.zeros((1, 5, 2, 4))
    with pytest.raises(es.EquishardError, match="must divide"):
        backend.fpdt_attention(q, k, k, chunk=2)
    with pytest.raises(es.EquishardError, match="documents must be"):
        backend.fpdt_attention(q, q, q, chunk=2, documents=np.zeros((1, 4)))
    with pytest.raises(es.EquishardError, match="chunk"):
        backend.fpdt_attention(q, q, q, chunk=0)
