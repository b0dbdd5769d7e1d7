from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from equishard.errors import EquishardError
from equishard.kernels import attention, attention_launch
from equishard.kernels.attention import BlockMask, attention_backward, attention_forward
from equishard.kernels.mask import key_spans, query_spans
from equishard.kernels.merge import merge_
from equishard.schedule import visibility
from tests.kernels.support import Target, close

EXACT = Target("cpu", torch.float64)
KINDS = ["causal", "window", "both ways", "documents", "padding", "holes", "ragged"]


def make_mask(kind, tokens, device="cpu", **settings):
    """A mask over a whole sequence of two rows."""
    random, index = np.random.default_rng(0), np.arange(tokens)
    if kind == "ragged":
        start, stop = random.integers(tokens // 4, size=(2, tokens)), random.integers(tokens // 4, size=(2, tokens))
        stop = np.where(index // (tokens // 4) == 1, stop, tokens - stop)
        return BlockMask(*(torch.tensor(x, dtype=torch.int32, device=device) for x in (start, stop)), **settings)
    options = {
        "causal": {},
        "window": {"window": tokens * 3 // 5},
        "both ways": {"window": tokens // 3, "causal": False},
        "documents": {"documents": np.stack([index // (tokens * 3 // 4), index // 7])},
        "padding": {"valid": np.stack([index >= tokens // 3, index < tokens // 2])},
        "holes": {"valid": random.random((2, tokens)) < 0.7},
    }
    seen = visibility(tokens, **options[kind])
    tensors = (None if x is None else torch.tensor(x, device=device) for x in (seen.start, seen.stop, seen.valid))
    return BlockMask(*tensors, **settings)


def block(mask, queries, keys):
    valid = None if mask.valid is None else mask.valid[:, keys]
    bounds = {"start": mask.start[:, queries], "stop": mask.stop[:, queries]}
    return replace(mask, **bounds, valid=valid, query_offset=queries.start, key_offset=keys.start)


def dense(mask, keys):
    index = torch.arange(keys) + mask.key_offset
    seen = (mask.start[..., None] <= index) & (index < mask.stop[..., None])
    return seen if mask.valid is None else seen & mask.valid[:, None]


def reference(q, k, v, grad, mask, scale):
    q, k, v = inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    (batch, tokens, heads, _), seen = q.shape, dense(mask, k.shape[1])[:, None]
    k, v = (x.repeat_interleave(heads // x.shape[2], 2) for x in (k, v))
    scores = torch.einsum("bthd,bshd->bhts", q, k) * scale
    scores = mask.softcap * torch.tanh(scores / mask.softcap) if mask.softcap else scores
    weights = scores.masked_fill(~seen, -1e300).softmax(-1) * seen
    weights = weights * mask.kept(batch, heads, slice(0, tokens), slice(0, tokens)) / (1 - mask.dropout)
    out = torch.einsum("bhts,bshd->bthd", weights, v)
    return out, scores.masked_fill(~seen, -torch.inf).logsumexp(-1), *torch.autograd.grad(out, inputs, grad)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("extras", [{}, {"softcap": 1.5, "dropout": 0.3, "seed": 2**31 - 1}], ids=["plain", "extras"])
@pytest.mark.parametrize("chunk", [53, 23])
def test_reference_in_blocks_equals_dense_autograd(kind, extras, chunk, monkeypatch):
    monkeypatch.setattr(attention, "QUERY_TILE", 8)
    monkeypatch.setattr(attention, "KEY_TILE", 11)
    torch.manual_seed(0)
    q, k, v, grad = (EXACT.randn(2, heads, 5, 53).permute(0, 3, 1, 2) for heads in (6, 2, 2, 6))
    mask, chunks = make_mask(kind, 53, **extras), [slice(first, first + chunk) for first in range(0, 53, chunk)]
    out, dq, dk, dv = (torch.zeros_like(x) for x in (q, q, k, v))
    lse = q.new_full((2, 6, 53), -torch.inf)
    for i in chunks:
        merged = out[:, i], lse[..., i]
        for j in chunks:
            merge_(*merged, *attention_forward(q[:, i], k[:, j], v[:, j], block(mask, i, j), 0.4))
        for j in chunks:
            shares = attention_backward(grad[:, i], q[:, i], k[:, j], v[:, j], *merged, block(mask, i, j), 0.4)
            for total, share in zip((dq[:, i], dk[:, j], dv[:, j]), shares, strict=True):
                total += share
    close((out, lse, dq, dk, dv), reference(q, k, v, grad, mask, 0.4))


def test_dropout_has_its_rate_and_no_pattern():
    mask, everything = make_mask("causal", 8, dropout=0.25, seed=5), (slice(0, 256), slice(0, 256))
    kept = torch.stack([replace(mask, seed=seed).kept(2, 3, *everything) for seed in (0, 1)]).double()
    assert abs(kept.mean() - 0.75) < 0.002
    for axis in range(5):
        assert abs(((kept - 0.75) * (kept.roll(1, axis) - 0.75)).mean()) < 0.001
    assert abs(((kept - 0.75) * (kept.mT - 0.75)).mean()) < 0.002
    assert torch.equal(replace(mask, head_offset=2).kept(2, 1, *everything), mask.kept(2, 3, *everything)[:, 2:])


def test_mismatched_heads_are_named():
    q, k = torch.zeros(1, 4, 3, 8), torch.zeros(1, 4, 2, 8)
    with pytest.raises(EquishardError, match=r"q \(1, 4, 3, 8\)"):
        attention_forward(q, k, k, make_mask("causal", 4), 1.0)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spans", [key_spans, query_spans])
def test_spans_cover_what_is_seen_and_call_only_whole_tiles_whole(kind, spans):
    whole_mask, random = make_mask(kind, 200), np.random.default_rng(1)
    for _ in range(12):
        queries, keys = (slice(*sorted(random.choice(201, 2, replace=False).tolist())) for _ in range(2))
        mask, count = block(whole_mask, queries, keys), keys.stop - keys.start
        seen = dense(mask, count)
        # Keys past the end are never whole. Nor are queries past the end, for the kernel that loops over them.
        seen = F.pad(seen, (0, -count % 4, 0, -seen.shape[1] % 8), value=False)
        if spans is key_spans:
            seen[:, mask.start.shape[1] :] = seen[:, mask.start.shape[1] - 1, None]
        tiles = seen.unflatten(2, (-1, 4)).unflatten(1, (-1, 8)).transpose(2, 3).flatten(3)
        tiles = tiles if spans is key_spans else tiles.transpose(1, 2)
        whole, cut, whole_first, first = spans(mask, count, 8, 4)[..., None].unbind(2)
        index = torch.arange(tiles.shape[2])
        visited = (first <= index) & (index < first + whole + cut)
        unmasked = (whole_first <= index) & (index < whole_first + whole)
        assert torch.equal(visited.sum(-1, keepdim=True), (whole + cut).long())
        assert torch.equal((unmasked & visited).sum(-1, keepdim=True), whole.long())
        assert (visited >= tiles.any(-1)).all()
        assert (unmasked <= tiles.all(-1)).all()
        if kind not in ("holes", "ragged"):
            assert torch.equal(visited, tiles.any(-1))
            assert torch.equal(unmasked, tiles.all(-1))


@pytest.mark.parametrize("options", [{"window": 4096}, {"documents": np.arange(2**15)[None] // 4096}])
def test_a_sparse_block_costs_its_share(options):
    seen, size = visibility(2**15, **options), 2**14
    mask = block(BlockMask(torch.tensor(seen.start), torch.tensor(seen.stop)), *[slice(size, 2 * size)] * 2)
    start, stop = mask.intervals(size)
    needed = int((stop - start).sum())
    for spans, (queries, keys) in ((key_spans, (128, 64)), (query_spans, (64, 128))):
        whole, cut = spans(mask, size, queries, keys).sum((0, 1))[:2] * queries * keys
        assert whole + cut < 1.04 * needed
        assert cut < 0.07 * needed
    tiles = [(rows, keys) for rows, key_tiles in attention.tiles(mask, size, size) for keys, _ in key_tiles]
    assert sum((rows.stop - rows.start) * (keys.stop - keys.start) for rows, keys in tiles) < 1.04 * needed


def kernels_equal_reference(target, mask, keys, heads, kv_heads, dim, batch=2):
    queries = mask.start.shape[1]
    q, grad = target.randn(2, batch, heads, queries, dim).transpose(2, 3)
    k, v = target.randn(batch, keys, 2, kv_heads, dim).unbind(2)
    expected = attention_forward(q, k, v, mask, dim**-0.5, fused=False)
    target.close(attention_forward(q, k, v, mask, dim**-0.5), expected)
    out, lse = expected[0].float(), expected[1].clone()
    elsewhere = torch.randn_like(lse)
    elsewhere[..., ::2] = -torch.inf
    merge_(out, lse, torch.randn_like(out), elsewhere, fused=False)
    arguments = grad, q, k, v, out.to(q.dtype), lse, mask, dim**-0.5
    target.close(attention_backward(*arguments), attention_backward(*arguments, fused=False))


@pytest.mark.parametrize(
    ("kind", "heads", "dim", "extras"),
    [
        ("window", (2, 1), 16, {}),
        ("padding", (1, 1), 5, {"softcap": 1.5}),
        ("holes", (2, 2), 40, {"dropout": 0.3, "seed": 2**31 - 1, "head_offset": 3}),
        ("ragged", (2, 1), 16, {"softcap": 2, "dropout": 0.5}),
    ],
)
@pytest.mark.sample(2)
def test_kernels_equal_reference(target, kind, heads, dim, extras):
    """With the least tiles, so that a short block has whole, cut, ragged and empty ones."""
    mask = block(make_mask(kind, 72, target.device, **extras), slice(15, 66), slice(3, 53))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_launch, "tilings", lambda q: [attention_launch.Tiling(16, 16, 4, 2)] * 3)
        kernels_equal_reference(target, mask, 50, *heads, dim, batch=1 if kind == "window" else 2)


@pytest.mark.parametrize("hopper", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.sample(4)
def test_every_tiling_equals_reference(target, hopper, dim):
    if target.device == "cuda" and hopper and not attention_launch.is_hopper(torch.device("cuda")):
        pytest.skip("needs Hopper's shared memory")
    tokens = 1500 if target.device == "cuda" else 35 if target.dtype == torch.float32 else 135
    mask = block(make_mask("causal", 2 * tokens, target.device), slice(tokens - 9, 2 * tokens - 9), slice(0, tokens))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention_launch, "is_hopper", lambda device: hopper)
        kernels_equal_reference(target, mask, tokens, 1, 1, dim, batch=1)


def test_kernels_give_zeros_for_an_empty_block(target):
    kernels_equal_reference(target, block(make_mask("causal", 9, target.device), slice(0, 1), slice(5, 6)), 1, 1, 1, 8)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dim", "extras"), [(64, {}), (128, {}), (96, {"dropout": 0.1}), (256, {"softcap": 2.0})])
def test_kernels_equal_reference_at_length(kind, dim, extras):
    torch.manual_seed(0)
    mask = block(make_mask(kind, 3000, "cuda", **extras), slice(901, 3000), slice(77, 2500))
    kernels_equal_reference(Target("cuda", torch.bfloat16), mask, 2423, 6, 2, dim)


@pytest.mark.parametrize(("dim", "value_dim"), [(24, 16), (16, 40), pytest.param(512, 512, marks=pytest.mark.slow)])
def test_values_of_another_width_and_wide_heads(target, dim, value_dim):
    if dim > 256 and target.dtype == torch.float32:
        return kernels_equal_reference(target, make_mask("causal", 9, target.device), 9, 1, 1, 256, batch=1)
    q, k, v, grad = (target.randn(1, 37, *shape) for shape in ((2, dim), (1, dim), (1, value_dim), (2, value_dim)))
    mask, results = make_mask("window", 37, target.device), []
    for fused in (True, False):
        out, lse = attention_forward(q, k, v, mask, dim**-0.5, fused=fused)
        results.append((out, lse, *attention_backward(grad, q, k, v, out, lse, mask, dim**-0.5, fused=fused)))
    target.close(*results)
