"""`local_batch`, `forward_backward` and `evaluate` on the batches that people have."""

import copy

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from tests.torch.heads import build_head, head_batch
from tests.torch.support import (
    Net,
    assert_same,
    build,
    compare_net,
    make_batch,
    net,
    net_batches,
    plain_gradients,
    plain_loss,
    randomise,
    square_loss,
)


def ragged(zero):
    batches = [net_batches(rows)[0] for rows in (7, 2, 6, 1)]
    compare_net(net(), Plan(zero=zero), batches)
    compare_net(net(), Plan(zero=zero), batches, loss=lambda m, b: (m(2 * b["x"]) @ m.last.weight).square().mean())
    normed = randomise(nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).double())
    compare_net(normed, Plan(zero=zero), batches[:3], loss=lambda m, b: m(b["x"]).sin().mean(), tolerance=1e-9)

    plain = net()
    model = backend.shard(copy.deepcopy(plain), Plan(zero=zero))
    sum(square_loss(plain, batch) for batch in batches[:3]).backward()
    sum(square_loss(model, local) for local in [backend.local_batch(model, batch) for batch in batches[:3]]).backward()
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


@pytest.mark.parametrize("zero", [0, 3])
def test_rows_that_do_not_divide_under_a_loss_of_ones_own(ranks, zero):
    ranks.run(3, ragged, zero)


def other_values():
    model, x = backend.shard(net(), Plan()), torch.arange(3.0)
    batch = {"x": x, "names": ["a", "b", "c"], "array": np.arange(3), "nested": {"y": x}, "task": "abc", "one": x[:1]}
    parts = backend.local_batch(model, batch | {"none": None, "sizes": (4, 4), "weights": x[:2]})
    assert list(zip(parts["names"], parts["x"].tolist(), strict=True)) == [("a", 0), ("b", 1), ("c", 2)]
    assert parts["weights"].tolist() == [0, 1]
    own = backend.local(parts)
    first, second = backend.local(backend.local_batch(model, (x, -x)))
    with pytest.raises(EquishardError, match="weights has 2 rows, and the batch 3"):
        backend.local_batch(backend.shard(build("gpt2"), Plan()), make_batch(3) | {"weights": x[:2]})
    assert (own["task"], own["none"], own["sizes"], own["one"].tolist()) == ("abc", None, (4, 4), [0])
    assert (
        own["x"].tolist()
        == own["array"].tolist()
        == own["nested"]["y"].tolist()
        == first.tolist()
        == (-second).tolist()
    )
    return own["names"], own["x"].tolist()


def test_values_that_are_not_tensors(ranks):
    assert ranks.run(2, other_values) == [(["a", "b"], [0, 1]), (["c"], [2])]


def different_batches():
    model = backend.shard(build("gpt2"), Plan())
    for call in (backend.local_batch, backend.forward_backward):
        for batch in (make_batch(seed=dist.get_rank()), make_batch(2 + dist.get_rank())):
            with pytest.raises(EquishardError, match=r"different batches.*same batch.*DistributedSampler"):
                call(model, batch)
    assert len(backend.local(backend.local_batch(model, make_batch()))["input_ids"]) == 1


def test_different_global_batches_are_refused(ranks):
    ranks.run(2, different_batches)


def different_batches_on_the_gpu():
    model = backend.shard(net(dtype=torch.float32), Plan())
    same, own = (torch.full((2, 5), value, device="cuda") for value in (1.0, float(dist.get_rank())))
    torch.cuda.set_sync_debug_mode("error")
    try:
        for x in (same, same, own):
            backend.local_batch(model, {"x": x})
        with pytest.raises(EquishardError, match="different batches in the call before"):
            backend.local_batch(model, {"x": same})
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.simulated
def test_batches_on_the_gpu_are_compared_without_a_wait(gpu_ranks):
    gpu_ranks.run(2, different_batches_on_the_gpu)


def accumulated(plain, plan, batch, expected, loss_fn=None):
    model = backend.shard(copy.deepcopy(plain), plan)
    expected = expected(plain)
    (2 * expected).backward()
    losses = [
        call(model, batch, loss_fn) for call in (backend.forward_backward, backend.evaluate, backend.forward_backward)
    ]
    assert not any(loss.requires_grad for loss in losses)
    torch.testing.assert_close(losses, [expected] * 3, rtol=1e-5, atol=1e-7, check_dtype=False)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-5)
    return model


def causal(plan):
    batch = make_batch(7)
    batch["labels"][:3, 3:] = -100
    accumulated(build("llama"), plan, batch, lambda plain: plain_loss(plain, batch))


@pytest.mark.parametrize(
    "plan",
    [
        Plan(),
        Plan(zero=1, microbatches=3),
        Plan(zero=3, microbatches=99),
        Plan(mesh=Mesh(tensor=2), microbatches=2),
        Plan(mesh=Mesh(sequence=2), zero=3, fpdt=FPDT(chunk=6), microbatches=2),
    ],
)
@pytest.mark.sample(3)
def test_a_causal_model_in_micro_batches(ranks, plan):
    ranks.run(2, causal, plan)


class WithLoss(Net):
    def forward(self, x, y):
        return F.cross_entropy(super().forward(x), y)


def other_losses(plan):
    for kind, family in (("Seq2SeqLM", "t5"), ("QuestionAnswering", "bert"), ("ImageTextToText", "qwen2_vl")):
        batch = head_batch(kind, family)
        accumulated(build_head(kind, family), plan, batch, lambda plain, batch=batch: plain(**batch).loss)
    batch = net_batches(7)[0] | {"y": torch.tensor([0, -100, -100, 2, 1, -100, 1])}
    accumulated(net(WithLoss), plan, batch, lambda plain: plain(**batch))

    def loss_fn(output, batch):
        return F.cross_entropy(output, batch["y"]) + output.square().sum().div(len(output)).sqrt()

    accumulated(net(), plan, batch, lambda plain: loss_fn(plain(batch["x"]), batch), loss_fn)
    tokens = make_batch(5)

    def next_tokens(output, batch):
        return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())

    accumulated(build("gpt2"), plan, tokens, lambda plain: plain_loss(plain, tokens), next_tokens)


@pytest.mark.parametrize(("size", "plan"), [(1, Plan(microbatches=3)), (2, Plan()), (2, Plan(zero=3, microbatches=3))])
@pytest.mark.sample(1)
def test_any_loss_in_micro_batches(ranks, size, plan):
    ranks.run(size, other_losses, plan)


def one_reduction():
    model = backend.shard(build("gpt2"), Plan(zero=1, microbatches=4))
    optimizer, counts = backend.optimizer(model, torch.optim.SGD, lr=0.1), []
    for rows in (8, 8, 4, 6):
        backend.traffic(model).reset()
        backend.forward_backward(model, make_batch(rows))
        optimizer.step(), optimizer.zero_grad()
        counts.append(backend.traffic(model).calls["reduce_scatter", "shard"])
    return counts


def test_stage_1_reduces_once_an_update(ranks):
    assert ranks.run(2, one_reduction)[0] == [3] * 4


def test_a_bad_batch_or_loss_is_refused():
    batch, plan = net_batches()[0], Plan(microbatches=2)
    model = backend.shard(net(), plan)
    for arguments, why in (
        ((batch,), "returned no loss"),
        ((batch, lambda out, _: out), "one number"),
        ((batch["x"],), "must be a dict"),
        (({"x": batch["x"][:0]},), "no rows"),
    ):
        with pytest.raises(EquishardError, match=why):
            backend.forward_backward(model, *arguments)
    assert not backend.full_gradients(model)
    with pytest.raises(EquishardError, match="microbatches"):
        Plan(microbatches=0)


def counts_and_penalties():
    plain, batch = net(), net_batches(8)[0] | {"y": torch.tensor([0, 0, 1, 1, 1, 0, 2, 2])}
    nn.init.zeros_(plain.last.bias)
    model = backend.shard(copy.deepcopy(plain), Plan(zero=3, microbatches=2))

    def loss_fn(target, output, batch):
        """The first rows count nothing, and one penalty is 0 at first."""
        losses = F.cross_entropy(output, batch["y"], reduction="none")
        return losses.sum() / batch["y"].count_nonzero() + target.last.weight.square().sum() + target.last.bias.sum()

    expected = loss_fn(plain, plain(batch["x"]), batch)
    expected.backward()
    torch.testing.assert_close(backend.forward_backward(model, batch, lambda *given: loss_fn(model, *given)), expected)
    assert_same(backend.full_gradients(model), plain_gradients(plain), 1e-10)


@pytest.mark.parametrize("size", [1, 2])
def test_a_count_that_is_zero_in_the_probe_and_a_penalty_on_the_weights(ranks, size):
    ranks.run(size, counts_and_penalties)


def after_another_models_ragged_batch():
    backend.local_batch(backend.shard(net(), Plan()), net_batches(3)[0])
    model = backend.shard(net(), Plan())
    for _ in range(1 + dist.get_rank()):
        assert model(**net_batches(2)[0]).shape == (2, 3)


def test_a_new_model_does_not_wait_for_an_old_ones_batch(ranks):
    ranks.run(2, after_another_models_ragged_batch)
