"""Comparisons of the folders that runs leave."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.cli.train_runner import files, metrics

CURVE = ("step", "loss", "grad_norm", "lr")


def assert_same_run(run, unbroken, tolerance=0.0, model="model"):
    assert metrics(run, *CURVE) == pytest.approx(metrics(unbroken, *CURVE), rel=tolerance, abs=0)
    assert_same_weights(run / model, unbroken / "model", tolerance)


def assert_same_weights(folder, expected_folder, tolerance=0.0):
    got, expected = (load_file(place / "model.safetensors") for place in (folder, expected_folder))
    assert got.keys() == expected.keys() and (folder / "tokenizer.json").is_file()
    for name in expected:
        if not (tolerance and name.endswith("k_proj.bias")):  # its gradient is nearly 0, and Adam scales up the noise
            np.testing.assert_allclose(got[name], expected[name], rtol=0, atol=tolerance * 10, err_msg=name)


def leftovers(train, run):
    hidden = [*run.rglob(".*"), *run.glob("*.tmp")]
    unfinished = [path for path in run.glob("step-*") if not (path / "manifest.json").exists()]
    return hidden + unfinished + list(train.temporary.glob("equishard-scratch-*"))


def refuse_unchanged(train, run, *flags):
    before = files(run)
    message = train.refuse(*flags)
    assert files(run) == before
    return message


def edit_json(path, edit):
    data = json.loads(path.read_text())
    edit(data)
    path.write_text(json.dumps(data))
