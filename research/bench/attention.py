"""Attention, forward and backward: one layer with its projections, and attention alone under a mask."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from equishard.backends.torch import fpdt_attention
from equishard.backends.torch.utils import torch_compat
from equishard.kernels.attention import BlockMask, attention_backward, attention_forward
from equishard.kernels.mask import PAD, key_spans
from equishard.research.bench.inputs import differentiate, randn
from equishard.research.bench.peers import start_deepspeed
from equishard.research.bench.records import Size, Trial
from equishard.schedule import Schedule, Visibility, visibility

MASKS = ("causal", "window", "documents")


def layer_ours(size: Size, device: torch.device) -> Trial:
    return _layer(_projected(size, lambda *qkv: fpdt_attention(*qkv, chunk=size.chunk, offload=True)), size, device)


def layer_cudnn(size: Size, device: torch.device) -> Trial:
    return _layer(_projected(size, _unchunked), size, device, _cudnn_note(device))


def layer_deepspeed(size: Size, device: torch.device) -> Trial:
    start_deepspeed(device)
    from deepspeed.sequence import fpdt_layer

    cuda, notes = device.type == "cuda", []
    if fpdt_layer._flash_attn_forward is None or not cuda:
        _stand_in_for_flash_attn(fpdt_layer, cuda)
        notes.append("torch's flash operators stand in for flash-attn")
    if not cuda:
        notes.append("without offload, which needs a GPU")
    config = types.SimpleNamespace(
        kv_channels=size.dim,
        num_attention_heads=size.heads,
        num_key_value_heads=size.kv_heads,
        hidden_size=size.hidden,
        attention_dropout=0.0,
    )

    def forward(hidden: Tensor, qkv: Tensor, bias: Tensor, dense: Tensor) -> Tensor:
        layer = fpdt_layer.FPDT_Attention(config, qkv, bias, dense, None, dist.group.WORLD, 1, 2, chunk_size=size.chunk)
        return layer(hidden.transpose(0, 1), None, None, None, cpu_offloading=cuda)[0].transpose(0, 1)

    return _layer(forward, size, device, "; ".join(notes))


def _stand_in_for_flash_attn(module: Any, cuda: bool) -> None:
    """torch ships FlashAttention-2 too; the flash-attn package often takes hours to build."""
    from packaging.version import Version

    forward = torch_compat.flash_forward if cuda else torch_compat.cpu_forward
    backward = torch_compat.flash_backward if cuda else torch_compat.cpu_backward

    def flash_forward(q: Tensor, k: Tensor, v: Tensor, _: float, scale: float, causal: bool, **__: Any) -> Any:
        out, lse = forward(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), causal, scale)
        return out.transpose(1, 2), lse, None, None

    def flash_backward(*args: Any, **_: Any) -> None:
        tensors, lse, targets, scale, causal = args[:5], args[5], args[6:9], args[10], args[11]
        grads = backward([*(t.contiguous().transpose(1, 2) for t in tensors), lse.contiguous()], causal, scale)
        for target, grad in zip(targets, grads, strict=True):
            target.copy_(grad.transpose(1, 2))

    module._flash_attn_forward, module._flash_attn_backward = flash_forward, flash_backward
    module.flash_attn_version = Version("2.7.0")


def _projected(size: Size, attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(hidden: Tensor, qkv: Tensor, bias: Tensor, dense: Tensor) -> Tensor:
        heads = F.linear(hidden, qkv, bias).unflatten(-1, (-1, size.dim))
        return F.linear(attend(*heads.split([size.heads, size.kv_heads, size.kv_heads], 2)).flatten(2), dense)

    return forward


def _layer(forward: Callable[..., Tensor], size: Size, device: torch.device, note: str = "") -> Trial:
    width, scale = size.hidden + 2 * size.kv_heads * size.dim, size.hidden**-0.5
    inputs = {
        "hidden": randn(size, device, size.rows, size.tokens, size.hidden),
        "qkv": randn(size, device, width, size.hidden) * scale,
        "bias": randn(size, device, width) * 0.1,
        "dense": randn(size, device, size.hidden, size.hidden) * scale,
    }
    step = differentiate(forward, inputs, randn(size, device, size.rows, size.tokens, size.hidden))
    projections = 6 * size.rows * size.tokens * size.hidden * (width + size.hidden)
    return Trial(step, flops=projections + _flops(size, "causal"), note=note)


def _unchunked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if q.is_cuda else SDPBackend.FLASH_ATTENTION):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def _cudnn_note(device: torch.device) -> str:
    return "" if device.type == "cuda" else "torch's CPU operator stands in for cuDNN"


def masked_ours(size: Size, device: torch.device, mask: str) -> Trial:
    options = _options(size, mask)
    step = differentiate(lambda *qkv: fpdt_attention(*qkv, chunk=size.chunk, **options), *_heads(size, device))
    return Trial(step, flops=_flops(size, mask))


def masked_cudnn(size: Size, device: torch.device) -> Trial:
    step = differentiate(_unchunked, *_heads(size, device))
    return Trial(step, flops=_flops(size, "causal"), note=_cudnn_note(device))


def masked_kernel(size: Size, device: torch.device, mask: str) -> Trial:
    """The Triton kernel on the whole sequence at once."""
    (inputs, grad), block, scale = _heads(size, device), _block_mask(size, mask, device), size.dim**-0.5
    q, k, v = inputs.values()

    def step() -> dict[str, Tensor]:
        out, lse = attention_forward(q, k, v, block, scale)
        return {"out": out} | dict(zip(inputs, attention_backward(grad, q, k, v, out, lse, block, scale), strict=True))

    return Trial(step, flops=_flops(size, mask), note="" if device.type == "cuda" else "the plain-torch reference")


def masked_flex(size: Size, device: torch.device, mask: str) -> Trial:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    cuda, window = device.type == "cuda", size.window

    def visible(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < window if mask == "window" else query // window == key // window)

    create: Any = torch.compile(create_block_mask) if cuda else create_block_mask
    flex: Any = torch.compile(flex_attention, mode="max-autotune-no-cudagraphs") if cuda else flex_attention
    block = create(visible, None, None, size.tokens, size.tokens, device=device)

    def attend(*qkv: Tensor) -> Tensor:
        return flex(*(t.transpose(1, 2) for t in qkv), block_mask=block, enable_gqa=True).transpose(1, 2)

    inputs, grad = _heads(size, device)
    if not cuda:
        return Trial(lambda: {"out": attend(*inputs.values())}, note="uncompiled and forward only on a CPU")
    return Trial(differentiate(attend, inputs, grad), flops=_flops(size, mask))


def skipped_blocks(size: Size) -> list[dict[str, Any]]:
    """What each mask leaves of causal attention: chunk pairs, the kernel's tiles, and query-key pairs."""
    schedule, found = Schedule(size.tokens, size.chunk), {}
    for mask in MASKS:
        seen = _visibility(size, mask)
        spans = key_spans(_block_mask(size, mask, torch.device("cpu")), size.tokens, PAD, PAD)
        found[mask] = {
            f"blocks of {size.chunk:,}": sum(len(seen.blocks(schedule, index)) for index in range(len(schedule))),
            f"tiles of {PAD}": int(spans[0, :, :2].sum()),
            "pairs": _pairs(size, mask),
        }
    return [
        {"mask": mask, "unit": unit, "computed": count, "of causal's": total, "skipped": f"{1 - count / total:.1%}"}
        for mask in MASKS[1:]
        for (unit, count), total in zip(found[mask].items(), found["causal"].values(), strict=True)
    ]


def _heads(size: Size, device: torch.device) -> tuple[dict[str, Tensor], Tensor]:
    counts = (size.heads, size.kv_heads, size.kv_heads, size.heads)
    q, k, v, grad = (randn(size, device, size.rows, size.tokens, heads, size.dim) for heads in counts)
    return {"q": q, "k": k, "v": v}, grad


def _options(size: Size, mask: str) -> dict[str, Any]:
    if mask == "documents":
        return {"documents": np.tile(np.arange(size.tokens) // size.window, (size.rows, 1))}
    return {"window": size.window} if mask == "window" else {}


def _visibility(size: Size, mask: str) -> Visibility:
    return visibility(size.tokens, **_options(size, mask))


def _block_mask(size: Size, mask: str, device: torch.device) -> BlockMask:
    seen = _visibility(size, mask)
    return BlockMask(torch.tensor(seen.start, device=device), torch.tensor(seen.stop, device=device))


def _pairs(size: Size, mask: str) -> int:
    seen = _visibility(size, mask)
    return int((seen.stop - seen.start)[0].sum(dtype=np.int64))


def _flops(size: Size, mask: str) -> int:
    """Two products forward and four backward."""
    return 12 * size.rows * size.hidden * _pairs(size, mask)
