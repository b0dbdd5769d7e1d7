"""One script for both backends. It fine-tunes a model on a few rows, saves it, and prints each step's loss.

torchrun --nproc-per-node 2 examples/both_backends.py torch
JAX_NUM_CPU_DEVICES=2 python examples/both_backends.py jax
"""

import importlib
import sys

import numpy as np

import equishard as es
from equishard.backend import Backend


def main(backend: Backend, name: str = "HuggingFaceTB/SmolLM2-135M", folder: str = "runs/both") -> list[float]:
    model = backend.from_pretrained(name, es.Plan(zero=3, precision="fp32", microbatches=2))
    optimizer = backend.optimizer(model, "adamw", lr=1e-4, max_grad_norm=1.0)
    ids = np.random.default_rng(0).integers(3, 100, (5, 24))
    batch, losses = {"input_ids": ids, "labels": ids}, []
    for step in range(3):
        losses.append(float(backend.forward_backward(model, batch)))
        norm = backend.step(optimizer)
        print(f"step {step + 1}: loss {losses[-1]:.6f}, gradient norm {norm:.4f}")
    print(backend.describe(model), backend.memory(model, optimizer), backend.traffic(model), sep="\n\n")
    backend.save(folder, model, optimizer, extra={"step": 3})
    assert backend.load(folder, model, optimizer) == {"step": 3}
    return [*losses, float(backend.evaluate(model, batch))]


if __name__ == "__main__":
    main(importlib.import_module(f"equishard.backends.{sys.argv[1]}"), *sys.argv[2:])
