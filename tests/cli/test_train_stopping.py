"""`equishard train` gives up a step on a signal, and saves in the background."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cli.run_folders import assert_same_run, edit_json, leftovers
from tests.cli.train_runner import SMALL, checkpoints, metrics
from tests.sampling import slow, slow_except

RESUME = ("--resume", "--out", "run")


@pytest.mark.parametrize(
    "flags",
    slow_except(
        ["--mesh sequence=2 --zero 3 --chunk 16", "--accumulate 2", "--mesh pipeline=2,data=2 --zero 3"],
        "--accumulate 2",
    ),
)
def test_a_signal_inside_a_step_saves_the_step_before(train, tmp_path, model, data, flags):
    """With dropout, the step that is given up has drawn from the generators."""
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "config.json").write_bytes((model / "config.json").read_bytes())
    changes = {"num_hidden_layers": 2, "attention_dropout": 0.3, "num_attention_heads": 2, "head_dim": 12}
    edit_json(folder / "config.json", lambda config: config.update(changes))
    recipe = ("--model", folder, "--data", data, *SMALL, "--steps", 4, "--dropout", *flags.split())
    train(*recipe, "--out", "unbroken")
    stopped = train.start(*recipe, "--out", "run", stop_inside=3).wait()
    assert stopped.status == 143 and "Stopped by SIGTERM and saved run/step-2" in stopped.out, stopped.err
    assert checkpoints(tmp_path / "run") == [2] and metrics(tmp_path / "run", "step") == [1, 2]
    train(*RESUME)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize(("flags", "step"), [slow("", 1), slow("--backend jax", 3)])
def test_a_signal_before_a_step(train, tmp_path, model, data, flags, step):
    recipe = ("--model", model, "--data", data, *SMALL, "--steps", 4, *flags.split())
    train(*recipe, "--out", "unbroken")
    assert train.start(*recipe, "--out", "run", stop_at=step).wait().status == 143
    assert checkpoints(tmp_path / "run") == ([step - 1] if step > 1 else [])
    train(*RESUME)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


@pytest.mark.parametrize("flags", slow_except(["", "--mesh data=2 --zero 3"], ""))
def test_training_goes_on_while_a_checkpoint_is_written(train, tmp_path, model, data, flags):
    recipe = ("--model", model, "--data", data, *SMALL, "--steps", 5, "--save-every", 2, *flags.split())
    train(*recipe, "--out", "run", slow_save=2)
    assert checkpoints(tmp_path / "run") == [2, 4, 5]
    train(*RESUME, "--resume-from", 2)
    assert_same_run(tmp_path / "run", tmp_path / "run/set-aside-1")


@pytest.mark.slow
def test_a_later_step_is_saved_in_place_of_a_background_save_that_failed(train, tmp_path, model, data):
    recipe = ("--model", model, "--data", data, *SMALL, "--steps", 9, "--save-every", 3, "--out", "run")
    out = train(*recipe, full="step-3/rank", room_after=1, slow_save=3).out
    saved = checkpoints(tmp_path / "run")
    assert "Step 3 was not saved" in out and 3 < saved[0] <= 6 and saved[-2:] == [6, 9]
    assert not leftovers(train, tmp_path / "run")


@pytest.mark.slow
def test_spawned_ranks_leave_no_semaphore(tmp_path):
    """The command spawns its ranks, instead of forking them, if it already has threads."""
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, threading\n"
        "from equishard.cli import main\n"
        "if __name__ == '__main__':\n"
        "    threading.Thread(target=threading.Event().wait, daemon=True).start()\n"
        "    sys.exit(main('train --mesh data=2 --steps 1 --seq-len 8 --no-export --out run'.split()))\n"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0 and "semaphore" not in result.stderr, result.stderr
