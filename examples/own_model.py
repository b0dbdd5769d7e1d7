"""Shard a model of your own. docs/own-model.md explains each step.

torchrun --nproc-per-node 2 examples/own_model.py
"""

import torch
from torch import Tensor, nn

import equishard as es
from equishard.backends import torch as backend


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(8, 30), nn.Linear(30, 8)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(self.up(x).relu())


def train(plan: es.Plan, resume: bool) -> float:
    model = backend.shard(nn.Sequential(Block(), Block()), plan)
    optimizer = backend.optimizer(model, torch.optim.AdamW, lr=1e-2)
    if resume:
        backend.load("runs/own-model", model, optimizer)
    rows = torch.randn(15, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(5):
        x, targets, labels = backend.local_batch(model, (rows, rows.sin(), torch.arange(15)))
        loss = nn.functional.cross_entropy(model(x) @ targets.T, labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    backend.save("runs/own-model", model, optimizer)
    return loss.item()


by_tensor = es.Plan(mesh=es.Mesh(tensor=2), tensor_rules={"*.up": "column", "*.down": "row"})
losses = [train(by_tensor, resume=False), train(es.Plan(zero=3), resume=True)]
print("losses:", losses)
