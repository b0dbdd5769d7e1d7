"""Models stay divided over the data ranks: each rank computes its share of the products, and gathers no activations."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from equishard import Plan
from equishard.backends import torch as backend
from equishard.backends.torch.parts.part import Wrapper
from equishard.backends.torch.runtime.state import sharded
from tests.sampling import slow
from tests.torch.heads import FAMILIES, build_head, head_batch
from tests.torch.support import assert_same, plain_gradients, randomise


class Products(TorchDispatchMode):
    """Counts what runs on plain tensors: for a part, on its piece."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(issubclass(kind, Wrapper) for kind in types):
            return NotImplemented
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in flop_registry:
            self.count += flop_registry[op.overloadpacket](*args, **(kwargs or {}), out_val=result)
        return result


def shares(plain, batch, loss_of, plan=Plan(zero=2), tolerance=1e-9):  # noqa: B008
    """This rank's share of the products of the third step, and what that step has gathered."""
    model = backend.shard(copy.deepcopy(plain), plan)
    for _ in range(3):
        sharded(model).world.gathers.clear()
        plain.zero_grad(), model.zero_grad()
        with Products() as whole:
            loss_of(plain(**batch)).backward()
        with Products() as own:
            if plan.microbatches:
                backend.forward_backward(model, batch, lambda output, _: loss_of(output))
            else:
                loss_of(model(**backend.local_batch(model, batch))).backward()
        assert_same(backend.full_gradients(model), plain_gradients(plain), tolerance)
    return own.count / whole.count, dict(sharded(model).world.gathers), backend.describe(model)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.path = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(self, x):
        out = self.path(x)
        out = out.clone()
        out += x
        return out.relu_()


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 4, 3, bias=False), nn.Linear(4, 2)
        self.blocks = nn.Sequential(Residual(), nn.MaxPool2d(2), Residual(), nn.AdaptiveAvgPool2d(1))

    def forward(self, x):
        return self.head(torch.flatten(self.blocks(self.stem(x)), 1))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv2d(width, 4, 3, 2, 1) for width in (3, 4))
        self.up = nn.ModuleList(nn.Sequential(nn.Conv2d(4 + width, 4, 1), nn.GroupNorm(2, 4)) for width in (4, 3))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        skips = []
        for down in self.down:
            skips.append(x)
            x = F.silu(down(x))
        tokens = x.flatten(2).transpose(1, 2)
        x = self.attention(tokens, tokens, tokens)[0].transpose(1, 2).reshape(x.shape)
        for up in self.up:
            x = up(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return x


class Recurrent(nn.Module):
    def __init__(self, packs=False):
        super().__init__()
        self.lstm, self.cell, self.packs = nn.LSTM(8, 5, 2, batch_first=True), nn.GRUCell(5, 5), packs

    def forward(self, x):
        x = x.flatten(1, 2)
        if self.packs:
            lengths = (x[:, :, 0] > 0).sum(1).clamp(min=1)
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            return self.lstm(packed)[1][0][-1]
        state = torch.zeros(x.size(0), 5, dtype=x.dtype)
        for step in self.lstm(x)[0].unbind(1)[:3]:
            state = self.cell(step, state)
        return state


class Mixture(nn.Module):
    """`style` is how it routes: as transformers' older mixtures, by a mask, or by sorting."""

    def __init__(self, style, balances=False):
        super().__init__()
        self.style, self.balances = style, balances
        self.gate, self.experts = nn.Linear(8, 3), nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        tokens = x.reshape(-1, 8)
        probabilities = self.gate(tokens).softmax(-1)
        weights, chosen = probabilities.topk(2)
        out = torch.zeros_like(tokens)
        if self.style == "sort":
            order = chosen.flatten().argsort(stable=True)
            runs = order.split(chosen.flatten().bincount(minlength=3).tolist())
        for index, expert in enumerate(self.experts):
            if self.style == "mask":
                mask = (chosen == index).any(-1)
                if mask.any():
                    out[mask] += expert(tokens[mask]) * probabilities[mask][:, index, None]
                continue
            if self.style == "sort":
                rows, slots = runs[index] // 2, runs[index] % 2
            else:
                slots, rows = torch.where(F.one_hot(chosen, 3).permute(2, 1, 0)[index])
            out.index_add_(0, rows, expert(tokens[rows]) * weights[rows, slots, None])
        out = out.view_as(x)
        return out * probabilities.mean(0).square().sum() if self.balances else out


class Mixtures(nn.Module):
    def __init__(self, *settings):
        super().__init__()
        self.blocks = nn.ModuleList(Mixture(*settings) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


MODELS = {
    "resnet": ResNet,
    "unet": UNet,
    "lstm": Recurrent,
    "packed lstm": lambda: Recurrent(packs=True),
    "mixture by where": lambda: Mixtures("where"),
    "mixture by mask": lambda: Mixtures("mask"),
    "mixture by sorting": lambda: Mixtures("sort"),
    "mixture that balances": lambda: Mixtures("mask", True),
}


def own_model(name, plan=Plan(zero=2)):  # noqa: B008
    x = torch.randn(4, 3, 8, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return shares(randomise(MODELS[name]().double()), {"x": x}, lambda output: output.sin().mean(), plan)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_in_plain_torch(ranks, name):
    (first, gathers, described), (second, _, _) = ranks.run(2, own_model, name)
    assert first + second == pytest.approx(1) and abs(first - second) < 0.2 and not gathers, described


@pytest.mark.parametrize("name", ["unet", "mixture by where", "mixture by mask"])
def test_it_stays_in_micro_batches(name):
    """The pass that counts adds a forward, which is a third of a step, or more without an input's gradient."""
    share, gathers, described = own_model(name, Plan(microbatches=2))
    assert 1.3 < share < 1.5 and not gathers, described


def head(kind, family):
    batch = head_batch(kind, family, 4)
    return shares(build_head(kind, family), batch, lambda output: output.loss, tolerance=2e-5)


QUICK = ["t5", "bart", "hubert", "llava"]


@pytest.mark.parametrize(
    ("kind", "family"), [(k, f) if f in QUICK else slow(k, f) for k in FAMILIES for f in FAMILIES[k]]
)
def test_a_transformers_head(ranks, kind, family):
    """What the model computes from its weights alone, such as a table of positions, each rank repeats."""
    (first, gathers, described), (second, _, _) = ranks.run(2, head, kind, family)
    assert first + second < 1.1 and not gathers, (first, second, described)
