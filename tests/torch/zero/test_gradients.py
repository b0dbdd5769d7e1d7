"""Gradient scale, accumulation, clipping, and the hooks that collect gradients."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.zero import gradients
from tests.torch.support import (
    Net,
    assert_same,
    build,
    check_family,
    compare,
    compare_net,
    make_batch,
    net,
    net_batches,
    plain_gradients,
    plain_loss,
    randomise,
    square_loss,
)

STAGES = [0, 1, 2, 3]


def accumulate(plan, micro):
    plain = build("gpt2")
    model = backend.shard(copy.deepcopy(plain), plan)
    ours, theirs = backend.optimizer(model, torch.optim.SGD, lr=0.1), torch.optim.SGD(plain.parameters(), lr=0.1)
    for step in range(4):  # from the third on, stages 0 and 1 reduce during the last backward
        batch = make_batch(16, 9, seed=step)
        batch["labels"][0, 3:] = batch["labels"][1] = -100
        count = int((batch["labels"][:, 1:] != -100).sum())
        plain_loss(plain, batch).backward()
        for rows in torch.arange(16).chunk(micro if step < 3 else 4):
            part = backend.local_batch(model, {k: v[rows] for k, v in batch.items()})
            model(**part, num_items_in_batch=count).loss.backward()
            if step == 1:
                backend.full_gradients(model)  # looking must change nothing
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
        ours.step(), theirs.step(), model.zero_grad(), theirs.zero_grad()
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-10)


@pytest.mark.parametrize(
    ("plan", "micro"),
    [
        *((Plan(zero=zero, offload=Offload(optimizer="cpu")), 4) for zero in STAGES),
        *((Plan(zero=zero, mesh=Mesh(replica=2)), 2) for zero in STAGES),
        (Plan(zero=2, mesh=Mesh(replica=2), offload=Offload(optimizer="disk")), 4),
        (Plan(zero=1, mesh=Mesh(sequence=2), fpdt=FPDT(chunk=4)), 1),
    ],
)
@pytest.mark.sample(3)
def test_any_split_into_ranks_and_micro_batches(ranks, plan, micro):
    ranks.run(4, accumulate, plan, micro)


def lopsided():
    batch = make_batch(2, 301)
    batch["labels"] = batch["input_ids"].clone()
    batch["labels"][0, 4:] = -100
    compare(build("gpt2", n_positions=301), Plan(zero=2), [batch], 1e-10)


def test_three_labels_on_one_rank_and_300_on_another(ranks):
    ranks.run(2, lopsided)


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.sample(1)
def test_sequence_degree_does_not_scale_the_norm(ranks, zero):
    ranks.run(4, check_family, "gpt2", Plan(mesh=Mesh(sequence=4), zero=zero))


def clipped_update(precision):
    model = backend.shard(net(dtype=torch.float32), Plan(zero=2, precision=precision))
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=2.0, max_grad_norm=0.01)
    before = backend.full_state_dict(model)
    (0.1 * square_loss(model, backend.local_batch(model, net_batches(dtype=torch.float32)[0]))).backward()
    optimizer.step()
    after = backend.full_state_dict(model)
    assert not optimizer.skipped and optimizer.grad_norm > 0.1
    return float(torch.cat([(after[k] - before[k]).flatten() for k in before]).norm()), float(optimizer.grad_norm)


def test_clipping_sets_the_update_norm_in_each_precision(ranks):
    results = [ranks.run(2, clipped_update, precision)[0] for precision in ("fp32", "bf16", "fp16")]
    assert [update for update, _ in results] == pytest.approx([0.02] * 3, rel=1e-3)
    assert [norm for _, norm in results] == pytest.approx([results[0][1]] * 3, rel=0.03)


class Sized(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.empty(size)), nn.Parameter(torch.empty(3))

    def forward(self, x):
        return (x[:, :1] * self.a).sin().sum(1) * self.b.prod()


def sizes_around_a_shard():
    for size in (7, 8, 9, 23, 24, 25, 47, 48, 49):
        compare_net(net(Sized, size), Plan(zero=3))


def test_sizes_at_the_edges_of_the_padding(ranks):
    ranks.run(3, sizes_around_a_shard)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(11, 2, sparse=True)

    def forward(self, x):
        return self.table(x) @ torch.tensor([1.0, -1.0], dtype=torch.float64)  # each gradient row sums to zero


def sparse(zero):
    compare_net(net(Sparse), Plan(zero=zero), [{"x": torch.tensor([[1, 1], [3, 10]])}] * 2)


@pytest.mark.parametrize("zero", [0, 3])
def test_sparse_gradients(ranks, zero):
    ranks.run(2, sparse, zero)


class Twice(Net):
    def forward(self, x):
        x = self.first(x)
        for index in (0, 1, 0, 2, 2):
            x = self.blocks[index](x).relu_()
        return self.last(x)


class Checkpointed(Net):
    reentrant = True

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=self.reentrant)
        return self.last(x)


class Reaching(Net):
    """Calls its blocks' parts, and reads their weights, without ever calling a block."""

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block[0](x).tanh() @ block[2].weight.T
        return self.last(x)


class Aside(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.penalty = (x @ self.weight.T).square().mean()
        return y


def unusual(zero):
    plan = Plan(zero=zero)
    compare_net(net(Twice), plan)
    compare_net(net(Reaching), plan)
    compare_net(net(), plan, loss=lambda m, b: square_loss(m, b) + m(2 * b["x"]).sin().mean())
    compare_net(net(), plan, loss=lambda m, b: square_loss(m, b) + sum(p.square().sum() for p in m.parameters()) / 99)
    compare_net(net(), Plan(zero=zero, checkpointing=True))
    for reentrant in (True, False):
        plain = net(Checkpointed)
        plain.reentrant = reentrant
        plain.blocks[1].requires_grad_(False), plain.blocks[0][0].weight.requires_grad_(False)
        compare_net(plain, plan)
    tied = net()
    tied.blocks[2][0].weight, tied.blocks[1][2].bias = tied.blocks[0][0].weight, tied.first.bias
    compare_net(tied, plan)
    aside = randomise(nn.Sequential(Aside(5, 4), Aside(4, 3), nn.Linear(3, 3)).double())
    compare_net(aside, plan, loss=lambda m, b: (m(b["x"]), m[0].penalty + m[1].penalty)[1])

    def features(model, batch):
        seen = []
        hook = model.blocks[1][0].register_forward_hook(lambda *call: seen.append(call[2]))
        model(**batch), hook.remove()
        return seen[0].square().mean()

    compare_net(net(), plan, loss=features)


@pytest.mark.parametrize("zero", STAGES)
@pytest.mark.sample(1)
def test_unusual_graphs(ranks, zero):
    ranks.run(2, unusual, zero)


def test_side_results_in_fp16_are_scaled_or_refused():
    plain = randomise(nn.Sequential(Aside(5, 4), nn.Linear(4, 3)))
    model, x = backend.shard(copy.deepcopy(plain), Plan(precision="fp16")), net_batches()[0]["x"].float()
    for target in (plain, model):
        (0.01 * (target(x).mean() + target[0].penalty)).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 2e-5)
    model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(EquishardError, match="0 has a forward hook"):
        model(x)


@pytest.mark.parametrize("zero", [0, 3])
def test_a_tensor_that_leaves_by_a_list_is_scaled_in_fp16(zero):
    kept = []

    class Keeps(nn.Linear):
        def forward(self, x):
            y = super().forward(x).tanh()
            kept.extend([y, y.float().square().mean(), (y * 2)[:, 0]])
            return y * y

    plain = randomise(nn.Sequential(Keeps(5, 4), nn.Linear(4, 3)))
    model, x = backend.shard(copy.deepcopy(plain), Plan(zero=zero, precision="fp16")), net_batches()[0]["x"].float()
    for _ in range(4):
        for target in (plain, model):
            target.zero_grad()
            loss = target(x).mean() + sum(kept.pop().float().mean() for _ in range(3))
            (0.01 * loss).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 2e-5)


def transformers_checkpointing(plan, reentrant):
    plain = build("gpt2")
    plain.transformer.h[1].requires_grad_(False)
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    compare(plain, plan, [make_batch()], 1e-10)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("mesh", [Mesh(), Mesh(sequence=2), Mesh(tensor=2)])
@pytest.mark.sample(3)
def test_frozen_weights_under_transformers_checkpointing(ranks, mesh, reentrant):
    ranks.run(2, transformers_checkpointing, Plan(mesh=mesh, zero=3), reentrant)


def two_models():
    plains = [net(), net(Net, 4)]
    models = [backend.shard(copy.deepcopy(plain), Plan(zero=zero)) for plain, zero in zip(plains, (3, 2), strict=True)]
    batch = net_batches()[0]
    for (a, b), x in ((plains, batch["x"]), (models, backend.local_batch(models[0], batch)["x"])):
        (a(x) * b(x)).mean().backward()
    for model, plain in zip(models, plains, strict=True):
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


def test_two_sharded_models_under_one_loss(ranks):
    ranks.run(2, two_models)


def after_a_failed_backward():
    plain, batch = net(), net_batches()[0]
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))
    x = backend.local_batch(model, batch)["x"].clone().requires_grad_()
    x.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model(x).sum().backward()
    model.zero_grad()
    square_loss(model, backend.local_batch(model, batch)).backward()
    square_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


def test_training_goes_on_after_a_failed_backward(ranks):
    ranks.run(2, after_a_failed_backward)


def test_plain_optimizers_are_refused_not_ignored():
    model = backend.shard(net(), Plan())
    square_loss(model, net_batches()[0]).backward()
    with pytest.raises(EquishardError, match=r"first\.weight.*backend\.optimizer"):
        torch.optim.AdamW(model.parameters()).step()


def compiled(plan):
    plain, graphs = build("gpt2"), []
    model = backend.shard(copy.deepcopy(plain), plan)

    def compiler(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    for block in model.transformer.h:
        block.compile(backend=compiler)
    for seed in range(2):
        model(**backend.local_batch(model, make_batch(seed=seed))).loss.backward()
        plain_loss(plain, make_batch(seed=seed)).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    torch.compiler.reset()
    return [code.count("addmm(") for code in graphs if "addmm(" in code]


def test_compiled_blocks(ranks):
    """A block's four matmuls have no break between them. With older compilers there is one, at the attention."""
    graphs = set(ranks.run(2, compiled, Plan(zero=3))[0])
    assert graphs == {4} or (torch.__version__ < "2.13" and graphs == {2})


@pytest.mark.parametrize("plan", [Plan(mesh=Mesh(tensor=2)), Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=9))])
@pytest.mark.slow
def test_compiled_blocks_with_split_tensors_and_tokens(ranks, plan):
    assert ranks.run(2, compiled, plan)[0]


def unpacked(plan):
    """As large buckets are reduced over gloo: with accumulation, unused and tied parameters, and weighted rows."""
    with mock.patch.object(gradients, "LARGE_BUCKET", 0):
        accumulate(plan, 1 if plan.mesh.replica == 1 else 2)
        model = net(Twice)
        model.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
        model = compare_net(model, plan, [net_batches(rows)[0] for rows in (7, 2)], cls=torch.optim.AdamW)
    square_loss(model, net_batches()[0]).backward()
    assert not any(bucket.gradients._packs for bucket in sharded(model).engine.buckets)


@pytest.mark.parametrize("plan", [Plan(zero=3), Plan(mesh=Mesh(replica=2), zero=2, offload=Offload(optimizer="cpu"))])
@pytest.mark.sample(1)
def test_gradients_that_are_sent_without_packing(ranks, plan):
    ranks.run(4, unpacked, plan)
