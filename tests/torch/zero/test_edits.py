"""Edits of the weights between steps, made by every rank, give what they give the plain model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from equishard import EquishardError, Mesh, Offload, Plan
from equishard.backends import torch as backend
from tests.sampling import slow_except
from tests.torch.support import assert_same, build, make_batch, plain_loss

PLANS = {
    "zero3": Plan(zero=3),
    "zero1": Plan(zero=1),
    "tensor": Plan(mesh=Mesh(tensor=2), zero=1),
    "pipeline": Plan(mesh=Mesh(pipeline=2)),
    "offload": Plan(zero=3, offload=Offload(optimizer="cpu", parameters="cpu")),
}


class Edits:
    """What scripts do around a step."""

    def __init__(self, model):
        self.model, self.parameters = model, list(model.parameters())
        self.held = [p.data for p in self.parameters[:3]]  # these follow the updates
        self.average = [p.detach().clone() for p in self.parameters]

    @torch.no_grad()
    def after_step(self):
        first, second, third, *_, last = self.parameters
        for average, p in zip(self.average, self.parameters, strict=True):
            average.lerp_(p, 0.5)
        assert first.clamp_(-0.05, 0.05) is first
        second.data[1:3] *= 0.5
        self.held[2].mul_(0.9)
        torch._foreach_mul_([third, last], 1.1)
        last.data += 0.01
        nn.init.constant_(self.parameters[3][0], 0.02)

    def with_average(self, batch):
        kept = [p.data for p in self.parameters]
        for p, average in zip(self.parameters, self.average, strict=True):
            p.data = average.clone()
        with torch.no_grad():
            loss = self.model(**batch).loss
        for p, data in zip(self.parameters, kept, strict=True):
            p.data = data
        return loss


def train_with_edits(plan):
    plain = build("qwen3")
    model = backend.shard(copy.deepcopy(plain), plan)
    optimizers = torch.optim.AdamW(plain.parameters(), 0.01), backend.optimizer(model, torch.optim.AdamW, lr=0.01)
    theirs, ours = Edits(plain), Edits(model)
    for seed in range(2):
        plain_loss(plain, make_batch(4, seed=seed)).backward()
        backend.forward_backward(model, make_batch(4, seed=seed))
        for optimizer, edits in zip(optimizers, (theirs, ours), strict=True):
            optimizer.step()
            optimizer.zero_grad()
            edits.after_step()
    batch = make_batch(4)
    torch.testing.assert_close(
        ours.with_average(backend.local_batch(model, batch)),
        theirs.with_average(batch),
        check_dtype=False,
        rtol=1e-5,
        atol=0,
    )
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-5)
    model.load_state_dict(other := build("qwen3").state_dict())
    assert_same(backend.full_state_dict(model), other, 0)


@pytest.mark.parametrize("plan", slow_except(PLANS, "zero3", "tensor"))
def test_edits_between_steps(ranks, plan):
    ranks.run(2, train_with_edits, PLANS[plan])


def keeps_the_master():
    plain = build("qwen3", torch.float32)
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3, precision="bf16"))
    for one in (plain, model):
        one.lm_head.weight.data[3] = 0.5 + dist.get_rank() * (one is model)  # rank 0's counts
    assert_same(backend.full_state_dict(model), plain.state_dict(), 0)


def test_an_edit_leaves_the_other_elements_their_precision(ranks):
    ranks.run(2, keeps_the_master)


def refusals():
    model = backend.shard(build("qwen3"), Plan(zero=3))
    first, second = (block.mlp.up_proj.weight for block in model.model.layers)
    for value, why in ((torch.zeros(2, dtype=first.dtype), "shape"), (first.float(), "dtype"), (second.data, "share")):
        with pytest.raises(EquishardError, match=why):
            first.data = value
    with pytest.raises(EquishardError, match=r"rank 0 reached an edit of model\.layers\.0"):
        first.data.zero_() if dist.get_rank() == 0 else backend.full_state_dict(model)


def test_what_cannot_be_an_edit_is_refused(ranks):
    ranks.run(2, refusals)
