"""The cost of a pipeline, against arithmetic done by hand and against the same plan without one."""

import dataclasses
from collections import Counter

import pytest

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.cost import Architecture, Hardware, Workload, predict, rank_plans
from equishard.cost.inputs import SPEEDS
from equishard.cost.stages import Order
from equishard.papers.fpdt import MODELS
from equishard.papers.measure import llama
from equishard.pipeline import SCHEDULES, make_schedule, simulate
from equishard.research.measuring import measure_architecture
from tests.cost.cases import config_of
from tests.cost.counting import count, small
from tests.sampling import slow

GIB = 2**30
EIGHT_B = Architecture.from_config(MODELS["8B"] | {"dtype": "bfloat16"})
EVEN = Architecture.from_config(llama(1024, 8, vocab_size=8))  # its embedding and head are next to nothing
INSTANT = {name: 1 if speed.cuda <= 1 else 1e30 for name, speed in SPEEDS.items()}


def along(model, plan, workload, hardware=None):
    """The prediction for the first rank of each pipeline rank."""
    return [predict(model, plan, workload, hardware, rank) for rank in plan.mesh.group(0, ["pipeline"])]


def on_slow(plan, **slow):
    return Hardware(devices=plan.mesh.size(), speeds=INSTANT | slow)


def test_the_head_costs_the_last_stage_blocks():
    """A block has 218M weights, and the head 525M."""
    cost = predict(EIGHT_B, Plan(mesh=Mesh(pipeline=2)), Workload(seq_len=16))
    assert cost.stages == (range(17), range(17, 32))


def test_only_the_chosen_experts_count_in_the_cut():
    """A block has 14,000 weights for a token, of 149,000. The head has 48,000."""
    model = Architecture.from_config(config_of("mixtral", layers=9, vocabulary=2000, num_local_experts=64))
    assert [len(stage) for stage in predict(model, Plan(mesh=Mesh(pipeline=2)), Workload(seq_len=16)).stages] == [7, 2]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("family", ["llama", "gpt2", "opt"])
@pytest.mark.parametrize("tied", [False, True])
def test_each_weight_is_held_once_and_a_tied_one_twice(schedule, family, tied):
    config = config_of(family, 4, 2, 16, 128, 7, 128, tie_word_embeddings=tied)  # no buffer needs padding
    model, plan = Architecture.from_config(config), Plan(mesh=Mesh(pipeline=3), schedule=schedule)
    costs = along(model, plan, Workload(seq_len=16))
    assert sum(cost.state.parameters for cost in costs) == 4 * (model.parameters + tied * 128 * 64)
    block = sum(len(stage) for stage in costs[1].stages[1::3])
    one, two = (Architecture.from_config(config | {"num_hidden_layers": n, "n_layer": n}) for n in (1, 2))
    assert costs[1].state.parameters == 4 * block * (two.parameters - one.parameters)


@pytest.mark.parametrize(("zero", "shards"), [(0, 1), (1, 2), (3, 2)])
def test_the_two_ends_sum_their_shards_of_a_tied_gradient_once(zero, shards):
    model = Architecture.from_config(llama(64, 6, tie_word_embeddings=True))
    costs = along(model, Plan(mesh=Mesh(pipeline=3, data=2), zero=zero), Workload(seq_len=16))
    key, shard = ("all_reduce", "tied"), 4 * 256 * 64 // shards
    assert [(cost.traffic.calls[key], cost.traffic.bytes[key]) for cost in costs] == [(1, shard), (0, 0), (1, shard)]


@pytest.mark.parametrize(
    ("axes", "settings", "tokens", "sends"),
    [
        ({}, {}, 7 * 64, [1, 2, 1]),
        ({}, {"schedule": "interleaved"}, 7 * 64, [3, 4, 3]),
        ({"data": 2}, {}, 4 * 64, [1, 2, 1]),
        ({"tensor": 2}, {}, 7 * 64, [1, 2, 1]),
        ({"tensor": 2}, {"sequence_split": True}, 7 * 32, [1, 2, 1]),
        ({"sequence": 2}, {"fpdt": FPDT(chunk=32)}, 7 * 32, [1, 2, 1]),
    ],
)
def test_a_rank_sends_its_own_tokens_both_ways(axes, settings, tokens, sends):
    plan = Plan(mesh=Mesh(pipeline=3, **axes), precision="bf16", **settings)
    found = [cost.traffic for cost in along(EVEN, plan, Workload(seq_len=64, batch=7, accumulate=3))]
    assert [traffic.calls["send", "pipeline"] for traffic in found] == [3 * count for count in sends]
    assert [traffic.bytes["send", "pipeline"] for traffic in found] == [2 * 1024 * tokens * count for count in sends]


@pytest.mark.parametrize("settings", [{"zero": 1}, {"zero": 3, "sequence_split": True, "checkpointing": True}])
def test_the_stages_share_the_other_traffic_of_the_whole_model(settings):
    model, step = Architecture.from_config(llama(128, 5)), Workload(seq_len=64, batch=8, accumulate=4)
    mesh = Mesh(data=2, sequence=2, tensor=2)
    whole = predict(model, Plan(mesh=mesh, **settings), step).traffic.bytes
    costs = along(model, Plan(mesh=dataclasses.replace(mesh, pipeline=3), **settings), step)
    summed = sum((cost.traffic.bytes for cost in costs), Counter())
    del whole["all_reduce", "world"], summed["all_reduce", "world"], summed["send", "pipeline"]
    assert summed == whole


@pytest.mark.parametrize(
    ("seq_len", "batch", "microbatches", "expected"),
    [(16, 100, None, 8), (16, 5, None, 5), (8192, 100, None, 50), (16, 100, 1, 1), (16, None, None, 8)],
)
def test_the_default_number_of_micro_batches(seq_len, batch, microbatches, expected):
    plan = Plan(mesh=Mesh(pipeline=2), microbatches=microbatches)
    assert predict(EVEN, plan, Workload(seq_len=seq_len, batch=batch)).passes == expected


@pytest.mark.parametrize("settings", [{}, {"checkpointing": True}, {"fpdt": FPDT(chunk=512, offload=False)}])
def test_activations_grow_with_the_micro_batches_only_under_gpipe(settings):
    def costs(schedule, microbatches):
        plan = Plan(mesh=Mesh(pipeline=4), schedule=schedule, **settings)
        return along(EVEN, plan, Workload(seq_len=1024, accumulate=microbatches))

    assert [cost.held for cost in costs("1f1b", 8)] == [4, 3, 2, 1]
    assert [cost.held for cost in costs("interleaved", 8)] == [5.5, 4.5, 3.5, 2.5]
    assert [cost.held for cost in costs("gpipe", 1000)] == [1000] * 4
    assert [cost.peak for cost in costs("1f1b", 1000)] == [cost.peak for cost in costs("1f1b", 8)]
    _, three, two, _ = (cost.peak for cost in costs("1f1b", 8))
    sent = 0 if "fpdt" in settings else 4 * 1024 * 1024  # the peak is at the last forward, with every output still held
    assert costs("gpipe", 1000)[1].peak - costs("gpipe", 100)[1].peak == 900 * (three - two + sent) > 0


def test_a_waiting_micro_batch_holds_what_its_blocks_save():
    def activations(layers):
        model = Architecture.from_config(llama(1024, layers, vocab_size=8))
        return predict(model, Plan(), Workload(seq_len=4096, accumulate=8)).device["activations"]

    _, three, two, _ = along(EVEN, Plan(mesh=Mesh(pipeline=4)), Workload(seq_len=4096, accumulate=8))
    positions, ids = 2 * 4 * 4096 * 128, 16 * 4096
    assert three.peak - two.peak == activations(4) - activations(2) + positions + ids


def test_the_host_holds_the_chunks_of_every_waiting_micro_batch():
    plan = Plan(mesh=Mesh(pipeline=4), fpdt=FPDT(chunk=512, recompute=True))
    costs = along(EVEN, plan, Workload(seq_len=1024, accumulate=8))
    assert costs[1].host["chunks"] - costs[2].host["chunks"] == 3 * 4 * 1024 * 1024  # two blocks' inputs, and an output


def test_the_fullest_rank_is_shown_and_decides_the_fit():
    model = Architecture.from_config(llama(256, 2, vocab_size=50000))
    plan, step = Plan(mesh=Mesh(pipeline=2, data=2)), Workload(seq_len=1024)
    first, last = along(model, plan, step)
    shown = predict(model, plan, step, rank=None)
    assert (shown.pipeline_rank, shown.peak) == (1, last.peak) and last.peak > first.peak
    for room, fits in ((first.peak, False), (last.peak, True)):
        assert predict(model, plan, step, Hardware(devices=4, memory=int(room / 0.9) + 2), rank=0).fits == fits


@pytest.mark.parametrize(("schedule", "turns"), [("gpipe", 1), ("1f1b", 1), ("interleaved", 2)])
@pytest.mark.parametrize("microbatches", [8, 4000])
def test_even_stages_have_the_bubble_of_the_papers(schedule, turns, microbatches):
    plan, step = Plan(mesh=Mesh(pipeline=4), schedule=schedule), Workload(seq_len=512, accumulate=microbatches)
    cost = predict(EVEN, plan, step, on_slow(plan, matmul_fp32=1e12))
    alone = predict(EVEN, Plan(), step, on_slow(Plan(), matmul_fp32=1e12))
    assert cost.bubble == pytest.approx(3 / (turns * microbatches + 3), abs=1e-3)
    assert cost.seconds == pytest.approx(alone.seconds / 4 * (1 + 3 / (turns * microbatches)), rel=1e-3)


def test_the_longest_of_uneven_stages_sets_the_pace():
    """Stages of 3, 3 and 2 blocks are busy for 8 of 9 units of time."""
    plan = Plan(mesh=Mesh(pipeline=3))
    cost = predict(EVEN, plan, Workload(seq_len=512, accumulate=4000), on_slow(plan, matmul_fp32=1e12))
    assert cost.bubble == pytest.approx(1 / 9, abs=1e-3)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_long_schedule_is_within_a_percent_of_its_whole_simulation(schedule):
    forward = [3.0, 4.0, 3.0, 5.0, 4.0, 3.0, 4.0, 3.5][: 8 if schedule == "interleaved" else 4]
    backward, cut = [2 * time for time in forward], tuple(range(n, n + 1) for n in range(len(forward)))
    whole = simulate(make_schedule(schedule, 4, 203, len(cut)), forward, backward).length
    assert Order(schedule, 4, 203, cut).length(forward, backward) == pytest.approx(whole, rel=0.01)


def test_only_links_between_machines_are_slow():
    def seconds(mesh):
        plan = Plan(mesh=mesh)
        return predict(EIGHT_B, plan, Workload(seq_len=64), on_slow(plan, across_nodes=1e6)).time["collectives"]

    assert seconds(Mesh(pipeline=2, data=4)) < 1e-9
    assert seconds(Mesh(pipeline=2, data=8)) == pytest.approx(8 * 64 * 4096 * 2 / 1e6, rel=1e-3)


@pytest.mark.parametrize(("network", "pipelined"), [(40e9, False), (1e8, True)])
def test_the_search_takes_a_pipeline_only_on_a_slow_network(network, pipelined):
    hardware = Hardware(devices=4, node=1, memory=80 * GIB, speeds={"across_nodes": network})
    found = rank_plans(EIGHT_B, Workload(seq_len=8192, batch=16), hardware)
    assert (found[0].plan.mesh.pipeline > 1) == pipelined and any(cost.plan.mesh.pipeline > 1 for cost in found)
    for cost in found:
        again = predict(EIGHT_B, cost.plan, cost.workload, hardware, rank=None)
        assert again.fits and (again.peak, again.seconds, again.batch) == (cost.peak, cost.seconds, 16)


def test_more_stages_than_blocks_are_refused():
    with pytest.raises(EquishardError, match="pipeline=8 or less"):
        predict(EVEN, Plan(mesh=Mesh(pipeline=9)), Workload(seq_len=16))


@pytest.mark.parametrize("tied", [False, True])
def test_a_measured_model_is_divided_as_by_the_formulas(tied):
    config, plan = small("llama", tie_word_embeddings=tied), Plan(mesh=Mesh(pipeline=3, data=2), zero=1)
    step, hardware = Workload(seq_len=256), Hardware(devices=6, kind="cpu")
    models = measure_architecture(config, plan, device="cpu"), Architecture.from_config(config)
    for measured, expected in zip(*(along(model, plan, step, hardware) for model in models), strict=True):
        assert (measured.stages, measured.state) == (expected.stages, expected.state)
        assert measured.traffic.bytes == expected.traffic.bytes
        assert measured.added == pytest.approx(expected.added, rel=0.15)


@pytest.mark.slow
def test_a_model_with_a_vision_tower_gets_no_pipeline():
    model, step = measure_architecture(small("gemma3")), Workload(seq_len=64, batch=16)
    with pytest.raises(EquishardError, match="Use pipeline=1"):
        predict(model, Plan(mesh=Mesh(pipeline=2)), step)
    assert {cost.plan.mesh.pipeline for cost in rank_plans(model, step, Hardware(devices=2))} == {1}


@pytest.mark.parametrize(
    ("plan", "tied"),
    [
        (Plan(mesh=Mesh(pipeline=2, data=1), zero=1, precision="bf16"), True),
        slow(Plan(mesh=Mesh(pipeline=2, data=2), zero=1, schedule="gpipe"), True),
        slow(Plan(mesh=Mesh(pipeline=2, data=2), zero=3, schedule="interleaved", checkpointing=True), False),
        slow(Plan(mesh=Mesh(pipeline=2, data=1, tensor=2)), False),
        slow(Plan(mesh=Mesh(pipeline=2, data=1), fpdt=FPDT(chunk=64)), False),
    ],
)
def test_state_and_sends_are_exact_and_the_peak_is_within_15_percent(ranks, plan, tied):
    config, workload = small("llama", tie_word_embeddings=tied), Workload(seq_len=256, batch=8)
    costs = along(Architecture.from_config(config), plan, workload, Hardware(devices=plan.mesh.size(), kind="cpu"))
    counted = ranks.run(plan.mesh.size(), count, config, plan, workload)
    for cost, rank in zip(costs, plan.mesh.group(0, ["pipeline"]), strict=True):
        assert dataclasses.asdict(cost.state) == counted[rank].state
        for key in (("send", "pipeline"), ("all_reduce", "tied"), ("all_gather", "shard"), ("reduce_scatter", "shard")):
            assert cost.traffic.bytes[key] == counted[rank].sent[key], key
        assert cost.added == pytest.approx(counted[rank].peak, rel=0.15)
