"""One block of attention, on the fastest operator that can take it. Tensors are [batch, tokens, heads, dim]."""

import functools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from equishard.backends.torch.utils import torch_compat
from equishard.kernels import selfcheck
from equishard.kernels.attention import BlockMask, attention_backward, attention_forward, sample_inputs, sample_mask

OPERATORS: dict[str, tuple[Callable[..., Sequence[Tensor]], Callable[..., Sequence[Tensor]]]] = {
    "cuDNN": (torch_compat.cudnn_forward, torch_compat.cudnn_backward),
    "flash": (torch_compat.flash_forward, torch_compat.flash_backward),
    "efficient": (torch_compat.efficient_forward, torch_compat.efficient_backward),
    "CPU flash": (torch_compat.cpu_forward, torch_compat.cpu_backward),
}

CUDNN_MULTIPLE = 128
"""Before 9.26, cuDNN's backward on Hopper gives NaN for very negative scores at some other lengths."""


def choose(q: Tensor, k: Tensor, causal: bool, recurring: bool) -> str | None:
    """The operator for a block with no mask or a plainly causal one. None leaves it to the masked kernel.

    Args:
        q, k: the block's queries and keys. Only their shapes, dtype and device matter.
        causal: whether the block lies on the diagonal.
        recurring: False for a short last chunk. Its length changes from batch to batch, and cuDNN takes half a second
            to plan each new one.
    """
    if q.is_cpu:
        return "CPU flash"
    if not q.is_cuda or q.shape[-1] % 8:
        return None
    for name in _candidates(q, k, causal, recurring):
        if selfcheck.passes(f"{name} attention", functools.partial(_sample, name), q.device, q.dtype, q.shape[-1]):
            return name
    return None


def _candidates(q: Tensor, k: Tensor, causal: bool, recurring: bool) -> Iterator[str]:
    def params(q: Tensor, k: Tensor) -> object:
        with torch.inference_mode(False):  # some shapes have a forward but no backward
            q, k = (
                torch.empty(t.shape, dtype=t.dtype, device=t.device).transpose(1, 2).requires_grad_() for t in (q, k)
            )
        return torch.backends.cuda.SDPAParams(q, k, k, None, 0.0, causal, q.shape[1] != k.shape[1])

    # Elsewhere than on Hopper and datacentre Blackwell, cuDNN is slower than flash.
    fast = not torch.version.hip and torch.cuda.get_device_capability(q.device)[0] in (9, 10)
    even = recurring and q.shape[1] == k.shape[1] and q.shape[1] % CUDNN_MULTIPLE == 0
    api, repeated = torch.backends.cuda, k[:, :, :1].expand(-1, -1, q.shape[2], -1)
    with torch.enable_grad():
        usable = {
            "cuDNN": fast and even and api.can_use_cudnn_attention(params(q, k)),  # type: ignore[arg-type]
            "flash": api.can_use_flash_attention(params(q, k)),  # type: ignore[arg-type]
            # In 16 bits the Triton kernel is faster, unless wide heads shrink its tiles.
            "efficient": (q.dtype == torch.float32 or q.shape[-1] > 256)
            and api.can_use_efficient_attention(params(q, repeated)),  # type: ignore[arg-type]
        }
    return (name for name, yes in usable.items() if yes)


def block_forward(
    operator: str | None,
    tensors: Sequence[Tensor],
    causal: bool,
    mask: Callable[[], BlockMask],
    scale: float,
    fused: bool,
) -> tuple[Tensor, Tensor]:
    """Contiguous (q, k, v) → the block's output, and its log-sum-exp [batch, heads, tokens]."""
    q, k, v = tensors
    if operator is None:
        return attention_forward(q, k, v, mask(), scale, fused=fused)
    out, lse = OPERATORS[operator][0](*_of_one_width(tensors), causal, scale)
    return out.transpose(1, 2)[..., : v.shape[-1]], lse


def block_backward(
    operator: str | None,
    tensors: Sequence[Tensor],
    causal: bool,
    mask: Callable[[], BlockMask],
    scale: float,
    fused: bool,
) -> Sequence[Tensor]:
    """(grad, q, k, v, out, lse) → the block's share of (dq, dk, dv). `out` and `lse` are merged over all blocks."""
    grad, q, k, v, out, lse = tensors
    if operator is None:
        return attention_backward(grad, q, k, v, out, lse, mask(), scale, fused=fused)
    grads = OPERATORS[operator][1]([*_of_one_width(tensors[:5]), lse], causal, scale)
    return [grad.transpose(1, 2)[..., : like.shape[-1]] for grad, like in zip(grads, (q, k, v), strict=True)]


def _of_one_width(tensors: Sequence[Tensor]) -> list[Tensor]:
    """As torch's operators take them: [batch, heads, tokens, dim], with zeros where keys or values are narrower."""
    width = max(tensor.shape[-1] for tensor in tensors)
    return [(t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1]))).transpose(1, 2) for t in tensors]


def _sample(name: str, random: selfcheck.Random, size: int, fused: bool) -> list[Tensor]:
    tokens, results = CUDNN_MULTIPLE if name == "cuDNN" else 72, list[Tensor]()
    grad, q, k, v = sample_inputs(random, tokens, size)
    for causal in (False, True):
        how = causal, functools.partial(sample_mask, tokens, q.device, causal), size**-0.5, False
        out, lse = (t.contiguous() for t in block_forward(name if fused else None, (q, k, v), *how))
        results += [out, lse, *block_backward(name if fused else None, (grad, q, k, v, out, lse), *how)]
    return [row for result in results for row in result]
