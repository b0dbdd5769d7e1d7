"""Users' hooks, modules and reads inside a stock decoder."""

import copy

import pytest
import torch
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.sampling import slow
from tests.torch.parts.chains import PLANS
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss


def in_a_decoder(plan, rows):
    """Hooks on split and on whole layers, and logits beside the loss."""
    plain = build("llama")
    model = backend.shard(copy.deepcopy(plain), plan)
    kept = {}

    def keep(side, name):
        return lambda _, __, result: kept.setdefault(side, []).append(result.flatten(1).var(1).max() + len(name))

    for side in (plain, model):
        for name in ("0.mlp.act_fn", "1.self_attn.k_proj", "1"):
            side.model.layers.get_submodule(name).register_forward_hook(keep(side, name))
        side.model.layers[1].mlp.register_full_backward_hook(lambda _, x, __: (x[0].clamp(-1e-3, 1e-3),))
    batch = make_batch(rows, kind="right")
    for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
        result = side(**given)
        assert len(kept[side]) == 3
        (result.loss + result.logits.logsumexp(-1).square().mean() + sum(kept[side])).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize(
    ("size", "plan", "rows"),
    [(2, Plan(zero=3), 3), (2, Plan(), 1), (2, Plan(mesh=Mesh(tensor=2)), 2), (4, Plan(mesh=Mesh(tensor=2)), 3)],
)
def test_hooks_in_a_stock_decoder_see_whole_tensors(ranks, size, plan, rows):
    ranks.run(size, in_a_decoder, plan, rows)


class Gated(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x) * x.sigmoid()


def two_forwards(plan):
    """Backward reruns the first call's blocks after a call with other rows."""
    plain = build("llama")
    for layer in plain.model.layers:
        layer.mlp = Gated(layer.mlp)
    model = backend.shard(copy.deepcopy(plain), plan)
    for step in range(2):
        pair = [make_batch(rows, seed=step) for rows in (3, 4)]
        sum(plain_loss(plain, batch) for batch in pair).backward()
        sum(model(**backend.local_batch(model, batch)).loss for batch in pair).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(mesh=Mesh(data=2), checkpointing=True),
        Plan(mesh=Mesh(data=2), fpdt=FPDT(chunk=6)),
        slow(Plan(mesh=Mesh(data=2, tensor=2), sequence_split=True, checkpointing=True)),
    ],
)
def test_a_module_of_the_users_in_a_decoder_that_runs_again(ranks, plan):
    ranks.run(plan.mesh.size(), two_forwards, plan)


def reading_the_routers(plan):
    plain, batch = build("mixtral", output_router_logits=True), make_batch(5, kind="right")
    model = backend.shard(copy.deepcopy(plain), plan)

    def loss_fn(output, batch):
        return (output.logits * batch["attention_mask"][..., None]).square().mean() + output.aux_loss**2

    expected = loss_fn(plain(batch["input_ids"], batch["attention_mask"]), batch)
    expected.backward()
    torch.testing.assert_close(backend.forward_backward(model, batch, loss_fn), expected, rtol=1e-5, atol=0)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize("plan", ["micro", "pipeline"])
def test_a_loss_fn_that_reads_the_balancing_loss(ranks, plan):
    ranks.run(2, reading_the_routers, PLANS[plan])


def late_logits(plan):
    plain, batch = build("llama"), make_batch(3, kind="right")
    model = backend.shard(copy.deepcopy(plain), plan)
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.1)
    unread = model(**backend.local_batch(model, batch))
    for _ in range(2):  # made when they are read, and then at once
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            result = side(**given)
            assert isinstance(result, type(plain(**batch)))
            (result[0] + (result["logits"] * given["attention_mask"][..., None]).square().mean()).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    optimizer.step()
    with pytest.raises(EquishardError, match=r"weights have been updated.*return_logits=True"):
        _ = unread.logits


@pytest.mark.parametrize("plan", [Plan(zero=3), Plan(mesh=Mesh(sequence=2), fpdt=FPDT(chunk=6)), PLANS["pipeline"]])
def test_logits_beside_labels_are_made_when_they_are_read(ranks, plan):
    ranks.run(2, late_logits, plan)
