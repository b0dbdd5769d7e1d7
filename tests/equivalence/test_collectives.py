"""Each collective equals its definition, and its backward is its adjoint, in both backends."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from equishard.backends.torch import collectives, ulysses
from tests.equivalence.search import SCALE, seeded

pytestmark = pytest.mark.equivalence

# Each takes one whole tensor from one form to another. The forms are those of `collectives`; "copies" is
# replicated too, but each rank uses its copy in its own way, so that its gradient is partial.
FORMS = {
    "all_reduce": ("partial", "replicated"),
    "replicate": ("replicated", "copies"),
    "all_gather": ("split", "copies"),
    "reduce_scatter": ("partial", "split"),
    "gather": ("split", "replicated"),
    "scatter": ("replicated", "split"),
    "all_to_all": ("split", "split across"),
}
GRADIENT_FORM = {"partial": "replicated", "copies": "partial"}


def spread(whole, form, sizes, dims, rng):
    """Each rank's tensor. Values are small whole numbers, so sums are exact in any order."""
    if form == "split":
        return np.split(whole, np.cumsum(sizes)[:-1], dims[0])
    if form == "split across":
        return np.array_split(whole, len(sizes), dims[1])
    if form == "partial":
        others = [rng.integers(-9, 9, whole.shape).astype(whole.dtype) for _ in sizes[1:]]
        return [whole - sum(others), *others]
    return [whole] * len(sizes)


def check(forms, run, shape, sizes, dims, seed):
    """As a map of whole tensors each collective is the identity, and so is its adjoint."""
    rng = np.random.default_rng(seed)
    x, dy = rng.integers(-99, 99, (2, *shape)).astype(np.float64)
    gradient_forms = [GRADIENT_FORM.get(form, form) for form in forms]
    ys, dxs = zip(
        *run(spread(x, forms[0], sizes, dims, rng), spread(dy, gradient_forms[1], sizes, dims, rng)), strict=True
    )
    expected = spread(x, forms[1], sizes, dims, rng) + spread(dy, gradient_forms[0], sizes, dims, rng)
    for got, wanted in zip(ys + dxs, expected, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def on_torch(name, xs, dys, sizes, dims):
    x, dy = (torch.tensor(each[dist.get_rank()]).mT.contiguous().mT for each in (xs, dys))
    given_x, given_dy = x.requires_grad_().detach().clone(), dy.clone()
    arguments = {"all_reduce": (), "replicate": (), "all_to_all": dims[::-1]}.get(name, dims[:1])
    needs_sizes = name in ("reduce_scatter", "scatter") or (arguments and sum(sizes) % 2)  # else the ranks ask
    y = getattr(collectives, name)(x, *arguments, **({"sizes": sizes} if needs_sizes else {}))
    y.backward(dy)
    assert torch.equal(x, given_x) and torch.equal(dy, given_dy)
    return y.detach().numpy(), x.grad.numpy()


def on_jax(name, xs, dys, dims):
    import jax

    from equishard.backends.jax import collectives

    arguments = {"all_reduce": (), "replicate": (), "all_to_all": dims[::-1]}.get(name, dims[:1])

    def run(x, dy):
        y, pull = jax.vjp(lambda x: getattr(collectives, name)(x, *arguments, "x"), x[0])
        return y[None], pull(dy[0])[0][None]

    mesh, spec = jax.sharding.Mesh(np.array(jax.devices()[: len(xs)]), ("x",)), jax.sharding.PartitionSpec("x")
    program = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False))
    return list(zip(*map(np.asarray, program(np.stack(xs), np.stack(dys))), strict=True))


SIZES = st.sampled_from([2, 1, 3, 4, 8])
SHAPES = st.lists(st.integers(1, 5), min_size=3, max_size=3)
DIMS = st.tuples(st.permutations(range(3)), st.sampled_from([0, -3])).map(lambda d: [n + d[1] for n in d[0][:2]])
SEEDS = st.integers(0, 99)


@pytest.mark.parametrize("name", FORMS)
@seeded(25 * SCALE)
@given(SIZES.flatmap(lambda n: st.lists(st.integers(0, 3), min_size=n, max_size=n)).filter(any), SHAPES, DIMS, SEEDS)
def test_torch_collective_on_uneven_parts(harness, name, sizes, shape, dims, seed):
    shape[dims[0]] = sum(sizes)

    def run(xs, dys):
        return harness.ranks.run(len(sizes), on_torch, name, xs, dys, sizes, dims)

    check(FORMS[name], run, shape, sizes, dims, seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMS)
@seeded(8 * SCALE)
@given(SIZES, SHAPES, DIMS, SEEDS)
def test_jax_collective(harness, name, size, shape, dims, seed):
    sizes, shape = [shape[dims[0]]] * size, [n * size for n in shape]

    def run(xs, dys):
        return harness.jax.submit(on_jax, name, xs, dys, dims).result()

    check(FORMS[name], run, shape, sizes, dims, seed)


def attention(q, k, v):
    moved = (x.transpose(1, 2) for x in (q, k, v))
    if not q.numel():  # this rank has no head
        return q + k.sum() + v.sum()
    return torch.nn.functional.scaled_dot_product_attention(*moved, is_causal=True, enable_gqa=True).transpose(1, 2)


def check_ulysses(rows, tokens, key_value_heads, group):
    generator, width = torch.Generator().manual_seed(0), -(-tokens // dist.get_world_size())
    shapes = [(rows, tokens, key_value_heads * repeats, 3) for repeats in (group, 1, 1, group)]
    *qkv, dy = (torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in shapes)

    def own(x):
        padded = torch.nn.functional.pad(x.detach(), (0, 0, 0, 0, 0, width * dist.get_world_size() - tokens))
        return padded.split(width, 1)[dist.get_rank()].clone().requires_grad_()

    pieces = list(map(own, qkv))
    whole, piece = attention(*qkv), ulysses(attention, *pieces, tokens=tokens)
    expected = [whole, *torch.autograd.grad(whole, qkv, dy)]
    got = [piece, *torch.autograd.grad(piece, pieces, own(dy))]
    torch.testing.assert_close(got, list(map(own, expected)), rtol=0, atol=1e-12)


@seeded(30 * SCALE)
@given(SIZES, st.integers(1, 3), st.integers(1, 17), st.integers(1, 7), st.integers(1, 4))
def test_ulysses_equals_whole_attention(harness, size, rows, tokens, key_value_heads, group):
    harness.ranks.run(size, check_ulysses, rows, tokens, key_value_heads, group)
