import argparse
import dataclasses
import json
import resource

import pytest

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.cli import parse
from equishard.cli.plan_flags import byte_count, plan_from_args, plan_given
from equishard.cli.train import run
from equishard.flags import plan_flags
from equishard.plan_file import read_plan_file
from equishard.research.train import start
from equishard.research.train.folder import RunFolder
from equishard.research.train.local import count_ranks

EVERYTHING = Plan(
    mesh=Mesh(replica=2, data=1, sequence=3, tensor=4, pipeline=5),
    zero=3,
    precision="fp16",
    reduce_dtype="fp16",
    offload=Offload(optimizer="cpu", parameters="disk", path="/some where"),
    fpdt=FPDT(chunk=64, offload=False, device_budget=2**30, host_budget=2**31, recompute=False),
    checkpointing=True,
    sequence_split=True,
    tensor_rules={"*.up": "column"},
    hierarchical_gather=True,
    kernels=False,
    compile="eager",
    timeout=7.5,
    microbatches=3,
    schedule="gpipe",
)


@pytest.mark.parametrize("plan", [Plan(), Plan(fpdt=FPDT()), EVERYTHING])
def test_a_plan_round_trips_through_flags(plan):
    args = parse(["train", *plan_flags(plan)])
    assert plan_from_args(args) == plan and plan_given(args) == (plan != Plan())


def test_flags_override_the_file_one_by_one(tmp_path):
    assert all(getattr(EVERYTHING, field.name) != field.default for field in dataclasses.fields(Plan))
    (tmp_path / "plan.toml").write_text(EVERYTHING.to_toml())
    args = parse(["train", "--plan", str(tmp_path / "plan.toml"), "--mesh", "tensor=1", "--chunk", "8", "--kernels"])
    mesh, fpdt = Mesh(replica=2, data=1, sequence=3, pipeline=5), dataclasses.replace(EVERYTHING.fpdt, chunk=8)
    assert plan_from_args(args) == dataclasses.replace(EVERYTHING, mesh=mesh, fpdt=fpdt, kernels=True)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mesh 2", "not of the form"),
        ("--mesh data=two", "not of the form"),
        ("--mesh data=2,data=3", "twice"),
        ("--offload optimizer=gpu", "must be one of"),
        ("--recompute", "--chunk N"),
    ],
)
def test_bad_plan_flags_are_named(flags, message):
    with pytest.raises(EquishardError, match=message):
        plan_from_args(parse(["train", *flags.split()]))


def test_a_plan_round_trips_through_files(tmp_path):
    for name, text in ("plan.toml", EVERYTHING.to_toml()), ("plan.json", json.dumps(EVERYTHING.to_dict())):
        (tmp_path / name).write_text(text)
        assert read_plan_file(tmp_path / name).plan == EVERYTHING


def test_train_cuts_the_batch_into_the_plans_microbatches(tmp_path, monkeypatch):
    def parts(*flags):
        job = run(parse(["train", *flags]))
        assert job.plan.microbatches is None  # the JAX backend would refuse it
        return job.micro_steps(batch=12, data_ranks=2)

    monkeypatch.setattr(start, "run_job", lambda job: job)
    (tmp_path / "plan.toml").write_text("microbatches = 3")
    file = "--plan", str(tmp_path / "plan.toml")
    assert [parts(), parts("--microbatches", "2"), parts(*file), parts(*file, "--accumulate", "6")] == [1, 2, 3, 6]
    with pytest.raises(EquishardError, match="--accumulate 2 and --microbatches 3"):
        parts("--accumulate", "2", "--microbatches", "3")


def test_sizes():
    assert [byte_count(text) for text in ("80GiB", "1.5 gb", "7")] == [80 * 2**30, 1_500_000_000, 7]
    with pytest.raises(argparse.ArgumentTypeError):
        byte_count("lots")


def test_an_open_mesh_takes_every_gpu():
    assert [count_ranks(Mesh(sequence=2), gpus) for gpus in (0, 2, 8)] == [2, 2, 8]
    assert count_ranks(Mesh(data=1, sequence=3), 8) == 3
    for gpus, message in (2, "needs 3 GPUs"), (8, "Add data=2"):
        with pytest.raises(EquishardError, match=message):
            count_ranks(Mesh(sequence=3), gpus)


def test_one_run_writes_to_a_folder_and_a_torn_line_is_dropped(tmp_path):
    first, second = RunFolder(tmp_path), RunFolder(tmp_path)
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 2}\n{"ste')
    first.open(resume=True)
    with pytest.raises(EquishardError, match="Another run"):
        second.open(resume=True)
    first.begin({}, 1)
    first.log({"step": 2, "grad_norm": float("inf")})
    assert first.read_metrics() == [{"step": 1}, {"step": 2, "grad_norm": None}]
    first.close()
    second.close()


def test_a_row_that_does_not_fit_leaves_no_half(tmp_path):
    folder, limits = RunFolder(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    folder.open(resume=False)
    folder.log({"step": 1})
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        with pytest.raises(EquishardError, match="Cannot write"):
            folder.log({"step": 2})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        folder.close()
    assert folder.metrics.read_text() == '{"step": 1}\n'
