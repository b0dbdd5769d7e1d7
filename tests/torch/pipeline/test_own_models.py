"""Models without transformers in a pipeline: the chains that work, those that are refused, and stages that fail."""

import copy
import os
import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from equishard import EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.support import Net, assert_same, compare_net, net, net_batches, plain_gradients, square_loss

TWO = Plan(mesh=Mesh(pipeline=2))


@dataclass
class Result:
    loss: torch.Tensor
    scores: torch.Tensor


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(7, 7)

    def forward(self, x, residual, condition, shared):
        shared.setdefault("first", x.sin())
        y = self.linear(x + residual).tanh() * condition + shared["first"]
        return y, x, y.square().mean(), y[:, None].expand(-1, 50, -1)


class Involved(nn.Module):
    """Two streams, a condition for every block, a shared dict, auxiliary losses, and a head that is declared first."""

    def __init__(self):
        super().__init__()
        self.head, self.blocks = nn.Linear(7, 3), nn.ModuleList(Pair() for _ in range(4))
        self.first, self.condition = nn.Linear(5, 7), nn.Linear(5, 7)

    def forward(self, x):
        condition, x, shared, total = self.condition(x), self.first(x), {}, 0
        residual = torch.zeros_like(x)
        for block in self.blocks:
            x, residual, auxiliary, _ = block(x, residual, condition, shared)
            total = total + auxiliary
        return self.head(x + condition) + total


class Checkpointed(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return self.last(x)


class Convolutions(nn.Module):
    """Blocks of other shapes, with statistics and work in place between them."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(5)
        self.layers = nn.Sequential(
            *(nn.Unflatten(1, (1, 5)), nn.Conv1d(1, 4, 2), nn.BatchNorm1d(4), nn.ReLU(inplace=True)),
            *(
                nn.Conv1d(4, 3, 2),
                nn.BatchNorm1d(3, affine=False),
                nn.Flatten(),
                nn.Linear(9, 6),
                nn.ReLU(inplace=True),
            ),
            nn.Linear(6, 2),
        )

    def forward(self, x):
        return self.layers(self.norm(x))


def chain(kind, plan):
    compare_net(net(kind), plan)


@pytest.mark.filterwarnings("ignore:Every stage holds")
@pytest.mark.parametrize("kind", [Net, Involved, Checkpointed, Convolutions])
@pytest.mark.parametrize("plan", [Plan(mesh=Mesh(pipeline=3)), Plan(mesh=Mesh(pipeline=2), schedule="interleaved")])
def test_any_chain_gives_the_plain_result(ranks, kind, plan):
    ranks.run(plan.mesh.size(), chain, kind, plan)


def whole_tensors():
    compare_net(net(), TWO, cls=torch.optim.Adafactor, lr=0.01)


def test_an_optimizer_of_whole_tensors(ranks):
    ranks.run(2, whole_tensors)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.table = nn.Linear(7, 11), nn.Embedding(11, 7)
        self.blocks = nn.ModuleList(nn.Linear(7, 7) for _ in range(5))

    def forward(self, ids, targets):
        x = self.table(ids)
        for block in self.blocks:
            x = x + block(x).tanh()
        scores = self.head(x)
        return Result(F.cross_entropy(scores.flatten(0, 1), targets.flatten()), scores)


def own_loss():
    plain, ids = net(Language), torch.arange(45).view(9, 5) * 7 % 11
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(pipeline=2), zero=3))
    batch = {"ids": ids, "targets": ids.flip(1).masked_fill(ids < 3, -100)}

    def loss_fn(output, batch):
        return output.scores.square().sum() / (batch["targets"] >= 0).sum()

    for function in (None, loss_fn):
        (expected := function(plain(**batch), batch) if function else plain(**batch).loss).backward()
        torch.testing.assert_close(backend.evaluate(model, batch, function), expected)
        torch.testing.assert_close(backend.forward_backward(model, batch, function), expected)
        assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    return backend.describe(model)


def test_a_model_of_token_ids_is_probed_and_its_loss_is_split(ranks):
    assert "Every stage holds" not in ranks.run(4, own_loss)[0]


class Nano(nn.Module):
    """nanoGPT's layout: a dict that holds the list, a tied head, optional targets, and `(logits, loss)`."""

    def __init__(self):
        super().__init__()
        blocks = nn.ModuleList(nn.Linear(7, 7) for _ in range(4))
        parts = {"wte": nn.Embedding(11, 7), "wpe": nn.Embedding(9, 7), "h": blocks, "ln_f": nn.LayerNorm(7)}
        self.transformer, self.lm_head = nn.ModuleDict(parts), nn.Linear(7, 11, bias=False)
        self.transformer.wte.weight, self.calls = self.lm_head.weight, 0

    def forward(self, idx, targets=None, tap=None):
        self.calls, self.norms, states = self.calls + 1, [], []
        x = self.transformer.wte(idx) + self.transformer.wpe(torch.arange(idx.shape[1]))
        for block in self.transformer.h:
            states.append(x := block(x).tanh() * self.calls)
            self.norms.append(x.norm().item())
        logits = self.lm_head(self.transformer.ln_f(x if tap is None else states[tap]))
        self.largest = logits.detach().max()
        return logits, None if targets is None else F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def nano(plan):
    plain, ids = net(Nano), torch.arange(30).view(6, 5) * 7 % 11
    model = backend.shard(copy.deepcopy(plain), plan)
    for one in (model, plain):  # a penalty that comes after the forward, in the same backward
        (one(ids, ids.flip(1))[1] + 0.1 * sum(p.square().sum() for p in one.parameters())).backward()
    torch.testing.assert_close(*([one.calls, one.norms, one.largest] for one in (model, plain)))
    (expected := plain(ids, ids.roll(1, 1))[1]).backward()
    torch.testing.assert_close(backend.forward_backward(model, {"idx": ids, "targets": ids.roll(1, 1)}), expected)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    torch.testing.assert_close(model(ids, tap=3)[0], plain(ids, tap=3)[0])
    with pytest.raises(EquishardError, match="no chain"):  # the same kind of call, on another path
        model(ids, tap=0)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_a_script_in_the_style_of_nanogpt(ranks, schedule):
    ranks.run(2, nano, Plan(mesh=Mesh(pipeline=2), schedule=schedule))


class Reentrant(Net):
    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return self.last(x)


class Noisy(Net):
    def forward(self, x):
        return super().forward(x + random.random())


class Skips(Net):
    def forward(self, x):
        x, seen = self.first(x), []
        for block in self.blocks:
            seen.append(x := block(x))
        return self.last(x + seen[0])


class Loops(Net):
    def forward(self, x):
        x = self.first(x)
        for block in [*self.blocks, *self.blocks]:
            x = block(x)
        return self.last(x)


class Keeps(nn.Linear):
    penalty = 0.0

    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


class Attributes(Net):
    def __init__(self, reads=True):
        super().__init__()
        self.blocks, self.reads = nn.ModuleList(Keeps(7, 7) for _ in range(3)), reads

    def forward(self, x):
        return super().forward(x) + self.reads * sum(block.penalty for block in self.blocks)


def refusals():
    with pytest.raises(EquishardError, match=r"Linear cannot be cut .* no chain"):
        backend.shard(nn.Linear(2, 2), Plan(mesh=Mesh(pipeline=3)))
    shallow = net(Net, 7, 2)
    with pytest.raises(EquishardError, match="pipeline = 3 needs a block for each stage, but the model has 2"):
        backend.shard(shallow, Plan(mesh=Mesh(pipeline=3)))
    assert shallow(torch.ones(5, dtype=torch.float64)).isfinite().all()
    for kind in (Skips, Loops, Attributes):
        model = backend.shard(net(kind), Plan(mesh=Mesh(pipeline=3)))
        with pytest.raises(EquishardError, match=f"{kind.__name__} cannot be cut .* no chain"):
            model(**net_batches()[0])
    for kind, why in ((Noisy, "another result each time"), (Reentrant, "reentrant")):
        with pytest.raises(EquishardError, match=why):
            backend.shard(net(kind), Plan(mesh=Mesh(pipeline=3)))(net_batches()[0]["x"])
    with pytest.raises(EquishardError, match="Block 0 of blocks was called alone"):
        model.blocks[0](torch.ones(7))


def test_what_is_no_chain_is_refused_by_name(ranks):
    ranks.run(3, refusals)


class Failing(Net):
    """`fails` is the pass, the block and the rank."""

    fails = None

    def forward(self, x):
        x = self.first(x)
        for index, block in enumerate(self.blocks):
            x = block(x)
            if x.isfinite().all() and self.fails == ("forward", index, dist.get_rank()):
                raise ValueError("no good")
            if x.requires_grad and self.fails == ("backward", index, dist.get_rank()):
                x.register_hook(lambda _: 1 / 0)
            if self.fails == ("exit", index, dist.get_rank()):
                os._exit(0)
        return self.last(x)


def mean_square(output, _):
    return output.square().mean()


def failing(plan, fails):
    """Returns the error. The next step must be right."""
    plain, batch = net(Failing, 7, 4), net_batches(8)[0]
    model = backend.shard(copy.deepcopy(plain), plan)
    backend.forward_backward(model, batch, mean_square)
    model.fails = fails
    with pytest.raises((EquishardError, ValueError, ZeroDivisionError)) as caught:
        backend.forward_backward(model, batch, mean_square)
    model.fails = None
    model.zero_grad()
    backend.forward_backward(model, batch, mean_square)
    square_loss(plain, batch).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)
    return " ".join([str(caught.value), *getattr(caught.value, "__notes__", ())]).lower()


@pytest.mark.parametrize(
    ("plan", "fails", "stage"),
    [
        (Plan(mesh=Mesh(pipeline=4)), ("forward", 2, 2), 2),
        (Plan(mesh=Mesh(pipeline=4)), ("backward", 1, 1), 1),
        (Plan(mesh=Mesh(pipeline=2), zero=3), ("forward", 3, 3), 1),
        (Plan(mesh=Mesh(pipeline=2), zero=2, schedule="interleaved"), ("backward", 2, 0), 2),
    ],
)
def test_a_stage_that_raises_is_named_on_every_rank(ranks, plan, fails, stage):
    for message in ranks.run(4, failing, plan, fails):
        assert f"stage {stage} of the pipeline" in message
        assert ("no good" if fails[0] == "forward" else "division by zero") in message
