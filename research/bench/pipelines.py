"""The training step of `training.py` in a pipeline, with one row in each micro-batch. All ranks get the same rows."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends import torch as backend
from equishard.mesh import Mesh
from equishard.pipeline import EMBEDDING_COST, cut_stages
from equishard.plan import Plan
from equishard.research.bench.records import Size, Trial
from equishard.research.bench.training import ADAMW, CLIP, Step, llama, training_trial


def ours(size: Size, device: torch.device) -> Trial:
    plan = Plan(mesh=Mesh(pipeline=size.ranks), precision=size.precision, microbatches=size.rows)
    model = backend.shard(llama(size, device), plan)
    optimizer = backend.optimizer(model, torch.optim.AdamW, max_grad_norm=CLIP, **ADAMW)

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        loss = backend.forward_backward(model, batch)
        optimizer.step()
        optimizer.zero_grad()
        return loss, optimizer.grad_norm

    return _trial(step, size, device)


def torch_pipelining(size: Size, device: torch.device) -> Trial:
    """`torch.distributed.pipelining`'s 1F1B, on stages that are cut by hand at the same blocks as ours."""
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, last = dist.get_rank(), size.ranks - 1
    module = _Stage(llama(size, device), rank, size.ranks)
    optimizer = torch.optim.AdamW(module.parameters(), fused=True, **ADAMW)
    schedule = Schedule1F1B(PipelineStage(module, rank, size.ranks, device), size.rows, _next_token_loss)

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        losses = list[Tensor]()
        if rank == last:
            schedule.step(target=batch["labels"], losses=losses, return_outputs=False)
        else:
            schedule.step(*[batch["input_ids"]] * (rank == 0))
        norm = torch.nn.utils.get_total_norm([p.grad for p in module.parameters() if p.grad is not None])
        totals = torch.stack([norm.square(), torch.stack(losses).mean().detach() if losses else norm.new_zeros(())])
        dist.all_reduce(totals)
        torch.nn.utils.clip_grads_with_norm_(module.parameters(), CLIP, totals[0].sqrt())
        optimizer.step()
        optimizer.zero_grad()
        return totals[1], totals[0].sqrt()

    return _trial(step, size, device)


def _trial(step: Step, size: Size, device: torch.device) -> Trial:
    trial = training_trial(step, size, device, seed=0)
    return dataclasses.replace(trial, flops=trial.flops / size.ranks)


def _next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), F.pad(labels[:, 1:], (0, 1), value=-100).flatten())


class _Stage(nn.Module):
    """A Llama without the modules of the other stages."""

    def __init__(self, whole: Any, index: int, stages: int) -> None:
        super().__init__()
        body, table = whole.model, whole.lm_head.weight.numel()
        costs = [sum(p.numel() for p in block.parameters()) for block in body.layers]
        own = cut_stages(costs, stages, EMBEDDING_COST * table, table)[index]
        body.layers, self.first = body.layers[own.start : own.stop], index == 0
        if not self.first:
            body.embed_tokens = None
        if index < stages - 1:
            body.norm = whole.lm_head = nn.Identity()
        self.body, self.head = body, whole.lm_head

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.body(**{"input_ids" if self.first else "inputs_embeds": x}).last_hidden_state)
