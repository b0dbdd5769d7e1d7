"""A run that an earlier release started on a folder with several splits."""

import shutil
from pathlib import Path

import pytest

from tests.cli.train_runner import metrics


@pytest.mark.slow
def test_it_keeps_its_files_in_every_resume_until_told_otherwise(train, tmp_path):
    shutil.copytree(Path(__file__).with_name("released_run"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "data/b.txt").rename(tmp_path / "data/b-test.txt")  # the run has used it
    resume = ("--resume", "--out", "run", "--mesh", "data=1", "--steps")
    first, second = train(*resume, 5).out, train(*resume, 8).out
    assert "goes on from the same record" in first and "goes on from the same record" not in second
    assert all("choice of 3 files" in out for out in (first, second))

    recipe = ("--model", "model", "--data", "data", "--seq-len", 16, "--batch", 2, "--lr", 0.01, "--warmup", 4)
    train(*recipe, "--split", "all", "--out", "unbroken", "--steps", 8, "--mesh", "data=1")
    keys = ("step", "loss", "grad_norm")
    assert metrics(tmp_path / "run", *keys) == pytest.approx(metrics(tmp_path / "unbroken", *keys), rel=1e-5)

    changed = train(*resume, 9, "--allow-changed-data").out
    assert "starts again" in changed and "such as b-test.txt" in changed
    assert "such as b-test.txt" in train(*resume, 10).out
