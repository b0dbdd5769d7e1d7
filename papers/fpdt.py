"""python -m equishard.papers.fpdt"""

import itertools
import sys
from typing import Any

from equishard import FPDT, Mesh, Plan
from equishard.cost import Architecture, Hardware, Workload, frugal_plans, longest_context, predict
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import llama

CHUNKS = (1, 2, 4, 8)
K, M = 2**10, 2**20


def gpt(hidden: int, layers: int, heads: int) -> dict[str, Any]:
    """The sizes of GPT-3's blocks, with rotary positions. A gated layer of 8/3 has the weights of a plain one of 4."""
    return llama(hidden, layers, heads, intermediate_size=8 * hidden // 3, vocab_size=50257, tie_word_embeddings=True)


MODELS = {
    "2.7B": gpt(2560, 32, 32),
    "8B": llama(4096, 32, 32, intermediate_size=14336, num_key_value_heads=8, vocab_size=128256),
    "13B": gpt(5120, 40, 40),
    "30B": gpt(7168, 48, 56),
    "70B": llama(8192, 80, 64, intermediate_size=28672, num_key_value_heads=8, vocab_size=128256),
}
CLUSTERS = ((1, 40), (2, 40), (4, 40), (8, 40), (4, 80), (8, 80), (16, 80), (32, 80))  # GPUs, GiB
TABLE_1 = {  # 0 does not fit; the paper stops at 8M
    "2.7B": (128 * K, 512 * K, 2 * M, 4 * M, 4 * M, 8 * M, 8 * M, 8 * M),
    "8B": (0, 0, 0, M, 2 * M, 4 * M, 8 * M, 8 * M),
    "13B": (0, 0, 0, 256 * K, 512 * K, 3 * M, 4 * M, 8 * M),
    "30B": (0, 0, 0, 0, 0, M, 3 * M, 4 * M),
    "70B": (0, 0, 0, 0, 0, 0, M, 4 * M),
}


def chunk_size(study: Study, memory: Any) -> None:
    """Figure 12. Few weights and many tokens, so that the peak is activations."""
    config, tokens = (llama(1024, 4), 256 * K) if study.large else (llama(32, 2, 2), 2 * K)
    model, step, precision = Architecture.from_config(config), Workload(seq_len=tokens), "bf16" if study.large else None
    plans = [Plan(precision=precision, fpdt=FPDT(chunk=tokens // count)) for count in CHUNKS]
    peaks = [study.measure(config, plan, step, steps=2, track=True).peak / M for plan in plans]
    seconds = [study.measure(config, plan, step, steps=2).seconds for plan in plans]
    hardware = Hardware(kind="cuda" if study.large else "cpu")
    predicted = [predict(model, plan, step, hardware).added / M for plan in plans]

    named, falls = listed(CHUNKS, 0), all(a > b for a, b in itertools.pairwise(peaks))
    study.measured(f"Figure 12: peak MiB of a step in {named} chunks", "falls", listed(peaks), falls)
    ratio = peaks[1] / peaks[0]
    study.measured("Two chunks against one", "18 of 27 GB: 0.67", f"{ratio:.2f}", ratio < 1.1 * 18 / 27)
    study.measured("The cost model gives these peaks within 15%", "-", listed(predicted), near(predicted, peaks, 0.15))
    why = "needs its A100s and PCIe 4"
    study.not_reproduced("Figure 12: seconds for the same steps", "best in 4 chunks of 64K", why, listed(seconds))

    labels = [f"{tokens // count:,}" for count in CHUNKS]
    memory.bar(labels, peaks, width=0.6, label="memory, measured")
    memory.plot(labels, predicted, "x", color="black", label="memory, predicted")
    memory.plot([], [], "o-", color="C1", label="time, measured")
    memory.set(title=f"Figure 12: a step of {tokens:,} tokens", xlabel="tokens in a chunk", ylabel="peak MiB")
    memory.set(ylim=(0, 1.45 * max(peaks)))
    time = memory.twinx()
    time.plot(labels, seconds, "o-", color="C1")
    time.set(ylabel="seconds", ylim=(0, 1.45 * max(seconds)))


def loss_curves(study: Study, curves: Any) -> None:
    """Figure 14."""
    config, tokens, steps = (llama(512, 4), 8 * K, 100) if study.large else (llama(32, 2, 2, vocab_size=64), 32, 16)
    mesh, step = Mesh(data=1, sequence=2), Workload(seq_len=tokens, batch=2)
    plans = {
        "one rank": Plan(),
        "FPDT on 2 ranks": Plan(mesh=mesh, zero=3, fpdt=FPDT(chunk=tokens // 2, offload=False)),
        "FPDT with offload": Plan(mesh=mesh, zero=3, fpdt=FPDT(chunk=tokens // 2)),
    }
    losses = {name: study.measure(config, plan, step, steps=steps).losses for name, plan in plans.items()}
    plain, *others = losses.values()
    gap = max(abs(a - b) for other in others for a, b in zip(plain, other, strict=True))
    ours = f"within {gap:.0e} while falling from {plain[0]:.2f} to {plain[-1]:.2f}"
    text = "Figure 14: losses with and without FPDT and offload"
    study.measured(text, "coincide", ours, gap < 1e-4 and plain[-1] < 0.9 * plain[0])
    for (name, values), style in zip(losses.items(), ("-", "x", "+"), strict=True):
        curves.plot(range(1, steps + 1), values, style, label=name, markersize=8)
    curves.set(title="Figure 14: losses (measured)", xlabel="step", ylabel="loss")
    curves.locator_params(axis="x", integer=True)


def longest(model: Architecture, devices: int, memory: int, offload: bool = False) -> int:
    """On the paper's nodes of 4 GPUs and 1 TB, under its plan: ZeRO-3, FPDT over all ranks, and 16-bit gradients."""
    hardware = Hardware(devices=devices, memory=memory << 30, host_memory=10**12 // min(devices, 4), node=4)
    candidates = frugal_plans(model, hardware, Plan(precision="bf16", reduce_dtype="bf16"))
    plans = (p for p in candidates if p.mesh.tensor == p.mesh.data == 1 and (offload or not p.offload.optimizer))
    found = longest_context(model, plans, Workload(seq_len=1), hardware)
    return found.workload.seq_len if found else 0


def table_1(study: Study, scatter: Any) -> None:
    for name, row in TABLE_1.items():
        model = Architecture.from_config(MODELS[name])
        paper = [tokens / M for tokens in row if tokens]
        cells = [cluster for cluster, tokens in zip(CLUSTERS, row, strict=True) if tokens]
        ours = [longest(model, *cluster) / M for cluster in cells]
        text = f"Table 1, {name}: M tokens on {', '.join(f'{n}×{size}G' for n, size in cells)}"
        # Where 16 bytes a parameter leave no room on the GPUs, the claim is put again with the optimizer offloaded.
        misfits = [cell for cell, our in zip(cells, ours, strict=True) if not our]
        ours = [our or longest(model, *cell, offload=True) / M for cell, our in zip(cells, ours, strict=True)]
        reached = all(our >= their for our, their in zip(ours, paper, strict=True))
        differs = "".join(f"{n}×{size}G fits only with optimizer offload" for n, size in misfits)
        study.predicted(text, " / ".join(f"{tokens:g}" for tokens in paper), listed(ours, 1), reached, differs)
        scatter.plot(paper, ours, "o", label=name)
    study.not_reproduced("Table 3: MFU of 8B at 4M tokens on 8 GPUs", "55.7%", "needs a cluster")
    scatter.plot([1 / 8, 8], [1 / 8, 8], color="black", linewidth=1, label="as long as the paper")
    scatter.set_xscale("log", base=2)
    scatter.set_yscale("log", base=2)
    for axis in (scatter.xaxis, scatter.yaxis):
        axis.set_major_formatter("{x:g}")
    scatter.set(title="Table 1: longest context", xlabel="paper, M tokens", ylabel="predicted, M tokens")


def reproduce(study: Study) -> None:
    """FPDT (arXiv 2408.16978)"""
    for part, axes in zip((chunk_size, loss_curves, table_1), study.panels(3), strict=True):
        part(study, axes)
        axes.legend(frameon=False, fontsize="small", loc="lower right" if part is table_1 else "upper right")


if __name__ == "__main__":
    sys.exit(run("fpdt", reproduce))
