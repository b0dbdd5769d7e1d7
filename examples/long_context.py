"""Train a small Llama on long rows with FPDT. The sequence is split over all ranks.

torchrun --nproc-per-node 2 examples/long_context.py
"""

import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import equishard as es
from equishard.backends import torch as backend

ranks = int(os.environ.get("WORLD_SIZE", 1))
plan = es.Plan(mesh=es.Mesh(sequence=ranks), zero=3, fpdt=es.FPDT(chunk=128))
config = LlamaConfig(vocab_size=64, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=4)
model = backend.shard(LlamaForCausalLM(config), plan)
optimizer = backend.optimizer(model, torch.optim.AdamW, lr=1e-2, max_grad_norm=1.0)
print(backend.describe(model))

losses = []
for step in range(4):
    ids = (torch.arange(300)[None] + step) % 64
    losses.append(backend.forward_backward(model, {"input_ids": ids, "labels": ids}).item())
    optimizer.step()
    optimizer.zero_grad()
print("losses:", losses)
