"""What a rank does must not grow with the number of ranks, nor its control messages with the model's depth."""

import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from equishard import Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm.world import ProcessGroups, World
from equishard.backends.torch.hf import dealing
from equishard.backends.torch.runtime.state import sharded
from equishard.checkpoint.writer import make_manifest
from equishard.research.bench import many_ranks
from tests.sampling import slow
from tests.torch.support import assert_same, build, compare, make_batch, plain_gradients, plain_loss


def exchanges():
    group, rank = World(ProcessGroups(torch.device("cpu"), 60), Mesh()).all, dist.get_rank()
    values = ["same", "same", {"long": "é" * 5000}, None, "same"][: group.size]
    assert group.exchange(values[rank]) == values
    assert group.from_rank(2, values[rank]) == values[2]
    assert group.collect(values[rank]) == (values if rank == 0 else [])
    ranks = range(group.size)
    assert group.exchange_pairwise([[rank] * other for other in ranks]) == [[other] * rank for other in ranks]


@pytest.mark.parametrize("size", [3, slow(5)])
def test_exchanges_of_any_length_among_any_number_of_ranks(ranks, size):
    ranks.run(size, exchanges)


def groups_made():
    with mock.patch.object(dist, "new_group", wraps=dist.new_group) as new_group:
        world = World(ProcessGroups(torch.device("cpu"), 60), Mesh(pipeline=2, tensor=2))
    assert all(dist.get_rank() in call.args[0] for call in new_group.call_args_list) and new_group.call_count == 3
    assert world.pipeline.exchange(world.rank) == [world.rank % 2, world.rank % 2 + 2]
    dist.barrier(dist.new_group(list(range(4))))  # a script's own groups still work


def test_a_rank_makes_only_its_own_groups(ranks):
    ranks.run(4, groups_made)


def rounds_of_a_step(layers, plan):
    model = backend.shard(
        build(
            "mixtral",
            torch.float32,
            hidden_size=24,
            intermediate_size=32,
            num_hidden_layers=layers,
            output_router_logits=True,
        ),
        plan,
    )
    optimizer, control = backend.optimizer(model, torch.optim.SGD), sharded(model).world.control
    for _ in range(4):
        before = control.rounds
        backend.forward_backward(model, make_batch(4))
        optimizer.step()
        optimizer.zero_grad()
    return control.rounds - before


@pytest.mark.parametrize("checkpointing", [False, slow(True)])
def test_control_rounds_do_not_grow_with_depth_under_experts(ranks, checkpointing):
    plan = Plan(mesh=Mesh(expert=2), zero=3, checkpointing=checkpointing)
    assert ranks.run(2, rounds_of_a_step, 2, plan) == ranks.run(2, rounds_of_a_step, 5, plan)


def replicas_summed_in_backward():
    model = compare(build("qwen3"), Plan(mesh=Mesh(replica=2), zero=3), [make_batch(4, seed=s) for s in range(4)], 1e-5)
    backend.traffic(model).reset()
    backend.forward_backward(model, make_batch(4))
    assert backend.traffic(model).calls["all_reduce", "replica"] == len(sharded(model).engine.buckets), backend.traffic(
        model
    ).calls
    model.zero_grad()
    plain = build("qwen3")
    plain.load_state_dict(backend.full_state_dict(model))
    for seed in range(3):  # more backwards than the engine expects
        backend.forward_backward(model, make_batch(4, seed=seed))
        plain_loss(plain, make_batch(4, seed=seed)).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)


@pytest.mark.parametrize("size", [2, slow(4)])
def test_the_replicas_sum_follows_the_last_reduction(ranks, size):
    ranks.run(size, replicas_summed_in_backward)


def forwards_with_a_balancing_loss(plan):
    plain = build(
        "mixtral",
        torch.float32,
        hidden_size=24,
        intermediate_size=32,
        output_router_logits=True,
        router_aux_loss_coef=1.0,
    )
    model, batch = (
        backend.shard(build("mixtral", torch.float32, hidden_size=24, intermediate_size=32), plan),
        make_batch(6),
    )
    model.router_aux_loss_coef = 1.0
    expected = plain(**batch).loss
    expected.backward()
    routers = sharded(model).lm.routers
    with mock.patch.object(routers, "finish", wraps=routers.finish) as finish:
        torch.testing.assert_close(backend.forward_backward(model, batch | {"output_router_logits": True}), expected)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    return finish.call_count


@pytest.mark.parametrize(
    ("plan", "forwards"),
    [
        (Plan(zero=3, microbatches=3), 5),
        (Plan(mesh=Mesh(pipeline=2), microbatches=3, schedule="gpipe"), 3),
        (Plan(mesh=Mesh(pipeline=2), microbatches=3), 6),
    ],
)
def test_a_balancing_loss_rehearses_only_what_follows_the_first_backward(ranks, plan, forwards):
    assert ranks.run(2, forwards_with_a_balancing_loss, plan)[-1] == forwards


def real_tokens_on_this_rank(microbatches):
    plain, batch = build("qwen3"), make_batch(4, 20)
    batch["attention_mask"] = (torch.arange(20) < torch.tensor([[20], [19], [3], [4]])).long()
    batch["labels"][batch["attention_mask"] == 0] = -100
    model = backend.shard(build("qwen3"), Plan(zero=3, microbatches=microbatches))
    whole = sharded(model).lm.whole
    with mock.patch.object(whole, "arrange", wraps=whole.arrange) as arrange:
        backend.forward_backward(model, batch if microbatches == 1 else dealing.reordered(batch, [0, 2, 1, 3]))
    plain_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    return [int(call.args[0]["attention_mask"].sum()) for call in arrange.call_args_list]


@pytest.mark.parametrize(("microbatches", "expected"), [(1, [[23], [23]]), (2, [[20, 4], [19, 3]])])
def test_rows_are_dealt_by_their_cost(ranks, microbatches, expected):
    assert ranks.run(2, real_tokens_on_this_rank, microbatches) == expected


def test_documents_are_dealt_by_their_attention_too():
    positions = torch.cat([torch.arange(length) for length in (40, *[4] * 15)])[None]
    inputs = {"input_ids": positions, "position_ids": positions}
    assert dealing.document_runs(inputs, 2, even_at=1e9) == [range(48), range(48, 100)]
    assert dealing.document_runs(inputs, 2, even_at=40) == [range(40), range(40, 100)]


@pytest.mark.slow
def test_a_70b_models_manifest_on_4096_ranks():
    hidden, inner, keys = 8192, 28672, 1024
    block = {"q": (hidden, hidden), "k": (keys, hidden), "v": (keys, hidden), "o": (hidden, hidden)}
    block |= {"gate": (inner, hidden), "up": (inner, hidden), "down": (hidden, inner), "a": (hidden,), "b": (hidden,)}
    buckets = [
        {f"model.layers.{n}.self_attn.{key}_proj.weight": shape for key, shape in block.items()} for n in range(80)
    ]
    buckets += [{"norm": (hidden,)}, {"embedding": (128256, hidden)}, {"head": (128256, hidden)}]
    manifest = make_manifest([many_ranks.record_of(rank, 4096, buckets) for rank in range(4096)])
    size = len(json.dumps(manifest, separators=(",", ":")))
    print(f"{size / 2**20:.2f} MiB")
    assert len(manifest["tensors"]) == 3 * (80 * 9 + 3) and size < 32 * 2**20
