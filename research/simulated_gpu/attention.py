"""torch's GPU attention operators. Their contracts follow torch's CUDA sources; their values come from the CPU's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.research.simulated_gpu.gpu import SimulatedGPU

OPERATORS = {
    f"_scaled_dot_product_{backend}_attention{direction}": backend
    for backend in ("cudnn", "flash", "efficient")
    for direction in ("", "_backward")
}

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


def _lse_shape(gpu: SimulatedGPU, backend: str, q: Tensor) -> tuple[int, ...]:
    batch, heads, tokens, _ = q.shape
    if backend == "efficient" and not gpu.profile.rocm:
        return batch, heads, -(-tokens // 32) * 32
    return (batch, heads, tokens, 1) if backend == "cudnn" else (batch, heads, tokens)


def _has_padding_bug(gpu: SimulatedGPU, keys: int) -> bool:
    """Before 9.26, cuDNN's backward on Hopper gives NaN for very negative rows if half a tile of keys is padding."""
    return gpu.profile.capability[0] == 9 and (gpu.profile.cudnn or 0) < 92600 and keys % 128 == 64
