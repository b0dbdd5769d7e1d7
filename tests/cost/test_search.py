import dataclasses
from unittest import mock

import pytest

from equishard import FPDT, EquishardError, Mesh, Offload, Plan
from equishard.cost import Architecture, Hardware, Workload, frugal_plans, longest_context, predict, rank_plans
from equishard.papers.fpdt import MODELS
from equishard.papers.measure import llama, measure

GIB = 2**30
BF16 = Plan(precision="bf16")
EIGHT_B = Architecture.from_config(MODELS["8B"])
NODE = Hardware(devices=8, memory=80 * GIB, host_memory=128 * GIB)


def test_ranked_plans_fit_and_keep_the_precision_and_the_batch():
    base = Plan(precision="bf16", reduce_dtype="bf16", zero=3, fpdt=FPDT(chunk=7))
    found = rank_plans(EIGHT_B, Workload(seq_len=8192, batch=64), NODE, base)
    assert [cost.effort for cost in found] == sorted(cost.effort for cost in found)
    assert len(found) > 5 and found[0].plan.fpdt is None and not found[0].plan.offload.optimizer
    for cost in found:
        assert (cost.plan.precision, cost.plan.reduce_dtype, cost.batch) == ("bf16", "bf16", 64)
        assert predict(EIGHT_B, cost.plan, cost.workload, NODE).peak <= 0.9 * 80 * GIB


def test_less_room_brings_offload_then_fpdt_then_nothing():
    one = Hardware(memory=80 * GIB, host_memory=1024 * GIB)
    assert all(cost.plan.offload.optimizer for cost in rank_plans(EIGHT_B, Workload(seq_len=4096), one, BF16))
    assert rank_plans(EIGHT_B, Workload(seq_len=2**20), one, BF16)[0].plan.fpdt.offload
    assert not rank_plans(EIGHT_B, Workload(seq_len=4096), dataclasses.replace(one, host_memory=8 * GIB), BF16)


def test_the_longest_context_fits_and_one_percent_more_does_not():
    plans = list(frugal_plans(EIGHT_B, NODE, BF16))
    best = longest_context(EIGHT_B, plans, Workload(seq_len=1), NODE)
    assert best.fits and best.recompute
    longer = Workload(seq_len=int(1.01 * best.workload.seq_len))
    assert not predict(EIGHT_B, best.plan, longer, NODE).fits
    longer = Workload(seq_len=int(1.01 * best.workload.seq_len / 0.9))  # a slower plan may reach a tenth further
    assert not any(predict(EIGHT_B, plan, longer, NODE).fits for plan in plans)
    assert rank_plans(EIGHT_B, best.workload, NODE, BF16) and not rank_plans(EIGHT_B, longer, NODE, BF16)
    assert longest_context(EIGHT_B, [BF16], Workload(seq_len=1), NODE) is None


@pytest.mark.slow
def test_the_best_plan_for_a_tight_budget_really_stays_within_it(ranks):
    config, step = llama(32, 3, 4), Workload(seq_len=1024, batch=2)
    model = Architecture.from_config(config)
    plain = predict(model, Plan(), step, Hardware(devices=2, kind="cpu"))
    best = rank_plans(model, step, Hardware(devices=2, memory=plain.peak // 3, kind="cpu"))[0]
    for counted in ranks.run(2, measure, config, best.plan, best.workload, steps=2, track=True):
        resting = sum(counted.state[kind] for kind in ("parameters", "master", "optimizer"))
        assert resting + counted.peak + counted.host_peak <= plain.peak // 3


def measure_on_a_host_of(size, *args):
    from equishard.backends.torch.sequence import host_memory
    from equishard.backends.torch.sequence.disk import Disk

    with mock.patch.object(host_memory, "available", lambda: size), mock.patch.object(Disk, "free_bytes", lambda _: 0):
        return measure(*args)


def test_the_backend_starts_the_longest_context_that_the_host_allows(ranks):
    config, plan = llama(32, 4, 4), Plan(fpdt=FPDT(chunk=64))
    hardware = Hardware(host_memory=2**19, kind="cpu")
    best = longest_context(Architecture.from_config(config), [plan], Workload(seq_len=1), hardware)
    assert best.recompute and ranks.run(1, measure_on_a_host_of, 2**19, config, plan, best.workload)[0].losses
    with pytest.raises(EquishardError, match="in host memory"):
        ranks.run(1, measure_on_a_host_of, 2**19, config, plan, Workload(seq_len=best.workload.seq_len + 65))


def test_offload_moves_state_without_changing_it():
    plan = Plan(mesh=Mesh(data=8), zero=3, precision="bf16")
    away = dataclasses.replace(plan, offload=Offload(optimizer="cpu", parameters="disk"))
    here, there = (predict(EIGHT_B, p, Workload(seq_len=16)) for p in (plan, away))
    assert there.host | there.disk == {k: v for k, v in vars(here.state).items() if k != "offloaded"}
    assert list(there.disk) == ["parameters"] and not here.host


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (Plan(mesh=Mesh(tensor=64)), "at most 32 tensor ranks"),
        (Plan(tensor_rules={"up_proj": "replicate"}), "built-in tensor rules"),
        (Plan(mesh=Mesh(data=12), zero=3, hierarchical_gather=True), "evenly on nodes"),
    ],
)
def test_what_cannot_be_predicted_is_refused(plan, message):
    with pytest.raises(EquishardError, match=message):
        assert predict(EIGHT_B, plan, Workload(seq_len=16)).traffic
