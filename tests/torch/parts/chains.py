"""A chain of blocks of the user's own, and its comparison with the plain script."""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn

from equishard import Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.support import assert_same, plain_gradients, randomise

WIDTH = 6


PLANS = {
    "data": Plan(),
    "rerun": Plan(zero=3, checkpointing=True),
    "micro": Plan(zero=1, microbatches=2),
    "pipeline": Plan(mesh=Mesh(pipeline=2), microbatches=3),
}


def batches(rows=(5, 4, 5, 1, 5)):
    generator = torch.Generator().manual_seed(0)
    for count in rows:
        x = torch.randn(count, 3, WIDTH, generator=generator, dtype=torch.float64)
        labels = torch.randint(WIDTH, (count, 3), generator=generator)
        labels[0, :2] = -100
        yield {"x": x * torch.linspace(0.5, 2, count)[:, None, None], "labels": labels}


class Chain(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.blocks = nn.ModuleList(make() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x


def chain(make=lambda: nn.Linear(WIDTH, WIDTH)):
    return randomise(Chain(make).double())


def per_token(output, batch):
    return F.cross_entropy(output.transpose(1, 2), batch["labels"], reduction="none"), batch["labels"] != -100


def labelled_mean(output, batch):
    return F.cross_entropy(output.flatten(0, 1), batch["labels"].flatten())


def run_both(plain, plan, loss_fn=labelled_mean, data=None, prepare=lambda model: None):
    """Compares a few steps. With micro-batches the sharded model runs through `forward_backward`."""
    model = backend.shard(copy.deepcopy(plain), plan)
    sides = [
        (plain, torch.optim.SGD(plain.parameters(), 0.1)),
        (model, backend.optimizer(model, torch.optim.SGD, lr=0.1)),
    ]
    prepare(plain), prepare(model)
    for step, batch in enumerate(data or batches()):
        losses = []
        for side, _ in sides:
            torch.manual_seed(step), random.seed(step)
            if side is model and plan.microbatches:
                losses.append(backend.forward_backward(model, batch, loss_fn))
                continue
            given = backend.local_batch(model, batch) if side is model else batch
            losses.append(loss_fn(side(given["x"]), given))
            losses[-1].backward()
        torch.testing.assert_close(*losses)
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)
        for _, optimizer in sides:
            optimizer.step(), optimizer.zero_grad()
    assert_same(backend.full_state_dict(model), plain.state_dict(), 1e-9)
    return model


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)

    def forward(self, x):
        return self.after(super().forward(x))
