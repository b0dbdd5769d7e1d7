import json
import shlex
import subprocess
import sys

import pytest

from equishard import Plan
from equishard.cli import main, parse
from equishard.cli.plan_flags import plan_from_args
from equishard.papers.fpdt import MODELS
from tests.cost.cases import config_of


@pytest.fixture
def folder(tmp_path):
    def write(config):
        path = tmp_path / "a model"
        path.mkdir(exist_ok=True)
        (path / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}), encoding="utf-8-sig")
        return str(path)

    return write


@pytest.fixture
def plan(folder, capsys):
    def run(flags, config=MODELS["8B"], status=0):
        assert main(["plan", "--model", folder(config), *flags.split()]) == status
        captured = capsys.readouterr()
        return captured.err if status else json.loads(captured.out) if "--json" in flags else captured.out

    return run


def test_a_given_plan_is_broken_down_by_kind(plan):
    answer = plan("--seq-len 65536 --devices 8 --zero 3 --mesh sequence=2 --chunk 8192 --json")
    cost, count = answer["prediction"], answer["parameters"]
    assert count == 8_030_261_248  # Llama-3.1-8B's
    expected = {"parameters": 2, "gradients": 4, "master": 4, "optimizer": 8, "offloaded": 0}
    assert cost["state"] == pytest.approx({kind: size * count / 8 for kind, size in expected.items()}, rel=1e-5)
    assert cost["peak"] == sum(cost["device"].values()) and cost["host"]["chunks"] > 0
    sent = {(row["collective"], row["group"]): row["bytes"] for row in cost["traffic"]}
    assert sent["all_gather", "shard"] == pytest.approx(2 * 2 * count * 7 / 8, rel=1e-5)
    assert (cost["batch"], cost["fits"], answer["ranked"]) == (4, None, [])


def test_the_printed_commands_are_the_plans_and_they_fit(plan):
    flags = "--devices 8 --memory 80GiB"
    answer, text = plan(f"--seq-len 131072 {flags} --json"), plan(f"--seq-len 131072 {flags}")
    commands = [shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  equishard train")]
    for command, entry in zip(commands, (answer["ranked"][0], answer["longest"]), strict=True):
        args = parse(command)
        assert (plan_from_args(args), args.seq_len) == (Plan.from_dict(entry["plan"]), entry["seq_len"])
        assert plan(f"{' '.join(command[3:])} {flags} --top 1 --json")["prediction"] == entry | {"fits": True}
    assert answer["prediction"] == answer["ranked"][0]
    assert 131072 <= answer["longest_context"] <= answer["longest"]["seq_len"]


def test_a_plan_that_does_not_fit_is_told_apart_from_none_fitting(plan):
    text = plan("--seq-len 4096 --devices 8 --memory 80GiB --zero 0")
    assert "It does not fit" in text and "The best:" in text
    assert "No plan fits" in plan("--seq-len 4096 --memory 2GiB")


def test_a_precision_alone_asks_for_the_best_plan_in_it(plan):
    answer = plan("--seq-len 4096 --devices 8 --memory 80GiB --precision fp32 --json")
    assert answer["prediction"]["fits"] and answer["prediction"]["plan"]["precision"] == "fp32"


def test_learnt_positions_bound_the_context(plan):
    assert "64 tokens, all the positions" in plan("--seq-len 8 --memory 1GiB", config_of("gpt2"))
    assert "only 64 positions" in plan("--seq-len 65", config_of("gpt2"), status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "--seq-len"),
        ("--seq-len 0", "whole number"),
        ("--seq-len 8 --devices 0", "whole number"),
        ("--seq-len 8 --memory lots", "not a size"),
        ("--seq-len 8 --memory 80", "Give it a unit"),
        ("--seq-len 8 --devices 6 --mesh tensor=4", "a multiple of 4 devices"),
        ("--seq-len 8 --mesh data=99999999", "at most"),
        ("--seq-len 8 --mesh tensor=64", "at most 32 tensor ranks"),
        ("--seq-len 8 --model ./no/such/folder", "not a folder"),
    ],
)
def test_a_mistake_gets_one_message(plan, flags, message):
    error = plan(flags, status=2)
    assert message in error and error.count("\n") == 1


def test_70b_on_1024_devices_needs_no_framework(folder):
    code = (
        "import sys; from equishard.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'torch', 'jax', 'transformers'} & set(sys.modules)"
    )
    flags = ["--model", folder(MODELS["70B"]), "--seq-len", "131072", "--devices", "1024", "--memory", "80GiB"]
    done = subprocess.run([sys.executable, "-c", code, "plan", *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "70,553,706,496 parameters" in done.stdout and "--zero 3" in done.stdout
