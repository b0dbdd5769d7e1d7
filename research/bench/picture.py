"""The README's picture, from the cost model: python -m equishard.research.bench.picture docs/length.png"""

import sys

from matplotlib.figure import Figure

from equishard.cost import Architecture, Hardware, Workload, predict
from equishard.plan import FPDT, Plan
from equishard.research.bench.long_context import LLAMA_1B
from equishard.research.simulated_gpu.profiles import GIB

HARDWARE = Hardware(memory=80 * GIB, host_memory=512 * GIB)
PLANS = {  # each peer is modelled by our plan that does the same work
    "FSDP2 with Liger": Plan(zero=3, precision="bf16", reduce_dtype="bf16"),
    "FSDP2 with Liger and checkpointing": Plan(zero=3, precision="bf16", reduce_dtype="bf16", checkpointing=True),
    "equishard, FPDT(device_budget=0)": Plan(zero=3, precision="bf16", fpdt=FPDT(device_budget=0)),
}
LENGTHS = [round(2 ** (power / 2)) for power in range(26, 45)]


def draw() -> Figure:
    model, figure = Architecture.from_config(LLAMA_1B), Figure((10, 3.6), dpi=110, layout="constrained")
    memory, time = figure.subplots(1, 2, sharex=True)
    for (label, plan), colour in zip(PLANS.items(), ("0.6", "C1", "C0"), strict=True):
        costs = [predict(model, plan, Workload(seq_len=tokens), HARDWARE) for tokens in LENGTHS]
        costs = [cost for cost in costs if cost.fits]
        tokens = [cost.workload.seq_len for cost in costs]
        style = {"color": colour, "marker": "o", "markevery": [-1], "label": label}
        memory.plot(tokens, [cost.peak / GIB for cost in costs], **style)
        time.plot(tokens, [cost.seconds for cost in costs], **style)
    memory.set(ylabel="peak device memory, GiB", ylim=(0, 80))
    time.set(ylabel="seconds for a step", yscale="log")
    time.legend(frameon=False, fontsize="small")
    for axes in (memory, time):
        axes.set_xscale("log", base=2)
        axes.set_xticks([2**power for power in range(14, 23, 2)], ["16K", "64K", "256K", "1M", "4M"])
        axes.set_xlabel("tokens in a row; a dot marks the last one tried that fits")
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle("Llama-3.2-1B on one GPU of 80 GiB, with a host of 512 GiB: modelled, not measured")
    return figure


if __name__ == "__main__":
    draw().savefig(sys.argv[1])
