"""The chunk schedule, and chunked attention, against a dense mask."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from equishard.backends.torch import fpdt_attention
from equishard.schedule import Schedule, visibility
from tests.equivalence.search import SCALE, seeded

pytestmark = pytest.mark.equivalence


@st.composite
def masks(draw):
    """Rows, tokens, and the keyword arguments of `visibility`."""
    shape = draw(st.integers(1, 3)), draw(st.integers(1, 20))
    return *shape, {
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.integers(1, 22)),
        "documents": draw(st.none() | arrays(np.int64, shape, elements=st.integers(0, 2))),
        "valid": draw(st.none() | arrays(bool, shape)),
    }


def dense(rows, tokens, causal, window, documents, valid):
    seen = np.zeros((rows, tokens, tokens), bool)
    for row, query, key in np.ndindex(seen.shape):
        between = slice(min(query, key), max(query, key) + 1)
        seen[row, query, key] = (
            (key <= query or not causal)
            and (window is None or abs(query - key) < window)
            and (documents is None or len(set(documents[row, between])) == 1)
            and (valid is None or valid[row, key])
        )
    return seen


@seeded(100 * SCALE)
@given(st.integers(1, 60), st.integers(1, 70), st.integers(1, 8), st.integers(1, 4))
def test_pieces_hold_each_token_once_in_order(tokens, chunk, ranks, multiple):
    schedule = Schedule(tokens, chunk, ranks, multiple)
    pieces = [(schedule.piece(i, rank), schedule.width(i)) for i in range(len(schedule)) for rank in range(ranks)]
    assert [token for piece, _ in pieces for token in piece] == list(range(tokens))
    assert all(len(piece) <= width and width % multiple == 0 for piece, width in pieces)


@seeded(300 * SCALE)
@given(masks(), st.integers(1, 8))
def test_visibility_and_its_blocks_equal_the_dense_mask(drawn, chunk):
    rows, tokens, mask = drawn
    seen, found, keys = dense(rows, tokens, **mask), visibility(tokens, **mask), np.arange(tokens)
    inside = (found.start[..., None] <= keys) & (keys < found.stop[..., None])
    assert (seen == (inside if found.valid is None else inside & found.valid[:, None])).all()
    schedule = Schedule(tokens, chunk)
    for index in range(len(schedule)):
        kinds = dict(found.blocks(schedule, index))
        for other in range(len(schedule)):
            block, kind = seen[:, schedule.span(index)][:, :, schedule.span(other)], kinds.get(other)
            assert (kind == "full") == block.all()
            assert kind is not None or not block.any()
            assert kind is None or block.any() or found.valid is not None  # only holes cost a needless visit
            assert kind != "causal" or (block == np.tri(*block.shape[1:], dtype=bool)).all()


@seeded(100 * SCALE)
@given(masks(), st.integers(2, 8), st.integers(1, 3), st.integers(1, 3), st.booleans(), st.sampled_from([1, 100]))
def test_chunked_attention_equals_dense_attention(drawn, chunk, key_value_heads, group, offload, spread):
    rows, tokens, mask = drawn
    generator = torch.Generator().manual_seed(0)
    shapes = [(rows, tokens, key_value_heads * repeats, 4) for repeats in (group, 1, 1, group)]
    q, k, v, dy = (torch.randn(shape, generator=generator, dtype=torch.float64).requires_grad_() for shape in shapes)
    seen = torch.from_numpy(dense(rows, tokens, **mask))[:, None]
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k.repeat_interleave(group, 2)) * spread
    weights = scores.masked_fill(~seen, -1e300).softmax(-1) * seen
    expected = torch.einsum("bhqk,bkhd->bqhd", weights, v.repeat_interleave(group, 2))
    options = {{"valid": "attention_mask"}.get(key, key): value for key, value in mask.items()}
    got = fpdt_attention(q, k, v, chunk=chunk, offload=offload, scale=spread, **options)
    results = [(out, *torch.autograd.grad(out, (q, k, v), dy)) for out in (got, expected)]
    torch.testing.assert_close(*results, rtol=1e-10, atol=1e-10)
