"""`Plan.compile`."""

import dataclasses

import pytest
import torch

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.sampling import slow_except
from tests.torch.support import build, compare, make_batch

PLANS = {
    "zero3": Plan(zero=3),
    "checkpoints": Plan(zero=2, checkpointing=True),
    "tensor": Plan(mesh=Mesh(tensor=2)),
    "pipeline": Plan(mesh=Mesh(pipeline=2)),
    "sequence": Plan(mesh=Mesh(sequence=2), zero=3),
    "fpdt": Plan(zero=3, fpdt=FPDT(chunk=9)),
}


def compiled_graphs(plan):
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    compare(build("qwen3"), dataclasses.replace(plan, compile="aot_eager"), [make_batch(4)] * 2, 1e-5)
    torch.compiler.reset()
    return graphs["unique_graphs"] - before


@pytest.mark.parametrize("plan", slow_except(PLANS, "zero3"))
def test_compiled_blocks_give_the_plain_result(ranks, plan):
    assert all(count or plan == "fpdt" for count in ranks.run(2, compiled_graphs, PLANS[plan]))


def test_an_unknown_backend_is_named():
    with pytest.raises(EquishardError, match="inducter"):
        backend.shard(build("qwen3"), Plan(compile="inducter"))
