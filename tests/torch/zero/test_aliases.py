"""Views of gathered weights that outlive their block give the plain values, and only they keep memory."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from equishard import EquishardError, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.runtime.state import sharded
from tests.torch.support import assert_same, build, compare_net, make_batch, net, net_batches, square_loss


class Leaky(nn.Linear):
    def forward(self, x, leak):
        return F.linear(x, self.weight), leak(self)


class Chain(nn.Module):
    def __init__(self, leak, use):
        super().__init__()
        self.blocks, self.leak, self.use = nn.ModuleList(Leaky(5, 5) for _ in range(3)), leak, use

    def forward(self, x):
        for block in self.blocks:
            x, leaked = block(x, self.leak)
            x = x.tanh() * self.use(block, leaked)
        return x


def kept_once(block):
    if not hasattr(block, "row"):
        block.row = block.weight.detach()[0]


class Box:
    def __init__(self, value):
        self.value = value


LEAKS = {
    "the parameter": (lambda block: block.bias, lambda _, bias: bias),
    "a view": (lambda block: block.weight.T[1], lambda _, row: row),
    "a detached view": (lambda block: block.weight.detach()[2], lambda _, row: row.clone()),
    "in an object": (lambda block: Box(block.weight[0]), lambda _, box: box.value),
    "in a closure": (lambda block: lambda row=block.weight.data[3]: row, lambda _, get: get().clone()),
    "an array": (lambda block: block.weight.detach().numpy()[1], lambda _, row: torch.tensor(row)),
    "an attribute": (lambda block: setattr(block, "row", block.weight[4]), lambda block, _: block.row),
    "kept over steps": (kept_once, lambda block, _: block.row.clone()),
}


def leaking(checkpointing):
    for leak, use in LEAKS.values():
        compare_net(net(Chain, leak, use), Plan(zero=3, checkpointing=checkpointing))


@pytest.mark.parametrize("checkpointing", [False, True])
def test_aliases_give_the_plain_result(ranks, checkpointing):
    ranks.run(2, leaking, checkpointing)


def gathered_blocks(model):
    return sum(bucket.whole.untyped_storage().nbytes() > 0 for bucket in sharded(model).engine.buckets)


def kept_by_hooks():
    plain, kept = net(), []
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3))
    optimizers = backend.optimizer(model, torch.optim.SGD, lr=0.1), torch.optim.SGD(plain.parameters(), lr=0.1)
    batch = net_batches()[0]
    square_loss(model, batch)  # so that the usual number of saved views is known
    for target, optimizer in zip((model, plain), optimizers, strict=True):
        first, second = target.blocks[0][0], target.blocks[1][2]
        with (
            first.register_forward_hook(lambda module, *_: kept.append(module.weight.data)),
            second.register_full_backward_hook(lambda module, *_: kept.append(module.weight.detach().T)),
        ):
            square_loss(target, batch).backward()
        optimizer.step()
    torch.testing.assert_close(kept[:2], kept[2:])
    assert gathered_blocks(model) == 2
    kept.clear(), optimizers[0].step()
    assert gathered_blocks(model) == 0


def test_views_kept_by_hooks_follow_the_updates_and_are_freed_with_them(ranks):
    ranks.run(2, kept_by_hooks)


def second_order():
    def penalised(model, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    compare_net(net(), Plan(zero=3), loss=penalised)


def test_a_gradient_penalty(ranks):
    ranks.run(2, second_order)


def nothing_stays_gathered(family):
    model = backend.shard(build(family), Plan(zero=3))
    first, second = (model(**make_batch(seed=seed)).loss for seed in range(2))
    counts = [gathered_blocks(model)]
    for loss, retain in ((first, True), (first, False), (second, False)):
        loss.backward(retain_graph=retain)
        counts.append(gathered_blocks(model))
    model(**make_batch())
    returning = backend.shard(net(Chain, *LEAKS["a view"]), Plan(zero=3))
    loss = square_loss(returning, net_batches()[0])
    return [*counts, gathered_blocks(model), gathered_blocks(returning)]


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "t5"])
def test_autograds_own_views_keep_no_memory(ranks, family):
    assert ranks.run(2, nothing_stays_gathered, family) == [[0] * 6] * 2


class Constrained(nn.Linear):
    def forward(self, x):
        if self.out_features == 4:
            self.weight.data = self.weight.data.renorm(2, 0, 0.3)
        else:
            self.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


def edited_in_forward(zero):
    model = net(lambda: nn.Sequential(Constrained(5, 4), Constrained(4, 3)))
    compare_net(model, Plan(zero=zero), loss=lambda m, b: m(b["x"]).sin().mean())


@pytest.mark.parametrize("zero", [1, 3])
def test_weights_edited_in_forward(ranks, zero):
    ranks.run(2, edited_in_forward, zero)


def evicted():
    plain, batch = net(dtype=torch.float32), net_batches(dtype=torch.float32)[0]
    grads = []
    for zero in (0, 3):
        model = backend.shard(copy.deepcopy(plain), Plan(zero=zero, precision="bf16"))
        held = model.blocks[0][0].weight.detach()
        loss = square_loss(model, backend.local_batch(model, batch))
        assert gathered_blocks(model) == (2 if zero else 4)  # the root, and the block of which there is a view
        assert torch.equal(held.cpu(), plain.blocks[0][0].weight.bfloat16())
        assert torch.equal(model.blocks[1][2].bias.cpu(), plain.blocks[1][2].bias.bfloat16())
        loss.backward()
        square_loss(model, backend.local_batch(model, batch))
        model.blocks[2][0].bias.data.fill_(2)
        assert backend.full_state_dict(model)["blocks.2.0.bias"].eq(2).all()
        grads.append(backend.full_gradients(model))
    assert_same(*grads, 0)


@pytest.mark.gpu
@pytest.mark.simulated
def test_a_lone_gpu_frees_16_bit_weights_until_they_are_used(gpu_ranks):
    gpu_ranks.run(1, evicted)


def test_a_view_from_before_sharding_is_refused():
    model = net()
    model.first.row = model.last.weight.detach()[0]
    with pytest.raises(EquishardError, match=r"first\.row is a view of last\.weight"):
        backend.shard(model, Plan())
    del model.first.row
    nn.utils.spectral_norm(model.first)  # it stores a view too, but replaces it in each forward
    compare_net(model, Plan(zero=3))


class Decaying(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


def test_an_edit_that_a_rerun_would_repeat_is_refused_and_a_clamp_is_not():
    plan, x = Plan(checkpointing=True), net_batches()[0]["x"]
    plain = net(lambda: nn.Sequential(Decaying(5, 3)))
    model = backend.shard(copy.deepcopy(plain), plan)
    plain(x)
    with pytest.raises(EquishardError, match="Decaying changes its weight in forward"):
        model(x).sum().backward()
    assert_same(backend.full_state_dict(model), plain.state_dict(), 0)
    compare_net(net(lambda: nn.Sequential(Constrained(5, 3))), plan, loss=lambda m, b: m(b["x"]).sin().mean())
