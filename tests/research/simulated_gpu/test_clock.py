"""Modelled time: by hand on small programs, against measured steps, and for the targets of the main job."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, Mesh, Offload, Plan
from equishard.backends import torch as backend
from equishard.cli import main
from equishard.cost import Architecture, Workload, predict
from equishard.kernels.attention import BlockMask, attention_forward
from equishard.rates import H200
from equishard.research.bench.modelled import MEASURED, MODELLED, model_step
from equishard.research.bench.records import OURS
from equishard.research.simulated_gpu import current
from tests.research.simulated_gpu.test_counts import LLAMA_1B
from tests.sampling import slow
from tests.torch.support import build, make_batch

SIZE = 2**14
PRODUCT = 2 * SIZE**3 / H200.matmul.value
COPY = 2 * SIZE**2 / H200.host_link.value


@pytest.fixture
def h200(simulated):
    return simulated("h200", values=False)


def copy_beside_product(overlapped):
    x, side = torch.empty(SIZE, SIZE, dtype=torch.bfloat16, device="cuda"), torch.cuda.Stream()
    host = torch.empty(SIZE, SIZE, dtype=torch.bfloat16, pin_memory=True)
    start, end = torch.cuda.Event(), torch.cuda.Event()
    side.wait_stream(torch.cuda.current_stream())
    current().take_report()
    start.record()
    with torch.cuda.stream(side):
        host.copy_(x, non_blocking=True)
    if not overlapped:
        torch.cuda.current_stream().wait_stream(side)
    x @ x
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1000, current().take_report()


@pytest.mark.parametrize("overlapped", [True, False])
def test_a_copy_is_exposed_only_if_compute_waits_for_it(h200, overlapped):
    ((elapsed, report),) = h200.run(1, copy_beside_product, overlapped)
    assert elapsed == report.seconds == pytest.approx(PRODUCT + COPY * (not overlapped), rel=0.005)
    assert report.exposed["copy to host"] == pytest.approx(COPY * (not overlapped), rel=0.005)
    assert report.seconds == pytest.approx(report.busy["products"] + sum(report.exposed.values()))


def small_operators():
    x = torch.ones(4, device="cuda")
    for _ in range(99):
        x += 1


def test_small_operators_wait_for_the_host(h200):
    h200.run(1, small_operators)
    (report,) = h200.reports
    assert report.seconds == pytest.approx(100 * H200.launch.value, rel=0.01)
    assert list(report.exposed) == ["host"]


def masked_kernel(window):
    q = torch.empty(1, SIZE, 8, 128, dtype=torch.bfloat16, device="cuda")
    stop = torch.arange(1, SIZE + 1, dtype=torch.int32, device="cuda")[None]
    for _ in range(2):  # the first call runs the safety net
        current().take_report()
        attention_forward(q, q, q, BlockMask(stop - window, stop), 1.0)
    return current().take_report().busy["attention"]


def test_the_triton_kernel_takes_the_time_of_the_tiles_that_it_visits(h200):
    """A tile of 128 queries visits its own 128 keys, and those of the window before."""
    for window in (1024, SIZE):
        keys = sum(min(first, window) + 128 for first in range(0, SIZE, 128))
        expected = 4 * 8 * 128 * 128 * keys / H200.triton.wide.value + H200.kernel.value
        assert h200.run(1, masked_kernel, window) == [pytest.approx(expected)]


def late_rank():
    x = torch.empty(SIZE, SIZE, dtype=torch.bfloat16, device="cuda")
    if dist.get_rank():
        x @ x
    dist.all_reduce(x)


def test_a_collective_starts_when_the_last_rank_is_ready(h200):
    h200.run(2, late_rank)
    ring = 2 * SIZE**2 / H200.within_node.value
    assert [report.seconds for report in h200.reports] == pytest.approx([PRODUCT + ring] * 2, rel=0.01)
    assert [report.exposed["all_reduce"] for report in h200.reports] == pytest.approx([PRODUCT + ring, ring], rel=0.02)


SCRIPT = """
import torch, equishard as es
from equishard.backends import torch as backend
layers = [torch.nn.Linear(4096, 4096, False, "meta") for _ in range(3)]
model = backend.shard(torch.nn.Sequential(*layers), es.Plan(zero=3))
model(torch.ones(8, 4096, device="cuda")).sum().backward()
"""


@pytest.mark.slow
def test_one_rank_stands_for_a_cluster_and_its_trace_has_a_row_for_each_stream(tmp_path):
    (tmp_path / "step.py").write_text(SCRIPT)
    flags = ["--profile", "h200", "--no-values", "--stands-for", "512", "--trace", "trace.json", "step.py"]
    subprocess.run([sys.executable, "-m", "equishard.research.simulated_gpu", *flags], cwd=tmp_path, check=True)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    rows = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    spans = [event for event in events if event["ph"] == "X"]
    assert {rows[span["tid"]] for span in spans if span["name"] == "mm"} == {"compute"}
    gathers = [span for span in spans if span["cat"] == "all_gather"]
    assert all("NCCL among 0, 1, …, 511" in rows[span["tid"]] for span in gathers)
    ring = 4 * 4096**2 * 511 / 512 / min(H200.within_node.value, 8 * H200.across_nodes.value) + 9 * H200.hop.value
    assert [span["dur"] for span in gathers] == pytest.approx([1e6 * ring] * 6, rel=1e-3)
    for row in rows:
        own = [span for span in spans if span["tid"] == row]
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in zip(own, own[1:], strict=False))  # noqa: RUF007


def modelled(ranks, workload, case="", **changes):
    (contender,) = [c for c in MODELLED[workload].contenders if (c.name, c.case) == (OURS, case)]
    return model_step(ranks, contender, replace(MODELLED[workload].full, **changes))


@pytest.mark.slow
@pytest.mark.parametrize("case", MEASURED)
def test_measured_steps_are_within_7_percent(h200, case):
    assert modelled(h200, "clock-check", case).seconds == pytest.approx(MEASURED[case], rel=0.07)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("masked", "whole", "most"), [("16 documents", "one document", 0.75), ("half padding", "full rows", 0.65)]
)
def test_packed_and_padded_rows_skip_their_work(h200, masked, whole, most):
    masked, whole = (modelled(h200, "masked-step", case) for case in (masked, whole))
    assert masked.seconds <= most * whole.seconds
    assert masked.peak_device_bytes <= whole.peak_device_bytes + 2**24  # a mask of 16K × 16K would take 2**28
    assert masked.host_waits == whole.host_waits and masked.host_waits.total() <= 1  # for the overflow flag


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workload", "fpdt", "seconds", "gib"),
    [("memory", FPDT(device_budget=0), 11.2, 34.3), slow("short-step", None, 0.27, 33.8)],
)
def test_the_steps_targets_and_the_planners_prediction(h200, workload, fpdt, seconds, gib):
    """The memory is peer A's, measured on an H200."""
    report, size = modelled(h200, workload, "full length" if fpdt else ""), MODELLED[workload].full
    assert report.seconds <= seconds and report.peak_device_bytes <= gib * 2**30
    plan = Plan(mesh=Mesh(data=1), zero=3, precision="bf16", fpdt=fpdt)
    predicted = predict(Architecture.from_config(LLAMA_1B), plan, Workload(seq_len=size.tokens, batch=size.rows))
    assert predicted.seconds == pytest.approx(report.seconds, rel=0.1)


@pytest.mark.slow
def test_the_command_prints_modelled_tables(tmp_path, capsys):
    assert main(["bench", "--modelled", "--tiny", "attention-layer", "--out", str(tmp_path)]) == 0
    assert "not measured" in capsys.readouterr().out and "Modelled, s" in (tmp_path / "results.md").read_text()
    assert json.loads((tmp_path / "attention-layer-1.trace.json").read_text())["traceEvents"]


def profiled_step():
    model = backend.shard(
        build("gpt2"), Plan(zero=3, fpdt=FPDT(chunk=8, device_budget=0), offload=Offload(optimizer="cpu"))
    )
    optimizer = backend.optimizer(model, torch.optim.AdamW)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(**backend.local_batch(model, make_batch())).loss.backward()
        optimizer.step()
    return {event.name.removeprefix("equishard::") for event in profile.events() if "equishard::" in event.name}


def test_a_real_step_is_labelled_for_the_profiler(ranks):
    assert ranks.run(2, profiled_step) == [{"gather", "reduce", "attention", "copy", "update"}] * 2
