"""A head on split tokens gives logits that a cross-entropy never computes at once, and that any other code may read."""

import copy

import pytest
import torch
import torch.nn.functional as F

from equishard import FPDT, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.loss.logits import _Product
from tests.sampling import slow
from tests.torch.sequence.own_models import VOCABULARY, gpt_batch, make
from tests.torch.support import assert_same, plain_gradients

TILED = {
    "flat": lambda x, y: F.cross_entropy(x.view(-1, VOCABULARY), y.view(-1), ignore_index=-1),
    "shifted": lambda x, y: F.cross_entropy(x[..., :-1, :].contiguous().view(-1, VOCABULARY), y[:, 1:].abs().flatten()),
    "classes_second": lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y, ignore_index=-1, reduction="sum"),
    "by_token": lambda x, y: (F.cross_entropy(x.flatten(0, 1), y.abs().flatten(), reduction="none") ** 2).mean(),
    "module": lambda x, y: torch.nn.CrossEntropyLoss(ignore_index=-1)(x.double().transpose(1, 2), y) * 3,
    "last_token": lambda x, y: F.cross_entropy(x[:, -1], y[:, 0]),
}


def edited(x, y):
    view = x[:, 1:]
    x /= 2
    x[..., 0] = -1
    return F.cross_entropy(view.flatten(0, 1), y[:, 1:].abs().flatten())


def hooked(x, y):
    x.retain_grad()
    x.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return TILED["flat"](x, y)


READ = {
    "smoothed": lambda x, y: F.cross_entropy(x.flatten(0, 1), y.abs().flatten(), label_smoothing=0.1),
    "twice": lambda x, y: TILED["flat"](x, y) + TILED["shifted"](x, y),
    "z_loss": lambda x, y: TILED["flat"](x, y) + x.logsumexp(-1).square().mean(),
    "accuracy": lambda x, y: TILED["flat"](x, y) * (1 + (x.argmax(-1) == y).double().mean()),
    "some_classes": lambda x, y: F.cross_entropy(x[..., :7].flatten(0, 1), y.abs().flatten() % 7),
    "masked": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "edited": edited,
    "hooked": hooked,
}
PLANS = {"sequence": Plan(mesh=Mesh(sequence=2), zero=3), "rows": Plan(zero=3, fpdt=FPDT(chunk=9))}


def losses(plan):
    plain = make("gpt")[0]
    model, batch = backend.shard(copy.deepcopy(plain), plan), gpt_batch(3, 13, 0)
    local = backend.local_batch(model, batch)
    read, rows = [], _Product.rows
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_Product, "rows", lambda product, tokens: read.append(name) or rows(product, tokens))
        for name, loss in (TILED | READ).items():
            plain.zero_grad(), model.zero_grad()
            expected = loss(plain(batch["input_ids"]), batch["targets"])
            got = loss(model(local["input_ids"]), local["targets"])
            torch.testing.assert_close(got, expected, msg=lambda text, name=name: f"{name}: {text}")
            expected.backward(), got.backward()
            assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-9)
    assert set(read) == set(READ), set(read) ^ set(READ)


@pytest.mark.parametrize("plan", ["sequence", slow("rows")])
def test_any_loss_is_exact_and_a_cross_entropy_reads_no_logits(ranks, plan):
    ranks.run(2, losses, PLANS[plan])


def test_logits_are_those_of_the_call_after_an_update():
    plain = make("gpt")[0]
    model, batch = backend.shard(copy.deepcopy(plain), Plan(fpdt=FPDT(chunk=9))), gpt_batch(2, 13, 0)
    optimizer = backend.optimizer(model, torch.optim.SGD, lr=1.0)
    logits, loss = model(**batch)
    loss.backward()
    optimizer.step()
    expected = plain(batch["input_ids"]).detach()
    torch.testing.assert_close(torch.tensor(logits[:, -1].tolist(), dtype=torch.float64), expected[:, -1])
    torch.testing.assert_close(torch.from_numpy(logits.detach().numpy()), expected)
