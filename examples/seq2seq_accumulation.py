"""Train a small T5 in micro-batches, on batches that do not divide and rows with unequal numbers of labels.

torchrun --nproc-per-node 2 examples/seq2seq_accumulation.py
"""

import torch
from torch.utils.data import DataLoader
from transformers import T5Config, T5ForConditionalGeneration

import equishard as es
from equishard.backends import torch as backend

config = T5Config(vocab_size=32, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4, decoder_start_token_id=0)
model = backend.shard(T5ForConditionalGeneration(config), es.Plan(zero=2, microbatches=2))
optimizer = backend.optimizer(model, torch.optim.AdamW, lr=1e-2)

# Copy the first few tokens. Every rank builds the same data.
sources = torch.randint(2, 32, (12, 8), generator=torch.Generator().manual_seed(0))
targets = sources.masked_fill(torch.arange(8) > torch.arange(12)[:, None] % 8, -100)
data = [{"input_ids": source, "labels": target} for source, target in zip(sources, targets, strict=True)]

losses = []
for _ in range(2):
    for batch in DataLoader(data, batch_size=7):
        backend.forward_backward(model.train(), batch)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    losses.append(backend.evaluate(model.eval(), {"input_ids": sources, "labels": targets}).item())
print("losses:", losses)
