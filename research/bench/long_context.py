"""Long rows on few GPUs, modelled on the simulated GPU's clock. Nothing is measured."""

import dataclasses

import torch

from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import start
from equishard.mesh import Mesh
from equishard.plan import FPDT, Offload, Plan
from equishard.research.bench.scaling import LLAMA_8B, Case
from equishard.research.simulated_gpu import Report, SimulatedRanks, current
from equishard.research.simulated_gpu.durations import COMPUTE
from equishard.research.simulated_gpu.profiles import GIB
from equishard.tables import size

LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
_ONE_GPU = Plan(mesh=Mesh(data=1), zero=3, precision="bf16", fpdt=FPDT())
_OFFLOADED = dataclasses.replace(_ONE_GPU, offload=Offload(optimizer="cpu"), fpdt=FPDT(chunk=2**15, host_budget=2**50))

CASES = {  # with the GPU, its host's memory, and the steps before the one that counts
    "1B at 128K": (Case(LLAMA_1B, _ONE_GPU, 2**17), "h200", 128 * GIB, 3),
    "8B at 1M, with a disk": (Case(LLAMA_8B, _OFFLOADED, 2**20), "h100", 256 * GIB, 1),
    "8B at 1M, with a host of 2 TiB": (Case(LLAMA_8B, _OFFLOADED, 2**20), "h100", 2048 * GIB, 1),
}


def cells(report: Report) -> dict[str, str]:
    """A line of the table."""
    return {
        "Step, s": f"{report.seconds:#.4g}",
        "Device": size(report.peak_device_bytes),
        "Pinned": size(report.peak_pinned_bytes),
        "Disk busy, s": f"{report.busy['disk']:.0f}",
    }


def idle_share(layers: int = 12, stages: int = 4, chunks: int = 16) -> float:
    """Of a step on one row of Llama-3-8B's shape, on average over the stages."""
    plan = Plan(mesh=Mesh(pipeline=stages), precision="bf16", fpdt=FPDT(device_budget=0))
    case = Case(LLAMA_8B, plan, chunks * FPDT.chunk).with_layers(layers)
    with SimulatedRanks("h200", values=False, host=stages * 128 * GIB, timeout=3600) as ranks:
        reports = ranks.run(stages, _second_pass, case)
    busy = sum(report.busy[kind] for report in reports for kind in COMPUTE)
    return 1 - busy / (stages * max(report.seconds for report in reports))


def _second_pass(case: Case) -> Report:
    from transformers import AutoConfig, AutoModelForCausalLM

    start()
    gpu = current()
    assert gpu is not None
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**case.config, use_cache=False)).train()
    model, ids = backend.shard(model, case.plan), torch.zeros(1, case.tokens, dtype=torch.long)
    backend.forward_backward(model, {"input_ids": ids, "labels": ids})
    findings = gpu.take_report().findings
    backend.forward_backward(model, {"input_ids": ids, "labels": ids})
    report = gpu.take_report()
    gpu.report.findings += findings + report.findings
    return report
