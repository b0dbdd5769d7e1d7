"""python -m equishard.papers.mics"""

import sys

from equishard import Mesh, Plan
from equishard.cost import Architecture, Workload
from equishard.papers.claims import Study, listed, near, run
from equishard.papers.measure import llama

RANKS, NODE = 4, 2
MICRO_STEPS = (1, 2, 4)


def reproduce(study: Study) -> None:
    """MiCS (arXiv 2205.00119)"""
    config = llama(1024, 8) if study.large else llama(64)
    p, k = (8, 4) if study.large else (RANKS, NODE)
    size = 4 * Architecture.from_config(config).parameters  # M, in bytes
    gathers, hops = study.panels(2)

    # Section 3.3. A forward pass gathers the model once. A flat ring carries all it sends over the link between two
    # nodes; the hierarchical gather has one such ring for each of a node's k ranks.
    flat, layered = (
        study.measure(
            config, Plan(mesh=Mesh(data=p), zero=3, hierarchical_gather=on), Workload(seq_len=16), steps=2, node=k
        )
        for on in (False, True)
    )
    crossing = [flat.forward_sent["all_gather", "shard"], k * layered.forward_sent["all_gather", "across nodes"]]
    ours, paper = [sent / size for sent in crossing], [(p - 1) / p, (p - k) / p]
    for name, formula, our, their in zip(("Flat", "Hierarchical"), ("(p−1)/p", "(p−k)/p"), ours, paper, strict=True):
        text = f"{name} gather: models sent between nodes, p = {p}, k = {k}"
        study.measured(text, f"{formula} = {their:.3f}", f"{our:.3f}", near([our], [their]))
    gap = max(abs(a - b) for a, b in zip(flat.losses, layered.losses, strict=True))
    study.measured("Both gathers give the same losses", "equal", f"differ by {gap:.0e}", gap < 1e-5)
    gathers.bar(["flat", "hierarchical"], ours, width=0.6, color=["C0", "C1"])
    gathers.hlines(paper, [-0.4, 0.6], [0.4, 1.4], color="black", label="paper")

    # Section 3.4. Each node is one partition group, so only the second hop leaves it.
    def sweep(mesh: Mesh) -> list[dict[tuple[str, str], float]]:
        steps = (Workload(seq_len=16, accumulate=s) for s in MICRO_STEPS)
        results = (study.measure(config, Plan(mesh=mesh, zero=3), step) for step in steps)
        return [{key: sent / size for key, sent in result.sent.items()} for result in results]

    replicas, named = p // k, listed(MICRO_STEPS, 0)
    two_hop, one_hop = sweep(Mesh(replica=replicas, data=k)), sweep(Mesh(data=p))
    first, second = (
        [sent.get(key, 0) for sent in two_hop] for key in (("reduce_scatter", "shard"), ("all_reduce", "replica"))
    )
    expected = [s * (k - 1) / k for s in MICRO_STEPS]
    text = f"First hop: models reduce-scattered in a group, s = {named}"
    study.measured(text, f"each micro-step: {listed(expected)}", listed(first), near(first, expected))
    expected = [2 * (replicas - 1) / replicas / k] * len(MICRO_STEPS)
    text = "Second hop: models all-reduced across replicas"
    study.measured(text, f"once: {listed(expected)}", listed(second), near(second, expected))
    study.not_reproduced("Figure 7: speed against DeepSpeed, 100 Gb/s links", "up to 2.82×", "needs a cluster")

    hops.plot(MICRO_STEPS, [sent.get(("reduce_scatter", "shard"), 0) for sent in one_hop], "o-", label="ZeRO-3")
    hops.plot(MICRO_STEPS, [k * sent for sent in second], "o-", label="MiCS, two hops")
    gathers.set(title=f"One gather, {p} ranks on {replicas} nodes (measured)", ylabel="models sent between nodes")
    hops.set(title="Gradients in one update (measured)", xlabel="micro-steps", ylabel="models sent between nodes")
    hops.set(xticks=MICRO_STEPS, ylim=(0, None))
    for axes in (gathers, hops):
        axes.legend(frameon=False)


if __name__ == "__main__":
    sys.exit(run("mics", reproduce))
