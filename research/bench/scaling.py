"""A step on many GPUs, modelled on the simulated GPU's clock with one rank standing for all. Nothing is measured."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from equishard.backends import torch as backend
from equishard.cost import Workload, predict
from equishard.cost.architecture import Architecture, has_formulas
from equishard.mesh import Mesh
from equishard.plan import FPDT, Plan
from equishard.research.bench.training import ADAMW, CLIP
from equishard.research.measuring import measure_architecture
from equishard.research.simulated_gpu import Report, SimulatedRanks, current
from equishard.research.simulated_gpu.profiles import HOST_MEMORY

LLAMA_8B: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": False,
}
QWEN_30B: dict[str, Any] = {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": False,
}
_TOKENS = 8192
_WARM_STEPS = 3  # from the third, the engine knows which backward is an update's last


class Case(NamedTuple):
    """Each data rank has `rows` rows of `tokens` tokens."""

    config: dict[str, Any]
    plan: Plan
    tokens: int = _TOKENS
    rows: int = 1

    def with_layers(self, layers: int) -> "Case":
        return self._replace(config=self.config | {"num_hidden_layers": layers})

    @property
    def workload(self) -> Workload:
        return Workload(seq_len=self.tokens, batch=self.rows * self.plan.mesh.size("replica", "data"))


def _plan(zero: int = 3, fpdt: FPDT | None = None, **axes: int) -> Plan:
    return Plan(mesh=Mesh(**{"data": 1} | axes), zero=zero, precision="bf16", fpdt=fpdt)


CASES = {
    "ZeRO-1, 8": Case(LLAMA_8B, _plan(1, data=8)),
    "ZeRO-2, 8": Case(LLAMA_8B, _plan(2, data=8)),
    "ZeRO-3, 8": Case(LLAMA_8B, _plan(data=8)),
    "ZeRO-3, 64": Case(LLAMA_8B, _plan(data=64)),
    "ZeRO-3, 512": Case(LLAMA_8B, _plan(data=512)),
    "MiCS, 8 × 8": Case(LLAMA_8B, _plan(replica=8, data=8)),
    "Tensor, 8": Case(LLAMA_8B, _plan(tensor=8)),
    "Ulysses, 8": Case(LLAMA_8B, _plan(sequence=8), 8 * _TOKENS),
    "Ulysses and FPDT, 8": Case(
        LLAMA_8B, _plan(sequence=8, fpdt=FPDT(chunk=8 * _TOKENS, device_budget=0)), 32 * _TOKENS
    ),
    "Experts, 8": Case(QWEN_30B, _plan(data=8, expert=8)),
}


def model_step(case: Case, profile: str = "h200", host: int = HOST_MEMORY, warm_steps: int = _WARM_STEPS) -> Report:
    """The report of one step, from a process of its own."""
    ranks = SimulatedRanks(profile, values=False, stands_for=case.plan.mesh.size(), host=host, timeout=3600)
    with ranks:
        return ranks.run(1, _later_step, case, warm_steps)[0]


def _later_step(case: Case, warm_steps: int) -> Report:
    """The first steps make the optimizer's state and show the order of the blocks.

    The step that counts runs from one forward to the next, since what follows an update may end in the next forward.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    gpu = current()
    assert gpu is not None
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**case.config, use_cache=False)).train()
    model = backend.shard(model, case.plan)
    optimizer = backend.optimizer(model, torch.optim.AdamW, max_grad_norm=CLIP, **ADAMW)
    ids = torch.zeros(case.rows, case.tokens, dtype=torch.long)

    def losses() -> Iterator[torch.Tensor]:
        while True:
            loss = model(input_ids=ids, labels=ids).loss
            yield loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    steps = losses()
    for _ in range(warm_steps):
        next(steps)
    findings = gpu.take_report().findings
    next(steps)
    report = gpu.take_report()
    gpu.report.findings += findings + report.findings
    return report


def planned_seconds(case: Case) -> float:
    """What `equishard plan` predicts."""
    config = case.config
    model = Architecture.from_config(config) if has_formulas(config) else measure_architecture(config, case.plan)
    return predict(model, case.plan, case.workload).seconds


def cells(case: Case, report: Report) -> dict[str, str]:
    """A line of the table."""
    planned = planned_seconds(case)
    return {
        "Step, s": f"{report.seconds:#.3g}",
        "Exposed": f"{sum(report.exposed.values()) / report.seconds:.1%}",
        "Device, GiB": f"{report.peak_device_bytes / 2**30:.1f}",
        "Planner, s": f"{planned:#.3g} ({planned / report.seconds - 1:+.0%})",
    }
