import json
import re
import shlex
import subprocess
import sys

import pytest

from equishard import Mesh, Offload, Plan
from equishard.cli import main, parse
from equishard.cli.plan_flags import plan_from_args
from equishard.papers.fpdt import MODELS
from tests.cost.cases import config_of
from tests.cost.counting import small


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
        ("--seq-len 8 --lora-targets q_proj", "needs --lora"),
        ("--seq-len 8 --lora --lora-targets query", "peft cannot add this adapter"),
        ("--seq-len 8 --lora 0", "whole number"),
        ("--seq-len 8 --speed matmul", "not of the form"),
        ("--seq-len 8 --speed flops=1e12", "no speed 'flops'"),
        ("--seq-len 8 --model ./no/such/folder", "not a folder"),
    ],
)
def test_a_mistake_gets_one_message(plan, flags, message):
    error = plan(flags, status=2)
    assert message in error and error.count("\n") == 1


def test_a_config_without_a_model_type_is_named(plan):
    assert "config.json has no model_type" in plan("--seq-len 8", {"hidden_size": 8}, status=2)


def test_70b_on_1024_devices_needs_no_framework(folder):
    code = (
        "import sys; from equishard.cli import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'torch', 'jax', 'transformers'} & set(sys.modules)"
    )
    flags = ["--model", folder(MODELS["70B"]), "--seq-len", "131072", "--devices", "1024", "--memory", "80GiB"]
    done = subprocess.run([sys.executable, "-c", code, "plan", *flags], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "70,553,706,496 parameters" in done.stdout and "--zero 3" in done.stdout


def commands_in(text):
    """The printed commands, as `equishard train` parses them."""
    return [parse(shlex.split(line)[1:]) for line in text.splitlines() if line.startswith("  equishard train")]


def test_70b_on_64_gpus_gets_stage_3_and_sequence_ranks_in_the_place_of_checkpointing(plan):
    """Offload would fit two rows in a pass, but gains too little for it."""
    best, _ = commands_in(plan("--seq-len 8192 --devices 64 --memory 80GiB --batch 512", MODELS["70B"]))
    assert plan_from_args(best) == Plan(mesh=Mesh(data=16, sequence=4), zero=3)
    assert (best.batch, best.accumulate) == (512, 32)


@pytest.mark.slow
def test_lora_on_8b_fits_one_24_gib_gpu_without_offload(plan):
    text = plan("--seq-len 2048 --memory 24GiB --batch 16 --lora 16")
    best, longest = commands_in(text)
    assert plan_from_args(best) == Plan(mesh=Mesh(data=1), checkpointing="auto") and best.lora == longest.lora == 16
    assert "41,943,040 in the adapter" in text and "It fits" in text  # peft's count for this model


def test_only_the_targets_get_adapters(plan):
    text = plan("--seq-len 64 --memory 1GiB --lora 4 --lora-targets q_proj,o_proj", small("llama"))
    assert f"({4 * 2 * 4 * (64 + 64):,} in the adapter)" in text and "--lora 4 --lora-targets q_proj,o_proj" in text


@pytest.mark.slow
def test_qwen3_30b_a3b_on_8_gpus_keeps_its_optimizer_on_them(plan):
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48, "vocab_size": 151936}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "num_experts": 128}
    text = plan("--seq-len 4096 --devices 8 --memory 80GiB --batch 64", sizes | {"model_type": "qwen3_moe"})
    assert "30,532,122,624 parameters (28,991,029,248 in experts)" in text and "It fits" in text
    best, _ = map(plan_from_args, commands_in(text))
    assert (best.zero, best.offload, best.reduce_dtype) == (3, Offload(), None)


def test_rounded_gradients_are_offered_apart_where_they_avoid_an_offload(plan):
    answer = plan("--seq-len 8192 --devices 8 --memory 20GiB --batch 8 --json")
    assert all(one["plan"].get("reduce_dtype") is None for one in answer["ranked"])
    assert answer["with_bf16_gradients"]["plan"]["reduce_dtype"] == "bf16"


@pytest.mark.slow
@pytest.mark.parametrize(("family", "flags"), [("llama", "--lora 4"), ("qwen3_moe", ""), ("bamba", ""), ("gemma3", "")])
def test_train_runs_the_best_command_for_a_measured_model(plan, tmp_path, family, flags):
    text = plan(f"--seq-len 256 --batch 4 --devices 2 --device cpu --memory 16MiB {flags}", small(family))
    command = next(shlex.split(line)[1:] for line in text.splitlines() if line.startswith("  equishard train"))
    (data := tmp_path / "data.txt").write_text("Some words to learn. " * 200)
    run = [*command, "--data", str(data), "--steps", "1", "--no-export", "--out", str(tmp_path / "run")]
    done = subprocess.run([sys.executable, "-m", "equishard", *run], capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Finished 1 steps" in done.stdout + done.stderr, done.stderr


@pytest.mark.slow
def test_a_model_that_train_does_not_take_gets_flags_and_no_command(plan):
    config = {"model_type": "t5", "d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "decoder_start_token_id": 0}
    text = plan("--seq-len 128 --memory 1GiB", config)
    assert "in Python, with backend.shard" in text and not commands_in(text)


def test_the_time_is_shown_with_the_speeds_that_it_assumes(plan):
    flags = "--seq-len 4096 --devices 8 --zero 3"
    assumed, given = (plan(f"{flags} {more} --json") for more in ("", "--speed matmul=100e12 --speed disk=1e9"))
    assert set(assumed["assumed"]) - set(given["assumed"]) == {"matmul", "disk"}
    assert given["prediction"]["seconds"] == sum(given["prediction"]["time"].values())
    assert given["prediction"]["seconds"] > 4 * assumed["prediction"]["seconds"]
    text = plan(f"{flags} --speed matmul=100e12")
    assert f"Predicted time: {given['prediction']['seconds']:.3g} s a step" in text
    assert re.search(r"matmul +1e\+14 +given", text) and re.search(r"host_link +5.5e\+10 +assumed", text)


def test_a_pipeline_shows_its_bubble_and_its_stages(plan):
    flags = "--seq-len 4096 --batch 32 --devices 4 --mesh pipeline=2 --zero 1"
    text, cost = plan(flags), plan(f"{flags} --json")["prediction"]
    assert (cost["stages"], cost["accumulate"], cost["pipeline_rank"], cost["held"]) == ([[0, 17], [17, 32]], 8, 0, 2)
    assert f"Bubble: {cost['bubble']:.1%} of the 1f1b schedule" in text and 1 / 9 < cost["bubble"] < 1 / 6
    assert re.search(r"0 +0 +0-16 +17\n +1 +1 +17-31 +15", text) and re.search(r"send +pipeline +8 +512.0 MiB", text)
    assert plan(f"{flags} --accumulate 1 --json")["prediction"]["bubble"] == pytest.approx(0.5)
    assert "pipeline=32 or less" in plan("--seq-len 8 --mesh pipeline=33", status=2)


def test_the_printed_command_of_a_pipeline_gives_its_prediction(plan):
    hardware = "--devices 4 --node 1 --memory 80GiB --speed across_nodes=1e8"
    command = next(line for line in plan(f"--seq-len 4096 --batch 30 {hardware}").splitlines() if "train --" in line)
    answer = plan(f"{' '.join(shlex.split(command)[4:])} {hardware} --json")
    assert answer["prediction"] == answer["ranked"][0] and len(answer["prediction"]["stages"]) >= 4


def test_qlora_on_8b_fits_12_gib(plan):
    text = plan("--seq-len 2048 --memory 12GiB --lora 16 --quantize nf4")
    assert "6,979,321,856 quantised" in text and "It fits" in text and commands_in(text)[0].quantize == "nf4"
