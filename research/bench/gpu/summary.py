"""The report at the end of a call: every part's outcome, the benchmark's tables, and what is left to do."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from equishard.research.bench.gpu.benchmarks import Benchmark
from equishard.research.bench.gpu.runner import Part, outcome_of
from equishard.research.bench.gpu.state import State
from equishard.research.bench.report import machine, markdown, table, write


def report(folder: Path, parts: Sequence[Part], benchmarks: Sequence[Benchmark], state: State) -> bool:
    """Write and print the report. Returns whether no part failed and all our results agree with their references."""
    outcomes = {part.name: outcome_of(part, state) for part in parts}
    finished = {name: outcome for name, outcome in outcomes.items() if outcome}
    lines = [
        {"Part": name, "Outcome": o.status, "Seconds": f"{o.seconds:.0f}", "Detail": o.detail}
        if o
        else {"Part": name, "Outcome": "not run yet", "Seconds": "", "Detail": ""}
        for name, o in outcomes.items()
    ]
    (folder / "parts.md").write_text(f"# make gpu: {state.setting}\n\n{table(lines)}\n", "utf-8")
    results = [b.result(state) for b in benchmarks if any(part.name in finished for part in b.parts())]
    write(folder, machine(), results)

    print("", *map(markdown, results), sep="\n")
    counts = Counter(line["Outcome"] for line in lines)
    print(f"Of {len(parts)} parts: {', '.join(f'{count} {status}' for status, count in counts.items())}.")
    failed = [name for name, outcome in finished.items() if outcome.failed]
    if failed:
        print(f"Failed or timed out: {'; '.join(failed)}. Add RERUN=failed to run them again.")
    wrong = [f"{r.name}/{row.label}" for r in results for row in r.rows if row.ours and not row.agrees]
    if wrong:
        print(f"Results that differ from their reference or are not finite: {'; '.join(wrong)}.")
    left = Counter(name.partition("/")[0] for name in outcomes if name not in finished)
    if left:
        print(f"Parts left: {', '.join(f'{group} ({n})' for group, n in left.items())}. Run `make gpu` again to go on.")
    else:
        print("Every part has run. After a change to the code, add RERUN=all to run them again.")
    print(f"The tables are in {folder / 'results.md'}, the outcomes in parts.md, and all output in log.txt.")
    return not (failed or wrong)
