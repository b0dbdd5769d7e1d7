"""Sequence ranks and FPDT take models that are no stock causal decoders, with no changed line."""

import copy
import warnings

import pytest
import torch

from equishard import FPDT, EquishardError, Mesh, Plan
from equishard.backends import torch as backend
from equishard.backends.torch.sequence import host_memory
from equishard.backends.torch.sequence.disk import Disk
from equishard.backends.torch.utils.graphs import nodes_since
from tests.sampling import diagonal, slow, slow_except
from tests.torch.parts.test_divided import Products
from tests.torch.sequence.own_models import DIFFUSERS, GPT, KINDS, gpt_batch, make
from tests.torch.support import (
    Net,
    assert_same,
    build,
    compare,
    held_elements,
    make_batch,
    plain_gradients,
    tolerance_of,
)

CHUNKS = FPDT(chunk=5)
PLANS = {
    "sequence": (2, Plan(mesh=Mesh(sequence=2))),
    "chunks": (2, Plan(mesh=Mesh(sequence=2), zero=3, fpdt=CHUNKS)),
    "chunks_of_rows": (2, Plan(zero=3, fpdt=FPDT(chunk=5, recompute=True))),
    "pipeline": (2, Plan(mesh=Mesh(pipeline=2), fpdt=CHUNKS)),
    "pipeline_and_sequence": (4, Plan(mesh=Mesh(pipeline=2, sequence=2))),
    "data_and_sequence": (4, Plan(mesh=Mesh(sequence=2), zero=2, checkpointing=True)),
    "three_ranks": (3, Plan(mesh=Mesh(sequence=3), fpdt=FPDT(chunk=3, offload=False))),
}
QUICK = [("gpt", "sequence"), ("llama", "chunks"), ("bert", "chunks_of_rows"), ("by_hand", "pipeline")]


def needs_its_library(kind):
    if kind in DIFFUSERS:
        pytest.importorskip("diffusers")


def equal(kind, plan):
    plain, batch, loss, tolerance = make(kind)
    batches = [batch(3, 23, 0), batch(2, 17, 1), batch(3, 23, 2)]
    return backend.describe(compare(plain, plan, batches, tolerance, loss_of=loss, sharded_loss=loss))


@pytest.mark.parametrize(
    ("kind", "plan"), [(kind, plan) if (kind, plan) in QUICK else slow(kind, plan) for plan in PLANS for kind in KINDS]
)
def test_it_equals_the_plain_model_with_every_block_split(ranks, kind, plan):
    needs_its_library(kind)
    for description in ranks.run(PLANS[plan][0], equal, kind, PLANS[plan][1]):
        assert "tokens at once" not in description and "on every sequence rank" not in description, description


def share_of_products(kind):
    plain, batch, loss, _ = make(kind)
    model = backend.shard(copy.deepcopy(plain), Plan(mesh=Mesh(sequence=2)))
    counts = []
    for one in (model, plain):
        with Products() as products, torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss(one, batch(2, 91, 0)).backward()
        counts.append(products.count)
    return counts[0] / counts[1]


@pytest.mark.parametrize("kind", [kind if kind == "gpt" else slow(kind) for kind in KINDS])
def test_each_of_two_ranks_computes_its_share(ranks, kind):
    needs_its_library(kind)
    shares = ranks.run(2, share_of_products, kind)
    assert min(shares) > 0.4 and max(shares) <= 0.6, shares


def in_microbatches(kind, plan):
    plain, batch, loss, tolerance = make(kind)
    model = backend.shard(copy.deepcopy(plain), plan)
    for step in range(2):
        rows = batch(5, 19, step)
        expected = loss(plain, rows)
        expected.backward()
        with warnings.catch_warnings(action="error", category=UserWarning):
            got = backend.forward_backward(model, rows)
        torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance)
        assert_same(backend.full_gradients(model), plain_gradients(plain), tolerance)


@pytest.mark.parametrize("kind", ["gpt", slow("bert"), slow("bart")])
@pytest.mark.parametrize("mesh", [Mesh(sequence=2), slow(Mesh()), slow(Mesh(pipeline=2))], ids=str)
def test_microbatches(ranks, kind, mesh):
    ranks.run(2, in_microbatches, kind, Plan(mesh=mesh, zero=2, fpdt=CHUNKS, microbatches=3))


def in_16_bits(kind, precision, autocast):
    plain, batch, loss, _ = make(kind)
    plain.float()
    rows = batch(2, 23, 0)
    loss(plain, rows).backward()
    errors = []
    for plan in (Plan(mesh=Mesh(sequence=2), zero=3, precision=precision, fpdt=CHUNKS), Plan(precision=precision)):
        model = backend.shard(copy.deepcopy(plain), plan)
        with torch.autocast("cpu", enabled=autocast):
            value = loss(model, backend.local_batch(model, rows))
        (value / 256).backward()
        got = backend.full_gradients(model)
        errors.append(sum((256 * got[name] - grad).square().sum() for name, grad in plain_gradients(plain).items()))
    assert errors[0].sqrt() < 2 * errors[1].sqrt()


@pytest.mark.parametrize(("precision", "autocast"), [("bf16", False), slow("fp16", False), slow(None, True)])
@pytest.mark.parametrize("kind", ["gpt", slow("bert")])
def test_16_bits_round_no_worse_than_on_whole_tokens(ranks, kind, precision, autocast):
    ranks.run(2, in_16_bits, kind, precision, autocast)


def without_gradients(plan):
    plain, batch, _, _ = make("bart")
    model = backend.shard(copy.deepcopy(plain), plan).eval()
    rows = batch(2, 23, 0)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            got, expected = model(**rows), plain.eval()(**rows)
        assert type(got.encoder_last_hidden_state) is torch.Tensor
        if torch.distributed.get_rank() == 0:  # results need no other rank
            for name in ("loss", "logits", "encoder_last_hidden_state"):
                torch.testing.assert_close(got[name] + 0, expected[name])
    del rows["labels"]
    assert torch.equal(model.generate(**rows, max_new_tokens=4), plain.generate(**rows, max_new_tokens=4))
    shown = {"output_hidden_states": True}
    got, expected = (one.model.encoder(**rows, **shown).hidden_states for one in (model, plain))
    torch.testing.assert_close(got, expected)


@pytest.mark.parametrize("plan", [slow("sequence"), "chunks"])
def test_evaluation_generation_and_hidden_states(ranks, plan):
    ranks.run(2, without_gradients, PLANS[plan][1])


def test_what_is_refused():
    with pytest.raises(EquishardError, match=r"has none\. Keep its blocks in an nn\.ModuleList"):
        backend.shard(torch.nn.Linear(3, 3), Plan(fpdt=CHUNKS))
    model = backend.shard(GPT(), Plan(fpdt=CHUNKS))
    loss = model(**gpt_batch(2, 17, 0))[1]
    with pytest.raises(EquishardError, match=r"torch\.autograd\.grad"):
        torch.autograd.grad(loss, [model.wte.weight])
    assert backend.shard(Net(), Plan(fpdt=CHUNKS))(torch.ones(4, 5)).shape == (4, 3)  # no tokens, so nothing is cut


def with_hidden_states(family, plan):
    plain = build(family, **({"n_layer": 3} if family == "gpt2" else {"num_hidden_layers": 3}))

    def loss(model, batch):
        result = model(batch["input_ids"], attention_mask=batch["attention_mask"], output_hidden_states=True)
        assert len(result.hidden_states) == 4
        terms = [(index + 1) * hidden.sin().mean() for index, hidden in enumerate(result.hidden_states)]
        return sum(terms) + result.logits.square().mean()

    with warnings.catch_warnings(action="error", category=UserWarning):
        compare(plain, plan, [make_batch(3, 17, "right")] * 2, tolerance_of(family), loss_of=loss, sharded_loss=loss)


@pytest.mark.parametrize(
    ("family", "plan"), [*diagonal(["llama", "gpt2"], ["chunks", "pipeline"]), slow("bert", "pipeline")]
)
def test_hidden_states_of_every_block(ranks, family, plan):
    ranks.run(2, with_hidden_states, family, PLANS[plan][1])


@pytest.mark.slow
@pytest.mark.parametrize("plan", [Plan(mesh=Mesh(pipeline=2), zero=3), PLANS["chunks_of_rows"][1]], ids=range(2))
def test_hidden_states_with_rows_apart(ranks, plan):
    ranks.run(2, with_hidden_states, "mixtral", plan)


def split_by_tensor(kind, plan):
    plain, batch, loss, tolerance = make(kind)
    with warnings.catch_warnings(action="ignore"):
        model = compare(plain, plan, [batch(3, 23, 0)] * 2, tolerance, loss_of=loss, sharded_loss=loss)
    attention = [name for name, _ in plain.named_modules() if name.endswith(("attn", "attn1", "attn2", "wq", "ff"))]
    attention = [name for name in attention if not name.startswith("single_")]
    return max(
        held_elements(model.get_submodule(name)) / held_elements(plain.get_submodule(name)) for name in attention
    )


@pytest.mark.parametrize("kind", slow_except(["gpt", "by_hand", "llama", *DIFFUSERS], "gpt"))
def test_tensor_ranks_need_no_rules(ranks, kind):
    needs_its_library(kind)
    assert max(ranks.run(2, split_by_tensor, kind, Plan(mesh=Mesh(tensor=2)))) < 0.75  # two of three heads


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt", "wan"])
def test_tensor_ranks_with_split_tokens(ranks, kind):
    needs_its_library(kind)
    ranks.run(4, split_by_tensor, kind, Plan(mesh=Mesh(sequence=2, tensor=2), zero=3, fpdt=CHUNKS))


def test_short_host_memory_chooses_to_sweep_again_or_refuses(monkeypatch):
    hidden = 2 * 17 * 12 * 4
    monkeypatch.setattr(Disk, "free_bytes", lambda _: 0)

    def stored_outputs(free):
        monkeypatch.setattr(host_memory, "available", lambda: free * hidden / 0.85)
        loss = backend.shard(GPT(), Plan(fpdt=CHUNKS))(**gpt_batch(2, 17, 0))[1]
        stores = [node.sweeps.store for node in nodes_since(loss, 0) if hasattr(node, "sweeps")]
        return sum(key[1] == "out" for store in stores for key in store.entries)

    assert (stored_outputs(14), stored_outputs(12)) == (2 * 4, 0)
    with pytest.raises(EquishardError, match="host memory"):
        stored_outputs(10)
