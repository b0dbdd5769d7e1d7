"""Train diffusers' video transformer Wan by flow matching, with its tokens split over sequence ranks and run in chunks.

torchrun --nproc-per-node 2 examples/video_transformer.py

It is a tiny one, on two synthetic clips. For a real one, use `backend.from_pretrained(folder, plan)`.
"""

import os

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

import equishard as es
from equishard.backends import torch as backend

torch.manual_seed(0)
sizes = {"num_attention_heads": 2, "attention_head_dim": 12, "ffn_dim": 48, "num_layers": 2}
model = WanTransformer3DModel(in_channels=4, out_channels=4, text_dim=16, freq_dim=16, **sizes)
mesh = es.Mesh(sequence=int(os.environ.get("WORLD_SIZE", 1)))
model = backend.shard(model, es.Plan(mesh=mesh, zero=3, fpdt=es.FPDT(chunk=64)))
optimizer = backend.optimizer(model, torch.optim.AdamW, lr=1e-2)

waves = torch.linspace(0, 12, 2 * 4 * 5 * 14 * 14).sin().view(2, 4, 5, 14, 14)  # [clips, channels, frames, y, x]
batch = backend.local_batch(model, {"video": waves, "text": torch.randn(2, 7, 16), "time": torch.tensor([0.3, 0.7])})
losses = []
for _ in range(6):
    noise = torch.randn_like(batch["video"])
    noisy = torch.lerp(batch["video"], noise, batch["time"].view(-1, 1, 1, 1, 1))
    velocity = model(noisy, 1000 * batch["time"], batch["text"]).sample
    loss = F.mse_loss(velocity, noise - batch["video"])
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
print(f"losses: {losses}")
