"""python -m equishard.papers.gshard"""

import sys
from typing import Any

from equishard import Mesh, Plan
from equishard.cost import Architecture, Workload
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import Measured, llama, measure

DEGREES = (1, 2, 4)
CHOSEN = 2  # experts for each token


def reproduce(study: Study) -> None:
    """GShard (arXiv 2006.16668)"""
    hidden, layers, tokens = (1024, 4, 2048) if study.large else (64, 2, 256)
    step, named = Workload(seq_len=tokens), listed(DEGREES, 0)
    memory, traffic = study.panels(2)

    def mixtral(experts: int) -> dict[str, Any]:
        sizes = {"num_local_experts": experts, "num_experts_per_tok": CHOSEN, "num_key_value_heads": 8}
        return llama(hidden, layers, model_type="mixtral", **sizes)

    def everyone(experts: int, ranks: int, degree: int) -> list[Measured]:
        """The paper replicates all but the experts, as stage 0 does."""
        return study.ranks.run(
            ranks, measure, mixtral(experts), Plan(mesh=Mesh(data=ranks, expert=degree)), step, track=True
        )

    # The paper adds experts and devices together, so that each device always has as many.
    grown = [everyone(4 * ranks, ranks, ranks) for ranks in DEGREES]
    held = [results[0].state_on_device / grown[0][0].state_on_device for results in grown]
    text = f"State on a rank as experts grow with D = {named}"
    study.measured(text, "constant", listed(held), near(held, [1] * len(held), 0.02))

    saved = [sum(one.saved for one in results) / len(results) / grown[0][0].saved for results in grown]
    text = f"Activations on a rank as experts grow with D = {named}"
    study.measured(text, "constant", listed(saved), near(saved, [1] * len(saved), 0.1))

    # Rows go to their experts and come back, in forward and in backward. Those for a rank's own experts stay.
    rows = 4 * layers * tokens * CHOSEN * hidden * 4
    sent = [sum(one.sent["all_to_all", "expert"] for one in results) / len(results) / rows for results in grown]
    bound = [(ranks - 1) / ranks for ranks in DEGREES]
    text = f"Our own check: share of its rows that a rank sends, D = {named}"
    study.measured(text, "-", f"{listed(sent)}, as (D−1)/D", near(sent, bound, 0.05))

    model, ranks = Architecture.from_config(mixtral(8)), max(DEGREES)
    fixed = [everyone(8, ranks, degree)[0] for degree in DEGREES]
    kept = [result.state["parameters"] / (4 * model.parameters) for result in fixed]
    share = model.expert_parameters / model.parameters
    expected = [1 - share + share / degree for degree in DEGREES]
    text = f"Our own check: share of one model's weights on a rank, degree {named}"
    study.measured(text, "-", f"{listed(kept)}, as dense + experts/D", near(kept, expected))
    gap = max(abs(result.losses[0] - fixed[0].losses[0]) for result in fixed)
    study.measured("Our own check: the degree leaves the loss as it is", "-", f"differ by {gap:.0e}", gap < 1e-5)
    study.not_reproduced("Time of an all-to-all on D devices", "grows as √D", "needs a TPU pod's torus")

    memory.plot(DEGREES, kept, "o-", label="one model, 8 experts")
    memory.plot(DEGREES, held, "o-", label="4 experts for each rank")
    memory.set(title="Model state on a rank (measured)", ylabel="relative to degree 1")
    traffic.plot(DEGREES, sent, "o-", label="ours")
    traffic.plot(DEGREES, bound, "k:", label="(D−1)/D")
    traffic.set(title="All-to-all volume (measured)", ylabel="share of a rank's rows")
    for axes in (memory, traffic):
        axes.set(xlabel="expert degree D", xticks=DEGREES, ylim=(0, 1.1))
        axes.legend(frameon=False)


if __name__ == "__main__":
    sys.exit(run("gshard", reproduce))
