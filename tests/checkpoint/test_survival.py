"""A save outlives the process group, reports its failure, and needs only rank 0's disk. A step can be given up."""

import errno
import os
import signal
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import equishard as es
from equishard.backends import torch as backend
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.runtime.stopping import Stopper
from equishard.checkpoint import is_checkpoint, read_checkpoint
from equishard.checkpoint.signals import Interrupted, StopRequest
from tests.checkpoint.runs import Run, assert_same, layout
from tests.integrations.support import every_step_is_slow, hidden, model_of, signal_in_block
from tests.sampling import slow

NO_ROOM = OSError(errno.ENOSPC, "No space left")


def save_and_leave(path, fails):
    run, destroyed, fsync = Run(layout(data=2, zero=3)).train(1), threading.Event(), os.fsync

    def late_fsync(file):
        destroyed.wait()
        if fails and rank == 1:
            raise NO_ROOM
        fsync(file)

    rank = dist.get_rank()
    os.fsync = late_fsync
    run.save(Path(path), background=True)
    dist.destroy_process_group()
    destroyed.set()


@pytest.mark.slow
def test_a_background_save_outlives_the_process_group(launch, tmp_path):
    launch.succeed(save_and_leave, tmp_path, False)
    assert read_checkpoint(tmp_path).extra["step"] == 1


@pytest.mark.slow
def test_a_background_save_that_fails_unwaited_fails_the_program(launch, tmp_path):
    statuses, log = launch(save_and_leave, tmp_path, True)
    assert statuses == [1, 1] and log.count("equishard: The background save failed") == 2 and "No space left" in log
    assert not is_checkpoint(tmp_path)


def on_rank_zeros_disk(folder, background):
    plan, path = layout(data=3, zero=3), folder / f"disk/{dist.get_rank()}"
    run = Run(plan).train(2)
    with hidden(folder / "disk", (1, 2)):
        saving = run.save(path, background=background)
        assert (saving is not None) == background
        assert_same(Run(plan, seed=1).load(path).train(1).state(), run.train(1).state())
        backend.export(folder / "disk/export", run.model)
        full = mock.patch("os.fsync", side_effect=NO_ROOM if dist.get_rank() == 0 else None)
        with full, pytest.raises(es.EquishardError, match="No space left"):
            run.save(path)
        assert Run(plan, seed=1).load(path).step == 2
    return run.state()


@pytest.mark.parametrize("background", [True, slow(False)])
def test_ranks_need_not_see_the_folder(ranks, tmp_path, background):
    from safetensors.torch import load_file

    state = ranks.run(3, on_rank_zeros_disk, tmp_path, background)[0]
    assert sorted(os.listdir(tmp_path / "disk")) == ["0", "export"] and len(os.listdir(tmp_path / "disk/0")) == 4
    assert_same(load_file(tmp_path / "disk/export/model.safetensors"), state)


def give_up_and_repeat(plan, backward, path):
    """The step that was given up leaves nothing behind: it can be run again, and its start can be saved."""
    ids = torch.randint(3, 100, (2, 24), generator=torch.Generator().manual_seed(0))

    def train(interrupt):
        model = backend.shard(model_of(num_hidden_layers=3), plan)
        optimizer = backend.optimizer(model, torch.optim.AdamW, lr=0.01)
        stopper, step = Stopper(sharded(model).world, StopRequest()), 0
        stopper.watch(sharded(model))
        signal_in_block(model, lambda: interrupt and step == 2, backward, signal.SIGUSR1, ranks=(1,))
        given_up = []
        with stopper.request.listening(), every_step_is_slow():
            while step < 3:
                stopper.mark()
                try:
                    with stopper.step():
                        backend.forward_backward(model, {"input_ids": ids, "labels": ids})
                except Interrupted as interruption:
                    given_up.append((step, interruption.number))
                    stopper.rewind()
                    stopper.request.number = 0
                    backend.save(path, model, optimizer, background=True).wait()
                    continue
                optimizer.step()
                optimizer.zero_grad()
                step += 1
        assert given_up == [(2, signal.SIGUSR1)] * interrupt
        return backend.full_state_dict(model)

    torch.testing.assert_close(train(interrupt=True), train(interrupt=False), rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.simulated
@pytest.mark.parametrize("backward", [slow(False), slow(True)])
def test_a_step_is_given_up_on_gpus(gpu_ranks, tmp_path, backward):
    offload = es.Offload(optimizer="cpu", parameters="cpu")
    plan = es.Plan(mesh=es.Mesh(sequence=2), zero=3, fpdt=es.FPDT(chunk=8), offload=offload, kernels=False)
    gpu_ranks.run(2, give_up_and_repeat, plan, backward, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "plan",
    [
        es.Plan(mesh=es.Mesh(pipeline=2, data=2), zero=3),
        es.Plan(mesh=es.Mesh(tensor=2, data=2), zero=2, sequence_split=True),
    ],
)
def test_a_step_is_given_up_on_two_axes(ranks, tmp_path, plan, backward):
    ranks.run(4, give_up_and_repeat, plan, backward, tmp_path)
