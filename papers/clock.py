"""The papers' timings, modelled on the simulated GPU's clock. Nothing here is measured."""

from collections.abc import Sequence
from typing import Any

import torch

from equishard.backends import torch as backend
from equishard.backends.torch import attention
from equishard.backends.torch.comm.launch import start
from equishard.plan import Plan
from equishard.research.simulated_gpu import Report, current


def block_and_fetch(chunks: Sequence[int], heads: int, dim: int) -> list[tuple[float, float]]:
    """For each chunk size, the seconds of one block's forward, and of fetching its q, k and v from the host."""
    gpu, seconds = current(), []
    assert gpu is not None
    for chunk in chunks:
        on_host = torch.empty(3, 1, chunk, heads, dim, dtype=torch.bfloat16, device="cpu", pin_memory=True)
        for _ in range(2):  # the first call checks the operator
            gpu.take_report()
            q, k, v = on_host.to(gpu.device, non_blocking=True)
            attention.block(q, k, v, attention.causal_mask(chunk, dim**-0.5), range(chunk), range(chunk))
        busy = gpu.take_report().busy
        seconds.append((busy["attention"], busy["copy to device"]))
    return seconds


def pipeline_pass(config: dict[str, Any], plan: Plan, tokens: int) -> Report:
    """This rank's report of a second `forward_backward`, with one row in each micro-batch."""
    from transformers import AutoConfig, AutoModelForCausalLM

    start()
    gpu = current()
    assert gpu is not None
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, use_cache=False)).train()
    model, ids = backend.shard(model, plan), torch.zeros(plan.microbatches or 1, tokens, dtype=torch.long)
    for _ in range(2):
        gpu.take_report()
        backend.forward_backward(model, {"input_ids": ids, "labels": ids})
    return gpu.take_report()
