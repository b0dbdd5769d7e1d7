"""A researcher's own attention, schedule, reduction and transform, on public names alone."""

import ast
import copy
import itertools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch import Extensions, attention, collectives
from equishard.backends.torch.comm.launch import start
from equishard.papers.ring_attention import ring_attention
from equishard.pipeline import Action
from equishard.research.equivalence import Harness, verify
from examples.low_rank_gradients import PowerSGD
from examples.own_schedule import Greedy
from tests.sampling import slow
from tests.torch.support import assert_same, build, dense_attention, make_batch, net, plain_gradients, plain_loss
from tests.torch.test_gpu import on_a_gpu

ROOT = Path(__file__).parents[3]
RING = Extensions(attention=ring_attention)


@pytest.mark.parametrize(
    "file", ["papers/ring_attention.py", "examples/own_schedule.py", "examples/low_rank_gradients.py"]
)
def test_a_technique_is_short_and_imports_only_public_modules(file):
    source = (ROOT / file).read_text("utf-8")
    modules = {node.module for node in ast.walk(ast.parse(source)) if isinstance(node, ast.ImportFrom)}
    public = {"equishard.backends.torch", "equishard.pipeline", "equishard.research.equivalence"}
    assert {name for name in modules if name.startswith("equishard")} <= public and source.count("\n") <= 100


def same_gradients(family, plan, extensions, kind, counted, dtype=torch.float64):
    start()
    plain, batch = build(family, dtype), make_batch(5, 19, kind)
    model = backend.shard(build(family, dtype), plan, extensions)
    backend.forward_backward(model, batch)
    plain_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 2e-5)
    assert backend.traffic(model).bytes[counted] > 0, backend.traffic(model)


@pytest.mark.parametrize(
    ("family", "mesh", "kind"),
    [
        ("qwen3", Mesh(sequence=2), "packed"),
        slow("gemma3_text", Mesh(sequence=3), "plain"),
        slow("llama", Mesh(sequence=2, tensor=2), "plain"),
        slow("gpt2", Mesh(data=2, sequence=2), "plain"),
    ],
)
def test_ring_attention_gives_the_plain_gradients(ranks, family, mesh, kind):
    size = mesh.sequence * mesh.tensor * (mesh.data or 1)
    ranks.run(size, same_gradients, family, Plan(mesh=mesh, zero=3), RING, kind, ("permute", "sequence"))


@on_a_gpu
def test_ring_attention_on_a_gpu(gpu_ranks):
    plan = Plan(mesh=Mesh(sequence=2))
    gpu_ranks.run(2, same_gradients, "qwen3", plan, RING, "plain", ("permute", "sequence"), torch.float32)


def backwards_reversed(ranks, microbatches, stages):
    """The stages take the micro-batches in different orders."""
    orders = [range(microbatches)[:: (-1) ** rank] for rank in range(ranks)]
    return [[Action(kind, m, rank) for kind in ("forward", "backward") for m in orders[rank]] for rank in range(ranks)]


@pytest.mark.parametrize("schedule", [backwards_reversed, slow(Greedy(2))])
def test_any_schedule_that_can_run_is_right(ranks, schedule):
    plan = Plan(mesh=Mesh(pipeline=2), microbatches=3)
    ranks.run(2, same_gradients, "qwen3", plan, Extensions(schedule=schedule), "plain", ("send", "pipeline"))


def refused(plan, extensions, message):
    with pytest.raises(EquishardError, match=message):
        backend.forward_backward(backend.shard(build("qwen3"), plan, extensions), make_batch(4))


def total_of(name, gradient, group):
    return gradient.sum()


def without_the_last(*sizes):
    return [own[:-1] for own in backwards_reversed(*sizes)]


@pytest.mark.parametrize(
    ("plan", "extensions", "message"),
    [
        (Plan(mesh=Mesh(pipeline=2), microbatches=2), Extensions(schedule=without_the_last), "0 times on rank 0"),
        (Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=4)), RING, "attention"),
        (Plan(), Extensions(schedule=backwards_reversed), "needs a plan with pipeline ranks"),
        (Plan(mesh=Mesh(replica=2)), Extensions(reduction=total_of), "only replicas"),
        (Plan(zero=2), Extensions(reduction=total_of), "must return the summed gradient of"),
    ],
)
def test_what_cannot_work_is_refused(ranks, plan, extensions, message):
    ranks.run(2, refused, plan, extensions, message)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plan", "extensions"),
    [
        (Plan(mesh=Mesh(sequence=3)), RING),
        (Plan(mesh=Mesh(pipeline=2), microbatches=5), Extensions(schedule=Greedy(3))),
        *((Plan(mesh=Mesh(data=2), zero=zero), Extensions(reduction=PowerSGD(512))) for zero in range(4)),
    ],
)
def test_verify_passes(ranks, plan, extensions):
    with Harness(ranks) as harness:
        report = verify(build("qwen3"), plan, extensions=extensions, optimizer="sgd", harness=harness)
    assert report.equal, report


def test_a_lossy_reduction_needs_a_tolerance(ranks):
    plan, lossy = Plan(mesh=Mesh(data=2), zero=1), {"extensions": Extensions(reduction=PowerSGD(4)), "optimizer": "sgd"}
    with Harness(ranks) as harness:
        exact, near = (verify(build("qwen3"), plan, **lossy, harness=harness, tolerance=t) for t in (1e-10, 1.0))
    assert not exact.equal and near.equal


def transformed():
    def negate(model, groups):
        assert (groups.data.size, groups.world.rank) == (2, dist.get_rank())
        model.register_forward_hook(lambda *call: -call[-1])

    plain, x = net(), torch.ones(2, 5, dtype=torch.float64)
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3), Extensions(transform=negate))
    torch.testing.assert_close(model(x), -plain(x))


def test_a_transform_gets_the_model_and_the_groups(ranks):
    ranks.run(2, transformed)


def loss_over_ranks():
    plain, x = net(), torch.arange(20.0, dtype=torch.float64).view(4, 5).sin()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=2))
    own = model(x.chunk(2)[dist.get_rank()])
    collectives.all_reduce(own.sum(0), backend.groups(model).data).square().sum().backward()
    plain(x).sum(0).square().sum().backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


def test_a_collective_in_a_sharded_models_loss_gives_the_whole_gradient(ranks):
    ranks.run(2, loss_over_ranks)


def misused():
    model = backend.shard(net(), Plan())
    rows = backend.local_batch(model, torch.ones(4, 6))
    with pytest.raises(EquishardError, match=r"backend\.local"):
        collectives.all_to_all(rows, 1, 0)
    with pytest.raises(EquishardError, match="Leave sizes out"):
        collectives.all_gather(torch.ones(2), 0, sizes=[3, 3])


def test_a_part_or_wrong_sizes_in_a_collective_are_named(ranks):
    ranks.run(2, misused)


def shifted(by):
    rank, x = dist.get_rank(), torch.full((2,), float(dist.get_rank()), requires_grad=True)
    y = collectives.shift(x, by=by)
    y.backward(torch.full((2,), float(rank)))
    assert y.tolist() == [(rank - by) % 3] * 2 and x.grad.tolist() == [(rank + by) % 3] * 2


@pytest.mark.parametrize("by", [1, -1, 3])
def test_shift_and_its_gradient(ranks, by):
    ranks.run(3, shifted, by)


@pytest.mark.parametrize("window", [None, 4])
def test_merged_blocks_have_the_gradients_of_whole_attention(window):
    torch.manual_seed(0)
    q, k, v = inputs = [torch.randn(2, 11, heads, 6, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]
    mask, runs = attention.causal_mask(11, 0.3, window), [range(*ends) for ends in itertools.pairwise((0, 3, 4, 11))]
    rows = []
    for queries in runs:
        first, *rest = (attention.block(q[:, queries], k[:, keys], v[:, keys], mask, queries, keys) for keys in runs)
        for other in rest:
            first = attention.merge(first, other)
        rows.append(first[0])
    distance = torch.arange(11)[:, None] - torch.arange(11)
    expected = dense_attention(q, k, v, ((distance >= 0) & (distance < (window or 11)))[None], 0.3)
    grad = torch.randn_like(expected)
    torch.testing.assert_close(got := torch.cat(rows, 1), expected)
    torch.testing.assert_close(*(torch.autograd.grad(out, inputs, grad) for out in (got, expected)))
