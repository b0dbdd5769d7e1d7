"""Each script in examples/ trains on two ranks."""

import contextlib
import re
import runpy
from pathlib import Path

import pytest

from tests.integrations.support import as_under_torchrun


def marks_of(script):
    downloads = "HuggingFaceTB/" in script.read_text("utf-8")
    return [pytest.mark.hub] * downloads + [pytest.mark.slow] * (downloads or script.stem == "jax_loss")


EXAMPLES = [
    pytest.param(script, marks=marks_of(script))
    for script in sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
    if re.search(r"^(    )?losses\b", script.read_text("utf-8"), re.M)  # the others have tests of their own
]


def losses_of(script, folder):
    with contextlib.chdir(folder), as_under_torchrun():
        return runpy.run_path(str(script), run_name="__main__")["losses"]


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_the_loss_falls(ranks, script, tmp_path):
    first, second = ranks.run(2, losses_of, script, tmp_path)
    assert first == second and first[-1] < first[0]
