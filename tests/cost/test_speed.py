"""The predicted time of a step, against arithmetic done by hand."""

import dataclasses

import pytest

from equishard import EquishardError, Mesh, Offload, Plan
from equishard.cost import Architecture, Hardware, Workload, predict
from equishard.cost.inputs import SPEEDS
from equishard.papers.fpdt import MODELS

MODEL = Architecture.from_config(MODELS["8B"] | {"dtype": "bfloat16"})
STEP = Workload(seq_len=4096)
INSTANT = {name: 1 if speed.cuda <= 1 else 1e30 for name, speed in SPEEDS.items()}


def seconds(plan, workload=STEP, **slow):
    """When nothing takes time but the `slow` things."""
    return predict(MODEL, plan, workload, Hardware(devices=plan.mesh.size(), speeds=INSTANT | slow)).seconds


def test_compute_is_six_operations_for_each_parameter_and_token_plus_attention():
    """The embedding is looked up, not multiplied. Checkpointing runs the blocks again, but not their attention."""
    table, attention = 128256 * 4096, 32 * 3.5 * 4 * 4096 * 4096**2 / 2
    plain = 6 * (MODEL.parameters - table) * 4096 + attention
    assert seconds(Plan(), matmul=1e12) == pytest.approx(plain / 1e12, rel=1e-3)
    again = 2 * (MODEL.parameters - 2 * table) * 4096
    assert seconds(Plan(checkpointing=True), matmul=1e12) == pytest.approx((plain + again) / 1e12, rel=1e-3)


def test_offload_pays_for_the_cpus_update_and_for_the_host_link():
    plan, shard = Plan(mesh=Mesh(data=8), zero=3, offload=Offload(optimizer="cpu")), MODEL.parameters / 8
    assert seconds(plan, host_update=1e9) == pytest.approx(shard / 1e9, rel=1e-3)
    # Three passes send fp32 gradients and two fetch them. Then the bf16 weights come back.
    step = dataclasses.replace(STEP, accumulate=3)
    assert seconds(plan, step, host_link=1e9) == pytest.approx((5 * 4 + 2) * shard / 1e9, rel=1e-3)
    assert seconds(dataclasses.replace(plan, offload=Offload()), host_update=1, host_link=1) < 1e-9


def test_a_ring_across_machines_uses_the_links_of_all_its_ranks_in_each():
    sent = (2 + 2 + 4) * MODEL.parameters  # two gathers in bf16 and a reduction in fp32
    sent -= 2 * 2 * 128256 * 4096  # the embedding and the head are gathered once
    assert seconds(Plan(mesh=Mesh(data=8), zero=3), across_nodes=1e9) < 1e-9
    assert seconds(Plan(mesh=Mesh(data=64), zero=3), across_nodes=1e9) == pytest.approx(sent * 63 / 64 / 8e9, rel=1e-3)
    one_link = seconds(Plan(mesh=Mesh(data=8, tensor=8), zero=3), across_nodes=1e9)
    assert one_link == pytest.approx(sent / 8 * 7 / 8 / 1e9, rel=1e-3)


def test_stage_3_hides_its_collectives_behind_compute_and_tensor_ranks_three_quarters():
    for mesh, hidden in ((Mesh(data=8), 1), (Mesh(data=1, tensor=8), 3 / 4)):
        plan = Plan(mesh=mesh, zero=3)
        compute, collectives = seconds(plan, matmul=1e12), seconds(plan, within_node=1e10)
        assert seconds(plan, matmul=1e12, within_node=1e10) == pytest.approx(compute + collectives * (1 - hidden))


@pytest.mark.parametrize(
    ("speeds", "message"),
    [
        ({"matmull": 1e12}, "Did you mean 'matmul'"),
        ({"matmul": 0}, "at least 1"),
        ({"disk": float("inf")}, "finite"),
        ({"memory": float("nan")}, "finite"),
        ({"overlap": 90}, "from 0.01 to 1"),
    ],
)
def test_an_impossible_speed_is_refused(speeds, message):
    with pytest.raises(EquishardError, match=message):
        Hardware(speeds=speeds)
