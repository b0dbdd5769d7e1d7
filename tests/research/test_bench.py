"""The benchmark's own code, at its tiny size: that contenders compute the same, and that a wrong one is caught."""

import dataclasses
import importlib.util
import json
import os
from functools import partial
from unittest import mock

import pytest
import torch

from equishard.cli import main
from equishard.research.bench import attention, training
from equishard.research.bench.measure import Timing, compare, measure, time_trial
from equishard.research.bench.records import OURS, Contender, Row, Target, Trial, Unavailable
from equishard.research.bench.report import Result, judge, markdown, write
from equishard.research.bench.workloads import TINY, WORKLOADS, growth, speed
from tests.sampling import slow

CPU = torch.device("cpu")
DEEPSPEED = {"C", "DeepSpeed", "DeepSpeed FPDT", "ZeRO-Offload"}


def timing(log, **changes):
    return Timing(**{"cuda": False, "warmup": 1, "steps": 1, "rounds": 1, "timeout": 120, "log": log} | changes)


def values_of(build, size):
    torch.manual_seed(0)
    try:
        return time_trial(build(size, CPU), timing(None))["values"]
    except Unavailable:
        return {}


def compared(ranks, contenders, size):
    """On the shared rank, which saves a process for each contender."""
    rows = [Row(c.label, c.name.startswith(OURS), c.resize(size)) for c in contenders]
    for contender, row in zip(contenders, rows, strict=True):
        (row.values,) = ranks.run(1, values_of, contender.build, row.size)
    rows = [row for row in rows if row.values]
    compare(rows)
    return rows


@pytest.mark.parametrize(
    "name",
    [
        slow(name) if name in ("trainers", "long-step", "masked-step") else name
        for name, w in WORKLOADS.items()
        if w.tiny.ranks == 1
    ],
)
@pytest.mark.sample(2)
def test_contenders_on_one_rank_agree(ranks, name):
    workload = WORKLOADS[name]
    labels = [contender.label for contender in workload.contenders]
    assert len(set(labels)) == len(labels)
    assert {label for target in workload.targets for label in target.labels} <= set(labels)
    for case in dict.fromkeys(contender.case for contender in workload.contenders):
        contenders = [c for c in workload.contenders if c.case == case and c.name not in DEEPSPEED]
        rows = compared(ranks, contenders, workload.tiny)
        assert len(rows) == sum(c.name != "Liger" for c in contenders)
        assert all(row.agrees for row in rows), [(row.label, row.difference) for row in rows]
        assert sum(row.difference is None for row in rows) == 1


def frozen_block(size, device):
    model = training.llama(size, device)
    model.model.layers[0].mlp.requires_grad_(False)
    return training.training_trial(training._plain_step(model), size, device)


def test_a_contender_that_skips_work_is_caught(ranks):
    own, wrong = Contender(OURS, training.ours), Contender("lazy", frozen_block)
    rows = compared(ranks, [own, Contender("DDP", training.ddp), wrong], TINY)
    assert [row.agrees for row in rows] == [True, True, False]


def test_the_command_on_two_ranks(tmp_path, capsys):
    only = [] if importlib.util.find_spec("deepspeed") is None else [f"--only={n}" for n in (OURS, "DDP", "FSDP2")]
    assert main(["bench", "cpu-ranks", "--tiny", "--out", str(tmp_path), *only]) == 0
    (found,) = json.loads((tmp_path / "results.json").read_text())["workloads"]
    own, ddp, fsdp2, *absent = found["rows"]
    for row in (own, ddp, fsdp2):
        assert len(row["wall_seconds"]) == len(row["cpu_seconds"]) == 2
        assert row["peak_host"] > 2**20 and row["peak_device"] is None
        assert row["values"]["loss"] == pytest.approx(ddp["values"]["loss"], rel=1e-6)
    assert own["values"]["loss"][-1] < own["values"]["loss"][0]
    assert all("deepspeed is not installed" in row["problem"] for row in absent)
    assert found["targets"][0]["figure"] == fsdp2["median_seconds"] / own["median_seconds"]
    assert [target["verdict"] for target in found["targets"][:2]] == ["not judged at this size", "not measured"]
    assert (tmp_path / "results.md").read_text("utf-8").split("\n\n", 2)[2] in capsys.readouterr().out
    assert (tmp_path / "cpu-ranks.png").read_bytes().startswith(b"\x89PNG")


def behave(how, size, device):
    if how == "raises":
        raise MemoryError("no room")
    if how == "dies":
        os._exit(1)
    print("chatter", flush=True)
    return Trial(lambda: {"process": torch.tensor(os.getpid())}, note=str(os.getpid()))


def test_a_failing_peer_is_a_row_that_says_why(tmp_path):
    contenders = [Contender(how, partial(behave, how)) for how in ("raises", "dies", "works")]
    raises, dies, works = measure(contenders, TINY, timing(tmp_path / "log.txt", rounds=2, steps=3))
    assert (raises.problem, dies.problem) == ("failed: MemoryError: no room", "failed: Rank 0 died.")
    assert len(works.wall_seconds) == 6 and works.note != str(os.getpid())
    log = (tmp_path / "log.txt").read_text()
    assert log.count("chatter") == 2 and log.count("Traceback") == 1


def row(label, seconds, value=1.0, **more):
    return Row(label, label == OURS, TINY, wall_seconds=seconds, cpu_seconds=seconds, values={"loss": [value]}, **more)


def test_verdicts(tmp_path):
    rows = [row(OURS, [1, 2, 90]), row("slow", [3]), row("wrong", [9], 1.001), row("nan", [9], float("nan"))]
    compare(rows)
    rows.append(row("absent", [], problem="not run"))
    targets = [Target(peer, speed, (OURS, peer), least=1.5) for peer in ("slow", "wrong", "nan", "absent")]
    targets += [dataclasses.replace(targets[0], least=1.6), dataclasses.replace(targets[0], least=None, most=1.4)]
    targets += [dataclasses.replace(targets[0], alternative=True)]
    verdicts = judge(targets, rows, full=True)
    expected = ["met", "results differ", "results differ", "not measured", "missed", "not needed", "met"]
    assert [verdict.verdict for verdict in verdicts] == expected
    result = Result("test", "A test", {"size": "full"}, rows, verdicts, [])
    assert markdown(result).count("WRONG") == 2
    write(tmp_path, {}, [result])
    json.loads((tmp_path / "results.json").read_text(), parse_constant=pytest.fail)


def verdicts_of(name, rows):
    return {verdict.name: verdict.verdict for verdict in judge(WORKLOADS[name].targets, rows, full=True)}


@pytest.mark.parametrize("name", ["long-step", "short-step"])
def test_torch_only_peers_are_shown_and_never_judged(name):
    rows = [row(c.label, [1], peak_device=1) for c in WORKLOADS[name].contenders if not c.needs]
    found = verdicts_of(name, rows)
    assert found["speed ÷ torch-only A's"] == "" and found["speed ÷ A's"] == "not measured"
    assert set(found.values()) == {"", "not measured"}


@pytest.mark.parametrize(("peak", "verdict"), [(10, "met"), (11, "missed")])
def test_short_step_is_judged_with_fp32_and_with_bf16_gradients(peak, verdict):
    peaks = {OURS: 12, f"{OURS}, bf16 gradients": peak, "A": 10}
    found = verdicts_of("short-step", [row(label, [1], peak_device=value) for label, value in peaks.items()])
    assert found["peak device memory ÷ A's"] == "missed"
    assert found["bf16 gradients: peak device memory ÷ A's"] == verdict


def plan_of(build, size):
    with mock.patch.object(training.backend, "shard", wraps=training.backend.shard) as shard:
        values = values_of(build, size)
    return shard.call_args.args[1], values


def test_short_step_also_runs_with_bf16_gradients(ranks):
    workload = WORKLOADS["short-step"]
    size = workload.size(tiny=True, cuda=True)  # in bf16
    found = [ranks.run(1, plan_of, c.build, size)[0] for c in workload.contenders if c.name.startswith(OURS)]
    (default, expected), (rounded, values) = found
    assert default.reduce_dtype is None and rounded == dataclasses.replace(default, reduce_dtype="bf16")
    for key in ("loss", "grad_norm"):
        assert values[key] == pytest.approx(expected[key], rel=2**-8)


@pytest.mark.parametrize(("cpu", "verdict"), [(1.3, "met"), (1.31, "missed")])
def test_host_overhead_is_judged_by_cpu_time(cpu, verdict):
    rows = [dataclasses.replace(row(OURS, [9]), cpu_seconds=[cpu]), row("plain loop", [1])]
    assert verdicts_of("host-overhead", rows)["CPU time ÷ the plain loop's"] == verdict


def test_a_missing_peer_starts_no_process(tmp_path):
    peer = Contender("peer", partial(behave, "works"), needs=("no_such_module",))
    (found,) = measure([peer], TINY, timing(tmp_path / "log.txt", cuda=True))
    assert found.problem.startswith("not run: no_such_module is not installed")
    assert not (tmp_path / "log.txt").exists()


def test_growth_is_in_kib_a_token():
    short, long = row(OURS, [1], peak_device=2**30), row(OURS, [1], peak_device=2**30 + 6 * 1024 * 1000)
    long.size = dataclasses.replace(TINY, tokens=TINY.tokens + 1000)
    assert growth(short, long) == 6


def counted(size):
    from torch.utils.flop_counter import FlopCounterMode

    trial, model = training.ddp(size, CPU), training.llama(size, CPU)
    with FlopCounterMode(display=False) as counter:
        trial.step()
    products = counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    return trial.flops - products, trial.parameters - model.num_parameters()


@pytest.mark.parametrize("tied", [True, False])
def test_flops_are_the_matrix_products_and_causal_attention(ranks, tied):
    size = dataclasses.replace(TINY, rows=3, tokens=10, tied=tied)
    pairs = int(torch.ones(10, 10).tril().sum())
    assert ranks.run(1, counted, size) == [(6 * 2 * pairs * size.dim * size.heads * size.layers * size.rows, 0)]


def test_skipped_blocks_equal_those_of_a_dense_mask():
    size = dataclasses.replace(TINY, tokens=1024, chunk=256, window=200)
    query, key = torch.arange(1024)[:, None], torch.arange(1024)
    causal = key <= query
    dense = {"window": causal & (query - key < 200), "documents": causal & (query // 200 == key // 200)}
    for line, side in zip(attention.skipped_blocks(size), (256, 128, 1) * 2, strict=True):
        for mask, column in ((dense[line["mask"]], "computed"), (causal, "of causal's")):
            assert line[column] == mask.view(1024 // side, side, -1, side).any(3).any(1).sum()


@pytest.mark.skipif(torch.cuda.is_available(), reason="would run at full size")
def test_without_a_gpu_the_gpu_workloads_are_not_measured(tmp_path, capsys):
    assert main(["bench", "long-step", "masked-attention", "--out", str(tmp_path)]) == 0
    found = json.loads((tmp_path / "results.json").read_text())["workloads"]
    assert {target["verdict"] for workload in found for target in workload["targets"]} == {"not measured"}
    assert len(found[1]["counts"]) == 6 and "needs a GPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["cpu-rank"], "Did you mean 'cpu-ranks'"),
        (["cpu-ranks", "--only", "FSDP"], "Did you mean 'FSDP2'"),
        (["--steps", "0"], "not a whole number from 1"),
        (["--out", __file__], "Choose another --out"),
    ],
)
def test_mistakes_are_named(arguments, message, capsys):
    assert main(["bench", *arguments]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.skipif(importlib.util.find_spec("deepspeed") is None, reason="needs the peers extra")
@pytest.mark.parametrize("name", ["long-step", "attention-layer", "offload", "cpu-ranks"])
def test_deepspeed_agrees(tmp_path, name):
    workload = WORKLOADS[name]
    contenders = [c for c in workload.contenders if c.name in {OURS, *DEEPSPEED}]
    own, peer = measure(contenders, workload.tiny, timing(tmp_path / "log.txt", timeout=800))
    assert not own.problem and not peer.problem
    assert own.reference == peer.label and own.agrees


@pytest.mark.gpu
@pytest.mark.parametrize("name", WORKLOADS)
def test_tiny_workload_on_a_gpu(tmp_path, name):
    assert main(["bench", name, "--tiny", "--out", str(tmp_path)]) == 0
