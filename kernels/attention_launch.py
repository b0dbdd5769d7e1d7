"""The host's side of the attention kernels: tile sizes, aligned operands and the launches."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.kernels.attention_triton import forward_kernel, key_gradient_kernel, query_gradient_kernel
from equishard.kernels.mask import PAD, BlockMask, key_spans, padded, query_spans
from equishard.kernels.runtime import cdiv, launch, power_of_two

LOG2E = math.log2(math.e)


class Tiling(NamedTuple):
    """The tile of a kernel, its warps, and the depth of its pipeline of loads."""

    queries: int
    keys: int
    warps: int
    stages: int
    apart: bool = False
    """Compute dk and dv in a launch each, as the registers cannot hold both."""


# For each largest head size: the forward, dq and dk/dv kernels. Only Hopper's need over 99 KiB of shared memory.
HOPPER = {
    64: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: (Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 128, 8, 3)),
    256: (Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(32, 128, 8, 2, apart=True)),
    512: (Tiling(64, 32, 8, 1), Tiling(32, 32, 8, 1), Tiling(32, 32, 8, 1, apart=True)),
}
OTHERS = {
    64: (Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3), Tiling(32, 64, 4, 3)),
    128: (Tiling(128, 32, 8, 3), Tiling(64, 32, 4, 3), Tiling(32, 64, 4, 2)),
    256: (Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 8, 1)),
    512: (Tiling(32, 16, 8, 1), Tiling(16, 16, 8, 1), Tiling(16, 16, 8, 1)),
}
# An MI300 has 64 KiB of shared memory, and 64 threads in a warp.
ROCM = {
    64: (Tiling(128, 64, 4, 1), Tiling(64, 64, 4, 1), Tiling(32, 64, 4, 1)),
    128: (Tiling(128, 32, 4, 1), Tiling(64, 32, 4, 1), Tiling(32, 64, 4, 1)),
    256: (Tiling(64, 32, 4, 1), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1)),
}
FP32 = {
    64: (Tiling(32, 32, 4, 1),) * 3,
    128: (Tiling(32, 16, 8, 1), Tiling(32, 16, 8, 1), Tiling(16, 32, 8, 1)),
    256: (Tiling(16, 16, 8, 1),) * 3,
}


def is_hopper(device: torch.device) -> bool:
    """Whether `device` is an H100, an H200 or one of their kin. AMD's MI200 and MI300 report capability 9 too."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device)[0] == 9


def tilings(q: Tensor, value_size: int = 0) -> tuple[Tiling, ...]:
    """The tilings of the three kernels for these queries, and values of this size."""
    if q.dtype == torch.float32:
        table = FP32
    elif torch.version.hip:
        table = ROCM
    else:
        table = HOPPER if is_hopper(q.device) else OTHERS
    return table[max(power_of_two(max(q.shape[-1], value_size)), 64)]


def forward(q: Tensor, k: Tensor, v: Tensor, mask: BlockMask, scale: float) -> tuple[Tensor, Tensor]:
    """`attention_forward` as a kernel."""
    (batch, queries, heads, _), dim = q.shape, v.shape[-1]
    q, k, v = map(_aligned, (q, k, v))
    out, lse = q.new_empty(batch, queries, heads, v.shape[-1]), q.new_empty(batch, heads, queries, dtype=torch.float32)
    tiling = tilings(q, v.shape[-1])[0]
    spans = key_spans(mask, k.shape[1], tiling.queries, tiling.keys)
    operands = (q, k, v, out, lse, *map(_strides, (q, k, v, out)))
    _run(forward_kernel, tiling, spans, heads, operands, _settings(q, k, mask, scale))
    return out[..., :dim].contiguous(), lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, mask: BlockMask, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """`attention_backward` as two kernels."""
    (_, queries, heads, dim), (_, keys, _, value_dim) = q.shape, v.shape
    q, k, v, grad, out = map(_aligned, (q, k, v, grad.to(q.dtype), out))
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    # An infinite normaliser gives weight 0 to every key: for queries that see nothing, and for the padding.
    norms = (lse.float() * LOG2E).masked_fill_(lse == -torch.inf, torch.inf)
    norms = F.pad(norms, (0, -queries % PAD), value=torch.inf).contiguous()
    shared, settings = (norms, torch.zeros_like(norms), float(scale)), _settings(q, k, mask, scale)
    _, by_query, by_key = tilings(q, v.shape[-1])

    tensors = (q, k, v, grad, out, dq)
    spans = key_spans(mask, keys, by_query.queries, by_query.keys)
    _run(query_gradient_kernel, by_query, spans, heads, (*tensors, *map(_strides, tensors), *shared), settings)
    strides = [_strides(x) for x in (q, k, v, grad, dk, dv)]
    spans = query_spans(mask, keys, by_key.queries, by_key.keys)
    for results in ((dk, None), (None, dv)) if by_key.apart else ((dk, dv),):
        _run(key_gradient_kernel, by_key, spans, k.shape[2], (q, k, v, grad, *results, *strides, *shared), settings)
    return dq[..., :dim].contiguous(), dk[..., :dim].contiguous(), dv[..., :value_dim].contiguous()


def _run(
    kernel: Any, tiling: Tiling, spans: Tensor, heads: int, operands: tuple[Any, ...], settings: tuple[Any, ...]
) -> None:
    (batch, _, _, dim), value_dim = operands[0].shape, operands[2].shape[-1]
    launch(
        kernel, batch * heads * spans.shape[1], *operands, spans.expand(batch, -1, -1).contiguous(), *settings,
        DIM=dim, WIDTH=power_of_two(dim), V_DIM=value_dim, V_WIDTH=power_of_two(value_dim),
        M=tiling.queries, N=tiling.keys,
        num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def _settings(q: Tensor, k: Tensor, mask: BlockMask, scale: float) -> tuple[Any, ...]:
    """The arguments that all three kernels take, from `start` to `group`."""
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    start, stop = (padded(bound.int().expand(batch, queries)) for bound in mask.intervals(keys))
    valid = None if mask.valid is None else padded(mask.valid.int().expand(batch, keys))
    hashes: tuple[Tensor | None, Tensor | None] = (None, None)
    if mask.dropout:
        hashes = mask.hashes(batch, heads, slice(0, start.shape[1]), slice(0, cdiv(keys, PAD) * PAD))
    gain, cap = (scale / mask.softcap, mask.softcap * LOG2E) if mask.softcap else (scale * LOG2E, None)
    return start, stop, valid, *hashes, mask.threshold, mask.boost, gain, cap, queries, keys, heads, heads // kv_heads


def _strides(x: Tensor) -> tuple[int, ...]:
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.stride()[:3], strict=True))


def _aligned(x: Tensor) -> Tensor:
    """`x` with rows that are aligned, dense and a multiple of 16 long, and tiles that 32-bit offsets can span.

    Ordinary tensors and their slices pass as they are. Copying the rest leaves one compiled variant, the pipelined one.
    """
    strides, dim = _strides(x), x.shape[-1]
    if x.stride(-1) == 1 and strides[1] < 2**31 // PAD and not any(n % 16 for n in (*strides, dim, x.data_ptr())):
        return x
    copy = x.new_zeros(*x.shape[:-1], cdiv(dim, 16) * 16)
    copy[..., :dim] = x
    return copy
