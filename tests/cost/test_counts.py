"""Predicted model state and traffic equal the counted ones, to the byte and the call, on every rank."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from hypothesis import example, given

from equishard import FPDT, Mesh, Plan
from equishard.cost import Architecture, Hardware, Workload, predict
from equishard.papers.measure import llama, measure
from tests.cost.cases import cases, config_of, seeded

TINY = cases(lengths=(9, 16, 19), sizes=(8,))


def assert_exact(cost, counted):
    assert dataclasses.asdict(cost.state) == counted.state
    assert cost.traffic.calls == counted.calls
    assert cost.traffic.bytes == counted.sent


def check(ranks, config, plan, workload, steps=1, node=None):
    model, size = Architecture.from_config(config), plan.mesh.size()
    hardware = Hardware(devices=size, kind="cpu", node=node or size)
    for rank, counted in enumerate(ranks.run(size, measure, config, plan, workload, steps, node=node)):
        assert_exact(predict(model, plan, workload, hardware, rank), counted)


@seeded(4)
@given(TINY)
@example((config_of("qwen3", key_value=1), Plan(mesh=Mesh(data=1, tensor=2), checkpointing=True), Workload(seq_len=9)))
@example(
    (
        config_of("mixtral"),
        Plan(mesh=Mesh(data=1, tensor=2), sequence_split=True, fpdt=FPDT(chunk=5)),
        Workload(seq_len=9),
    )
)
def test_state_and_traffic_are_exact(ranks, case):
    check(ranks, *case)


@pytest.mark.slow
@seeded(166)
@given(TINY)
def test_state_and_traffic_are_exact_at_length(ranks, case):
    check(ranks, *case)


@pytest.mark.parametrize(
    "plan",
    [
        Plan(mesh=Mesh(data=4, expert=2), zero=3, checkpointing=True),
        Plan(mesh=Mesh(data=2, expert=2), zero=3, precision="bf16"),
        Plan(mesh=Mesh(data=2, tensor=2, expert=2), zero=1),
        Plan(mesh=Mesh(replica=2, data=2, expert=2)),
        Plan(mesh=Mesh(data=1, sequence=3, expert=3), zero=2, fpdt=FPDT(chunk=6, recompute=True)),
    ],
)
@pytest.mark.sample(1)
def test_divided_experts(ranks, plan):
    """Every token takes all three experts, so the routing is even. Only rows cross the expert group, never weights."""
    config, workload = config_of("mixtral", num_experts_per_tok=3), Workload(seq_len=12)
    check(ranks, config, plan, workload)
    traffic = predict(Architecture.from_config(config), plan, workload, Hardware(devices=plan.mesh.size())).traffic
    assert [collective for collective, group in traffic.bytes if group == "expert"] == ["all_to_all"]


@pytest.mark.parametrize("zero", [1, 3])
def test_later_steps_and_the_hierarchical_gather(ranks, zero):
    """From the third step on, reductions start during backward."""
    plan = Plan(mesh=Mesh(data=4), zero=zero, hierarchical_gather=True)
    check(ranks, config_of("llama"), plan, Workload(seq_len=9, accumulate=2), steps=3, node=2)


def as_one_of_many(rank, size, *args, **options):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.destroy_process_group()
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=size)
    return measure(*args, **options)


@pytest.mark.parametrize(
    ("rank", "plan"),
    [
        (0, Plan(mesh=Mesh(data=1024), zero=1, precision="bf16")),
        (517, Plan(mesh=Mesh(data=1024), zero=3)),
        (70, Plan(mesh=Mesh(replica=8, data=32, sequence=4), zero=3, fpdt=FPDT(chunk=128))),
        (3, Plan(mesh=Mesh(data=128, sequence=2, tensor=4), zero=2, sequence_split=True)),
    ],
    ids=["stage 1", "stage 3", "MiCS and FPDT", "tensor"],
)
def test_one_rank_of_1024(ranks, rank, plan):
    """The fake group reduces in place, as NCCL does, so this is a GPU's prediction without the kernels."""
    if plan.mesh.sequence > 1 and torch.__version__ < "2.13":
        pytest.skip("this torch's fake all-to-all leaves its output unwritten, so the step may be skipped for NaN")
    config, workload, plan = llama(64), Workload(seq_len=256), dataclasses.replace(plan, kernels=False)
    try:
        (counted,) = ranks.run(1, as_one_of_many, rank, 1024, config, plan, workload, steps=2, track=True)
    finally:
        ranks.close(1)
    cost = predict(Architecture.from_config(config), plan, workload, Hardware(devices=1024), rank)
    assert_exact(cost, counted)
    assert cost.added == pytest.approx(counted.peak, rel=0.15)
