"""Collectives that run beside compute: the plain model's results, without a race, and the time that they hide."""

import copy
import dataclasses
import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from equishard import FPDT, Mesh, Plan, rates
from equishard.backends import torch as backend
from equishard.backends.torch.comm.launch import start
from equishard.backends.torch.runtime.state import sharded
from equishard.cost import Architecture, Workload, predict
from equishard.research.bench import scaling
from tests.sampling import slow, slow_except
from tests.torch.support import assert_same, build, make_batch, plain_gradients, plain_loss, with_lora
from tests.torch.test_gpu import on_a_gpu

EVEN = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 8, "head_dim": 8}


def _keeping_products(model):
    context = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": context})
    return model


def _experts(family, **changes):
    model = build(family, torch.float32, **EVEN, **changes)
    model.set_experts_implementation("grouped_mm")
    return model


def _dense(family="qwen3", **changes):
    return build(family, torch.float32, **EVEN | changes)


TENSOR, SEQUENCE, EXPERT = Mesh(tensor=2), Mesh(sequence=2), Mesh(expert=2)
CASES = {  # the model, the plan, and the collective that goes in slices
    "tensor": (lambda: _dense("llama"), Plan(mesh=TENSOR), "tensor"),
    "tensor, norms after layers": (lambda: _dense("gemma3_text"), Plan(mesh=TENSOR), "tensor"),
    "tensor, checkpoints": (_dense, Plan(mesh=TENSOR, checkpointing=True), "tensor"),
    "tensor, kept products": (lambda: _keeping_products(_dense()), Plan(mesh=TENSOR), "tensor"),
    "tensor, LoRA": (lambda: with_lora(_dense()), Plan(mesh=TENSOR), "tensor"),
    "tensor, FPDT": (_dense, Plan(mesh=TENSOR, fpdt=FPDT(chunk=9, device_budget=0)), "tensor"),
    "sequence": (_dense, Plan(mesh=SEQUENCE, zero=3), "sequence"),
    "sequence, many KV heads": (lambda: _dense(num_key_value_heads=8), Plan(mesh=SEQUENCE), "sequence"),
    "sequence, one KV head": (lambda: _dense(num_key_value_heads=1), Plan(mesh=SEQUENCE), "sequence"),
    "sequence, sinks": (lambda: _experts("gpt_oss", num_local_experts=4), Plan(mesh=SEQUENCE), "sequence"),
    "experts": (lambda: _experts("mixtral"), Plan(mesh=EXPERT, zero=3), "expert"),
    "experts, biases": (
        lambda: _experts("gpt_oss", num_local_experts=4),
        Plan(mesh=EXPERT, checkpointing=True),
        "expert",
    ),
}


def in_slices(name):
    start()
    make, plan, group = CASES[name]
    plain, batch, calls = make(), make_batch(3, 17), []
    plain_loss(plain, batch).backward()
    for least in (2**40, 1):
        with mock.patch.object(rates, "OVERLAP_BYTES", least):
            model = backend.shard(make(), plan)
            model(**backend.local_batch(model, batch)).loss.backward()
            calls.append(sum(count for (_, where), count in backend.traffic(model).calls.items() if where == group))
            assert_same(backend.full_gradients(model), plain_gradients(plain), 2e-5)
    assert calls[1] > calls[0] or "kept products" in name  # a checkpoint inside the block rules slices out


@on_a_gpu
@pytest.mark.parametrize("name", slow_except(list(CASES), "tensor", "sequence", "experts"))
def test_slices_give_the_plain_gradients(gpu_ranks, name):
    gpu_ranks.run(2, in_slices, name)


def counted_and_predicted(name):
    start()
    plan = CASES[name][1]
    plain = _experts("mixtral", num_local_experts=4) if name == "experts" else _dense()
    with mock.patch.object(rates, "OVERLAP_BYTES", 1):
        model = backend.shard(copy.deepcopy(plain), plan)
        batch = make_batch(2, 18)
        model(**backend.local_batch(model, batch)).loss.backward()
        backend.optimizer(model, torch.optim.SGD).step()
        plan = dataclasses.replace(plan, mesh=plan.mesh.resolve(2))
        cost = predict(Architecture.from_config(plain.config.to_dict()), plan, Workload(seq_len=18, batch=2))
        key = ("all_reduce" if CASES[name][2] == "tensor" else "all_to_all"), CASES[name][2]
        assert cost.traffic.calls[key] == backend.traffic(model).calls[key]
        assert name == "experts" or cost.traffic.bytes[key] == backend.traffic(model).bytes[key]


@on_a_gpu
@pytest.mark.parametrize("name", [slow(name) for name in ("tensor", "tensor, checkpoints", "sequence", "experts")])
def test_the_cost_model_counts_the_slices(gpu_ranks, name):
    gpu_ranks.run(2, counted_and_predicted, name)


def updates_in_flight(plan):
    """Between steps, a script reads a weight through each kind of handle, while its gather may be under way."""
    start()
    model = backend.shard(_dense(), plan)
    optimizer = backend.optimizer(model, torch.optim.AdamW, lr=0.05)
    first, second = (block.mlp.up_proj.weight for block in model.model.layers)
    held, deferred = None, []
    for seed in range(3):
        backend.forward_backward(model, make_batch(seed=seed))
        optimizer.step()
        optimizer.zero_grad()
        deferred.append([bucket.published is not None for bucket in sharded(model).engine.buckets])
        seen = [(second.data * 1).cpu(), *([] if held is None else [held.cpu()])]
        whole = backend.full_state_dict(model)
        expected = [whole[f"model.layers.{layer}.mlp.up_proj.weight"].bfloat16() for layer in (1, 0)]
        assert all(map(torch.equal, seen, expected))
        held = first.detach()
    assert all(deferred[0]) and sum(deferred[-1]) == len(deferred[-1]) - 1, deferred


@on_a_gpu
def test_a_read_waits_for_the_gather_after_an_update(gpu_ranks):
    gpu_ranks.run(2, updates_in_flight, Plan(zero=1, precision="bf16"))


MOST_EXPOSED = {
    "ZeRO-3, 8": 0.02,
    "MiCS, 8 × 8": 0.03,
    "Tensor, 8": 0.12,
    "Ulysses, 8": 0.02,
    "Ulysses and FPDT, 8": 0.02,
    "Experts, 8": 0.08,
    "ZeRO-2, 8": 0.02,
}


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", MOST_EXPOSED)
def test_the_modelled_share_of_a_step_that_waits(name):
    case = scaling.CASES[name]
    report = scaling.model_step(case)
    assert sum(report.exposed.values()) <= MOST_EXPOSED[name] * report.seconds
    assert scaling.planned_seconds(case) == pytest.approx(report.seconds, rel=0.15)
