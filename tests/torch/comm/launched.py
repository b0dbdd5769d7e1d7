"""A user's training script, for launchers to start. Rank 0 prints the weights."""

import json
import os
import sys

import torch
import torch.distributed as dist
from torch import nn

from equishard import Plan
from equishard.backends import torch as backend


def train(plan, die=False):
    torch.manual_seed(0)
    model = backend.shard(nn.Sequential(nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7), nn.Linear(7, 1)).double(), plan)
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.1)
    for step in range(3):
        if die and step == 1 and dist.get_rank() == 1:
            os.kill(os.getpid(), 9)
        model(backend.local_batch(model, {"x": torch.randn(12, 5).double()})["x"]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = torch.cat([w.flatten() for w in backend.full_state_dict(model).values()]).tolist()
    return weights, sorted({group for _, group in backend.traffic(model).calls})


if __name__ == "__main__":
    result = train(Plan(zero=3, hierarchical_gather=True, timeout=60), die="die" in sys.argv)
    if dist.get_rank() == 0:
        print("RESULT", json.dumps(result))
    dist.destroy_process_group()
