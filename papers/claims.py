"""Compares a paper's claims with our figures, and produces each script's table, plot and exit status."""

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from equishard.checkpoint.files import reporting
from equishard.cost import Workload
from equishard.errors import EquishardError
from equishard.papers.measure import Measured, measure
from equishard.plan import Plan
from equishard.research.ranks import Ranks
from equishard.tables import format_table


@dataclass(frozen=True)
class Claim:
    text: str
    paper: str
    ours: str
    source: str
    verdict: str


class Study:
    """Collects the claims and the plot for one paper. `large` selects the model sizes that suit a GPU."""

    def __init__(self, ranks: Ranks, large: bool) -> None:
        self.ranks, self.large = ranks, large
        self.claims: list[Claim] = []
        self.figure = Figure(dpi=110, layout="constrained")

    def measure(self, config: dict[str, Any], plan: Plan, workload: Workload, **options: Any) -> Measured:
        """Rank 0's counts, on as many real ranks as the mesh names."""
        return self.ranks.run(plan.mesh.size(), measure, config, plan, workload, **options)[0]

    def measured(self, text: str, paper: str, ours: str, holds: bool, differs: str = "") -> None:
        """Where we are known to disagree with the paper, `differs` says why, and `holds` checks that explanation."""
        self._add(text, paper, ours, "measured", holds, differs)

    def predicted(self, text: str, paper: str, ours: str, holds: bool, differs: str = "") -> None:
        self._add(text, paper, ours, "predicted", holds, differs)

    def modelled(self, text: str, paper: str, ours: str, holds: bool, differs: str = "") -> None:
        """For a figure from the simulated GPU's clock."""
        self._add(text, paper, ours, "modelled", holds, differs)

    def not_reproduced(self, text: str, paper: str, why: str, ours: str = "") -> None:
        """`ours` is a related measurement that cannot decide the claim."""
        self.claims.append(Claim(text, paper, ours or "-", "measured" if ours else "-", f"not reproduced: {why}"))

    def panels(self, count: int) -> Any:
        rows, columns = -(-count // 3), min(count, 3)
        self.figure.set_size_inches(4.8 * columns, 3.8 * rows)
        panels = [self.figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        for axes in panels:
            axes.grid(alpha=0.3, axis="y")
            axes.set_axisbelow(True)
            axes.spines[["top", "right"]].set_visible(False)
        return panels

    def table(self) -> str:
        """The claims as a Markdown table."""
        headers = ("Claim", "Paper", "Ours", "Source", "Verdict")
        return format_table([astuple(claim) for claim in self.claims], headers, markdown=True)

    def _add(self, text: str, paper: str, ours: str, source: str, holds: bool, differs: str) -> None:
        verdict = "FAILS" if not holds else f"differs: {differs}" if differs else "holds"
        self.claims.append(Claim(text, paper, ours, source, verdict))


def near(ours: Sequence[float], theirs: Sequence[float], tolerance: float = 0.01) -> bool:
    return all(abs(a - b) <= tolerance * abs(b) for a, b in zip(ours, theirs, strict=True))


def listed(values: Sequence[float], digits: int = 2) -> str:
    return " / ".join(f"{value:,.{digits}f}" for value in values)


def run(
    name: str, reproduce: Callable[[Study], None], argv: Sequence[str] | None = None, ranks: Ranks | None = None
) -> int:
    """A script's exit status: 1 if a claim fails. The first line of `reproduce`'s docstring is its title."""
    title = (reproduce.__doc__ or name).partition("\n")[0]
    parser = argparse.ArgumentParser(prog=f"python -m equishard.papers.{name}", description=title)
    parser.add_argument("--out", type=Path, default=Path("runs/papers"), help="the plot's folder (default runs/papers)")
    parser.add_argument("--gpu", action="store_true", help="a larger setting, over NCCL; ranks share GPUs if need be")
    args = parser.parse_args(argv)
    plot = args.out.expanduser() / f"{name}.png"
    try:
        if args.gpu:
            import torch

            if not torch.cuda.is_available():
                raise EquishardError("--gpu needs a GPU, and torch finds none. Leave it out.")
        with reporting(f"make the folder {plot.parent}"):
            plot.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.nullcontext(ranks) if ranks else Ranks(cuda=args.gpu, preload=[__name__]) as pool:
            reproduce(study := Study(pool, args.gpu))
        print(f"{title}\n\n{study.table()}\n")
        with reporting(f"write {plot}"):
            study.figure.savefig(plot)
    except EquishardError as error:
        print(f"{parser.prog}: error: {error}", file=sys.stderr)
        return 2
    failed = sum(claim.verdict == "FAILS" for claim in study.claims)
    print(f"{failed or 'None'} of {len(study.claims)} claims failed. The plot is {plot}.")
    return int(failed > 0)
