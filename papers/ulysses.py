"""python -m equishard.papers.ulysses"""

import sys

from equishard import Mesh, Plan
from equishard.cost import Workload
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import llama

RANKS = (2, 3, 4)


def reproduce(study: Study) -> None:
    """DeepSpeed-Ulysses (arXiv 2309.14509)"""
    hidden, own = (1536, 4096) if study.large else (96, 16)  # `own` tokens for each rank: N = own × P
    together, fixed = study.panels(2)

    def volume(ranks: int, tokens: int, megatron: bool) -> float:
        """Elements that one more layer sends in forward, in units of own × hidden.

        The paper's volumes include the part that a rank keeps for itself, so ours are multiplied by P / (P − 1).
        """
        mesh = Mesh(data=1, tensor=ranks) if megatron else Mesh(data=1, sequence=ranks)
        plan, step = Plan(mesh=mesh, sequence_split=megatron), Workload(seq_len=tokens)
        fewer, more = (study.measure(llama(hidden, n, 12), plan, step).forward_sent.total() for n in (1, 2))
        return (more - fewer) / 4 * ranks / (ranks - 1) / (own * hidden)

    named = listed(RANKS, 0)
    ulysses, megatron = ([volume(p, own * p, megatron) for p in RANKS] for megatron in (False, True))
    text = f"Volume per link as N grows with P = {named}, over hN/P"
    study.measured(text, f"constant: {listed([4] * 3)}", listed(ulysses), near(ulysses, [4] * 3, 1e-9))
    paper = [4 * p for p in RANKS]
    text = "The same for Megatron's sequence split"
    study.measured(text, f"4P: {listed(paper)}", listed(megatron), near(megatron, paper, 1e-9))

    tokens = 12 * own
    shrinking, paper_shrinking = [volume(p, tokens, False) / 12 for p in RANKS], [4 / p for p in RANKS]
    text = "Volume per link at one N, over hN"
    study.measured(text, f"4/P: {listed(paper_shrinking)}", listed(shrinking), near(shrinking, paper_shrinking, 1e-9))
    study.not_reproduced("Throughput against Megatron's sequence split", "higher", "needs a cluster")

    for color, label, ours, theirs in (("C0", "Ulysses", ulysses, [4] * 3), ("C1", "Megatron", megatron, paper)):
        together.plot(RANKS, ours, "o", color=color, label=f"{label}, measured")
        together.plot(RANKS, theirs, color=color, linewidth=1, label=f"{label}, paper")
    fixed.plot(RANKS, shrinking, "o", color="C0", label="Ulysses, measured")
    fixed.plot(RANKS, paper_shrinking, color="C0", linewidth=1, label="Ulysses, paper")
    together.set(title="Tokens and ranks grow together", ylabel="forward volume per link / (hN/P)")
    fixed.set(title=f"{tokens:,} tokens on more ranks", ylabel="forward volume per link / hN")
    for axes in (together, fixed):
        axes.set(xlabel="ranks (P)", xticks=RANKS, ylim=(0, None))
        axes.legend(frameon=False, loc="upper left" if axes is together else "upper right")


if __name__ == "__main__":
    sys.exit(run("ulysses", reproduce))
