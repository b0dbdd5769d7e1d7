"""`equishard train` deletes nothing until something better is on disk, and the remedies in its messages work."""

import json
import os
import random
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from equishard.checkpoint import read_checkpoint
from tests.cli.run_folders import CURVE, assert_same_run, assert_same_weights, edit_json, leftovers, refuse_unchanged
from tests.cli.train_runner import SMALL, Runner, advised, checkpoints, metrics, until
from tests.sampling import slow, slow_except

STEPS = 8
RESUME = ("--resume", "--out", "run")


@pytest.fixture(scope="module")
def recipe(model, data):
    return ("--model", model, "--data", data, *SMALL, "--shuffle", "--steps", STEPS, "--warmup", 2, "--out", "run")


@pytest.fixture(scope="module")
def unbroken(server, tmp_path_factory, recipe):
    """The folder of a run that met no fault, and kept every checkpoint."""
    train = Runner(server, tmp_path_factory.mktemp("unbroken"))
    train(*recipe, "--save-every", 1, "--keep", 100, "--zero", 1, "--eval-data", recipe[3], "--eval-every", 3)
    return train.folder / "run"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def stopped(run, unbroken):
    """That run as if it had been killed during step 7."""
    shutil.copytree(unbroken, run, ignore=shutil.ignore_patterns("step-[78]", "model"))
    return run


def test_a_bare_resume_inherits_its_settings(train, stopped, unbroken):
    out = train(*RESUME).out
    assert checkpoints(stopped) == list(range(1, STEPS + 1)) and "No setting has changed" in out
    assert json.loads((stopped / "run.json").read_text())["plan"]["zero"] == 1
    assert metrics(stopped)[-1]["eval_loss"] == metrics(unbroken)[-1]["eval_loss"]
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_a_resume_prints_what_changed_and_keeps_the_rest(train, stopped):
    out = train(*RESUME, "--mesh", "data=2", "--keep", 2, "--steps", 7).out
    (line,) = [line for line in out.splitlines() if line.startswith("Changed")]
    assert (
        all(part in line for part in ("--steps: 8 → 7", "data=1", "data=2", "--keep: 100 → 2")) and "zero" not in line
    )
    assert checkpoints(stopped) == [6, 7]
    assert "data=2" in train(*RESUME, "--steps", 8).out
    assert "zero: 1 → 0" in train(*RESUME, "--steps", 9, "--reset-plan", "--no-eval").out
    launches = json.loads((stopped / "run.json").read_text())["launches"]
    assert [(one["first_step"], one["plan"]["mesh"]["data"], bool(one["evaluation"])) for one in launches] == [
        (1, 1, True),
        (7, 2, True),
        (8, 2, True),
        (9, 1, False),
    ]


@pytest.mark.slow
def test_a_mesh_that_does_not_fit_is_not_inherited(train, stopped, unbroken):
    edit_json(stopped / "run.json", lambda record: record["plan"].update(mesh={"data": 128, "tensor": 200}))
    train(*RESUME)
    assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_checkpoints_of_a_run_whose_keep_is_unknown_stay(train, tmp_path, run):
    shutil.copytree(Path(__file__).with_name("released_run"), tmp_path, dirs_exist_ok=True)
    assert "data=2" in train(*RESUME, "--steps", 8, "--save-every", 1).out
    assert checkpoints(run) == [3, 6, 7, 8]


@pytest.mark.parametrize(
    "fault",
    [
        {"full": r"\.export-.*model\.safetensors"},
        slow({"kill": r"\.export-.*config\.json"}),
        slow({"kill": r"os\.rename .*\.draft$"}),
        slow({"kill": r"os\.remove .*manifest"}),
    ],
    ids=str,
)
def test_the_weights_survive_a_failed_export(train, run, recipe, unbroken, fault):
    failed = train.start(*recipe, **fault).wait()
    assert failed.status and checkpoints(run) == [STEPS] and "Traceback" not in failed.err
    assert not (run / "model").exists() or (run / "model/model.safetensors").exists()
    if "full" in fault:
        command = shlex.split(re.search("`equishard export (.*)`", failed.err)[1])
        train(*command, command="export")
        assert_same_weights(train.folder / "DIR", unbroken / "model")
    else:
        assert "no optimizer state" in refuse_unchanged(train, run, *RESUME, "--steps", 9)
    train(*(advised(failed.err) if "full" in fault else RESUME))
    assert_same_run(run, unbroken)
    assert not checkpoints(run) and not leftovers(train, run)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--mesh data=2 --zero 3", "--save-every 3"])
def test_weights_that_do_not_fit_the_disk_go_to_another(train, run, recipe, unbroken, flags):
    message = train.refuse(*recipe, *flags.split(), full="step-(6|8)/rank-00000")
    assert "No space left" in message and "equishard-rescued" in message and not leftovers(train, run)
    train(*advised(message))
    assert_same_run(run, unbroken, 1e-5 if "mesh" in flags else 0)


@pytest.mark.slow
def test_a_bare_resume_finds_rescued_weights_whose_message_was_lost(train, run, recipe, unbroken):
    flags = ("--eval-data", recipe[3], "--eval-every", 1)  # so that it prints
    assert train.start(*recipe, *flags, full=r"run\.json|os\.rename .*run\.tmp", log_too=True).wait().status
    assert "rescued" in train(*RESUME).out
    assert_same_run(run, unbroken)


@pytest.mark.slow
def test_the_last_weights_wait_for_room_if_no_disk_has_any(train, run, recipe, unbroken):
    out = train(*recipe, full="step-8/rank", fills=("run", ".tmp"), room_after=6).out
    assert out.count("kept in memory") == 1 and not leftovers(train, run)
    assert_same_run(run, unbroken)
    shutil.rmtree(run)
    message = train.refuse(*recipe, "--timeout", 0.2, full="step-8/rank", fills=("run", ".tmp"))
    assert "continue from the first step" in message


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--mesh data=2"])
def test_a_full_disk_under_the_metrics_is_a_refusal(train, run, recipe, flags):
    run.mkdir()
    (run / "metrics.jsonl").symlink_to("/dev/full")
    message = train.refuse(*recipe, *flags.split())
    assert "metrics.jsonl: No space left" in message and checkpoints(run) == [1]
    (run / "metrics.jsonl").unlink()
    train(*advised(message), "--steps", 2)
    assert metrics(run, "step") == [1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--steps 6",
        "--steps 1 --no-export",
        "--steps 40 --mesh data=2 --zero 3",
        "--steps 6 --optimizer sgd --max-grad-norm 0",
        "--steps 6 --backend jax",
    ],
)
def test_a_diverged_run_exports_nothing(train, run, flags):
    message = train.refuse("--lr", 1e38, "--seq-len", 8, "--out", "run", *flags.split())
    assert "has diverged" in message and not (run / "model").exists() and len(metrics(run)) < 15
    train(*advised(message), "--steps", 2)
    assert None not in metrics(run, "loss", "grad_norm")


@pytest.mark.parametrize("rate", slow_except([1e38, float("nan"), 1e3], 1e38))
def test_the_last_good_checkpoint_outlives_a_divergence(train, run, recipe, unbroken, rate):
    message = train.refuse(*recipe, "--save-every", 1, "--keep", 1, rates={4: rate})
    assert "last good checkpoint is run/step-3" in message and checkpoints(run)[0] == 3
    assert (run / "model").exists() == (rate == 1e3)  # finite weights are kept
    for step in checkpoints(run):
        assert all(
            np.isfinite(weight.read()).all() for weight in read_checkpoint(run / f"step-{step}").weights.values()
        )
    train(*advised(message), "--steps", 4, "--keep", 5)
    assert metrics(run, "lr")[3:] == [0.001] and metrics(run, "loss") == metrics(unbroken, "loss")[:4]


@pytest.mark.slow
def test_ending_a_run_early_does_not_make_its_last_checkpoint_good(train, run, recipe):
    assert train.start(*recipe, "--save-every", 1, "--keep", 1, rates={4: 1e3}, stop_at=7).wait().status == 143
    assert "has diverged" in train.refuse(*RESUME, "--steps", 6) and checkpoints(run) == [3, 6]


@pytest.mark.slow
def test_steps_that_fp16_skips_are_no_divergence(train, run, recipe):
    train(*recipe, "--precision", "fp16", "--save-every", 1, "--keep", 1, "--seq-len", 4, "--batch", 1)
    assert None in metrics(run, "grad_norm") and checkpoints(run) == [STEPS]


def flip_a_byte(folder):
    (file,) = folder.glob("*.safetensors")
    content = file.read_bytes()
    file.write_bytes(content[:-6000] + bytes([content[-6000] ^ 1]) + content[-5999:])


DAMAGE = {
    "a flipped byte": flip_a_byte,
    "a cut file": lambda folder: os.truncate(next(folder.glob("*.safetensors")), 100),
    "a cut manifest": lambda folder: os.truncate(folder / "manifest.json", 100),
}


@pytest.mark.parametrize("damage", slow_except(DAMAGE, "a flipped byte"))
def test_a_damaged_checkpoint_names_the_last_whole_one(train, stopped, unbroken, damage):
    for step in 5, 6:
        DAMAGE[damage](stopped / f"step-{step}")
    assert "add --resume-from 4." in refuse_unchanged(train, stopped, *RESUME)
    train(*RESUME, "--resume-from", 4)
    assert_same_run(stopped, unbroken)
    assert checkpoints(stopped / "set-aside-1") == [5, 6] and checkpoints(stopped) == list(range(1, 9))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 3", "already at step 6"),
        ("--lr 0.5 --zero 3", "adding --resume-from"),
        ("--betas 0.9,0.95", "--betas 0.9,0.999, not 0.9,0.95"),
        ("--resume-from 7", "no checkpoint of step 7"),
        ("--eval-data absent.txt", "does not exist"),
        ("--precision fp16 --backend jax", "fp16"),
        ("--data other.txt --keep 1", "--allow-changed-data"),
    ],
)
@pytest.mark.sample(1)
def test_a_refused_resume_changes_no_file(train, stopped, flags, message):
    (train.folder / "other.txt").write_text("Other data. " * 50)
    assert message in refuse_unchanged(train, stopped, *RESUME, *flags.split())


def change_the_manifest(run, signed):
    def edit(manifest):
        manifest["optimizers"][0]["groups"][0]["weight_decay"] = 0.5
        if not signed:
            del manifest["crc32"]

    edit_json(run / "step-6/manifest.json", edit)


def change_a_later_record(path):
    """One that an earlier epoch used."""
    path.write_text(path.read_text()[:-2] + '!"}')


CHANGES = {
    "fails its checksum": lambda place: change_the_manifest(place / "run", True),
    "weight_decay at 0.5": lambda place: change_the_manifest(place / "run", False),
    "run.json says 6": lambda place: edit_json(place / "run/run.json", lambda run: run["recipe"].update(batch=6)),
    "run.json says 0.5": lambda place: edit_json(place / "run/run.json", lambda run: run["recipe"].update(lr=0.5)),
    "run.json is damaged": lambda place: edit_json(place / "run/run.json", lambda run: run["options"].update(keep="")),
    "no longer begins": lambda place: change_a_later_record(place / "moved.jsonl"),
    "rms_norm_eps 1e-06, and now has 0.001": lambda place: edit_json(
        place / "moved/config.json", lambda config: config.update(rms_norm_eps=1e-3)
    ),
}


@pytest.mark.parametrize("change", [None, *CHANGES])
@pytest.mark.sample(2)
def test_what_has_moved_resumes_and_what_has_changed_does_not(train, tmp_path, stopped, unbroken, model, data, change):
    shutil.copytree(model, tmp_path / "moved")
    shutil.copyfile(data, tmp_path / "moved.jsonl")
    edit_json(tmp_path / "moved/config.json", lambda config: config.update(transformers_version="9", use_cache=False))
    flags = (*RESUME, "--model", "moved", "--data", "moved.jsonl")
    if change:
        CHANGES[change](tmp_path)
        assert change in refuse_unchanged(train, stopped, *flags)
    else:
        train(*flags)
        assert_same_run(stopped, unbroken)


@pytest.mark.slow
def test_a_run_of_version_0_1_refuses_another_config(train, tmp_path, run):
    shutil.copytree(Path(__file__).with_name("released_run"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "model/config.json", lambda config: config.update(hidden_act="gelu"))
    assert "hidden_act silu" in refuse_unchanged(train, run, *RESUME, "--steps", 4)


@pytest.mark.slow
def test_a_lora_checkpoint_leaves_out_the_base_and_refuses_another(train, tmp_path, run, model, data):
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    base = shutil.copytree(model, tmp_path / "base")
    lora = ("--lora", 2, "--lora-alpha", 3, "--lora-targets", "q_proj,down_proj")
    train("--model", base, "--data", data, *SMALL, *lora, "--steps", 2, "--save-every", 2, "--out", "run")
    names = [name.split(".")[-4:-2] for name in read_checkpoint(run / "step-2").weights]
    assert sorted(names) == [[layer, side] for layer in ("down_proj", "q_proj") for side in ("lora_A", "lora_B")]
    assert json.loads((run / "model/adapter_config.json").read_text())["lora_alpha"] == 3

    base.rename(tmp_path / "moved")
    assert "add --model" in refuse_unchanged(train, run, *RESUME, "--steps", 3)
    assert "--model" in train.refuse("run/step-2", "merged", "--merge", command="export")
    train("run/step-2", "merged", "--merge", "--model", "moved", command="export")
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(model), run / "model")
    ids = torch.arange(20)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, adapted(ids).logits, atol=1e-5, rtol=1e-5)

    weights = load_file(tmp_path / "moved/model.safetensors")
    weights["model.norm.weight"][0] += 1
    save_file(weights, tmp_path / "moved/model.safetensors", {"format": "pt"})
    assert "weight files differ" in refuse_unchanged(train, run, *RESUME, "--steps", 3, "--model", "moved")
    assert "weight files differ" in train.refuse("run/step-2", "again", "--merge", "--model", "moved", command="export")


@pytest.mark.slow
def test_grown_data_resumes_or_the_advice_does(train, tmp_path, stopped, data):
    (tmp_path / "grown.jsonl").write_text(data.read_text() + '\n{"text": "one more"}' * 3)
    message = refuse_unchanged(train, stopped, *RESUME, "--data", "grown.jsonl")
    assert "With --shuffle" in message and "add --allow-changed-data" in message
    train(*RESUME, "--data", "grown.jsonl", "--allow-changed-data")
    assert "starts again" not in train(*RESUME, "--steps", 9, "--allow-changed-data").out
    assert metrics(stopped, "step") == list(range(1, 10))


@pytest.mark.slow
@pytest.mark.parametrize("order", ["", "--shuffle"])
def test_a_broken_record_is_skipped_as_advised(train, tmp_path, run, model, order):
    lines = [json.dumps({"text": f"record {number} " * 3}) for number in range(200)]
    lines[150] = json.dumps({"messages": [{"role": "assistant", "tool_calls": [{"name": "f"}]}]})
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    flags = ("--model", model, "--data", "a.jsonl", "--seq-len", 41, "--batch", 16, "--steps", 12, *order.split())
    message = train.refuse(*flags, "--out", "run")
    assert "line 151" in message and "--skip-broken" in message and checkpoints(run)
    assert "--skip-broken" in refuse_unchanged(train, run, *advised(message)) and checkpoints(run)
    assert train(*advised(message), "--skip-broken").out.count("Skipped") == 1
    train(*flags, "--out", "unbroken", "--skip-broken")
    assert metrics(run, *CURVE) == metrics(tmp_path / "unbroken", *CURVE)


@pytest.mark.slow
@pytest.mark.parametrize("out", ["corpus/run", "corpus"])
def test_a_run_inside_its_data_is_not_data(train, tmp_path, model, data, unbroken, out):
    (tmp_path / "corpus").mkdir()
    shutil.copy(data, tmp_path / "corpus")
    train(
        "--model",
        model,
        "--data",
        "corpus",
        *SMALL,
        "--shuffle",
        "--steps",
        3,
        "--warmup",
        2,
        "--save-every",
        3,
        "--out",
        out,
    )
    train("--resume", "--out", out, "--steps", STEPS)
    assert_same_run(tmp_path / out, unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_no_temporary_folder_outlives_the_next_run(train, run, how):
    started = train.start("--seq-len", 16, "--steps", 2000, "--mesh", "data=2", "--save-every", 1, "--out", "run")
    until(lambda: checkpoints(run))
    assert "Another run" in train_beside(train, *RESUME)
    assert len(list(train.temporary.glob("equishard-scratch-*"))) == 2
    os.killpg(started.pid, how)
    started.wait()
    until(lambda: not started.processes())
    assert bool(list(train.temporary.glob("equishard-scratch-*"))) == (how == signal.SIGKILL)
    train(*RESUME, "--steps", checkpoints(run)[-1])
    assert not leftovers(train, run)


def train_beside(train, *flags):
    """The messages of a second run, while the first keeps the server busy."""
    environment = os.environ | {"TMPDIR": str(train.temporary), "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, "-m", "equishard", "train", *flags, "--mesh", "data=1"]
    return subprocess.run(command, cwd=train.folder, env=environment, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_a_killed_export_command_leaves_nothing_after_the_next(train, run, unbroken):
    assert train.start(unbroken / "step-8", "run", command="export", kill="config.json").wait().status == -9
    assert leftovers(train, run)
    train(unbroken / "step-8", "run", command="export")
    assert not leftovers(train, run)


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sample(1)
def test_any_series_of_faults_ends_as_the_unbroken_run(train, run, recipe, unbroken, seed):
    """Each start meets one fault. The next one is typed as the message advises, or else is a bare resume."""
    rng = random.Random(seed)
    saving = rng.choice([(), *(("--save-every", every, "--keep", keep) for every in (1, 2, 3) for keep in (1, 2))])
    plan = ("--mesh", "data=2", "--zero", 3) if seed % 4 == 2 else ()
    first = (*recipe, *saving, *plan)
    command, safe, history = first, 0, []
    for fault in [*rng.sample(["kill", "kill", "full", "refuse", "diverge", "stop"], 6), None]:
        step = rng.randint(min(safe + 1, STEPS), STEPS)
        faults = {
            "kill": {"kill": ".", "after": rng.randrange(24)},
            "full": {"full": ".", "after": rng.randrange(24)},
            "diverge": {"rates": {step: rng.choice([1e38, float("nan")])}},
            "stop": {"stop_at": step},
        }.get(fault, {})
        history.append((command, fault, faults))
        if fault == "refuse":
            if command is not first:
                refuse_unchanged(train, run, *command, *rng.choice([("--batch", 6), ("--data", unbroken / "run.json")]))
            continue
        result = train.start(*command, **faults).wait()
        assert "Traceback" not in result.err and result.status in (0, 2, 143, -9), (history, result.err)
        for saved in checkpoints(run):  # each loads, and is the unbroken run's
            got, expected = (read_checkpoint(folder / f"step-{saved}").weights for folder in (run, unbroken))
            np.testing.assert_allclose(got["lm_head.weight"].read(), expected["lm_head.weight"].read(), 0, 1e-4)
        finished = (run / "model").exists() and not checkpoints(run)
        assert finished or max(checkpoints(run), default=0) >= safe, (history, result.err)
        safe = max(checkpoints(run), default=0)
        if finished or (result.status == 0 and fault is None):
            break
        if "--resume-from" in result.err and fault != "diverge":
            command = advised(result.err)
        elif (run / "run.json").exists() and not ("--resume-from" in command and "Resumed" not in result.out):
            command = RESUME
    assert_same_run(run, unbroken, 1e-5 if plan else 0)
    assert checkpoints(run)[-1:] == [STEPS] or not saving
    if result.status:  # killed after its export
        train.start(*RESUME).wait()
    assert not leftovers(train, run), history
