"""One block of attention, on the fastest operator that can take it. Tensors are [batch, tokens, heads, dim]."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from equishard.backends.torch.utils import torch_compat
from equishard.kernels.attention import BlockMask, attention_backward, attention_forward

_OPERATORS: dict[str, tuple[Callable[..., Sequence[Tensor]], Callable[..., Sequence[Tensor]]]] = {
    "cuDNN": (torch_compat.cudnn_forward, torch_compat.cudnn_backward),
    "flash": (torch_compat.flash_forward, torch_compat.flash_backward),
    "CPU flash": (torch_compat.cpu_forward, torch_compat.cpu_backward),
}


def choose(q: Tensor, k: Tensor, causal: bool) -> str | None:
    """The operator for a block with no mask or a plainly causal one. None leaves it to the masked kernel."""
    if q.is_cpu:
        return "CPU flash"
    if not q.is_cuda or q.shape[-1] % 8:
        return None
    with torch.inference_mode(False), torch.enable_grad():  # some shapes have a forward but no backward
        q, k = (torch.empty_like(t).transpose(1, 2).requires_grad_() for t in (q, k))
        params = torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, causal, q.shape[1] != k.shape[1])
        if min(q.shape[2], k.shape[2]) > 1 and torch.backends.cuda.can_use_cudnn_attention(params):
            return "cuDNN"
        return "flash" if torch.backends.cuda.can_use_flash_attention(params) else None


def block_forward(
    q: Tensor, k: Tensor, v: Tensor, kind: str, mask: Callable[[], BlockMask], scale: float, fused: bool
) -> tuple[Tensor, Tensor]:
    """The block's output and its log-sum-exp [batch, heads, tokens]. The inputs are contiguous."""
    if kind == "cut" or (name := choose(q, k, kind == "causal")) is None:
        return attention_forward(q, k, v, mask(), scale, fused=fused)
    out, lse = _OPERATORS[name][0](*(t.transpose(1, 2) for t in (q, k, v)), kind == "causal", scale)
    return out.transpose(1, 2), lse


def block_backward(
    tensors: Sequence[Tensor], kind: str, mask: Callable[[], BlockMask], scale: float, fused: bool
) -> Sequence[Tensor]:
    """(grad, q, k, v, out, lse) → the block's share of (dq, dk, dv). `out` and `lse` are merged over all blocks."""
    grad, q, k, v, out, lse = tensors
    if kind == "cut" or (name := choose(q, k, kind == "causal")) is None:
        return attention_backward(grad, q, k, v, out, lse, mask(), scale, fused=fused)
    grads = _OPERATORS[name][1]([*(t.transpose(1, 2) for t in tensors[:5]), lse], kind == "causal", scale)
    return [grad.transpose(1, 2) for grad in grads]
