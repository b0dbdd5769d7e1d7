"""The Triton kernels of block attention: FlashAttention-2's algorithm (Dao, 2023) over the spans of a `BlockMask`.

A program owns one tile of M queries (forward, dq) or of N keys (dk and dv), so nothing is added atomically and results
repeat bit for bit. It runs its loop twice: over whole tiles with no mask at all, then over cut ones. Scores are in
units of log 2. Per-token vectors are padded to a multiple of 128. `cap` is None without a soft cap, `valid` without
holes, and the hashes without dropout; each of these removes its code at compile time.
"""

from __future__ import annotations

from equishard.kernels.mask import survives
from equishard.kernels.runtime import jit, tanh, tl

VARYING = ("threshold", "queries", "keys", "heads", "group")


@jit(*VARYING)
def forward_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, lse: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, out_strides: tl.tuple,
    spans: tl.tensor, start: tl.tensor, stop: tl.tensor, valid: tl.tensor | None,
    query_hash: tl.tensor | None, key_hash: tl.tensor | None, threshold: int, boost: float,
    gain: float, cap: float | None, queries: int, keys: int, heads: int, group: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    row, head, tile, span = _place(spans, queries, heads, M, True)
    query = tile * M + tl.arange(0, M)
    q_tile = _load(q, q_strides, row, head, tile, queries, M, DIM, WIDTH, True)
    low, high = _vector(start, row, queries, query)[:, None], _vector(stop, row, queries, query)[:, None]
    if query_hash is not None:
        words = _vector(query_hash, row * heads + head, queries, query)[:, None]

    # A finite floor, so that a row that has seen nothing yet subtracts no infinity from another.
    top, total = tl.full((M,), -1e38, tl.float32), tl.zeros((M,), tl.float32)
    acc = tl.zeros((M, V_WIDTH), tl.float32)
    for cut in tl.static_range(2):
        for step in range(span[cut]):
            at = _visit(span, step, cut)
            key = at * N + tl.arange(0, N)
            k_tile = _load(k, k_strides, row, head // group, at, keys, N, DIM, WIDTH, cut)
            scores, _slope = _scores(q_tile, k_tile, gain, cap)
            if cut:
                scores = _hide(scores, low, high, key[None, :], valid, row, keys)
            peak = tl.maximum(top, tl.max(scores, 1))
            decay, weights = tl.exp2(top - peak), tl.exp2(scores - peak[:, None])
            top, total = peak, total * decay + tl.sum(weights, 1)
            if query_hash is not None:
                weights = tl.where(survives(words, tl.load(key_hash + key)[None, :], threshold), weights, 0.0)
            v_tile = _load(v, v_strides, row, head // group, at, keys, N, V_DIM, V_WIDTH, cut)
            acc = _dot(weights, v_tile, acc * decay[:, None])

    blind = total == 0
    total = tl.where(blind, 1.0, total)
    _store(out, out_strides, row, head, tile, queries, acc * (boost / total)[:, None], M, V_DIM, V_WIDTH)
    natural = tl.where(blind, -float("inf"), (top + tl.log2(total)) * 0.6931471805599453)
    tl.store(lse + (row * heads + head) * queries + query, natural, query < queries)


@jit(*VARYING)
def query_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, out: tl.tensor, dq: tl.tensor,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, grad_strides: tl.tuple, out_strides: tl.tuple,
    dq_strides: tl.tuple, norms: tl.tensor, deltas: tl.tensor, scale: float,
    spans: tl.tensor, start: tl.tensor, stop: tl.tensor, valid: tl.tensor | None,
    query_hash: tl.tensor | None, key_hash: tl.tensor | None, threshold: int, boost: float,
    gain: float, cap: float | None, queries: int, keys: int, heads: int, group: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dq, and `deltas` = sum(grad * out) per query for `key_gradient_kernel`."""
    row, head, tile, span = _place(spans, queries, heads, M, True)
    query = tile * M + tl.arange(0, M)
    q_tile = _load(q, q_strides, row, head, tile, queries, M, DIM, WIDTH, True)
    grad_tile = _load(grad, grad_strides, row, head, tile, queries, M, V_DIM, V_WIDTH, True)
    out_tile = _load(out, out_strides, row, head, tile, queries, M, V_DIM, V_WIDTH, True)
    delta = tl.sum(grad_tile.to(tl.float32) * out_tile.to(tl.float32), 1)
    tl.store(deltas + (row * heads + head) * _padded(queries) + query, delta)
    norm = _vector(norms, row * heads + head, queries, query)[:, None]
    low, high = _vector(start, row, queries, query)[:, None], _vector(stop, row, queries, query)[:, None]
    if query_hash is not None:
        words = _vector(query_hash, row * heads + head, queries, query)[:, None]

    acc = tl.zeros((M, WIDTH), tl.float32)
    for cut in tl.static_range(2):
        for step in range(span[cut]):
            at = _visit(span, step, cut)
            key = at * N + tl.arange(0, N)
            k_tile = _load(k, k_strides, row, head // group, at, keys, N, DIM, WIDTH, cut)
            v_tile = _load(v, v_strides, row, head // group, at, keys, N, V_DIM, V_WIDTH, cut)
            scores, slope = _scores(q_tile, k_tile, gain, cap)
            if cut:
                scores = _hide(scores, low, high, key[None, :], valid, row, keys)
            weights = tl.exp2(scores - norm)
            dweights = _dot(grad_tile, tl.trans(v_tile), None)
            if query_hash is not None:
                kept = survives(words, tl.load(key_hash + key)[None, :], threshold)
                dweights = tl.where(kept, dweights * boost, 0.0)
            acc = _dot(weights * (dweights - delta[:, None]) * slope, k_tile, acc)
    _store(dq, dq_strides, row, head, tile, queries, acc * scale, M, DIM, WIDTH)


@jit(*VARYING)
def key_gradient_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, grad: tl.tensor, dk: tl.tensor | None, dv: tl.tensor | None,
    q_strides: tl.tuple, k_strides: tl.tuple, v_strides: tl.tuple, grad_strides: tl.tuple, dk_strides: tl.tuple,
    dv_strides: tl.tuple, norms: tl.tensor, deltas: tl.tensor, scale: float,
    spans: tl.tensor, start: tl.tensor, stop: tl.tensor, valid: tl.tensor | None,
    query_hash: tl.tensor | None, key_hash: tl.tensor | None, threshold: int, boost: float,
    gain: float, cap: float | None, queries: int, keys: int, heads: int, group: int,
    DIM: tl.constexpr, WIDTH: tl.constexpr, V_DIM: tl.constexpr, V_WIDTH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Writes dk and dv, summed over the query heads of a group. Its scores are transposed: [keys, queries].

    If one of the two is None, the compiler drops the work that only it needs.
    """
    row, kv_head, tile, span = _place(spans, keys, heads // group, N, False)
    key = tile * N + tl.arange(0, N)
    k_tile = _load(k, k_strides, row, kv_head, tile, keys, N, DIM, WIDTH, True)
    v_tile = _load(v, v_strides, row, kv_head, tile, keys, N, V_DIM, V_WIDTH, True)
    if query_hash is not None:
        words = tl.load(key_hash + key)[:, None]

    k_acc, v_acc = tl.zeros((N, WIDTH), tl.float32), tl.zeros((N, V_WIDTH), tl.float32)
    for cut in tl.static_range(2):
        for member in range(group):
            head = kv_head * group + member
            for step in range(span[cut]):
                at = _visit(span, step, cut)
                query = at * M + tl.arange(0, M)
                q_tile = _load(q, q_strides, row, head, at, queries, M, DIM, WIDTH, cut)
                grad_tile = _load(grad, grad_strides, row, head, at, queries, M, V_DIM, V_WIDTH, cut)
                scores, slope = _scores(k_tile, q_tile, gain, cap)
                if cut:
                    low, high = _vector(start, row, queries, query), _vector(stop, row, queries, query)
                    scores = _hide(scores, low[None, :], high[None, :], key[:, None], valid, row, keys)
                weights = tl.exp2(scores - _vector(norms, row * heads + head, queries, query)[None, :])
                dropped = weights
                if query_hash is not None:
                    kept = survives(_vector(query_hash, row * heads + head, queries, query)[None, :], words, threshold)
                    dropped = tl.where(kept, weights, 0.0)
                v_acc = _dot(dropped, grad_tile, v_acc)
                dweights = _dot(v_tile, tl.trans(grad_tile), None)
                if query_hash is not None:
                    dweights = tl.where(kept, dweights * boost, 0.0)
                delta = _vector(deltas, row * heads + head, queries, query)[None, :]
                k_acc = _dot(weights * (dweights - delta) * slope, q_tile, k_acc)
    if dk is not None:
        _store(dk, dk_strides, row, kv_head, tile, keys, k_acc * scale, N, DIM, WIDTH)
    if dv is not None:
        _store(dv, dv_strides, row, kv_head, tile, keys, v_acc * boost, N, V_DIM, V_WIDTH)


@jit()
def _place(spans: tl.tensor, tokens: int, heads: int, TILE: tl.constexpr, REVERSE: tl.constexpr) -> tl.tuple:
    """This program's row, head, tile and span. Under a causal mask, the longest programs of a head start first."""
    tiles = tl.cdiv(tokens, TILE)
    tile, rest = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    if REVERSE:
        tile = tiles - 1 - tile
    row = (rest // heads).to(tl.int64)
    spans += (row * tiles + tile) * 4
    return row, rest % heads, tile, (tl.load(spans), tl.load(spans + 1), tl.load(spans + 2), tl.load(spans + 3))


@jit()
def _visit(span: tl.tuple, step: int, CUT: tl.constexpr) -> tl.tensor:
    """The tile of a loop's `step`. The loop over cut tiles jumps over the whole ones."""
    whole, _cut, whole_first, first = span
    at = whole_first + step
    if CUT:
        at = first + step + tl.where(first + step >= whole_first, whole, 0)
    return at


@jit()
def _scores(left: tl.tensor, right: tl.tensor, gain: float, cap: float | None) -> tl.tuple:
    """The scores of a tile, and the derivative of the soft cap at each."""
    scores, slope = _dot(left, tl.trans(right), None) * gain, 1.0
    if cap is not None:
        bent = tanh(scores)
        scores, slope = bent * cap, 1 - bent * bent
    return scores, slope


@jit()
def _hide(
    scores: tl.tensor, low: tl.tensor, high: tl.tensor, key: tl.tensor, valid: tl.tensor | None, row: int, keys: int
) -> tl.tensor:
    seen = (key >= low) & (key < high)
    if valid is not None:
        seen &= _vector(valid, row, keys, key) != 0
    return tl.where(seen, scores, -float("inf"))


@jit()
def _dot(left: tl.tensor, right: tl.tensor, acc: tl.tensor | None) -> tl.tensor:
    """acc + left @ right in `right`'s dtype, added up in fp32. fp32 operands are not rounded to TF32."""
    return tl.dot(left.to(right.dtype), right, acc, input_precision="ieee")


@jit()
def _padded(tokens: int) -> tl.tensor:
    return (tokens + 127) // 128 * 128


@jit()
def _vector(base: tl.tensor, row: int, tokens: int, index: tl.tensor) -> tl.tensor:
    return tl.load(base + row * _padded(tokens) + index)


@jit()
def _address(
    base: tl.tensor, strides: tl.tuple, row: tl.tensor, head: tl.tensor, tile: tl.tensor,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to a tile: a 64-bit corner, plus 32-bit offsets that no loop changes."""
    corner = base + row * strides[0] + head.to(tl.int64) * strides[2] + tile.to(tl.int64) * TILE * strides[1]
    return corner + (tl.arange(0, TILE)[:, None] * strides[1] + tl.arange(0, WIDTH)[None, :])


@jit()
def _inside(tile: int, tokens: int, TILE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    return (tl.arange(0, TILE)[:, None] < tokens - tile * TILE) & (tl.arange(0, WIDTH)[None, :] < DIM)


@jit()
def _load(
    base: tl.tensor, strides: tl.tuple, row: int, head: int, tile: int, tokens: int,
    TILE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A tile of [batch, tokens, heads, DIM], widened with zeros. Only a `RAGGED` one may pass the last token."""
    pointers = _address(base, strides, row, head, tile, TILE, WIDTH)
    if RAGGED or DIM < WIDTH:
        values = tl.load(pointers, _inside(tile, tokens, TILE, DIM, WIDTH), 0.0)
    else:
        values = tl.load(pointers)
    return values


@jit()
def _store(
    base: tl.tensor, strides: tl.tuple, row: int, head: int, tile: int, tokens: int, values: tl.tensor,
    TILE: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    tl.store(_address(base, strides, row, head, tile, TILE, WIDTH), values, _inside(tile, tokens, TILE, DIM, WIDTH))
