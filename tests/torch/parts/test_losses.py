"""Any loss of the user's own is the plain script's."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from equishard import EquishardError, Plan
from equishard.backends import torch as backend
from tests.sampling import diagonal
from tests.torch.parts.chains import PLANS, WIDTH, batches, chain, labelled_mean, per_token, run_both
from tests.torch.parts.test_blocks import CentredInTraining
from tests.torch.support import assert_same, plain_gradients, randomise


def masked(output, batch):
    losses, mask = per_token(output, batch)
    return losses[mask].mean() + losses.sum() / int(mask.sum()) + losses.masked_fill(~mask, torch.nan).nanmean()


def normalised_weights(output, batch):
    losses, mask = per_token(output, batch)
    weights = mask * output.detach().abs().sum(-1)
    return (losses * (weights / weights.sum())).sum()


def contrastive(output, batch):
    return F.cross_entropy(F.normalize(output[:, 0]) @ F.normalize(output[:, 2]).T * 5, torch.arange(len(output)))


def hardest(output, batch):
    losses = per_token(output, batch)[0].flatten()
    by_row = output.flatten(1).mean(1)
    return losses.topk(3).values.mean() + output.max() + output.std() + by_row.quantile(0.3)


def over_rows(output, batch):
    return sum(row.square().mean() * place for place, row in enumerate(output)) + output.sum().square() / len(output)


LOSSES = [labelled_mean, masked, normalised_weights, contrastive, hardest, over_rows]


def with_loss(loss_fn, plan):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This batch runs at once")
        run_both(chain(), PLANS[plan], loss_fn)


@pytest.mark.parametrize(("loss_fn", "plan"), diagonal(LOSSES, PLANS))
def test_any_loss(ranks, loss_fn, plan):
    ranks.run(2, with_loss, loss_fn, plan)


@pytest.mark.parametrize(("loss_fn", "size"), diagonal(LOSSES, (1, 4)))
def test_any_loss_in_micro_batches_on_a_lone_rank_or_in_two_pipelines(ranks, loss_fn, size):
    ranks.run(size, with_loss, loss_fn, "micro" if size == 1 else "pipeline")


def masked_at_random(plan):
    def loss_fn(output, batch):
        kept = torch.rand(output.shape) < 0.5
        return (output * kept).sum() / kept.sum()

    model = backend.shard(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3))).double(), plan)
    for batch in batches([5, 4]):
        backend.forward_backward(model, {"input": batch["x"]}, loss_fn)
        assert backend.full_gradients(model)["2.bias"].sum() == pytest.approx(1)
        model.zero_grad()


@pytest.mark.parametrize("plan", ["micro", "pipeline"])
def test_all_micro_batches_see_the_same_noise_in_the_loss(ranks, plan):
    ranks.run(2, masked_at_random, PLANS[plan])


def other_models_in_the_loss(plan):
    plain, teacher, batch = chain(), randomise(chain(), 1).requires_grad_(False), next(batches())
    model, sharded_teacher = (backend.shard(copy.deepcopy(one), plan) for one in (plain, teacher))

    def distilling(student, teacher):
        def loss_fn(output, batch):
            penalty = sum(block.weight.square().sum() for block in student.blocks)
            return F.mse_loss(output, teacher(batch["x"])) + 0.1 * penalty

        return loss_fn

    expected = distilling(plain, teacher)(plain(batch["x"]), batch)
    expected.backward()
    for call in (backend.evaluate, backend.forward_backward):
        torch.testing.assert_close(call(model, batch, distilling(model, sharded_teacher)), expected)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


@pytest.mark.parametrize("plan", [Plan(zero=3, microbatches=2), PLANS["pipeline"]])
def test_a_loss_that_reads_weights_and_calls_a_sharded_teacher(ranks, plan):
    ranks.run(2, other_models_in_the_loss, plan)


def returned_gradients():
    plain, batch = chain(), next(batches())
    model = backend.shard(copy.deepcopy(plain), Plan(zero=1))
    for _ in range(2):  # on parts, and then bare
        found = []
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            x = given["x"].clone().requires_grad_()
            found.append(torch.autograd.grad(labelled_mean(side(x), given), [x, *side.parameters()]))
        torch.testing.assert_close([backend.collectives.all_gather(found[1][0], 0), *found[1][1:]], list(found[0]))


def test_autograd_grad_gives_the_whole_batchs(ranks):
    ranks.run(2, returned_gradients)


def own_rows():
    plain, batch = chain(CentredInTraining), next(batches())
    model = backend.shard(copy.deepcopy(plain), Plan(zero=2))
    rows = slice(0, 1) if dist.get_rank() == 0 else slice(1, 5)
    parts = backend.global_batch(model, {key: value[rows] for key, value in batch.items()})
    assert parts["x"].shape == batch["x"].shape and torch.equal(backend.local(parts)["x"], batch["x"][rows])
    for side, given in ((plain, batch), (model, parts)):
        contrastive(side(given["x"]), given).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)
    with pytest.raises(EquishardError, match=r"differ in x.*Pad"):
        backend.global_batch(model, {"x": torch.ones(2, 3 + dist.get_rank())})


def test_global_batch_joins_each_ranks_own_rows(ranks):
    ranks.run(2, own_rows)
