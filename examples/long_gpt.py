"""A GPT in plain torch, trained on rows that are split over sequence ranks and run in chunks.

torchrun --nproc-per-node 2 examples/long_gpt.py

The model knows nothing of the plan. It learns to predict the bytes of this file.
"""

import os
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import equishard as es
from equishard.backends import torch as backend


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.n_head = heads
        self.ln_1 = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        rows, tokens, width = x.shape
        q, k, v = self.qkv(self.ln_1(x)).view(rows, tokens, 3, self.n_head, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(rotate(q, cos, sin), rotate(k, cos, sin), v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).reshape(rows, tokens, width))
        return x + self.mlp(self.ln_2(x))


class GPT(nn.Module):
    def __init__(self, vocabulary: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.pairs = width // heads // 2
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary, bias=False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids)
        rates = 10000 ** -(torch.arange(self.pairs, device=ids.device) / self.pairs)
        angles = torch.arange(ids.shape[1], device=ids.device)[:, None] * rates
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x))


if __name__ == "__main__":
    torch.manual_seed(0)
    mesh = es.Mesh(sequence=int(os.environ.get("WORLD_SIZE", 1)))
    model = backend.shard(GPT(256, 64, 2, 4), es.Plan(mesh=mesh, zero=3, fpdt=es.FPDT(chunk=1024)))
    optimizer = backend.optimizer(model, torch.optim.AdamW, lr=1e-2)
    ids = backend.local_batch(model, torch.tensor([list(Path(__file__).read_bytes())]))
    losses = []
    for _ in range(4):
        logits = model(ids)  # not computed: the cross-entropy makes them a tile at a time
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"losses on {ids.shape[1]:,} tokens: {losses}")
