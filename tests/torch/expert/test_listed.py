"""Expert parallelism for experts in a ModuleList, against the plain model."""

import copy
import warnings

import pytest
import torch
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.sampling import slow, slow_except
from tests.torch.sequence.own_models import GPT, WIDTH, Block, gpt_batch, gpt_loss
from tests.torch.support import assert_same, compare, held_elements, randomise


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 7), nn.Tanh(), nn.Linear(7, WIDTH))


class Mixture(nn.Module):
    """It skips experts without tokens, and the last never gets any."""

    def __init__(self, expert=feed_forward):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(expert() for _ in range(5))

    def forward(self, x):
        flat = x.reshape(-1, WIDTH)
        weights, picks = self.gate(flat).softmax(-1).topk(2)
        out = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(picks == index)
            if len(tokens):
                out.index_add_(0, tokens, expert(flat[tokens]) * weights[tokens, slots, None])
        return out.view(x.shape)


class Dense(Mixture):
    def forward(self, x):
        return sum(expert(x) * weight[..., None] for expert, weight in zip(self.experts, self.gate(x).unbind(-1)))  # noqa: B905


class Chained(Mixture):
    def forward(self, x):
        return self.experts[4](self.experts[0](x))


def model_with(mixture):
    return randomise(GPT(lambda: Block(mlp=mixture())).double())


PLANS = {
    "stage 3": (2, Plan(mesh=Mesh(data=2, expert=2), zero=3)),
    "checkpointing": (2, Plan(mesh=Mesh(data=2, expert=2), checkpointing=True)),
    "sharded experts": (4, Plan(mesh=Mesh(data=4, expert=2), zero=2)),
    "tokens": (2, Plan(mesh=Mesh(sequence=2, expert=2), zero=1, fpdt=FPDT(chunk=4))),
    "stages": (4, Plan(mesh=Mesh(pipeline=2, data=2, expert=2))),
}


def equal(mixture, plan, folder):
    plain, batches = model_with(mixture), [gpt_batch(rows, 9, rows) for rows in (5, 4, 5)]
    with warnings.catch_warnings(action="ignore"):
        model = compare(
            plain, plan, batches, 1e-9, torch.optim.AdamW, loss_of=gpt_loss, sharded_loss=gpt_loss, eps=1e-3
        )
    backend.save(folder, model)
    again = backend.shard(model_with(mixture), Plan(zero=3))
    backend.load(folder, again)
    assert_same(backend.full_state_dict(again), plain.state_dict(), 1e-9)
    return held_elements(model.h[0].mlp.experts) / held_elements(plain.h[0].mlp.experts)


@pytest.mark.parametrize("mixture", [Mixture, slow(Dense)])
@pytest.mark.parametrize("plan", slow_except(PLANS, "stage 3"))
def test_each_rank_holds_some_experts_and_the_result_is_the_plain_one(ranks, tmp_path, plan, mixture):
    size, plan = PLANS[plan]
    assert max(ranks.run(size, equal, mixture, plan, tmp_path / "checkpoint")) == 3 / 5


def refusals():
    plan = PLANS["stage 3"][1]
    normalising = lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Softmax(0))  # noqa: E731
    for expert, why in ((normalising, "change each other's results"), (lambda: nn.Linear(WIDTH, 3), "same width")):
        with pytest.raises(EquishardError, match=why):
            backend.shard(model_with(lambda expert=expert: Mixture(expert)), plan)
    model = backend.shard(copy.deepcopy(model_with(Chained)), plan)
    with pytest.raises(EquishardError, match="one's input is another's result"):
        model(**gpt_batch(2, 9, 0))
    with pytest.raises(EquishardError, match="called from outside"):
        model.h[0].mlp.experts[0](torch.ones(2, WIDTH))


def test_experts_that_cannot_be_divided_are_refused(ranks):
    ranks.run(2, refusals)
