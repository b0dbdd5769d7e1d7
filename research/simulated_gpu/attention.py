"""torch's GPU attention operators. Their contracts follow torch's CUDA sources; their values come from the CPU's."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.research.simulated_gpu.durations import Duration
from equishard.research.simulated_gpu.gpu import SimulatedGPU

OPERATORS = {
    f"_scaled_dot_product_{backend}_attention{direction}": backend
    for backend in ("cudnn", "flash", "efficient")
    for direction in ("", "_backward")
} | dict.fromkeys(("_flash_attention_forward", "_flash_attention_backward"), "varlen")
_MODELS_OWN = ("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward")
"""What `scaled_dot_product_attention` runs here. It is timed as the operator that a GPU would choose."""
TIMED = {*OPERATORS, *_MODELS_OWN}

_TILE = 128  # of FlashAttention's queries and keys
_HALF = (torch.bfloat16, torch.float16)
_OVERFLOWING_LSE = -88.7  # exp(−lse) no longer fits fp32


def objection(gpu: SimulatedGPU, backend: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str | None:
    """Why `backend` cannot take these [batch, heads, tokens, dim] tensors; None if it can."""
    dim, efficient = q.shape[3], backend == "efficient"
    widest = {"cudnn": 128, "flash": 256, "efficient": 2**16}[backend]
    rules = {
        "this GPU has no cuDNN": backend == "cudnn" and gpu.profile.cudnn is None,
        f"it does not take {q.dtype}": q.dtype not in (*_HALF, *[torch.float32] * efficient),
        "the dtypes differ": not q.dtype == k.dtype == v.dtype,
        f"it does not take heads of size {dim}": dim > widest or dim * q.itemsize % 16,
        "the last dimension must have stride 1": any(t.stride(3) != 1 for t in (q, k, v)),
        "rows must be 16-byte aligned": any(
            size > 1 and stride * t.itemsize % 16
            for t in (q, k, v)
            for size, stride in zip(t.shape[:3], t.stride()[:3], strict=True)
        ),
        "it does not take grouped heads": efficient and q.shape[1] != k.shape[1],
        "it does not take a single key": backend == "cudnn" and k.shape[2] == 1,
        "the operators disagree on a causal mask that is not square": causal and q.shape[2] != k.shape[2],
    }
    return next((why for why, broken in rules.items() if broken), None)


def run(gpu: SimulatedGPU, operator: Any, given: dict[str, Any], values: bool) -> tuple[Any, ...]:
    name = operator.overloadpacket.__name__
    backend, backward = OPERATORS[name], name.endswith("_backward")
    if backend == "varlen":
        return _run_varlen(gpu, name, given, values)
    q, k, v, causal, scale = (
        *(given[key] for key in ("query", "key", "value")),
        given.get("is_causal"),
        given.get("scale"),
    )
    if given.get("attn_bias") is not None or given.get("dropout_p"):
        raise NotImplementedError(f"The simulated GPU runs {name} without a bias or dropout only.")
    lse_shape = _lse_shape(gpu, backend, q)
    why = objection(gpu, backend, q, k, v, bool(causal))
    if backward and why is None:
        lse = given["logsumexp"]
        if (lse.dtype, lse.shape) != (torch.float32, lse_shape) or not lse.is_contiguous():
            why = f"the log-sum-exp must be contiguous, fp32 and of shape {list(lse_shape)}"
        elif given["out"].dtype != q.dtype or given["out"].stride(3) != 1:
            why = "the output must have the queries' dtype and a last dimension of stride 1"
    if why is not None:
        gpu.fail("operator contract", f"{name} cannot run: {why}")
    if backend == "cudnn" and (plan := (name, q.shape, k.shape, q.stride(), k.stride(), causal)) not in gpu.cudnn_plans:
        gpu.cudnn_plans.add(plan)
        gpu.report.cudnn_plans += 1

    results: list[Tensor] = [torch.empty_like(t) for t in ((q, k, v) if backward else (q,))]
    wide = [t.float() for t in (q, k, v)] if values else []
    if backward and values:
        lse = given["logsumexp"].flatten(2)[..., : q.shape[2]].contiguous()
        grad = given["grad_out_" if backend == "efficient" else "grad_out"].float()
        grads = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            grad, *wide, given["out"].float(), lse, 0.0, bool(causal), scale=scale
        )
        for result, value in zip(results, grads, strict=True):
            result.copy_(value)
        if backend == "cudnn" and _has_padding_bug(gpu, k.shape[2]):
            results[0].masked_fill_(lse[..., None] < _OVERFLOWING_LSE, torch.nan)
    elif not backward:
        results.append(torch.empty(lse_shape, dtype=torch.float32))
        if values:
            out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*wide, 0.0, bool(causal), scale=scale)
            results[0].copy_(out)
            results[1].flatten(2).copy_(F.pad(lse, (0, lse_shape[2] - q.shape[2]), value=torch.inf))
    rest = operator._schema.returns[len(results) :]
    return *results, *(torch.empty(0) if str(extra.type) == "Tensor" else 0 for extra in rest)


def duration(gpu: SimulatedGPU, name: str, given: dict[str, Any]) -> Duration:
    """FlashAttention-3 and 4 are assumed to run at cuDNN's rate. A mask lets no pair be skipped."""
    rates = gpu.profile.rates
    backend = OPERATORS.get(name)
    q, k, v = (given[key] for key in ("query", "key", "value"))
    if backend == "varlen":
        window = _window(given)
        lengths = given["cum_seq_q"].diff().tolist()
        pairs = q.shape[1] * sum(_tiles(length, window or length) for length in lengths) * _TILE**2
    else:
        pairs = q.shape[:3].numel() * k.shape[2] / (2 if given.get("is_causal") else 1)
    newer_flash = backend in ("flash", "varlen") and torch.nn.attention.current_flash_attention_impl()
    chooses_cudnn = backend is None and gpu.profile.cudnn and gpu.profile.capability[0] >= 9
    rate = rates.cudnn if backend == "cudnn" or newer_flash or chooses_cudnn else rates.flash
    return gpu.durations.attention(rate, pairs, q, v, name.endswith("_backward"))


def _tiles(length: int, window: int) -> int:
    """Those that causal attention within one sequence visits."""
    return sum(first // _TILE - max(first - window + 1, 0) // _TILE + 1 for first in range(0, length, _TILE))


def _window(given: dict[str, Any]) -> int | None:
    left = given.get("window_size_left")
    return None if left is None or left < 0 else left + 1


def _run_varlen(gpu: SimulatedGPU, name: str, given: dict[str, Any], values: bool) -> tuple[Any, ...]:
    """The operators behind `varlen_attn`, on [tokens, heads, dim]. Here they take causal self-attention only."""
    backward = name.endswith("_backward")
    q, k, v, edges = (given[key] for key in ("query", "key", "value", "cum_seq_q"))
    if edges is None or given["dropout_p"] or not given["is_causal"] or not torch.equal(edges, given["cum_seq_k"]):
        raise NotImplementedError(f"The simulated GPU runs {name} only causally, on packed sequences, without dropout.")
    lse_shape = q.shape[1], q.shape[0]
    lse = given.get("logsumexp")
    rules = {
        "the sequences' edges must be int32, and end at the last token": edges.dtype != torch.int32
        or edges[-1] != len(q),
        "a sequence is longer than max_q or max_k": edges.diff().max() > min(given["max_q"], given["max_k"]),
        "the keys and values differ in shape": k.shape != v.shape,
        f"the log-sum-exp must be contiguous, fp32 and of shape {list(lse_shape)}": lse is not None
        and (lse.dtype, lse.shape, lse.is_contiguous()) != (torch.float32, lse_shape, True),
    }
    why = objection(gpu, "flash", q.transpose(0, 1)[None], k.transpose(0, 1)[None], v.transpose(0, 1)[None], True)
    if why := why or next((why for why, broken in rules.items() if broken), None):
        gpu.fail("operator contract", f"{name} cannot run: {why}")

    results = [torch.empty_like(t) for t in (q, k, v)] if backward else [torch.empty_like(q), torch.empty(lse_shape)]
    for start, stop in itertools.pairwise(edges.tolist()) if values else ():
        distance = torch.arange(stop - start)[:, None] - torch.arange(stop - start)
        hidden = (distance < 0) | (distance >= (_window(given) or stop - start))
        settings = {
            "attn_mask": torch.zeros(hidden.shape).masked_fill_(hidden, -torch.inf),
            "scale": given.get("scale"),
        }
        names = ("grad_out", "query", "key", "value", "out") if backward else ("query", "key", "value")
        wide = [given[key][start:stop].float().transpose(0, 1)[None] for key in names]
        if lse is None:
            *parts, own = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*wide, **settings)
            results[1][:, start:stop] = own[0]
        else:
            parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                *wide, lse[None, :, start:stop].contiguous(), 0.0, False, **settings
            )
        for result, part in zip(results, parts, strict=False):
            result[start:stop] = part[0].transpose(0, 1)
    return tuple(results) if backward else (*results, *(torch.empty(0) for _ in range(3)))


def _lse_shape(gpu: SimulatedGPU, backend: str, q: Tensor) -> tuple[int, ...]:
    batch, heads, tokens, _ = q.shape
    if backend == "efficient" and not gpu.profile.rocm:
        return batch, heads, -(-tokens // 32) * 32
    return (batch, heads, tokens, 1) if backend == "cudnn" else (batch, heads, tokens)


def _has_padding_bug(gpu: SimulatedGPU, keys: int) -> bool:
    """Before 9.26, cuDNN's backward on Hopper gives NaN for very negative rows if half a tile of keys is padding."""
    return gpu.profile.capability[0] == 9 and (gpu.profile.cudnn or 0) < 92600 and keys % 128 == 64
