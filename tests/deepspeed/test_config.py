import json
from pathlib import Path

import pytest

from equishard import EquishardError, Mesh, Offload, Plan
from equishard.deepspeed import read_config
from equishard.plan_file import read_plan_file

TYPED = """// exported from the wiki
{
  "_comment": "café", "our_team": {"run": 3},
  "bf16": {"enabled": "true",}, "fp16": {"enabled": "auto", "loss_scale": 0},
  "communication_data_type": "bf16",  # halves the traffic
  "zero_optimization": {
    "stage": "3", "reduce_bucket_size": "5e8", "stage3_prefetch_bucket_size": 15099494.4, "max_live_parameters": 1e9,
    "offload_optimizer": {"device": "none"}, "offload_param": {"device": "nvme", "nvme_path": "/scratch"},
  },
  "tensor_parallel": {"autotp_size": 2}, "sequence_parallel_size": 4, "amp": {"enabled": false},
}
"""
PLAN = Plan(
    mesh=Mesh(sequence=4, tensor=2),
    zero=3,
    precision="bf16",
    reduce_dtype="bf16",
    offload=Offload(parameters="disk", path="/scratch"),
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "utf-32-be"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("ds.json", TYPED), ("p.toml", PLAN.to_toml()), ("p", PLAN.to_json())],
    ids=["ds", "toml", "json"],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, text, encoding):
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    plan, deepspeed = read_plan_file(tmp_path / name)
    assert plan == PLAN and (deepspeed is not None) == (text is TYPED)


@pytest.mark.parametrize("read", [read_plan_file, read_config, Plan.from_deepspeed])
def test_a_cp1252_file_is_refused_with_a_remedy(tmp_path, read):
    (tmp_path / "ds.json").write_text(TYPED, encoding="cp1252", newline="\r\n")
    with pytest.raises(EquishardError, match=r"ds\.json, line 3: this is not UTF-8.*Save the file as UTF-8"):
        read(tmp_path / "ds.json")


@pytest.mark.parametrize("read", [read_config, Plan.from_deepspeed])
def test_an_invalid_plan_names_its_config_once(tmp_path, read):
    (tmp_path / "ds.json").write_text('{"communication_data_type": "fp16"}')
    with pytest.raises(EquishardError, match=r"ds\.json: reduce_dtype") as error:
        read(tmp_path / "ds.json")
    assert str(error.value).count("ds.json") == 1


def test_every_key_without_meaning_is_listed_once(tmp_path):
    (tmp_path / "ds.json").write_text(TYPED, encoding="utf-8")
    zero = ["reduce_bucket_size", "stage3_prefetch_bucket_size", "max_live_parameters"]
    expected = ["_comment", "our_team", "amp", "fp16.loss_scale", *(f"zero_optimization.{key}" for key in zero)]
    assert sorted(read_config(tmp_path / "ds.json").ignored) == sorted(expected)


@pytest.mark.parametrize(
    ("config", "plan"),
    [
        ({"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": "auto"}}, Plan()),
        ({"fp16": {"enabled": False}}, Plan(precision="fp32")),
        ({"zero_optimization": True, "bfloat16": {"enabled": True}}, Plan(zero=1, precision="bf16")),
        ({"zero_optimization": {"stage": 2, "cpu_offload": True}}, Plan(zero=2, offload=Offload(optimizer="cpu"))),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, Plan(zero=2)),
        ({"zero_optimization": {"stage": 3, "mics_shard_size": -1}}, Plan(zero=3)),
    ],
)
def test_sharding_settings(config, plan):
    assert Plan.from_deepspeed(config) == plan


def test_mics_fills_the_ranks_with_replicas(monkeypatch):
    config = {"zero_optimization": {"stage": 3, "mics_shard_size": 4, "mics_hierarchical_params_gather": True}}
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert Plan.from_deepspeed(config) == Plan(mesh=Mesh(data=4), zero=3, hierarchical_gather=True)
    assert read_config(config, ranks=8).plan.mesh == Mesh(replica=2, data=4)
    monkeypatch.setenv("WORLD_SIZE", "12")
    assert Plan.from_deepspeed(config).mesh == Mesh(replica=3, data=4)
    with pytest.raises(EquishardError, match="multiple of 4 ranks"):
        read_config(config, ranks=6)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"zero_optimisation": {}}, "Did you mean 'zero_optimization'"),
        ({"zero_optimization": {"ofload_optimizer": {}}}, "Did you mean 'offload_optimizer'"),
        ({"zero_optimization": {"stage": 4}}, "stage must be 0, 1, 2 or 3"),
        ({"zero_optimization": {"stage": True}}, "stage must be a number"),
        ({"zero_optimization": [3]}, "must be a table"),
        ({"bf16": {"enabled": True}, "stage": 3}, 'inside "zero_optimization"'),
        ({"bf16": {"enabled": True}, "mesh": {}}, "belongs in an equishard plan"),
        ({"zero_optimization": {"zero_quantized_weights": True}}, "zero_quantized_weights would change the result"),
        ({"torch_autocast": {"enabled": True}}, "torch_autocast would change the result"),
        ({"gradient_allreduce_op": "sum"}, "not supported"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both enabled"),
        ({"optimizer": {"type": "OneBitAdam"}}, "'OneBitAdam' is not supported"),
        ({"optimizer": {"type": "Adam", "params": {"bias_correction": False}}}, "bias_correction"),
        ({"optimizer": {"type": "Adam", "params": {"betas": [0.9]}}}, "two numbers"),
        ({"scheduler": {"type": "OneCycle", "params": {"cycle_min_lr": 0, "cycle_max_lr": 1}}}, "cycle_momentum"),
        ({"train_batch_size": 2.5}, "whole number"),
        ({"hidden_size": 8}, "not a DeepSpeed config"),
    ],
)
def test_refusals_name_the_key(config, message):
    with pytest.raises(EquishardError, match=message):
        read_config(config)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('{"zero": 1, "zero": 2}', "'zero' twice"),
        ('{"zeros": 1}', "Did you mean 'zero'"),
        ('{"zero": 1', "not valid JSON"),
        ("zero = ", "not valid TOML"),
        ('{"a":' * 10**5, "nests too deeply"),
        (" " * 2**21, "larger than 1 MiB"),
    ],
    ids=range(7),
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "plan").write_text(text)
    with pytest.raises(EquishardError, match=f"plan.*{message}"):
        read_plan_file(tmp_path / "plan")


@pytest.mark.parametrize(
    ("triple", "expected"),
    [
        ((24, 3, 4), (24, 3)),
        ((24, 3, "auto"), (24, 3)),
        ((24, "auto", 4), (24, 3)),
        (("auto", 3, 4), (24, 3)),
        ((24, None, None), (24, 12)),
        ((None, 3, None), (6, 3)),
        (("auto", "auto", 2), (8, 2)),
        ((24, 3, 2), None),
        ((25, None, None), None),
        ((1, None, None), None),
    ],
)
def test_the_batch_triple_on_two_ranks(triple, expected):
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = read_config(dict(zip(keys, triple, strict=True)))
    if expected:
        assert config.batches(2, default=8) == expected
    else:
        with pytest.raises(EquishardError, match="train_batch_size"):
            config.batches(2, default=8)


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("Adam", {"lr": "3e-4", "betas": [0.8, 0.9]}, ("AdamW", {"lr": 3e-4, "betas": (0.8, 0.9), "weight_decay": 0})),
        ("adam", {"adam_w_mode": False, "weight_decay": 0.1}, ("Adam", {"weight_decay": 0.1})),
        ("AdamW", {"torch_adam": True}, ("AdamW", {"weight_decay": 0.01})),
        ("AdamW", {"weight_decay": "auto", "betas": "auto"}, ("AdamW", {})),
        ("SGD", {"momentum": 0.9, "nesterov": True}, ("SGD", {"momentum": 0.9, "nesterov": True})),
    ],
)
def test_optimizers_get_deepspeeds_defaults(kind, params, expected):
    config = read_config({"optimizer": {"type": kind, "params": params}})
    assert (config.optimizer, config.optimizer_settings) == expected


@pytest.mark.parametrize("case", json.loads((Path(__file__).parent / "learning_rates.json").read_text())["cases"])
def test_schedules_give_deepspeeds_rates(case):
    schedule = read_config({"scheduler": case["scheduler"]}).schedule
    rates = [schedule.learning_rate(step, lr=0.5, steps=99) for step in range(1, len(case["rates"]) + 1)]
    assert rates == pytest.approx(case["rates"], rel=1e-12, abs=1e-15)


def test_auto_in_a_schedule_takes_the_runs_values():
    keys = ("total_num_steps", "warmup_max_lr", "warmup_num_steps")
    auto, given = (
        read_config({"scheduler": {"type": "WarmupDecayLR", "params": dict(zip(keys, values, strict=True))}}).schedule
        for values in (["auto"] * 3, [9, 0.5, 3])
    )
    for step in range(1, 12):
        assert auto.learning_rate(step, lr=0.5, steps=9, warmup=3) == given.learning_rate(step, lr=7, steps=1)


def test_expert_parallelism():
    section = {
        "enabled": True,
        "autoep_size": 4,
        "preset_model": "mixtral",
        "load_balance_coeff": None,
        "route_scale": 1,
    }
    assert Plan.from_deepspeed({"expert_parallel": section}).mesh == Mesh(expert=4)
    assert Plan.from_deepspeed({"expert_parallel": section | {"enabled": False}}).mesh == Mesh()
    for key, value in {"load_balance_coeff": 0.01, "route_scale": 2, "score_func": "sigmoid"}.items():
        with pytest.raises(EquishardError, match=f"expert_parallel.{key}.*own router"):
            Plan.from_deepspeed({"expert_parallel": section | {key: value}})


def test_a_pipeline_gets_its_stages_micro_batches_and_checkpointing():
    tuning = {"partition": "type:transformer", "seed_layers": True, "pipe_partitioned": False, "use_reentrant": False}
    section = {"stages": "4", "activation_checkpoint_interval": 2} | tuning
    config = read_config({"pipeline": section, "gradient_accumulation_steps": 16, "zero_optimization": {"stage": 1}})
    assert config.plan == Plan(mesh=Mesh(pipeline=4), zero=1, checkpointing=True, microbatches=16)
    assert config.ignored == tuple(f"pipeline.{key}" for key in tuning)


@pytest.mark.parametrize(
    "section", [{"stages": "auto", "activation_checkpoint_interval": 0}, {"enabled": False, "stages": 2}, {}, False]
)
def test_without_stages_accumulation_stays_out_of_the_plan(section):
    assert Plan.from_deepspeed({"pipeline": section, "gradient_accumulation_steps": 16}) == Plan()


def test_a_pipelines_ranks_are_neither_data_ranks_nor_replicas(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    config = {"pipeline": {"stages": 2}, "train_batch_size": 48, "train_micro_batch_size_per_gpu": 2}
    assert [read_config(config, ranks).plan.microbatches for ranks in (None, 2, 8)] == [None, 24, 6]
    config["zero_optimization"] = {"stage": 3, "mics_shard_size": 2}
    assert read_config(config, 8).plan == Plan(mesh=Mesh(replica=2, pipeline=2, data=2), zero=3, microbatches=6)
    with pytest.raises(EquishardError, match="multiple of 4 ranks"):
        read_config(config, 6)


@pytest.mark.parametrize(
    ("section", "message"),
    [
        ({"stages": 0}, "pipeline.stages must be a number of at least 1"),
        ({"stage": 2}, "Did you mean 'stages'"),
        ({"activation_checkpoint_interval": -1}, "activation_checkpoint_interval must be"),
        (4, "pipeline must be a table"),
    ],
)
def test_a_wrong_pipeline_setting_is_named(section, message):
    with pytest.raises(EquishardError, match=message):
        read_config({"pipeline": section})
