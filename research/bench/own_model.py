"""A training step of a small GPT in plain torch, with a loss of the script's own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from equishard.backends import torch as backend
from equishard.backends.torch.runtime.split import Split
from equishard.backends.torch.runtime.state import sharded
from equishard.plan import Plan
from equishard.research.bench.records import Size, Trial
from equishard.research.bench.training import ADAMW, CLIP, training_trial


class _Block(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.heads = size.heads
        self.before_attention = nn.LayerNorm(size.hidden)
        self.qkv = nn.Linear(size.hidden, 3 * size.hidden)
        self.out = nn.Linear(size.hidden, size.hidden)
        self.before_mlp = nn.LayerNorm(size.hidden)
        self.mlp = nn.Sequential(nn.Linear(size.hidden, size.mlp), nn.GELU(), nn.Linear(size.mlp, size.hidden))

    def forward(self, x: Tensor) -> Tensor:
        rows, tokens, width = x.shape
        q, k, v = self.qkv(self.before_attention(x)).view(rows, tokens, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(attended.transpose(1, 2).reshape(rows, tokens, width))
        return x + self.mlp(self.before_mlp(x))


class _GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        self.embed = nn.Embedding(size.vocabulary, size.hidden)
        self.blocks = nn.Sequential(*(_Block(size) for _ in range(size.layers)))
        self.head = nn.Linear(size.hidden, size.vocabulary)

    def forward(self, ids: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(ids)))


def _gpt(size: Size, device: torch.device) -> nn.Module:
    torch.manual_seed(0)
    with device:
        return _GPT(size)


def _loss(model: nn.Module, batch: dict[str, Any]) -> Tensor:
    return F.cross_entropy(model(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def ours(size: Size, device: torch.device) -> Trial:
    """A lone rank would get plain tensors. Here its batch is parts, as on several ranks."""
    model = backend.shard(_gpt(size, device), Plan(zero=3))
    optimizer = backend.optimizer(model, torch.optim.AdamW, max_grad_norm=CLIP, **ADAMW)
    state = sharded(model)
    state.take_parts()

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        loss = _loss(model, Split.of(state, batch).among(state.calls.peers))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss, optimizer.grad_norm

    return training_trial(step, size, device)


def plain(size: Size, device: torch.device) -> Trial:
    model = _gpt(size, device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)

    def step(batch: dict[str, Any]) -> tuple[Tensor, Any]:
        loss = _loss(model, batch)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        optimizer.step()
        optimizer.zero_grad()
        return loss, norm

    return training_trial(step, size, device)
