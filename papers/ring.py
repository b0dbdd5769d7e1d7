"""python -m equishard.papers.ring"""

import sys
from collections.abc import Iterable

from equishard import Mesh, Plan
from equishard.backends.torch import Extensions
from equishard.cost import Workload
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import Measured, llama
from equishard.papers.ring_attention import ring_attention, runs_of

RANKS = (2, 3, 4)


def pairs(runs: Iterable[range]) -> int:
    """The keys that these queries see under a causal mask."""
    return sum(query + 1 for queries in runs for query in queries)


def reproduce(study: Study) -> None:
    """Ring Attention (arXiv 2310.01889) in USP's zigzag order (arXiv 2405.07719)"""
    hidden, own = (1024, 4096) if study.large else (64, 64)  # `own` tokens for each rank: the paper's c
    named, (memory, balance) = listed(RANKS, 0), study.panels(2)

    def on_a_ring(ranks: int, layers: int) -> Measured:
        plan, step = Plan(mesh=Mesh(data=1, sequence=ranks)), Workload(seq_len=own * ranks)
        extensions = Extensions(attention=ring_attention)
        return study.measure(llama(hidden, layers), plan, step, steps=2, track=True, extensions=extensions)

    fewer, more = ([on_a_ring(ranks, layers) for ranks in RANKS] for layers in (1, 2))
    alone = [study.measure(llama(hidden), Plan(), Workload(seq_len=own * ranks), steps=2) for ranks in RANKS]
    gap = max(abs(ring.losses[1] - plain.losses[1]) for ring, plain in zip(more, alone, strict=True))
    study.measured("The loss after an update, against plain attention's", "exact", f"differ by {gap:.0e}", gap < 1e-4)

    peaks = [result.peak / more[0].peak for result in more]
    text = f"Peak memory of a rank as the length grows with P = {named}"
    study.measured(text, "constant", listed(peaks), near(peaks, [1] * len(RANKS), 0.05))

    # To deal the zigzag, rank 0 also sends half of its q, k, v and output.
    sent = [
        (b.forward_sent.total() - a.forward_sent.total()) / (4 * own * hidden) for a, b in zip(fewer, more, strict=True)
    ]
    turns = [(one - 2) / (ranks - 1) for one, ranks in zip(sent, RANKS, strict=True)]
    text = f"Elements sent in a turn of the ring, over cd, P = {named}"
    study.measured(text, "2", listed(turns), near(turns, [2] * len(RANKS), 1e-9))

    orders = {
        "in order": [pairs([range(rank * own, (rank + 1) * own)]) for rank in range(4)],
        "zigzag": [pairs(queries for _, queries in runs_of(rank, 4, own)) for rank in range(4)],
    }
    spread = [max(work) / min(work) for work in orders.values()]
    text = "USP: the most work of four ranks over the least, in order / zigzag"
    study.predicted(text, "about 7 / 1", listed(spread), near(spread, [7, 1], 0.05))
    study.not_reproduced("USP: any Ulysses × ring gives one result", "equal", "this ring takes all sequence ranks")
    study.not_reproduced("Transfers hide once c exceeds FLOP/s over bytes/s", "no overhead", "needs several GPUs")

    memory.plot([own * ranks for ranks in RANKS], [result.peak / 2**20 for result in more], "o-")
    memory.set(title=f"{own:,} tokens on each rank (measured)", xlabel="tokens in all", ylabel="peak MiB of a rank")
    memory.set(ylim=(0, 1.3 * more[0].peak / 2**20), xticks=[own * ranks for ranks in RANKS])
    for offset, (label, work) in zip((-0.2, 0.2), orders.items(), strict=True):
        balance.bar([rank + offset for rank in range(4)], [one / sum(work) for one in work], 0.4, label=label)
    balance.set(title="Work under a causal mask", xlabel="rank", ylabel="share of the scores", xticks=range(4))
    balance.legend(frameon=False)


if __name__ == "__main__":
    sys.exit(run("ring", reproduce))
