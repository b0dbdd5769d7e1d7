"""`equishard train` warns of a run that will not fit, and names a plan that does."""

import contextlib
import io
import json
import shlex
from unittest import mock

import pytest
import torch

from equishard.backends.torch.sequence import host_memory
from equishard.cli import main
from equishard.research.train.engine import Engine

RUN = ("train", "--steps", "1", "--seq-len", "1024", "--batch", "2", "--no-export")


def train(folder, *flags, free=2**36, runs_out=False):
    """On a rank: the exit status and all that is printed."""
    with contextlib.ExitStack() as stack:
        printed = stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(printed))
        stack.enter_context(mock.patch.object(host_memory, "available", lambda: free))
        if runs_out:
            stack.enter_context(mock.patch.object(Engine, "step", side_effect=torch.OutOfMemoryError))
        return main([*RUN, "--out", str(folder), *flags]), printed.getvalue()


def advised(text):
    return shlex.split(text.partition("in place of yours: ")[2].splitlines()[0])


def test_the_warning_names_a_plan_that_fits_and_gives_the_same_loss(ranks, tmp_path):
    ((status, text),) = ranks.run(1, train, tmp_path / "warned", free=24 << 20)
    assert status == 0 and "Warning: this run is unlikely to fit" in text and "of its 24.0 MiB" in text
    ((status, text),) = ranks.run(1, train, tmp_path / "advised", *advised(text), free=24 << 20)
    assert status == 0 and "Warning" not in text
    first, second = (json.loads((tmp_path / name / "metrics.jsonl").read_text()) for name in ("warned", "advised"))
    assert second["loss"] == pytest.approx(first["loss"], rel=1e-5)


def test_running_out_unforeseen_suggests_a_smaller_plan(ranks, tmp_path):
    ((status, text),) = ranks.run(1, train, tmp_path, runs_out=True)
    assert status == 2 and "Warning" not in text and "Out of memory with 2 × 1024 tokens" in text
    assert advised(text) != ["--mesh", "data=1", "--accumulate", "1"]


def test_without_a_prediction_the_general_remedies_remain(ranks, tmp_path):
    ((status, text),) = ranks.run(1, train, tmp_path, "--tensor-rules", "up_proj=column", free=1, runs_out=True)
    assert status == 2 and "Warning" not in text and "Try a larger --accumulate or --chunk 512" in text
