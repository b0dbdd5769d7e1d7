"""Fine-tune a hub model at long context. docs/fine-tune.md explains each step.

torchrun --nproc-per-node 2 examples/fine_tune.py
"""

from pydoc_data.topics import topics

import torch
from transformers import AutoTokenizer

import equishard as es
from equishard.backends import torch as backend

NAME = "HuggingFaceTB/SmolLM2-135M"
tokens, precision = (8192, "bf16") if torch.cuda.is_available() else (192, "fp32")
plan = es.Plan(mesh=es.Mesh(sequence=2), zero=3, precision=precision, fpdt=es.FPDT(chunk=tokens // 2))

model = backend.from_pretrained(NAME, plan).train()
optimizer = backend.optimizer(model, torch.optim.AdamW, lr=1e-4, max_grad_norm=1.0)

text = "\n".join(topics.values())
ids = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt", truncation=True, max_length=tokens).input_ids
batch = {"input_ids": ids, "labels": ids}

losses = []
for _ in range(2):
    losses.append(backend.forward_backward(model, batch).item())
    optimizer.step()
    optimizer.zero_grad()

if torch.distributed.get_rank() == 0:
    print(f"{backend.describe(model)}\nlosses: {losses}")

backend.save("runs/fine-tune/step-2", model, optimizer)
backend.export("runs/fine-tune/model", model, dtype="bf16")
