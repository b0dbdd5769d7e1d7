"""A run folder written by equishard 0.1.0 resumes. Never regenerate `released_run/`: its age is what is tested.

It holds 3 steps of `equishard train` with `RECIPE` and `PLAN`, without the plot and with its paths made relative.
Its data files cover gzip, UTF-16 with and without a byte-order mark, and joined UTF-8 files.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.cli.train_runner import metrics, server, train  # noqa: F401

# ruff: noqa: F811

RECIPE = ("--model", "model", "--data", "data", "--seq-len", 16, "--batch", 2, "--lr", 0.01, "--warmup", 4)
PLAN = ("--mesh", "data=2", "--zero", 3)


def test_a_released_run_resumes_and_ends_as_an_unbroken_one(train, tmp_path):
    shutil.copytree(Path(__file__).with_name("released_run"), tmp_path, dirs_exist_ok=True)
    resumed = train("--resume", "--out", "run", "--steps", 8, *PLAN)
    assert "Resumed from run/step-3" in resumed.out
    train(*RECIPE, "--out", "unbroken", "--steps", 8, *PLAN)

    # Not bit for bit: the first three steps ran on another CPU.
    keys = ("step", "loss", "grad_norm", "lr")
    assert metrics(tmp_path / "run", *keys) == pytest.approx(metrics(tmp_path / "unbroken", *keys), rel=1e-5)
    got, expected = (load_file(tmp_path / name / "model/model.safetensors") for name in ("run", "unbroken"))
    assert got.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=0, atol=1e-5, err_msg=name)
