"""Each script in examples/ trains on two ranks."""

import contextlib
import os
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch

from tests.sampling import slow

EXAMPLES = [
    slow(script, id=script.stem) if script.stem == "jax_loss" else script  # each rank has to import JAX and compile
    for script in sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
]


def losses_of(script, folder):
    with contextlib.chdir(folder), mock.patch.dict(os.environ, WORLD_SIZE="2", RANK=str(torch.distributed.get_rank())):
        return runpy.run_path(str(script), run_name="__main__")["losses"]


@pytest.mark.parametrize("script", EXAMPLES, ids=lambda script: script.stem)
def test_the_loss_falls(ranks, script, tmp_path):
    first, second = ranks.run(2, losses_of, script, tmp_path)
    assert first == second and first[-1] < first[0]
