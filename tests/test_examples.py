"""Each script in examples/ trains on two ranks."""

import contextlib
import runpy
from pathlib import Path

import pytest

from tests.integrations.support import as_under_torchrun

EXAMPLES = [
    pytest.param(script, marks=[pytest.mark.hub, pytest.mark.slow] * ("HuggingFaceTB/" in script.read_text("utf-8")))
    for script in sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
]


def losses_of(script, folder):
    with contextlib.chdir(folder), as_under_torchrun():
        return runpy.run_path(str(script), run_name="__main__")["losses"]


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_the_loss_falls(ranks, script, tmp_path):
    first, second = ranks.run(2, losses_of, script, tmp_path)
    assert first == second and first[-1] < first[0]
