"""The sweep over all families, and the page that it writes."""

import collections
from pathlib import Path

import pytest

from equishard.research.families.sweep import all_families, sweep

PAGE = Path(__file__).parents[2] / "docs" / "families.md"


def documented():
    rows = (line.strip("| ").split(" | ") for line in PAGE.read_text("utf-8").splitlines() if line.startswith("| `"))
    return {name.strip("`"): [cell.partition(":")[0] for cell in cells] for name, *cells in list(rows)[1:]}


def test_the_page_shows_most_families_equal_and_none_wrong():
    assert documented().keys() >= {
        "falcon_h1",
        "mamba2",
        "kimi_linear",
        "lfm2_moe",
        "encoder/modernbert",
        "diffusers/FluxTransformer2DModel",
    }
    for column, least in zip(zip(*documented().values(), strict=True), (125, 125, 40, 125), strict=True):
        counts = collections.Counter(column)
        assert counts.keys() <= {"split", "partly whole", "refused", "dense"}
        assert counts["split"] + counts["partly whole"] >= least


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_page_is_the_sweeps():
    found = {family: [one.verdict for one in outcomes.values()] for family, outcomes in sweep(all_families())}
    assert found == documented(), "run python -m equishard.research.families --write docs/families.md"
