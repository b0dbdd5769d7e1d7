"""python -m equishard.papers.zero"""

import dataclasses
import sys

from equishard import Mesh, Offload, Plan
from equishard.cost import Architecture, Hardware, Workload, predict
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import llama, measure

STEP = Workload(seq_len=16)
FORMULAS = ("16", "4 + 12/N", "2 + 14/N", "16/N")
TABLE_1 = {  # GB on each device at stages 1, 2 and 3, for 7.5B, 128B and 1T parameters
    1: "120 120 120 2048 2048 2048 16000 16000 16000",
    4: "52.5 41.3 30 896 704 512 7000 5500 4000",
    16: "35.6 21.6 7.5 608 368 128 4750 2875 1000",
    64: "31.4 16.6 1.88 536 284 32 4187 2218 250",
    256: "30.4 15.4 0.47 518 263 8 4046 2054 62.5",
    1024: "30.1 15.1 0.12 513 257 2 4011 2013 15.6",
}
SIZES = {"7.5B": (7.5e9, 4096, 32), "128B": (128e9, 12288, 64), "1T": (1e12, 24576, 124)}  # parameters, hidden, layers


def plan(stage: int, ranks: int) -> Plan:
    """The paper's mixed precision has 16-bit gradients."""
    return Plan(mesh=Mesh(data=ranks), zero=stage, precision="bf16", reduce_dtype="bf16")


def paper_bytes(stage: int, ranks: float) -> float:
    return (16, 4 + 12 / ranks, 2 + 14 / ranks, 16 / ranks)[stage]


def model_of(parameters: float, hidden: int, layers: int) -> Architecture:
    """A decoder with that many parameters, to within one part in a million: its vocabulary takes up the rest."""
    config = llama(hidden, layers, 32, tie_word_embeddings=True)
    missing = parameters - Architecture.from_config(config).parameters
    return Architecture.from_config(config | {"vocab_size": config["vocab_size"] + round(missing / hidden)})


def reproduce(study: Study) -> None:
    """ZeRO (arXiv 1910.02054) and ZeRO-Offload (arXiv 2101.06840)"""
    config = llama(1024, 8) if study.large else llama(64)
    model, counts = Architecture.from_config(config), (2, 4, 8) if study.large else (2, 4)
    memory, traffic, table = study.panels(3)
    named, exact, on_sockets = listed(counts, 0), 0, list[float]()
    for stage in range(4):
        runs = {n: study.measure(config, plan(stage, n), STEP) for n in counts}
        held = [result.state_on_device / model.parameters for result in runs.values()]
        # A ring sends (N − 1)/N of what the paper counts; an element has 2 bytes.
        moved = [result.sent.total() / 2 / model.parameters * n / (n - 1) for n, result in runs.items()]
        expected, volume = [paper_bytes(stage, n) for n in counts], 3 if stage == 3 else 2
        text = f"Stage {stage}: bytes per parameter, N = {named}"
        study.measured(text, f"{FORMULAS[stage]}: {listed(expected)}", listed(held), near(held, expected))
        text = f"Stage {stage}: elements moved per parameter"
        spared = 2 * config["vocab_size"] * config["hidden_size"] / model.parameters * (stage == 3)
        why = "the embedding and the head are not gathered again for backward" * (stage == 3)
        study.measured(text, str(volume), listed(moved), near(moved, [volume - spared] * len(counts)), why)
        for n, result in runs.items():
            cost = predict(model, plan(stage, n), STEP, Hardware(devices=n, kind="cuda" if study.large else "cpu"))
            exact += dataclasses.asdict(cost.state) == result.state and cost.traffic.bytes == result.sent

        curve = [1 + index / 8 for index in range(8 * counts[-1] - 7)]
        memory.plot(curve, [paper_bytes(stage, n) for n in curve], color=f"C{stage}", linewidth=1)
        memory.plot(counts, held, "o", color=f"C{stage}", label=f"stage {stage}")
        traffic.bar(stage, moved[-1], color=f"C{stage}", width=0.6)
        traffic.hlines(volume, stage - 0.4, stage + 0.4, color="black", label=None if stage else "paper")
        everyone = study.ranks.run(counts[-1], measure, config, plan(stage, counts[-1]), STEP)
        on_sockets.append(sum(one.on_sockets or 0 for one in everyone) / sum(one.sent.total() for one in everyone))
    text = f"Bytes on the sockets, by the kernel's count, over `traffic`: stages 0 to 3, N = {counts[-1]}"
    if all(on_sockets):
        study.measured(text, "-", listed(on_sockets), near(on_sockets, [1] * 4, 0.1))
    else:
        study.not_reproduced(text, "-", "needs CPU ranks on Linux")
    cases = 4 * len(counts)
    study.measured("The cost model gives these bytes exactly", "-", f"{exact} of {cases} runs", exact == cases)

    for column, (name, shape) in enumerate(SIZES.items()):
        big, right = model_of(*shape), 0
        for stage in (1, 2, 3):
            cells = [row.split()[3 * column + stage - 1] for row in TABLE_1.values()]
            ours = [predict(big, plan(stage, n), STEP).state.total / 1e9 for n in TABLE_1]
            # The paper truncates some cells and rounds others, so allow one unit of the last digit.
            right += sum(
                abs(our - float(cell)) <= 10.0 ** -len(cell.partition(".")[2])
                for our, cell in zip(ours, cells, strict=True)
            )
            label = None if column else f"stage {stage}"
            table.plot(list(TABLE_1), ours, color=f"C{stage}", linewidth=1, label=label)
            table.plot(list(TABLE_1), list(map(float, cells)), "x", color=f"C{stage}")
        table.annotate(name, (1, ours[0]), xytext=(0, 6), textcoords="offset points")
        at_64 = [predict(big, plan(stage, 64), STEP).state.total / 1e9 for stage in (1, 2, 3)]
        paper = " / ".join(TABLE_1[64].split()[3 * column : 3 * column + 3])
        text = f"Table 1, {name}: GB at stages 1 / 2 / 3, N = 64"
        study.predicted(text, paper, f"{listed(at_64)}; {right} of all 18 cells agree", right == 18)

    offloaded = dataclasses.replace(plan(2, 1), offload=Offload(optimizer="cpu"))
    left = study.measure(config, offloaded, STEP).state_on_device / model.parameters
    study.measured("Offload: bytes per parameter on the device", "2", f"{left:.2f}", near([left], [2]))
    link = predict(model, offloaded, STEP).host_link / model.parameters
    study.predicted("Offload: bytes per parameter over the host link", "4", f"{link:.2f}", near([link], [4]))
    study.not_reproduced("Offload: parameters on one 32 GB V100", "13B", "needs that GPU")

    memory.set(title="Model state: measured (dots), paper (lines)", xlabel="ranks", ylabel="bytes per parameter")
    memory.set(ylim=(0, 17), xticks=[1, *counts])
    traffic.set(title=f"Traffic, measured on {counts[-1]} ranks", xlabel="stage", xticks=range(4))
    traffic.set(ylabel="elements per parameter and step")
    table.set_xscale("log", base=2)
    table.set(title="Table 1: predicted (lines), paper (crosses)", xlabel="ranks", ylabel="GB per device", yscale="log")
    table.set_xticks(list(TABLE_1), map(str, TABLE_1))
    table.margins(y=0.1)
    for axes in (memory, traffic, table):
        axes.legend(frameon=False)


if __name__ == "__main__":
    sys.exit(run("zero", reproduce))
