"""Any block of the user's own sees the whole batch."""

import copy
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from equishard import Plan
from equishard.backends import torch as backend
from tests.torch.parts.chains import PLANS, WIDTH, Layer, batches, chain, labelled_mean, run_both
from tests.torch.support import assert_same, plain_gradients, randomise


class CentredInTraining(Layer):
    def after(self, y):
        return y - y.mean(0) if self.training else y


class ActNorm(Layer):
    ready = False

    def after(self, y):
        if not self.ready:
            with torch.no_grad():
                self.bias.copy_(-y.mean((0, 1)) / y.std((0, 1)))
            self.ready = True
        return y + self.bias


class RunningMean(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(WIDTH))

    def after(self, y):
        self.mean.data.lerp_(y.detach().mean((0, 1)), 0.5)
        return y - self.mean.clone()


class _Positions(nn.Module):
    def forward(self, x):
        return torch.arange(WIDTH).cos().expand(x.shape[0], 1, -1)


class _Count(nn.Module):
    def forward(self, x):
        return x * 2, x.shape[0]


class TakesRowsFromAChild(Layer):
    """It runs on parts, and so needs from its children what they give for the whole batch."""

    def __init__(self):
        super().__init__()
        self.positions, self.count = _Positions(), _Count()

    def after(self, y):
        doubled, rows = self.count(y)
        return doubled + self.positions(y) - y.sum(0) / rows


class CouplesLater(Layer):
    calls = 0

    def after(self, y):
        self.calls += 1
        return y - y.mean(0) if self.calls > 2 else y


class MixesAtRandom(Layer):
    def after(self, y):
        return y + y.roll(1, 0) if random.random() < 0.3 else y


class ReadsItsLength(Layer):
    def after(self, y):
        return y + self.bias / y.shape[0]


class DividesAFloatByItsLength(Layer):
    def after(self, y):
        return y * (1.0 / y.size(0)) + y / y.shape[:2].numel()


class Alternates(Layer):
    def after(self, y):
        return y * self.weight[torch.arange(y.size(0)) % 2][:, None]


class IteratesUntilAllAgree(Layer):
    def after(self, y):
        while not torch.allclose(y, y / 2, atol=0.2):
            y = y / 2
        return y


class SkipsAtRandom(Layer):
    def after(self, y):
        return y.sin() * y if random.random() < 0.5 else y


class ReadsItsPlace(Layer):
    def after(self, y):
        return y + torch.arange(len(y))[:, None, None]


class _Inject(torch.autograd.Function):
    """Gives `term` the gradient 1, and clamps that of x."""

    @staticmethod
    def forward(ctx, x, term):
        ctx.like = term.detach()
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01), torch.ones_like(ctx.like)


class InjectsAMean(Layer):
    def after(self, y):
        return _Inject.apply(y, 0.1 * y.square().mean())


class InjectsEachTokens(Layer):
    def after(self, y):
        return _Inject.apply(y, 0.01 * y.square().sum(-1))


class Capacity(Layer):
    """The first three tokens that want it get a second layer."""

    def after(self, y):
        tokens = y.flatten(0, 1)
        picked = torch.where(tokens[:, 0] > 0)[0][:3]
        return tokens.index_add(0, picked, tokens[picked] @ self.weight).view_as(y)


class Normed(Layer):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3)

    def after(self, y):
        return self.norm(y)


class Noisy(Layer):
    def after(self, y):
        return y + torch.randn_like(y)


BLOCKS = [
    CentredInTraining,
    ActNorm,
    RunningMean,
    CouplesLater,
    TakesRowsFromAChild,
    MixesAtRandom,
    ReadsItsLength,
    DividesAFloatByItsLength,
    ReadsItsPlace,
    Alternates,
    IteratesUntilAllAgree,
    InjectsAMean,
    InjectsEachTokens,
    Capacity,
    Normed,
    Noisy,
]


def with_block(block, plan):
    run_both(chain(block), PLANS[plan])


@pytest.mark.parametrize("block", BLOCKS)
@pytest.mark.parametrize("plan", ["data", "micro"])
def test_any_block(ranks, block, plan):
    ranks.run(2, with_block, block, plan)


@pytest.mark.parametrize("block", [CentredInTraining, RunningMean, InjectsAMean, Capacity, Alternates])
@pytest.mark.parametrize("plan", ["rerun", "pipeline"])
@pytest.mark.sample(2)
def test_a_block_that_couples_rows_in_a_rerun_or_a_stage(ranks, block, plan):
    ranks.run(2, with_block, block, plan)


OPTIONS = {"couples": False}


def late_changes(outside):
    """A module that has run bare goes back to parts when it is given a hook, or another setting."""

    class Switched(Layer):
        couples = all_couple = False

        def after(self, y):
            means = self.couples + self.all_couple + self.options.couples + phase + OPTIONS["couples"]
            return y - means * y.mean(0) if means else y

    phase = 0
    plain = chain(lambda: nn.Sequential(Switched()))
    for block in plain.blocks:
        block[0].options = types.SimpleNamespace(couples=False)
    model = backend.shard(copy.deepcopy(plain), Plan())
    kept = {}

    def change_outside(side):
        nonlocal phase
        phase = outside == "closure"
        OPTIONS["couples"] = outside == "global"
        Switched.all_couple = outside == "class"
        side.blocks[2][0].options.couples = outside == "config"

    OPTIONS["couples"] = False
    changes = [
        lambda _: None,
        lambda _: None,
        change_outside,
        lambda side: setattr(side.blocks[1][0], "couples", True),
        lambda side: side.blocks[0][0].register_forward_hook(lambda _, __, y: kept.update({side: y.abs().max()})),
        lambda side: side.blocks[2][0].register_full_backward_hook(lambda _, x, __: (x[0].clamp(-0.01, 0.01),)),
    ]
    for change, batch in zip(changes, batches([5] * 6), strict=True):
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            change(side)
            (labelled_mean(side(given["x"]), given) + kept.get(side, 0)).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


@pytest.mark.parametrize("outside", [None, "closure", "global", "class", "config"])
def test_a_verdict_lasts_only_while_the_module_stays_as_it_was(ranks, outside):
    ranks.run(2, late_changes, outside)


class Mixes(Layer):
    def forward(self, x, rate):
        rate = getattr(rate, "rate", rate)
        y = F.linear(x, self.weight, self.bias)
        return y if rate == 1 else rate * y + (1 - rate) * y.roll(1, 0)


def late_arguments(kind):
    plain = randomise(Mixes().double())
    model = backend.shard(copy.deepcopy(plain), Plan())
    for rate, batch in zip((1.0, 1.0, 0.7, 0.6, 1.0), batches([5] * 5), strict=True):
        for side, given in ((plain, batch), (model, backend.local_batch(model, batch))):
            labelled_mean(side(given["x"], kind(rate)), given).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)


def options(rate):
    return types.SimpleNamespace(rate=rate)


@pytest.mark.parametrize("kind", [float, np.float32, torch.tensor, options])
def test_an_argument_may_choose_a_path_that_couples_rows(ranks, kind):
    ranks.run(2, late_arguments, kind)


def test_a_rerun_draws_the_same_python_numbers():
    run_both(chain(SkipsAtRandom), PLANS["rerun"])


def keeping_outside():
    kept = []

    class Appends(Layer):
        def after(self, y):
            kept.append(y)
            return y * 2

    def loss_fn(output, batch):
        return labelled_mean(output, batch) + sum(kept.pop().var() for _ in range(3))

    assert "keeps a tensor" in backend.describe(run_both(chain(Appends), Plan(), loss_fn))


def test_a_tensor_that_leaves_by_a_list_stays_a_part(ranks):
    ranks.run(2, keeping_outside)


def own_kernel():
    class Addressed(Layer):
        def after(self, y):
            assert y.data_ptr()
            return y.sin()

    class AddressedAndCentred(Addressed):
        def after(self, y):
            return super().after(y) - y.mean(0)

    assert "on parts" not in backend.describe(run_both(chain(Addressed), Plan(zero=3, checkpointing=True)))
    assert "a kernel of its own" in backend.describe(run_both(chain(AddressedAndCentred), Plan()))


def test_a_module_that_needs_an_address_runs_bare_or_whole(ranks):
    ranks.run(2, own_kernel)
