"""Every tier of memory on a GPU: the plain model's results without a race, and the modelled times."""

import dataclasses

import pytest
import torch

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import start
from equishard.research.bench import long_context, scaling
from tests.sampling import slow_except
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss
from tests.torch.test_gpu import on_a_gpu

CASES = {  # the ranks, the plan, and what `describe` then says
    "free memory": (1, Plan(zero=3, fpdt=FPDT(chunk=6)), "2 keep everything"),
    "free memory, sharded": (2, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=6)), "2 keep everything"),
    "disk": (1, Plan(fpdt=FPDT(chunk=6, device_budget=0, host_budget=0, recompute=False)), "kept on disk"),
    "host and disk": (1, Plan(fpdt=FPDT(chunk=6, device_budget=0, host_budget=9000, recompute=False)), "then on disk"),
    "checkpoints": (2, Plan(mesh=Mesh(tensor=2), checkpointing="auto"), "2 keep everything"),
    "relay": (2, Plan(mesh=Mesh(pipeline=2), fpdt=FPDT(chunk=6, device_budget=0), microbatches=1), "on the host"),
}


def two_steps(name):
    start()
    _, plan, said = CASES[name]
    plain, model = build("qwen3", torch.float32), backend.shard(build("qwen3", torch.float32), plan)
    for tokens in (17, 23):
        plain_loss(plain, make_batch(2, tokens)).backward()
        backend.forward_backward(model, make_batch(2, tokens))
    assert_same(backend.full_gradients(model), plain_gradients(plain), 2e-5)
    assert said in backend.describe(model), backend.describe(model)


@on_a_gpu
@pytest.mark.parametrize("name", slow_except(list(CASES), "free memory", "host and disk"))
def test_the_plain_gradients(gpu_ranks, name):
    gpu_ranks.run(CASES[name][0], two_steps, name)


@pytest.mark.slow
def test_modelled_a_disk_costs_a_long_row_little():
    """Three of Llama-3-8B's blocks at 512K tokens. The host holds a third of their chunks."""
    fpdt = FPDT(chunk=2**15, device_budget=0, recompute=False)
    case = scaling.Case(
        scaling.LLAMA_8B | {"vocab_size": 1024}, Plan(mesh=Mesh(data=1), precision="bf16", fpdt=fpdt), 2**19
    )
    tight = case._replace(plan=dataclasses.replace(case.plan, fpdt=dataclasses.replace(fpdt, host_budget=14 * 2**30)))
    roomy, on_disk = (scaling.model_step(one.with_layers(3), "h100", warm_steps=1) for one in (case, tight))
    assert on_disk.busy["disk"] > 0.1 * roomy.seconds and on_disk.seconds <= 1.1 * roomy.seconds
    assert on_disk.peak_pinned_bytes <= 18 * 2**30 < roomy.peak_pinned_bytes


@pytest.mark.slow
def test_modelled_four_stages_share_one_row():
    assert long_context.idle_share(layers=12) <= 0.3
