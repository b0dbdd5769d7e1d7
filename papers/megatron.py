"""python -m equishard.papers.megatron"""

import sys
from typing import Any

from equishard import Mesh, Plan
from equishard.cost import Workload
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import Measured

DEGREES = (1, 2, 4)
AUTO_TP = (21.06, 10.56, 5.31)  # GB of T5-11B on each GPU, in DeepSpeed's tutorial


def gpt(hidden: int, layers: int, positions: int) -> dict[str, Any]:
    """The papers' block, with a GELU that is one operator, and no dropout."""
    sizes = {"n_embd": hidden, "n_layer": layers, "n_head": 4, "n_positions": positions, "vocab_size": 512}
    others = {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "bos_token_id": 0, "eos_token_id": 0}
    return {"model_type": "gpt2", "activation_function": "gelu_pytorch_tanh"} | sizes | others


def reproduce(study: Study) -> None:
    """Megatron's tensor parallelism (arXiv 1909.08053) and its sequence split (arXiv 2205.05198)"""
    hidden, tokens = (1024, 512) if study.large else (128, 16)
    unit, named = tokens * hidden, listed(DEGREES, 0)  # sbh
    weights, activations = study.panels(2)

    def pair(degree: int, split: bool) -> list[Measured]:
        """Two models that differ by one layer."""
        plan = Plan(mesh=Mesh(data=1, tensor=degree), precision="bf16", sequence_split=split)
        return [study.measure(gpt(hidden, n, tokens), plan, Workload(seq_len=tokens), track=True) for n in (2, 3)]

    plain = {t: pair(t, False) for t in DEGREES}
    split = {t: pair(t, True) if t > 1 else plain[t] for t in DEGREES}

    def layer(runs: list[Measured], counter: str, collective: str) -> int:
        fewer, more = (getattr(result, counter)[collective, "tensor"] for result in runs)
        return more - fewer

    t = DEGREES[-1]
    forward, both = (layer(plain[t], counter, "all_reduce") for counter in ("forward_calls", "calls"))
    text = "All-reduces per layer, forward / backward"
    study.measured(text, "2 / 2", f"{forward} / {both - forward}", (forward, both) == (2, 4))
    gathered = plain[t][0].sent["all_gather", "tensor"] / (t - 1) / tokens / 4
    text = "Logits stay split: numbers gathered per token and rank"
    study.measured(text, "a few, not the vocabulary", f"{gathered:.0f} of {512 // t}", 0 < gathered <= 3)

    calls = [layer(split[t], "calls", collective) for collective in ("all_gather", "reduce_scatter")]
    study.measured(
        "Sequence split: all-gathers / reduce-scatters per layer", "4 / 4", listed(calls, 0), calls == [4, 4]
    )
    volume = sum(layer(split[t], "sent", collective) for collective in ("all_gather", "reduce_scatter"))
    ratio = volume / (layer(plain[t], "sent", "all_reduce") or float("nan"))
    study.measured("Their volume, against the all-reduces'", "1.00", f"{ratio:.2f}", ratio == 1)

    held = [plain[t][1].state["parameters"] / plain[1][1].state["parameters"] for t in DEGREES]
    paper = [size / AUTO_TP[0] for size in AUTO_TP]
    text = f"Share of the parameters on a rank, t = {named}"  # norms, positions and row biases stay whole
    study.measured(text, f"{listed(paper, 3)} (AutoTP, T5-11B)", listed(held, 3), near(held, paper, 0.03))
    weights.bar(list(map(str, DEGREES)), held, width=0.6, label="measured, a small GPT")
    weights.hlines(paper, [i - 0.4 for i in range(3)], [i + 0.4 for i in range(3)], "black", label="AutoTP, T5-11B")

    # Table 2 counts 5as/h for attention scores and 2 for dropout masks. Flash attention without dropout stores neither.
    saved, saved_split = (
        [(more.saved - fewer.saved) / unit for fewer, more in runs.values()] for runs in (plain, split)
    )
    paper, paper_split = [8 + 24 / t for t in DEGREES], [32 / t for t in DEGREES]
    text = f"Table 2: activation bytes per layer over sbh, t = {named}"
    study.measured(text, f"8 + 24/t: {listed(paper, 1)}", listed(saved, 1), near(saved, paper, 0.02))
    study.measured(
        "Table 2, with the sequence split",
        f"32/t: {listed(paper_split, 1)}",
        listed(saved_split, 1),
        near(saved_split, [4 + 28 / t for t in DEGREES], 0.02),
        differs="4 + 28/t, as we keep the two gathered inputs that the paper gathers again",
    )
    for color, label, ours, theirs in (
        ("C0", "tensor", saved, paper),
        ("C1", "sequence split", saved_split, paper_split),
    ):
        activations.plot(DEGREES, ours, "o", color=color, label=f"{label}, measured")
        activations.plot(DEGREES, theirs, color=color, linewidth=1, label=f"{label}, paper")

    weights.set(title="Parameters on a rank", xlabel="tensor degree", ylabel="share of the model")
    activations.set(title="Activations of a layer", xlabel="tensor degree", ylabel="bytes / (tokens × hidden)")
    activations.set(xticks=DEGREES, ylim=(0, None))
    for axes in (weights, activations):
        axes.legend(frameon=False)


if __name__ == "__main__":
    sys.exit(run("megatron", reproduce))
