"""`make gpu`: that it goes on where it stopped, survives a failing part, and skips a missing peer."""

import json
import math
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from equishard.errors import EquishardError
from equishard.research.bench import workloads
from equishard.research.bench.gpu import state as state_module
from equishard.research.bench.gpu.__main__ import main
from equishard.research.bench.gpu.main_job import PEER, main_job
from equishard.research.bench.gpu.runner import Part, forget, run_parts
from equishard.research.bench.gpu.state import FAILED, PASSED, SKIPPED, TIMED_OUT, Outcome, State
from equishard.research.bench.gpu.tests import gpu_tests
from equishard.research.bench.records import OURS, Contender, Target, Trial, Workload

ROOT = Path(__file__).parents[2]


class Script:
    """Parts that take no real time: each moves a clock by its seconds, or fails when it reaches its limit."""

    def __init__(self, folder):
        self.path, self.now, self.started = folder / "state.json", 0, []

    def part(self, name, seconds=1, status=PASSED, error=None, **more):
        def run(limit):
            self.started.append(name)
            self.now += min(seconds, limit)
            if error:
                raise error
            return Outcome(status if seconds < limit else FAILED)

        return Part(name, run, **{"expected": 1} | more)

    def state(self):
        return State.load(self.path, "a test")

    def call(self, parts, budget=math.inf):
        """Returns the statuses that a later call finds."""
        run_parts(lambda: parts, self.state(), self.now + budget, lambda: self.now)
        return {name: outcome.status for name, outcome in self.state().outcomes.items()}


@pytest.fixture
def script(tmp_path):
    return Script(tmp_path)


def test_a_call_goes_on_from_the_part_that_was_interrupted(script):
    with pytest.raises(KeyboardInterrupt):
        script.call([script.part("a"), script.part("b", error=KeyboardInterrupt), script.part("c")])
    for _ in range(2):
        assert script.call([script.part(name) for name in "abc"]) == dict.fromkeys("abc", PASSED)
    assert script.started == ["a", "b", "b", "c"]


def test_a_part_that_has_changed_runs_again(script):
    for signature in ("old", "new"):
        script.call([script.part("a"), script.part("b", signature=signature)])
    assert script.started == ["a", "b", "b"]


def test_failing_parts_are_recorded_and_can_be_run_again(script):
    parts = [script.part("fails", status=FAILED), script.part("raises", error=OSError), script.part("hangs", 10**6)]
    parts.append(script.part("works"))
    assert script.call(parts) == {"fails": FAILED, "raises": FAILED, "hangs": TIMED_OUT, "works": PASSED}
    assert script.now < 9 * 60
    script.started.clear()
    script.call(parts)
    assert script.started == []
    forget(parts, script.state(), keep_passed=True)
    script.call(parts)
    assert script.started == ["fails", "raises", "hangs"]


def test_the_budget_leaves_parts_for_later_calls_and_those_come_to_an_end(script):
    parts = [script.part("a", 60), script.part("b", 60), script.part("c", 200, expected=200)]
    assert script.call(parts, budget=100) == {"a": PASSED} and script.now == 100
    assert script.call(parts, budget=100) == {"a": PASSED, "b": PASSED}
    assert script.call(parts, budget=100)["c"] == TIMED_OUT
    assert script.started == ["a", "b", "b", "c"]


def test_a_write_that_fails_leaves_the_old_state(script, monkeypatch):
    def full_disk(path, *args, **kwargs):
        path.write_text("{")
        raise OSError("the disk is full")

    script.call([script.part("a")])
    monkeypatch.setattr(state_module, "write_json", full_disk)
    with pytest.raises(EquishardError, match="the disk is full"):
        script.call([script.part("b")])
    assert list(script.state().outcomes) == ["a"]


FILES = {
    "test_broken.py": "import equishard.no_such_module",
    "test_fails.py": "import pytest\n@pytest.mark.gpu\ndef test(): assert 1 == 2",
    "test_optional.py": "import no_such_package",
    "test_passes.py": "import pytest\n@pytest.mark.gpu\n@pytest.mark.parametrize('n', range(1, 26))\n"
    "def test(n): assert n\ndef test_unmarked(): assert 1 == 2",
}


def test_the_gpu_tests_run_in_parts(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    state = State(tmp_path / "state.json", "a test")
    run_parts(lambda: gpu_tests(state, tmp_path / "log.txt"), state)
    assert {name: outcome.status for name, outcome in state.outcomes.items()} == {
        "tests/list": PASSED,
        "test_broken.py/1": FAILED,
        "test_fails.py/1": FAILED,
        "test_optional.py/1": SKIPPED,
        "test_passes.py/1": PASSED,
        "test_passes.py/2": PASSED,
    }
    assert [state.outcomes[f"test_passes.py/{index}"].detail[:9] for index in (1, 2)] == ["13 passed", "12 passed"]
    assert "assert 1 == 2" in (tmp_path / "log.txt").read_text()


def behave(how, size, device):
    if how == "missing":
        import no_such_peer  # noqa: F401
    if how == "raises":
        raise MemoryError("no room")
    return Trial(lambda: {"loss": torch.tensor(2.0 if how == "differs" else 1.0)})


def workload(behaviours):
    contenders = tuple(Contender(name, partial(behave, how)) for name, how in behaviours.items())
    targets = tuple(Target(name, workloads.speed, (OURS, name), least=1) for name in behaviours if name != OURS)
    return Workload(summary="A test", full=workloads.TINY, tiny=workloads.TINY, contenders=contenders, targets=targets)


@pytest.fixture
def make_gpu(tmp_path, monkeypatch):
    """make_gpu(*arguments) returns the exit status and every outcome so far."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    def call(*arguments):
        status, file = main(["--folder", str(tmp_path), *arguments]), tmp_path / "state.json"
        return status, json.loads(file.read_text())["outcomes"] if status != 2 else None

    return call


def test_a_missing_peer_is_skipped_and_a_failing_one_stops_nothing(make_gpu, tmp_path, monkeypatch, capsys):
    peers = {OURS: "works", "absent": "missing", "broken": "raises", "good": "works"}
    monkeypatch.setitem(workloads.WORKLOADS, "toy", workload(peers))
    status, first = make_gpu(f"toy/{OURS}", "toy/absent")
    assert status == 0 and [outcome["status"] for outcome in first.values()] == [PASSED, SKIPPED]
    assert "toy (2)" in capsys.readouterr().out

    status, second = make_gpu("toy")
    assert status == 1 and [outcome["status"] for outcome in second.values()] == [PASSED, SKIPPED, FAILED, PASSED]
    assert first.items() <= second.items()
    (found,) = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert [target["verdict"] for target in found["targets"]] == ["not measured"] * 2 + ["not judged at this size"]
    assert found["rows"][0]["reference"] == "good" and "no_such_peer is not installed" in found["rows"][1]["problem"]
    assert (tmp_path / "results.md").read_text("utf-8").split("\n\n", 2)[2] in capsys.readouterr().out


def test_a_result_that_differs_from_an_earlier_calls_fails_the_run(make_gpu, monkeypatch, capsys):
    monkeypatch.setitem(workloads.WORKLOADS, "toy", workload({OURS: "differs", "good": "works"}))
    assert [make_gpu(part)[0] for part in (f"toy/{OURS}", "toy/good")] == [0, 1]
    assert f"differ from their reference or are not finite: toy/{OURS}" in capsys.readouterr().out


def test_the_main_job_agrees_with_its_peer(make_gpu):
    status, outcomes = make_gpu("main-job")
    assert status == 0 and outcomes["main-job"]["status"] == PASSED and list(outcomes) == ["main-job"]


@pytest.mark.parametrize(("how", "detail"), [("differs", "differ by 1.0e+00"), ("raises", "no room")])
def test_a_wrong_main_job_fails(tmp_path, how, detail):
    outcome = main_job(workload({OURS: how, PEER: "works"}), True, False, tmp_path / "log.txt").run(120)
    assert outcome.status == FAILED and detail in outcome.detail


@pytest.mark.parametrize(
    ("arguments", "state", "message"),
    [
        (["long-stop"], None, "Did you mean 'long-step'"),
        (["--folder", __file__], None, "Name another folder"),
        ([], "{", "is damaged"),
        ([], '{"setting": "the full size on an H100", "outcomes": {}}', "cannot be compared"),
    ],
)
def test_mistakes_are_named(make_gpu, tmp_path, capsys, arguments, state, message):
    if state:
        (tmp_path / "state.json").write_text(state)
    assert make_gpu(*arguments)[0] == 2 and message in capsys.readouterr().err


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("has_torch", [True, False])
def test_a_venv_is_made_only_for_a_python_without_torch(tmp_path, has_torch):
    python = sys.executable if has_torch else f"{sys.executable} -I -S"
    command = ["make", "--dry-run", "gpu", f"PYTHON={python}", f"VENV={tmp_path}", "BUDGET=9", "PARTS=memory"]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True)
    interpreter = python if has_torch else tmp_path / "bin/python"
    assert done.stdout.endswith(f"{interpreter} -m equishard.research.bench.gpu --budget 9 memory\n")
    assert ("pip install" in done.stdout) != has_torch
