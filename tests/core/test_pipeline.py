import itertools

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from equishard import EquishardError, Mesh, Plan
from equishard.pipeline import SCHEDULES, Action, count_stages, cut_stages, make_schedule, simulate

seeded = settings(max_examples=60, derandomize=True, deadline=None)
sizes = st.integers(1, 64), st.integers(1, 256)
times = st.integers(1, 5), st.integers(1, 9)


def timeline(schedule, ranks, microbatches, turns, forward, backward):
    stages = ranks * turns
    actions = make_schedule(schedule, ranks, microbatches, stages)
    return simulate(actions, [forward / turns] * stages, [backward / turns] * stages)


@seeded
@given(st.sampled_from(["gpipe", "1f1b"]), *sizes, *times)
@example("1f1b", 64, 256, 1, 2)
@example("gpipe", 64, 256, 1, 2)
@example("1f1b", 64, 1, 1, 2)
def test_idle_time_and_held_microbatches_follow_the_formulas(schedule, ranks, microbatches, forward, backward):
    run = timeline(schedule, ranks, microbatches, 1, forward, backward)
    assert run.bubble == pytest.approx((ranks - 1) / (microbatches + ranks - 1))
    for rank in range(ranks):
        assert run.idle(rank) == pytest.approx((ranks - 1) * (forward + backward))
        assert run.held(rank) == (microbatches if schedule == "gpipe" else min(ranks - rank, microbatches))


@seeded
@given(*sizes, st.integers(2, 4), *times)
@example(64, 256, 2, 1, 2)
@example(64, 255, 2, 1, 2)
def test_interleaving_divides_the_idle_time(ranks, microbatches, turns, forward, backward):
    run = timeline("interleaved", ranks, microbatches, turns, forward, backward)
    # With fewer micro-batches than ranks, a rank also waits for the first one to come round again.
    rounds = ranks - 1 + (turns - 1) * max(ranks - microbatches, 0)
    assert run.idle(0) == pytest.approx(rounds * (forward + backward) / turns)


@seeded
@given(st.sampled_from(SCHEDULES), *sizes, st.integers(1, 3))
def test_each_pass_runs_once_and_in_the_order_in_which_it_is_sent(schedule, ranks, microbatches, turns):
    stages = ranks * turns
    actions = make_schedule(schedule, ranks, microbatches, stages)
    every = itertools.product(("backward", "forward"), range(microbatches), range(stages))
    assert sorted(itertools.chain(*actions)) == list(every)
    for rank, own in enumerate(actions):
        assert {action.stage % ranks for action in own} == {rank}
        for kind, step, first in (("forward", 1, 0), ("backward", -1, stages - 1)):
            sent = [(a.microbatch, a.stage + step) for a in own if a.kind == kind and 0 <= a.stage + step < stages]
            other = actions[(rank + step) % ranks]
            assert sent == [(a.microbatch, a.stage) for a in other if a.kind == kind and a.stage != first]


def test_a_deadlock_is_found():
    actions = make_schedule("1f1b", 2, 2)
    actions[0].insert(0, actions[0].pop(actions[0].index(Action("backward", 0, 0))))
    with pytest.raises(EquishardError, match="deadlocks"):
        simulate(actions, [1, 1], [2, 2])


def test_a_schedule_is_drawn():
    assert timeline("1f1b", 2, 3, 1, 1, 2).draw().splitlines() == ["rank 0  01..aa2bb.cc", "rank 1  .0aa1bb2cc.."]


@seeded
@given(st.lists(st.integers(1, 9), min_size=1, max_size=9), st.integers(0, 20), st.integers(0, 20), st.data())
def test_no_other_cut_has_a_cheaper_slowest_stage(costs, before, after, data):
    stages = data.draw(st.integers(1, len(costs)))

    def slowest(edges):
        parts = itertools.pairwise(edges)
        return max(sum(costs[a:b]) + before * (a == 0) + after * (b == len(costs)) for a, b in parts)

    cut = cut_stages(costs, stages, before, after)
    assert len(cut) == stages and all(cut) and list(itertools.chain(*cut)) == list(range(len(costs)))
    others = itertools.combinations(range(1, len(costs)), stages - 1)
    assert slowest([0, *(run.stop for run in cut)]) == min(slowest([0, *edges, len(costs)]) for edges in others)


def test_more_stages_than_blocks_are_refused():
    assert [count_stages("interleaved", 2, blocks) for blocks in (2, 3, 4)] == [2, 2, 4]
    with pytest.raises(EquishardError, match=r"Mesh.pipeline = 4 .* has 3. Use pipeline=3"):
        count_stages("1f1b", 4, 3)


def test_the_pipeline_axis_varies_slowest_within_a_replica():
    mesh = Mesh(replica=2, pipeline=2).resolve(8)
    assert mesh.data == 2 and mesh.groups(["pipeline"]) == [[0, 2], [1, 3], [4, 6], [5, 7]]
    with pytest.raises(EquishardError, match=r"Plan\.schedule"):
        Plan(schedule="zero-bubble")
