"""Ranks that take different paths finish with the right answer, or with an error; they never hang."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from equishard import EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.research.ranks import Ranks
from tests.torch.support import Net, assert_same, build, compare_net, make_batch, net, net_batches


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(5, 5) for _ in range(4))

    def forward(self, x, route):
        rows = []
        for row, path in zip(x, route.tolist(), strict=True):
            for expert in path:
                row = row if expert < 0 else self.experts[expert](row).tanh()
            rows.append(row)
        return torch.stack(rows)


def routed(plan):
    routes = [
        [[0, -1], [1, -1], [1, -1], [0, -1]],
        [[2, 0], [0, 2], [1, -1], [2, 2]],
        [[1, -1]] * 4,
        [[0, 1], [3, -1]] * 2,
    ]
    batches = [b | {"route": torch.tensor(r)} for b, r in zip(net_batches(4, 4), routes, strict=True)]
    compare_net(net(Routed), plan, batches, cls=torch.optim.AdamW)


@pytest.mark.parametrize("zero", [0, 1, 2, 3])
@pytest.mark.parametrize("replica", [1, 2])
@pytest.mark.sample(4)
def test_each_rank_routes_to_its_own_experts(ranks, zero, replica):
    ranks.run(4, routed, Plan(mesh=Mesh(replica=replica), zero=zero))


def uneven_generation():
    plain = build("llama").eval()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))
    options = {"max_new_tokens": (2, 5)[dist.get_rank()], "do_sample": False, "eos_token_id": None}
    prompt = torch.tensor([[5, 6, 7 + dist.get_rank()]])
    assert torch.equal(model.generate(prompt, **options), plain.generate(prompt, **options))
    dist.barrier()


def test_generate_stops_at_different_lengths(ranks):
    ranks.run(2, uneven_generation)


def uneven_tiles():
    def loss(model, batch):
        hidden, total = backend.local(model.transformer(batch["input_ids"]).last_hidden_state), 0
        for tile in hidden.chunk(2 + 3 * dist.get_rank(), 1):
            total = total + model.lm_head(tile).logsumexp(-1).sum() + F.linear(tile, model.lm_head.weight).sin().sum()
        return total / len(hidden)

    compare_net(build("gpt2"), Plan(zero=3), [make_batch()], loss)


def test_different_numbers_of_loss_tiles_and_the_head_used_outside(ranks):
    ranks.run(2, uneven_tiles)


def message_of(action, *args):
    with pytest.raises(EquishardError) as caught:
        action(*args)
    return str(caught.value)


def one_rank_goes_elsewhere():
    model = backend.shard(build("gpt2"), Plan(zero=3))
    if dist.get_rank() == 0:
        return message_of(backend.full_state_dict, model)
    return message_of(lambda: model(**make_batch()))


def test_ranks_in_different_calls(ranks):
    for message in ranks.run(3, one_rank_goes_elsewhere):
        assert "rank 0 reached full_state_dict()" in message and "ranks 1, 2 reached the loss" in message


def one_rank_runs_out():
    model = backend.shard(net(), Plan(zero=2, timeout=4))
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=0.1)
    if dist.get_rank() == 1:
        return time.sleep(8)
    return message_of(optimizer.step)


def test_an_absent_rank_is_named():
    with Ranks(timeout=60) as own:
        first, _, last = own.run(3, one_rank_runs_out)
    for message in (first, last):
        assert "optimizer.step()" in message and "Absent: rank 1." in message


def disagreeing():
    rank = dist.get_rank()
    different_rows = backend.shard(build("gpt2"), Plan(mesh=Mesh(tensor=2)))
    return (
        message_of(backend.shard, net(), Plan(zero=1 + rank)),
        message_of(backend.shard, net(Net, 7 + rank), Plan()),
        message_of(backend.shard, net(), Plan(mesh=Mesh(data=3))),
        message_of(lambda: different_rows(**make_batch(seed=rank))),
    )


def test_different_plans_models_and_rows(ranks):
    for plans, models, mesh, rows in ranks.run(2, disagreeing):
        assert "rank 0: Plan.zero = 1" in plans and "rank 1: Plan.zero = 2" in plans
        assert "rank 0: first.weight: [7, 5]" in models
        assert "needs 3 ranks, but this run has 2" in mesh
        assert "local_batch" in rows


def seeded_apart():
    torch.manual_seed(dist.get_rank())
    model = Net()
    own = copy.deepcopy(model.state_dict())
    return own, backend.full_state_dict(backend.shard(model, Plan(zero=3)))


def test_every_rank_starts_from_the_first_ranks_weights(ranks):
    (first, _), (_, shared) = ranks.run(2, seeded_apart)
    assert_same(shared, first, 0)
