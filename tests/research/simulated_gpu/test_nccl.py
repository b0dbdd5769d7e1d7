"""NCCL's rules: the backend keeps each, and the simulator finds the fault if its remedy is taken out."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from equishard import EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.pipeline import messages, run
from equishard.backends.torch.utils import torch_compat
from equishard.pipeline import SCHEDULES, Action, Transfer, make_schedule, with_transfers
from equishard.research.ranks import RankFailure
from equishard.research.simulated_gpu import current
from tests.sampling import slow
from tests.torch.support import Net, assert_same, net, net_batches, plain_gradients

IMPATIENT = 3.0  # seconds; only for runs in which a peer never comes


@pytest.fixture
def gpus(simulated):
    """The ranks are discarded afterwards, since these tests leave their groups broken."""
    yield simulated()
    simulated().close(2, 3, 4)


def crossing_sends(waits_between):
    current().patience = IMPATIENT if waits_between else current().patience
    rank, groups = dist.get_rank(), [dist.new_group([0, 1]) for _ in range(2)]
    received = torch.zeros(4, device="cuda")
    works = [dist.isend(torch.full((4,), rank + 1.0, device="cuda"), 1 - rank, groups[rank])]
    if waits_between:
        torch.cuda.synchronize()
    works.append(dist.irecv(received, 1 - rank, groups[1 - rank]))
    for work in works:
        work.wait()
    return received[0].item()


def test_a_wait_for_the_device_waits_for_a_send_whose_receive_is_not_posted(gpus):
    assert gpus.run(2, crossing_sends, False) == [2, 1]
    with pytest.raises(RankFailure, match="deadlock: no rank launches the counterpart of NCCL's isend"):
        gpus.run(2, crossing_sends, True)


def at_first_need(schedule, ranks, microbatches, stages):
    """Each receive just before the pass that needs it."""

    def around(action):
        direction = 1 if action.kind == "forward" else -1
        yield from [Transfer("receive", action)] * (0 <= action.stage - direction < stages)
        yield action
        following = action._replace(stage=action.stage + direction)
        yield from [Transfer("send", following)] * (0 <= following.stage < stages)

    schedules = make_schedule(schedule, ranks, microbatches, stages)
    return [[step for action in actions for step in around(action)] for actions in schedules]


def pipeline_step(schedule, wait_in, late_receives=False):
    """The device-wide wait is in each pass, as a kernel's first launch has one, or in an allocator's retry."""
    plain, (batch,) = net(Net, 7, 4), net_batches(8, 1)
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(pipeline=2), schedule=schedule, kernels=False))
    owner, name = (run.Run, "_pass") if wait_in == "pass" else (messages, "allocate")
    original = getattr(owner, name)
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(owner, name, lambda *args: torch.cuda.synchronize() or original(*args)))
        if late_receives:
            current().patience = IMPATIENT
            patches.enter_context(mock.patch.object(run, "_steps", at_first_need))
        backend.forward_backward(model, batch, lambda output, _: output.square().mean())
    plain(**batch).square().mean().backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


@pytest.mark.parametrize(("schedule", "wait_in"), [("interleaved", "pass"), slow("1f1b", "allocation")])
def test_a_pipeline_survives_device_wide_waits_because_it_receives_early(gpus, schedule, wait_in):
    gpus.run(2, pipeline_step, schedule, wait_in)
    with pytest.raises((RankFailure, EquishardError), match="deadlock"):
        gpus.run(2, pipeline_step, schedule, wait_in, late_receives=True)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_ends_even_if_each_transfer_blocks_both_its_ends(schedule):
    """So neighbours also launch on their two communicators in one order."""
    for ranks in (2, 3, 4, 8):
        for microbatches in range(1, 4 * ranks + 1):
            stages = ranks * (2 if schedule == "interleaved" else 1)
            actions = make_schedule(schedule, ranks, microbatches, stages)
            steps = with_transfers(actions, stages)
            assert [[step for step in own if isinstance(step, Action)] for own in steps] == actions
            for own in steps:
                assert all(own.index(s) < own.index(s.action) for s in own if getattr(s, "end", "") == "receive")
            waiting = [[step.action for step in own if isinstance(step, Transfer)][::-1] for own in steps]
            while any(waiting):
                pairs = [(a, b) for a, b in itertools.combinations(filter(None, waiting), 2) if a[-1] == b[-1]]
                assert pairs, (ranks, microbatches)
                for ends in pairs:
                    ends[0].pop(), ends[1].pop()


def bound_device(folder, split_from_default):
    rank = dist.get_rank()
    dist.destroy_process_group()
    store = dist.FileStore(str(folder / f"store-{split_from_default}"), 3)
    dist.init_process_group("nccl", store=store, rank=rank, world_size=3, device_id=torch.device("cuda", 0))
    plain, (batch,) = net(), net_batches(3, 1)
    with contextlib.ExitStack() as patches:
        if split_from_default:
            current().patience = IMPATIENT
            patches.enter_context(
                mock.patch.object(torch_compat, "groups_made_apart", lambda **_: contextlib.nullcontext())
            )
        model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(pipeline=3), kernels=False))
    assert dist.group.WORLD.bound_device_id == torch.device("cuda", 0)
    torch.testing.assert_close(model(batch["x"].cuda()).cpu(), plain(**batch))


@pytest.mark.slow
def test_three_stages_start_under_a_default_group_with_a_bound_device(gpus, tmp_path):
    gpus.run(3, bound_device, tmp_path, False)
    with pytest.raises((RankFailure, EquishardError), match="ncclCommSplit"):
        gpus.run(3, bound_device, tmp_path, True)


def one_tensor_rank_raises(mesh, raising):
    """Those in `raising` fail before a block's all-reduce. Returns the errors of that call and of the next."""
    plan = Plan(mesh=mesh, tensor_rules={"blocks.*.0": "column", "blocks.*.2": "row"}, kernels=False, microbatches=1)
    model, (batch,) = backend.shard(net(Net, 7, 2), plan), net_batches(2, 1)
    model(x := batch["x"].cuda())

    def fail(*_):
        if dist.get_rank() in raising:
            raise MemoryError("planted")

    def attempt():
        try:
            with torch.no_grad():
                model(x)
        except (EquishardError, MemoryError) as error:
            return str(error)

    current().patience = IMPATIENT if len(raising) == 1 else current().patience
    with model.blocks[1][1].register_forward_hook(fail):
        first = attempt()
    second = attempt()
    current().take_report()
    return first, second


@pytest.mark.slow
def test_a_stage_recovers_from_an_error_only_if_its_ranks_launched_the_same_collectives(gpus):
    mesh = Mesh(pipeline=2, tensor=2)
    for first, second in gpus.run(4, one_tensor_rank_raises, mesh, (2, 3)):
        assert "planted" in first and second is None
    for first, second in gpus.run(4, one_tensor_rank_raises, mesh, (2,)):
        assert "planted" in first and "different numbers of collectives" in first and second == first


def test_tensor_ranks_do_not_go_on_after_one_has_caught_an_error(gpus):
    errors = gpus.run(2, one_tensor_rank_raises, Mesh(tensor=2), (0,))
    assert [first for first, _ in errors] == ["planted", None]
    assert all("different numbers of collectives" in second for _, second in errors)
