"""The primitives alone, without `shard`, against their definitions."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from equishard import EquishardError
from equishard.backends import torch as backend
from equishard.backends.torch import collectives
from equishard.backends.torch.sequence import chunked
from equishard.backends.torch.sequence.store import Store
from equishard.backends.torch.utils import torch_compat
from equishard.layout import split
from tests.torch.support import dense_attention


def draw(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator, dtype=dtype).requires_grad_() for shape in shapes]


def assert_same_function(got, expected, inputs, tolerance=1e-12):
    (weights,) = draw(expected.shape, dtype=expected.dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance)
    grads = [torch.autograd.grad(result, inputs, weights) for result in (got, expected)]
    torch.testing.assert_close(*grads, rtol=0, atol=tolerance)


INDEX = torch.arange(23)
DOCUMENTS = torch.stack([INDEX // 9, INDEX // 4 % 2, INDEX * 0])
VALID = torch.stack([INDEX > 11, INDEX % 5 > 0, INDEX < 0])
PATTERN = torch.arange(25).view(5, 5) % 3 == 0


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 7},
        {"documents": DOCUMENTS},
        {"attention_mask": VALID},
        {"pattern": PATTERN},
        {"softcap": 0.7, "scale": 0.9},
    ],
    ids=lambda options: "-".join(options),
)
def test_fpdt_attention(options, causal, offload):
    q, k, v = inputs = draw((3, 23, 7, 6), (3, 23, 7, 2), (3, 23, 7, 2))
    q, k, v = (t.transpose(2, 3) for t in inputs)  # a strided last dimension
    gap = INDEX[:, None] - INDEX
    allowed = ((gap >= 0) | (not causal)) & (gap.abs() < options.get("window", 99))
    if "documents" in options:
        runs = F.pad(DOCUMENTS.diff() != 0, (1, 0)).cumsum(1)
        allowed = allowed & (runs[:, None, :, None] == runs[:, None, None])
    if "attention_mask" in options:
        allowed = allowed & VALID[:, None, None]
    if "pattern" in options:
        allowed = allowed & PATTERN[INDEX[:, None] // 5, INDEX // 5]
    expected = dense_attention(q, k, v, allowed, options.get("scale"), options.get("softcap"))
    assert_same_function(
        backend.fpdt_attention(q, k, v, chunk=5, causal=causal, offload=offload, **options), expected, inputs
    )


def test_64_chunks_with_scores_far_apart_and_masked_rows():
    q, k, v = draw((1, 128, 2, 4), (1, 128, 2, 4), (1, 128, 2, 4), dtype=torch.float32)
    steps = (torch.arange(128) // 2 % 3 * 100.0).view(1, -1, 1, 1).expand(1, 128, 2, 1)
    wide = torch.cat([q, torch.ones_like(steps)], 3), torch.cat([k, steps], 3), F.pad(v, (0, 1))
    valid = torch.arange(128)[None] >= 5
    got = backend.fpdt_attention(*wide, chunk=2, scale=1.0, attention_mask=valid)
    expected = dense_attention(*(t.double() for t in wide), torch.ones(128, 128).tril().bool() & valid, 1.0)
    assert_same_function(got, expected.float(), (k, v), 1e-4)  # fp32 holds a score of 200 to 1.5e-5
    assert not got[:, :5].any()


def test_emptied_blocks_are_neither_fetched_nor_computed(monkeypatch):
    kinds, fetched, forward, get = [], [], chunked.block_forward, Store.get
    monkeypatch.setattr(chunked, "block_forward", lambda *call: (kinds.append((call[0], call[2])), forward(*call))[1])
    monkeypatch.setattr(Store, "get", lambda self, key: (fetched.append(key), get(self, key))[1])
    with torch.no_grad():
        backend.fpdt_attention(*draw(*[(1, 64, 1, 4)] * 3), chunk=8, window=16, offload=True)
    causal, full, cut = ("CPU flash", True), ("CPU flash", False), (None, False)
    assert (*map(kinds.count, (causal, full, cut)), len(fetched)) == (8, 7, 6, 21)


def test_attention_dropout_does_not_depend_on_the_chunk():
    inputs, results = draw(*[(2, 23, 2, 4)] * 3), []
    for chunk in (5, 23):
        torch.manual_seed(0)
        results.append(backend.fpdt_attention(*inputs, chunk=chunk, dropout=0.4))
    assert not torch.allclose(results[0], backend.fpdt_attention(*inputs, chunk=5))
    assert_same_function(*results, inputs)


def test_bad_arguments():
    q, k = draw((1, 4, 3, 2), (1, 4, 2, 2))
    for call, why in (
        (lambda: backend.fpdt_attention(q, k, k, chunk=2), "divisor of heads"),
        (lambda: backend.fpdt_attention(q, q, q, chunk=0), "chunk"),
        (lambda: backend.fpdt_attention(q, q, q, chunk=2, pattern=torch.ones(3, 3)), r"pattern.*\[2, 2\]"),
    ):
        with pytest.raises(EquishardError, match=why):
            call()


@pytest.mark.parametrize("name", ["cudnn", "flash"])
def test_the_cuda_operators_accept_our_calls_on_the_meta_device(name):
    q, k = (torch.empty(2, 64, heads, 16, device="meta", dtype=torch.bfloat16).transpose(1, 2) for heads in (4, 2))
    out, lse = getattr(torch_compat, f"{name}_forward")(q, k, k, True, 0.25)
    grads = getattr(torch_compat, f"{name}_backward")([out, q, k, k, out, lse], True, 0.25)
    assert lse.shape == (2, 4, 64) and [grad.shape for grad in grads] == [q.shape, k.shape, k.shape]


def own(tensor, dim):
    run = split(tensor.shape[dim], dist.get_world_size())[dist.get_rank()]
    return tensor.narrow(dim, run.start, len(run))


def permutation():
    whole = torch.arange(3 * 10 * 7 * 2.0).view(3, 10, 7, 2)
    assert torch.equal(collectives.all_to_all(own(whole, 1), 2, 1, sizes=[4, 3, 3]), own(whole, 2))


def test_the_all_to_all_is_an_exact_permutation(ranks):
    ranks.run(3, permutation)


def ulysses_alone():
    inputs = draw((3, 12, 10, 4), (3, 12, 2, 4), (3, 12, 2, 4))
    local = [collectives.scatter(t, 1) for t in inputs]
    got = collectives.gather(backend.ulysses(lambda *t: backend.fpdt_attention(*t, chunk=5), *local, tokens=11), 1)
    expected = dense_attention(*(t[:, :11] for t in inputs), torch.ones(11, 11).tril().bool())
    assert_same_function(got[:, :11], expected, inputs)


def test_ulysses_alone(ranks):
    ranks.run(3, ulysses_alone)


def megatron_alone():
    table, up, up_bias, down, down_bias, head_bias = inputs = draw((101, 5), (7, 5), (7,), (5, 7), (5,), (101,))
    ids, labels = torch.tensor([[100, 0, 34, 67]]), torch.tensor([[33, 100, -100, 68]])
    hidden = F.linear(F.linear(F.embedding(ids, table), up, up_bias).tanh(), down, down_bias)
    logits = 4 * torch.tanh(F.linear(hidden, table, head_bias) / 8)
    expected = F.cross_entropy(logits[0], labels[0], reduction="none")[None]
    rows = collectives.scatter(table, 0)
    x = backend.vocab_parallel_embedding(ids, rows, split(101, 3)[dist.get_rank()].start)
    x = backend.column_parallel_linear(x, collectives.scatter(up, 0), collectives.scatter(up_bias, 0)).tanh()
    x = backend.row_parallel_linear(x, collectives.scatter(down, 1), down_bias)
    got = backend.vocab_parallel_cross_entropy(x, rows, labels, collectives.scatter(head_bias, 0), scale=0.5, softcap=4)
    torch.testing.assert_close(
        backend.linear_cross_entropy(hidden, table, labels, head_bias, scale=0.5, softcap=4), expected
    )
    assert_same_function(got, expected, inputs)


def test_the_parallel_layers_alone(ranks):
    ranks.run(3, megatron_alone)


@pytest.mark.parametrize(("width", "options"), [(3, {}), (7, {}), (3, {"window": 4, "offload": True})])
def test_sinks_and_values_of_another_width(width, options):
    q, k, v, sinks = inputs = draw((2, 19, 4, 5), (2, 19, 2, 5), (2, 19, 2, width), (4,))
    index = torch.arange(19)
    allowed = (index <= index[:, None]) & (index[:, None] - index < options.get("window", 19))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(2, 2)).masked_fill(~allowed, -torch.inf) * 5**-0.5
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, 19, 1)], -1).softmax(-1)[..., :-1]
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(2, 2))
    assert_same_function(backend.fpdt_attention(q, k, v, chunk=6, sinks=sinks, **options), expected, inputs)
