import subprocess
import sys
from pathlib import Path

import pytest

from equishard import Mesh, Plan
from equishard.backends import torch as backend
from equishard.research.allocations import Allocations
from tests.torch.support import build, make_batch


def peak(schedule, microbatches):
    """Of one step's activations and gradients, with one row in each micro-batch."""
    plan = Plan(mesh=Mesh(pipeline=3), schedule=schedule, microbatches=microbatches)
    model, batch = backend.shard(build("llama", num_hidden_layers=6), plan), make_batch(microbatches, 64)
    with Allocations(model) as seen:
        backend.forward_backward(model, batch)
    return seen.peak


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_activation_memory_does_not_grow_with_the_microbatches(ranks, schedule):
    for few, many in zip(*(ranks.run(3, peak, schedule, count) for count in (9, 27)), strict=True):
        assert many <= 1.01 * few


def test_it_does_grow_under_gpipe(ranks):
    for few, many in zip(*(ranks.run(3, peak, "gpipe", count) for count in (4, 12)), strict=True):
        assert many > 2 * few


SCRIPT = """
import sys, torch.distributed as dist
from equishard import Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.pipeline.test_own_models import Failing, mean_square, net, net_batches
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=4)
model = backend.shard(net(Failing, 7, 4), Plan(mesh=Mesh(pipeline=int(sys.argv[3])), timeout=120))
backend.forward_backward(model, net_batches()[0], mean_square)
model.fails = "exit", 2, 2
backend.forward_backward(model, net_batches()[0], mean_square)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("stages", "stage"), [(4, 2), (2, 1)])
def test_a_stage_that_dies_ends_all_ranks_with_its_name(tmp_path, stages, stage):
    root = Path(__file__).parents[3]
    commands = [[sys.executable, "-c", SCRIPT, tmp_path / "store", str(rank), str(stages)] for rank in range(4)]
    ranks = [subprocess.Popen(command, cwd=root, stderr=subprocess.PIPE, encoding="utf-8") for command in commands]
    try:
        errors = [rank.communicate(timeout=110)[1] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for index in (0, 1, 3):
        assert ranks[index].returncode == 1
        assert f"Stage {stage} of the pipeline" in errors[index].splitlines()[-1], errors[index]
