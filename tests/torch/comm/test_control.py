"""Control rounds: how many there are, whom they involve, and what happens when a rank leaves the agreed order."""

import copy

import pytest
import torch
import torch.distributed as dist

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.comm.world import World, find_process_groups
from equishard.backends.torch.optim.optimizer import ShardedOptimizer
from equishard.backends.torch.runtime.state import sharded
from equishard.backends.torch.utils.patches import Patches
from equishard.backends.torch.zero.apply import apply_zero
from equishard.backends.torch.zero.initial import Initialiser
from equishard.backends.torch.zero.whole import assemble
from tests.sampling import slow
from tests.torch.support import (
    Net,
    assert_same,
    build,
    make_batch,
    net,
    net_batches,
    plain_gradients,
    square_loss,
)

CPU = torch.device("cpu")


def rounds_of_each_step(plan, layers):
    model = backend.shard(build("llama", num_hidden_layers=layers), plan)
    optimizer, control, counts = backend.optimizer(model, torch.optim.SGD, lr=0.01), sharded(model).world.control, []
    for _ in range(3):
        before = control.rounds
        model(**backend.local_batch(model, make_batch())).loss.backward()
        optimizer.step(), optimizer.zero_grad()
        counts.append(control.rounds - before)
    return counts[1:]


@pytest.mark.parametrize(
    "plan", [Plan(zero=3), Plan(zero=3, checkpointing=True), Plan(zero=2), Plan(zero=3, fpdt=FPDT(chunk=9))]
)
@pytest.mark.sample(2)
def test_rounds_do_not_grow_with_the_layers(ranks, plan):
    shallow, deep = (
        ranks.run(2, rounds_of_each_step, plan, layers)[0] for layers in (2, 16 if plan == Plan(zero=3) else 5)
    )
    assert shallow == deep and max(deep) <= 8 + bool(plan.fpdt)  # a failed disk is reported before the loss's sum


def leaving_the_order():
    """In some steps, one rank reads a far block's weight in the middle of its forward, or runs fewer blocks."""
    plain, rank = build("gpt2", n_layer=4), dist.get_rank()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))

    def loss_of(target, row, step):
        blocks, far = target.transformer.h, target.transformer.h[3].ln_2.bias
        shift = blocks[1].register_forward_hook(lambda *call: call[2] + far if (row, step % 3) == (1, 2) else None)
        target.transformer.h = blocks[:2] if (row, step) == (0, 4) else blocks
        with shift:
            loss = target(input_ids=make_batch(seed=step)["input_ids"][row, None]).logits.square().mean()
        target.transformer.h = blocks
        return loss

    for step in range(8):
        loss_of(model, rank, step).backward()
        ((loss_of(plain, 0, step) + loss_of(plain, 1, step)) / 2).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


def test_a_rank_can_leave_the_agreed_order(ranks):
    ranks.run(2, leaving_the_order)


def one_rank_alone(mesh, own_rows, folder):
    plain, batch = build("llama"), make_batch(rows=4)
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=mesh, zero=3, timeout=60))

    def forward():
        return model(**(batch if own_rows else backend.local_batch(model, batch))).loss

    expected = forward().item()
    if dist.get_rank() == 0:
        assert torch.equal(model.model.norm.weight.detach().clone(), plain.model.norm.weight)
    assert forward().item() == expected
    with pytest.raises(EquishardError, match=r"out of step: rank 0 reached save\(\)"):
        backend.save(folder, model) if dist.get_rank() == 0 else forward()


@pytest.mark.parametrize(
    ("size", "mesh", "own_rows"),
    [(2, Mesh(sequence=2), False), slow(2, Mesh(tensor=2), True), slow(4, Mesh(data=2, sequence=2), True)],
)
def test_ranks_with_the_same_rows_answer_a_read_and_name_a_call_of_one_alone(ranks, tmp_path, size, mesh, own_rows):
    ranks.run(size, one_rank_alone, mesh, own_rows, tmp_path)


def long_operations():
    control, long = find_process_groups(CPU, 60.0).control, "an operation with a name far beyond any message " * 3
    with pytest.raises(EquishardError) as caught:
        control.meet(f"{long}{dist.get_rank()}")
    assert f"rank 0 reached {long}0; rank 1 reached {long}1" in str(caught.value)
    assert control.meet("a call", note=long) == [long, long]


def test_no_message_is_cut(ranks):
    ranks.run(2, long_operations)


def under_engine(model, plan, world):
    hooks = apply_zero(model, plan, world, Patches(), {}, Initialiser(model, 0, CPU), None, {})
    return hooks.engine, ShardedOptimizer(hooks, torch.optim.SGD, None, None, {"lr": 0.1})


def weights_of(engine):
    return {name: assemble(param, param.piece(param.bucket.master)) for name, param in engine.params.items()}


def stages_apart():
    """Each pair of ranks has its own model and its own number of steps."""
    world = World(find_process_groups(CPU, 60.0), Mesh(pipeline=2))
    with world.within_stage():
        train_apart(world, stage=dist.get_rank() // 2)


def train_apart(world, stage):
    plain = net(Net, 7, 2 + stage)
    engine, optimizer = under_engine(model := copy.deepcopy(plain), Plan(zero=3), world)
    for batch in net_batches(2, 1 + 2 * stage):
        square_loss(model, {"x": batch["x"][world.all.rank, None]}).backward(), square_loss(plain, batch).backward()
        for one in (optimizer, torch.optim.SGD(plain.parameters(), lr=0.1)):
            one.step(), one.zero_grad()
    torch.testing.assert_close(weights_of(engine), dict(plain.named_parameters()))


def test_control_is_scoped_to_the_ranks_of_a_stage(ranks):
    ranks.run(4, stages_apart)
